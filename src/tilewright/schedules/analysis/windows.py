"""Tracks: how a dimension of positions, and the taps that go with it, move along an input axis.

With stride 2, padding 1 and three taps, position `o` reads `2*o + t - 1`. Cut the axis into rows of
two phases: the taps read phase 1 of row `o - 1`, and phases 0 and 1 of row `o`. So at any stride,
neighbouring positions read neighbouring rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index
from tilewright.ir.rewrite import split_linear
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View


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
    indexing, tracks = view.indexing, {}
    if not indexing.masks_only_axes or not isinstance(taps.elements, int):
        return None
    moving = [tap for tap in taps if taps[tap] != 1]
    for dim in positions:
        axes = indexing.axes_moved_by(dim)
        if len(axes) != 1:
            return None
        rest, steps = indexing.axes[axes[0]], dict[str, int]()
        for each in (dim, *taps):
            linear = split_linear(rest, index_of(each))
            if linear is None or not isinstance(linear[0], int):
                return None
            steps[each], rest = int(linear[0]), linear[1]
        stride, (terms, start) = steps[dim], arith.terms_of(rest)
        if stride < 1 or any(index_of(other) in rest.free for other in positions):
            return None
        own = {tap: steps[tap] for tap in moving if steps[tap]}
        reaches = [step * (taps.extent(tap) - 1) for tap, step in own.items()]
        low, high = (start + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        size = indexing.shape[axes[0]]
        tracks[dim] = WindowAxis(
            axes[0], size, stride, own, start, low, high, arith.from_terms(terms)
        )
    tracked = [tap for track in tracks.values() for tap in track.steps]
    return tracks if sorted(tracked) == sorted(moving) else None
