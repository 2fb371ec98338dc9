"""Weights as 4-bit or 8-bit codes: rounding them, and multiplying by them.

An importer gives a matrix that is quantised already to `narrow_matmul`. To have one rounded, it
makes the input a `Weight`, and `with_narrow_weights` rewrites each matmul that reads it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tilewright.errors import ArgumentError
from tilewright.graph.dequantised import Codes, as_codes
from tilewright.graph.indices import Dims
from tilewright.graph.nodes import (
    Map,
    Matmul,
    NarrowMatmul,
    Node,
    View,
    Weight,
    position,
)
from tilewright.graph.ops import maps, reductions, views
from tilewright.graph.remaking import remade
from tilewright.ir import values
from tilewright.ir.expr import Expr, Function, Index, Op
from tilewright.ir.types import E4M3, F32, F64, S8, S32, U4, U8, Kind
from tilewright.problems.arithmetic.numbers import convert
from tilewright.tiles.combine import Combine

FORMATS = ("int8", "int4", "float8")
INT4_GROUP_SIZE = 128

_SYMMETRIC = {"int8": (S8, 127), "float8": (E4M3, 448)}  # the codes' type, and the largest


def checked_format(name: str, given: object) -> str:
    if not (isinstance(given, str) and given in FORMATS):
        raise ArgumentError(f'{name} must be "int8", "int4" or "float8", not {given!r}')
    return given


def _unless_zero(scale: Expr) -> Expr:
    return values.select(values.equal(scale, 0), 1, scale)


def _nearest(x: Expr, low: int, high: int, added: Expr | float = 0) -> Expr:
    whole = values.unary(Function.ROUND, x) + added
    # A NaN has made the scale NaN too, so any code will do for it.
    return values.cast(values.select(whole > low, values.minimum(whole, high), low), S32)


def quantized(matrix: Node, format_: str, group_size: int | None = None) -> Codes:
    """Rounded to the nearest codes of a range that has zero and all of a group's weights."""
    terms, columns = map(int, matrix.shape)
    size = group_size or (INT4_GROUP_SIZE if format_ == "int4" else terms)
    w, length = maps.retyped(matrix, F32), min(size, terms)
    shape = (-(-terms // size), length, columns)
    groups = views.padded(w, shape, [position(0) * length + position(1), position(2)])

    def extreme(x: Node, combine: Combine) -> Node:
        return views.reshape(reductions.reduce(x, [1], combine), (shape[0], columns))

    def each(x: Node) -> Node:
        return views.indexed(x, w.shape, [position(0) // size * (shape[0] > 1), position(1)])

    shared = size if shape[0] > 1 or group_size or format_ == "int4" else 1
    if format_ in _SYMMETRIC:
        type_, most = _SYMMETRIC[format_]
        largest = extreme(maps.mapped(lambda x: values.unary(Function.ABS, x), groups), Combine.MAX)
        scale = maps.mapped(lambda x: _unless_zero(x / most), largest)

        def code(x: Expr, step: Expr) -> Expr:
            if type_ is S8:
                return _nearest(x / step, -most, most)
            return values.maximum(values.minimum(x / step, most), -most)

        (scale,) = maps.together(scale)
        return Codes(maps.mapped(code, w, each(scale), type=type_), scale, None, shared)
    low = maps.mapped(lambda x: values.minimum(x, 0), extreme(groups, Combine.MIN))
    high = maps.mapped(lambda x: values.maximum(x, 0), extreme(groups, Combine.MAX))
    scale = maps.mapped(lambda a, b: _unless_zero(b / 15 - a / 15), low, high)
    zero_point = maps.mapped(lambda a, step: _nearest(-a / step, 0, 15), low, scale, type=U8)
    scale, zero_point = maps.together(scale, zero_point)
    codes = maps.mapped(
        lambda x, step, zero: _nearest(x / step, 0, 15, convert(zero, F32)),
        w,
        each(scale),
        each(zero_point),
        type=U8,
    )
    if terms % 2:
        return Codes(codes, scale, zero_point, shared)
    halves = (views.narrow(codes, 0, start, terms // 2, 2) for start in (0, 1))
    pairs = maps.mapped(lambda a, b: a | values.binary(Op.SHL, b, 4), *halves, type=U8)
    return Codes(pairs, scale, zero_point, shared, U4)


def narrow_matmul(a: Node, b: Codes, reduced_precision: bool = False) -> Node:
    """`a @ b` in the type of `a`, which may have any number of axes."""
    columns = b.values.shape[1]
    rows = views.reshape(a, (a.elements // a.shape[-1], a.shape[-1]))
    named = {"scale": b.scale, "zero_point": b.zero_point}
    parameters = {
        name: views.broadcast(x, (x.shape[0] if x.rank == 2 else 1, columns))
        for name, x in named.items()
        if x
    }
    inputs, coding = (rows, b.values, *parameters.values()), (b.group_size, b.nibble)
    shape = (rows.shape[0], columns)
    product = NarrowMatmul(shape, a.type, inputs, reduced_precision, (*parameters,), *coding)
    return views.reshape(product, (*a.shape[:-1], columns))


def _converted(x: Node) -> Node:
    """What a float is, behind plain views and conversions."""
    while (isinstance(x, View) and x.is_plain) or (isinstance(x, Map) and x.only_converts):
        x = x.inputs[0]
    return x


def _as_matrix(x: Node) -> Node | None:
    """The one that a stack repeats."""
    dims = Dims()
    axes = [*map(dims.new, x.shape)]
    if {*dims.used_by(dims.source_of(x, axes)[1])} & {*axes[:-2]}:
        return None
    at: list[Index] = [0] * (x.rank - 2)
    return x if x.rank == 2 else views.indexed(x, x.shape[-2:], [*at, position(0), position(1)])


def _codes_of(b: Node, made: dict[Node, Codes]) -> Codes | None:
    matrix = _as_matrix(b)
    if not matrix or b.type is F64 or not all(isinstance(n, int) for n in matrix.shape):
        return None
    if isinstance(source := _converted(b), Weight) and source.type.kind is Kind.FLOAT:
        return made.get(b) or made.setdefault(b, quantized(matrix, source.format))
    return as_codes(matrix)


def with_narrow_weights(
    order: Sequence[Node], roots: Sequence[Node], given: Container[Node], constants: Container[Node]
) -> list[tuple[Node, Node]]:
    """Matmuls read the codes of a `Weight`, or of a constant that is dequantised."""
    made: dict[Node, Codes] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, Matmul) or inputs[0].type.kind is not Kind.FLOAT:
            return None
        codes = _converted(node.inputs[1]) in constants and _codes_of(node.inputs[1], made)
        return narrow_matmul(inputs[0], codes, node.reduced_precision) if codes else None

    return remade(order, given, constants, rule)
