"""Nearest upsampling by a power of two, which PyTorch traces as a lookup at computed indices."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import Map, Node, operand, position, positions
from tilewright.graph.ops import maps
from tilewright.graph.ops.lookups import Lookup
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F32, F64, S64

_FACTORS = (1, 2, 4, 8)
_MOST_EXACT = 2**23  # positions that float32 counts in halves
_DEEPEST = 8


def _term(x: Node, indices: Sequence[Expr], depth: int = _DEEPEST) -> Expr | None:
    """Of an element that a few maps compute from positions and sizes alone."""
    x, indices = Dims().source_of(x, indices)
    if not (isinstance(x, Map) and depth):
        return None
    bindings = {position(axis): at for axis, at in enumerate(indices)}
    for number, each in enumerate(x.inputs):
        if (term := _term(each, indices, depth - 1)) is None:
            return None
        bindings[operand(number, each.type)] = term
    return substitute(x.term, bindings)


def _float(x: Index) -> Expr:
    return values.cast(maps.number(x, S64), F32)


def as_repeats(index: Lookup, size: Index) -> Lookup:
    """`position // factor`, if that is what a tensor of indices into an axis of this size holds."""
    if not isinstance(index, Node) or (term := _term(index, positions(index.rank))) is None:
        return index
    old = values.cast(_float(size), F64)
    for at, new in zip(positions(index.rank), index.shape, strict=True):
        factor = next((n for n in _FACTORS if arith.plain(n * size) == new), None)
        if factor and arith.as_index(new).high <= _MOST_EXACT:
            ratios = old / (values.constant(factor, F64) * old), old / (old * factor)
            scales = [values.constant(1 / factor, F32), *(values.cast(x, F32) for x in ratios)]
            sources = ((_float(at) + half) * scale for half in (0.0, 0.5) for scale in scales)
            if any(term is maps.converted(x, S64) for x in sources):
                return at // factor
    return index
