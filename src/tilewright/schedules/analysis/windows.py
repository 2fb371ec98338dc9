"""Window axes: how a dimension of positions, and the taps that go with it, move along an input
axis.

With stride 2, padding 1 and three taps, position `o` reads `2*o + t - 1`. Cut the axis into rows of
two phases: the taps read phase 1 of row `o - 1`, and phases 0 and 1 of row `o`. So at any stride,
neighbouring positions read neighbouring rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index, Sum
from tilewright.ir.rewrite import nodes_of, substituter
from tilewright.tensor.motion import motion
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide


@dataclass(frozen=True)
class WindowAxis:
    """Position `o` reads `stride*o + sum of tap*step + start + rest` along `axis`.

    For position 0, that runs from `lowest` to `highest`. Other dimensions move `rest`.
    """

    axis: str
    size: Index
    stride: int
    steps: Mapping[str, int]
    start: int
    lowest: int
    highest: int
    rest: Expr

    @property
    def offset(self) -> Expr:
        return arith.weighted_sum(((index_of(t), n) for t, n in self.steps.items()), self.start)

    @property
    def phase_step(self) -> int:
        return math.gcd(self.stride, *self.steps.values())

    @property
    def phases(self) -> int:
        return self.stride // self.phase_step


def window_axes(view: View, positions: Tile, taps: Tile) -> dict[str, WindowAxis] | None:
    """None unless each dimension moves one axis evenly, and each tap goes with a position."""
    indexing, found = view.indexing, {}
    if not indexing.masks_only_axes or not isinstance(taps.elements, int):
        return None
    moving = [tap for tap in taps if taps[tap] != 1]
    for dim in positions:
        axes = indexing.axes_moved_by(dim)
        if len(axes) != 1:
            return None
        along = motion(indexing.axes[axes[0]], (dim, *taps))
        stride, rest = along.steps.get(dim, 0), along.rest
        if stride < 1 or not along.is_even or any(index_of(x) in rest.free for x in positions):
            return None
        own = {tap: step for tap, step in along.steps.items() if tap in moving}
        low, high = (along.start + end for end in along.reach(taps))
        size = indexing.shape[axes[0]]
        found[dim] = WindowAxis(axes[0], size, stride, own, along.start, low, high, rest)
    paired = [tap for axis in found.values() for tap in axis.steps]
    return found if sorted(paired) == sorted(moving) else None


def slides(view: View, rows: Tile, terms: Tile) -> Iterator[Slide]:
    """The windows of a flat view, which has no axes: each shows in a mask, and is then checked."""
    positions = [mask.value for mask in view.indexing.masks]
    for node in (node for node in nodes_of(positions) if isinstance(node, Sum)):
        steps = motion(node, (*rows, *terms)).steps
        row, term, *_ = *steps, "", ""
        if len(steps) == 2 and row in rows and term in terms:
            moves = {row: steps[term], term: -steps[row]}
            slid = substituter({index_of(dim): index_of(dim) + n for dim, n in moves.items()})
            if all(slid(x) is x for x in (view.indexing.offset, *positions)):
                sign = 1 if steps[row] > 0 else -1
                yield Slide(row, term, sign * steps[row], sign * steps[term])
