"""Skipping the taps that see only padding from one of a CPU's register tiles.

Padding times a NaN or an infinity is NaN, so floats skip only if the sum of all weights is finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.builder.access import load
from tilewright.builder.finite import all_finite
from tilewright.builder.kernel import Builder
from tilewright.ir.estimate import typical
from tilewright.ir.expr import TRUE, UNBOUNDED, Expr
from tilewright.ir.types import Type
from tilewright.problems.operations import Reduction
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.generic.plain import kernel as plain
from tilewright.tensor.fragment import COPIES, LANE, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.motion import motion
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles.combine import Combine

WORTH_SKIPPING = 0.88  # of the taps, that remain
_SAMPLED_TAPS = 256


def unskipped_share(view: View, rows: Tile, taps: Tile) -> Callable[[int], float]:
    """For tiles of so many rows, the share of their taps that reach more than padding."""
    axes = []
    for mask in view.indexing.masks:
        steps, start, *_ = motion(mask.value, (*rows, *taps))
        row, tap = ([d for d in dims if d in steps] for dims in (rows, taps))
        if len(row) == len(tap) == 1:
            count, bound = typical(rows[row[0]]), typical(mask.bound)
            stride, gap = steps[row[0]], steps[tap[0]]
            # A weight gradient's taps are the image's positions, so a sample has to do.
            length = typical(taps[tap[0]])
            firsts = (start + gap * n for n in range(0, length, -(-length // _SAMPLED_TAPS)))
            inside = [min(count, -((x - bound) // stride)) - max(0, -(x // stride)) for x in firsts]
            axes.append((inside, count, row[0] == list(rows)[-1]))

    def share(tile_rows: int) -> float:
        return math.prod(
            sum(min(count, n + (tile_rows - 1) * is_last) for n in inside if n > 0)
            / (count * len(inside))
            for inside, count, is_last in axes
        )

    return share


def total_of(assembly: Assembly, view: View, type_: Type) -> View | None:
    """Adds the kernel that sums the weights, unless they are integers."""
    if type_.is_integer:
        return None
    layout, one = Layout.dense(type_, Tile(total=1)), Tile(total=1)
    total = View.of("total", assembly.workspace("total", layout), layout)
    rough = Reduction(one, view.sizes, view, total, Combine.SUM, type_, block_terms=UNBOUNDED)
    plain.add_sum(assembly, rough)
    return total


def may_skip(k: Builder, total: View | None) -> Expr:
    if total is None:
        return TRUE
    everywhere = FragmentLayout.of((COPIES, k.caps.lanes, LANE))
    return k.let("finite", all_finite(load(k, total, everywhere).slots[0]))
