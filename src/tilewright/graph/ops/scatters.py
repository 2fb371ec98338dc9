"""Scatters that add, restated where they need not go through their indices one at a time."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import Node, position, positions
from tilewright.graph.ops import maps, reductions, views
from tilewright.graph.ops.lookups import Lookup
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr
from tilewright.ir.types import S64
from tilewright.problems.arithmetic.numbers import convert
from tilewright.tiles.combine import Combine

_FEW_PLACES = 8


def _axes_of(index: Node) -> list[int]:
    """Those along which a tensor that was broadcast may vary."""
    dims = Dims()
    _, inner = dims.source_of(index, axes := [*map(dims.new, index.shape)])
    return [number for number, axis in enumerate(axes) if axis in dims.used_by(inner)]


def _factor(x: Node, source: Node, axis: int) -> int:
    return max(1, typical(source.shape[axis]) // typical(x.shape[axis]))


def is_separable(x: Node, source: Node, indices: Sequence[Lookup]) -> bool:
    """Whether each index depends on its own axis alone, as in the gradient of an upsampling."""

    def is_own(axis: int, index: Lookup) -> bool:
        if isinstance(index, Node):
            return _axes_of(index) in ([], [axis])
        factor = _factor(x, source, axis)
        return index == position(axis) // factor and source.shape[axis] == x.shape[axis] * factor

    return x.rank == source.rank and all(map(is_own, range(x.rank), indices))


def by_axes(x: Node, source: Node, indices: Sequence[Lookup], wraps: bool) -> Node:
    """`x` plus a separable scatter. Repeats are pooled, and each other axis is scattered alone."""
    rank, looked_up = x.rank, [n for n, index in enumerate(indices) if isinstance(index, Node)]
    factors = [1 if axis in looked_up else _factor(x, source, axis) for axis in range(rank)]
    if max(factors) > 1:
        shape = [arith.plain(n // by) for n, by in zip(source.shape, factors, strict=True)]
        at = [position(a) * n + position(rank + a) * (n > 1) for a, n in enumerate(factors)]
        windows = views.indexed(source, (*shape, *factors), at)
        source = reductions.over_last(windows, rank, Combine.SUM)
    for axis in looked_up:
        index, own = indices[axis], list[Lookup](positions(rank))
        assert isinstance(index, Node)
        along = [position(n) * (n == axis) for n in range(rank)]
        own[axis] = views.indexed(index, source.shape, along)
        shape = [*source.shape[:axis], x.shape[axis], *source.shape[axis + 1 :]]
        base = x if axis == looked_up[-1] else maps.filled(0, x.type, shape)
        source = views.scatter(base, source, own, True, wraps)
    return source if looked_up else maps.mapped(operator.add, x, source)


def has_few_rows(x: Node, source: Node, indices: Sequence[Lookup]) -> bool:
    """Whether it adds whole rows to a small table, as that of a text's token types is."""
    (index, *rest), count = indices, source.rank - x.rank + 1
    is_small = isinstance(x.shape[0], int) and x.shape[0] <= _FEW_PLACES
    has_rows = rest == [*positions(source.rank)[count:]] and source.shape[count:] == x.shape[1:]
    return is_small and isinstance(index, Node) and count > 0 and has_rows


def by_comparing(x: Node, source: Node, index: Node, wraps: bool) -> Node:
    """`x` plus, for each of its few rows, the sum of those that are meant for it."""
    rows, count = x.shape[0], source.rank - x.rank + 1

    def term(at: Expr, value: Expr) -> Expr:
        own = maps.number(position(0), S64)
        is_meant = values.equal(convert(at, S64), own)
        if wraps:
            is_meant |= values.equal(convert(at, S64) + maps.number(rows, S64), own)
        return values.select(is_meant, value, 0)

    terms = maps.mapped(term, index, source, shape=(rows, *source.shape))
    total = reductions.reduce(terms, range(1, 1 + count))
    return maps.mapped(operator.add, x, views.reshape(total, x.shape))
