"""Recognising a matrix that a model dequantises itself, as `(codes - zero_point) * scale`.

torchao's weights and ONNX's `DequantizeLinear` come so, with views and conversions between.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.graph.indices import Dims, divisions
from tilewright.graph.nodes import Map, Node, operand, position
from tilewright.graph.ops import views
from tilewright.ir.expr import Binary, Cast, Const, Expr, Op, Var
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import S8, U8, Kind, Type


class Codes(NamedTuple):
    """A matrix `(K, N)` that is `(values - zero_point) * scale`.

    Those two broadcast against `(groups, N)`, with a row for each `group_size` terms. If there is a
    `nibble` type, `values` is `(K / 2, N)`: each byte has two terms, the first in its low half.
    """

    values: Node
    scale: Node | None = None
    zero_point: Node | None = None
    group_size: int = 1
    nibble: Type | None = None


class _Element(NamedTuple):
    node: Node
    indices: tuple[Expr, ...]


class _Affine(NamedTuple):
    values: _Element
    scale: _Element | None = None
    zero_point: _Element | None = None


def _without_casts(term: Expr) -> Expr:
    while isinstance(term, Cast) and term.type.bits >= 32:
        term = term.operand
    return term


def _source(dims: Dims, node: Node, indices: Sequence[Expr]) -> _Element:
    """Behind plain views, and conversions of 8-bit integers, which lose nothing."""
    node, at = dims.source_of(node, indices)
    if isinstance(node, Map) and node.only_converts and node.type.kind is Kind.FLOAT:
        inner = _source(dims, node.inputs[0], at)
        return inner if inner.node.type in (S8, U8) else _Element(node, at)
    return _Element(node, at)


def _affine(dims: Dims, element: _Element) -> _Affine | None:
    node, at = element
    if node.type in (S8, U8):
        return _Affine(element)
    if not isinstance(node, Map) or node.type.kind is not Kind.FLOAT:
        return None
    inputs = {operand(number, x.type): x for number, x in enumerate(node.inputs)}

    def given(term: Expr) -> _Element | None:
        leaf = _without_casts(term)
        return _source(dims, inputs[leaf], at) if isinstance(leaf, Var) and leaf in inputs else None

    def parsed(term: Expr) -> _Affine | None:
        match _without_casts(term):
            case Binary(Op.SUB, a, b):
                inner, other = parsed(a), given(b)
                is_bare = inner and not (inner.scale or inner.zero_point)
                return inner._replace(zero_point=other) if inner and is_bare and other else None
            case Binary(Op.MUL, a, b):
                for inner, other in ((parsed(a), given(b)), (parsed(b), given(a))):
                    if inner and other and not inner.scale and other.node.type.kind is Kind.FLOAT:
                        return inner._replace(scale=other)
                return None
        source = given(term)
        return source and _affine(dims, source)

    return (
        _affine(dims, _source(dims, node.inputs[0], at))
        if node.only_converts
        else parsed(node.term)
    )


def as_codes(matrix: Node) -> Codes | None:
    """Of a matrix with fixed sizes, if the terms that share a scale come in even groups."""
    dims, (terms, columns) = Dims(), map(int, matrix.shape)
    k, n = dims.new(terms), dims.new(columns)
    found = _affine(dims, _source(dims, matrix, (k, n)))
    if found is None or not (isinstance(k, Var) and isinstance(n, Var)):
        return None
    indices = [x for each in found[1:] if each for x in each.indices if k in x.free]
    sizes = [int(x.right) for x in divisions(indices) if isinstance(x.right, Const)]
    for size in sorted(sizes, reverse=True) if indices else [terms]:
        within, groups = dims.new(size), -(-terms // size)
        moved = {k: dims.new(groups) * size + within}
        if not any(within in substitute(x, moved).free for x in indices):
            break
    else:
        return None

    def as_matrix(element: _Element | None, rows: int, step: int) -> Node | None:
        at = {k: position(0) * step * (rows > 1), n: position(1)}
        return element and views.indexed(
            element.node, (rows, columns), [substitute(x, at) for x in element.indices]
        )

    values = as_matrix(found.values, terms, 1)
    assert values
    scale, zero_point = (as_matrix(x, groups, size) for x in found[1:])
    return Codes(values, scale, zero_point, size if indices else 1)
