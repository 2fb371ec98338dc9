"""Finding a causal or sliding window in a mask that a model has built from positions.

Hugging Face's decoders give attention `(key <= query) & is_no_padding[batch, key]` as one tensor.
As a band and a row, the hidden tiles are skipped, and the square mask is never stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import Map, Node, View, operand, position
from tilewright.graph.ops import views
from tilewright.ir import arith
from tilewright.ir.expr import TRUE, Binary, Cast, Const, Expr, Index, Op, Var
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import INDEX, S64
from tilewright.problems.scores import Band

_DEEPEST = 16

Element = tuple[Node, tuple[Expr, ...]]


def _integer(dims: Dims, x: Node, at: Sequence[Expr], depth: int = _DEEPEST) -> Expr | None:
    """An element as an index, if it is a sum of positions and sizes, or a lookup in such."""
    x, at = dims.source_of(x, at)
    own = {position(axis): index for axis, index in enumerate(at)}
    if x.type is not S64 or not depth:
        return None
    if isinstance(x, Map):
        return _value(dims, x.term, x, at, depth)
    if not isinstance(x, View) or x.bounds:
        return None
    for number, index in enumerate(x.inputs[1:], 1):
        if (found := _integer(dims, index, at, depth - 1)) is None:
            return None
        own[operand(number, INDEX)] = found
    return _integer(dims, x.inputs[0], [substitute(i, own) for i in x.indices], depth - 1)


def _value(dims: Dims, term: Expr, x: Map, at: Sequence[Expr], depth: int) -> Expr | None:
    """Of a part of the map's term."""
    match term:
        case Const(number) if term.type is S64:
            return arith.as_index(int(number))
        case Cast(index) if index.type is INDEX and term.type is S64:
            return substitute(index, {position(axis): each for axis, each in enumerate(at)})
        case Var() if term.type is S64:
            inputs = {operand(number, each.type): each for number, each in enumerate(x.inputs)}
            return _integer(dims, inputs[term], at, depth - 1) if term in inputs else None
        case Binary(Op.ADD | Op.SUB as op):
            a, b = (_value(dims, each, x, at, depth) for each in term.operands)
            return None if a is None or b is None else a + b if op is Op.ADD else a - b
    return None


def _conditions(dims: Dims, x: Node, at: Sequence[Expr]) -> Iterator[Element]:
    """Those that must all hold."""
    pending = [dims.source_of(x, at)]
    for x, at in pending:
        match x.term if isinstance(x, Map) else None:
            case Binary(Op.AND, Var(), Var()) if len(x.inputs) == 2 and len(pending) < _DEEPEST:
                pending += (dims.source_of(each, at) for each in x.inputs)
            case term if term is not TRUE:
                yield x, at


def _excess(dims: Dims, x: Node, at: Sequence[Expr]) -> Expr | None:
    """An index that is positive just where the comparison fails."""
    if not (isinstance(x, Map) and isinstance(x.term, Binary) and x.term.op in (Op.LT, Op.LE)):
        return None
    a, b = (_value(dims, each, x, at, _DEEPEST) for each in x.term.operands)
    return None if a is None or b is None else a - b + int(x.term.op is Op.LT)


def band_in(seen: Node, queries: Index, keys: Index) -> tuple[Band, list[Node]] | None:
    """The mask as a band, and tensors of its shape that must hold too. None if it has no band."""
    dims = Dims()
    *_, query, key = axes = [*map(dims.new, (1, 1, *seen.shape))]
    if seen.shape[-2:] != (queries, keys) or 1 in (queries, keys):
        return None
    found = {each: _excess(dims, *each) for each in _conditions(dims, seen, axes[2:])}
    for from_end in (False, True):
        ahead, band, taken = key - query - (keys - queries) * from_end, Band(), set()
        for element, excess in ((x, excess) for x, excess in found.items() if excess is not None):
            for side, reach in (("after", ahead - excess), ("before", -ahead - excess)):
                if isinstance(reach, Const) and reach.value >= 0 and getattr(band, side) is None:
                    band = band._replace(**{side: int(reach)})  # type: ignore[arg-type]
                    taken.add(element)
        if taken:
            places = {x: position(n) for n, x in enumerate(axes[2:]) if isinstance(x, Var)}
            others = (
                (x, [substitute(i, places) for i in at]) for x, at in found if (x, at) not in taken
            )
            rest = [views.indexed(x, seen.shape, at) for x, at in others]
            return band._replace(from_end=from_end), rest
    return None
