"""Staging overlapping windows: copy their bounding box once, and read each window from it.

Four windows of 3 at stride 2 have 12 elements but touch only 9 positions. The box is those 9,
and window element `(m, k)` is at `2*m + k` in it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.tensor.motion import motion
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View


@dataclass(frozen=True)
class Window:
    """The bounding box of a tile of overlapping windows.

    `box` is a view over the tensor's own axes; `axes` places the tile's elements in it.
    """

    box: View
    extents: Tile
    axes: dict[str, Index]

    def read_from(self, staged: View) -> View:
        """The original tile, given the identity view of a copy of the box."""
        return staged.compose(self.extents, **self.axes)


def bounding_window(view: View) -> Window | None:
    """None if a step is not constant, or if the view has a mask that is no bound of an axis."""
    indexing = view.indexing
    if not indexing.masks_only_axes:
        return None
    moving = Tile((dim, extent) for dim, extent in view.extents.items() if extent != 1)
    extents: dict[str, Index] = {}
    lowest: dict[str, Index] = {}
    axes: dict[str, Index] = {}
    for axis, position in indexing.axes.items():
        along = motion(indexing.over_dims(position), moving)
        if not along.is_even:
            return None
        lowest[axis], highest = along.reach(moving)
        extents[axis] = 1 + highest - lowest[axis]
        moves = ((index_of(dim), step) for dim, step in along.steps.items())
        axes[axis] = arith.weighted_sum(moves) - lowest[axis]
    whole = View.of(view.name, view.pointer, indexing.layout, indexing.shape)
    box = whole.tile(extents, view.position(Coord()) + Coord(lowest))
    # A box may start outside the tensor, so its grain proves nothing.
    unproved = Tile(dict.fromkeys(extents, 0))
    return Window(replace(box, fill=view.fill, grain=unproved), moving, axes)


class Slide(NamedTuple):
    """A window that slides: a view depends on these two dimensions only
    through `row * row_step + term * term_step`."""

    row: str
    term: str
    row_step: int
    term_step: int

    def span(self, rows: int, terms: int) -> int:
        return (rows - 1) * self.row_step + (terms - 1) * self.term_step + 1
