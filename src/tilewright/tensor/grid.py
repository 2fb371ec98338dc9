"""Grids of subgroups, and the division of a layout among them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import KernelError
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Index, variable
from tilewright.tensor.algebra import largest_inner_tile
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Coord, Region, Tile


@dataclass(frozen=True)
class GridAxis:
    """One axis of a grid. A subgroup's index along it is `source - offset`.

    The subgroup is a member if that is from 0 to `extent - 1`.
    """

    extent: int
    source: Expr
    offset: int = 0

    @property
    def index(self) -> Expr:
        return self.source - self.offset


@dataclass(frozen=True)
class Grid:
    """Subgroups arranged along axes, like the threads of a CUDA block.

    Where a selection has left out axes of a sliced grid, `dropped` is the test of membership along
    those.
    """

    axes: tuple[GridAxis, ...]
    dropped: Expr = TRUE

    @staticmethod
    def of(extents: Sequence[int], indices: Sequence[Expr] | None = None) -> Grid:
        given = indices or [variable(f"i{i}", low=0, high=n - 1) for i, n in enumerate(extents)]
        return Grid(tuple(GridAxis(n, index) for n, index in zip(extents, given, strict=True)))

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def is_member(self) -> Expr:
        return values.all_of([self.dropped, *(arith.within(a.index, a.extent) for a in self.axes)])

    def axis_of(self, source: Expr) -> int:
        return [axis.source for axis in self.axes].index(source)

    def select(self, positions: Sequence[int]) -> Grid:
        others = tuple(axis for i, axis in enumerate(self.axes) if i not in positions)
        return Grid(tuple(self.axes[i] for i in positions), Grid(others, self.dropped).is_member)

    def slice(self, position: int, offset: int, length: int) -> Grid:
        axis = self.axes[position]
        if offset < 0 or length < 1 or offset + length > axis.extent:
            raise KernelError(f"{length} from {offset} is not within an axis of {axis.extent}")
        part = GridAxis(length, axis.source, axis.offset + offset)
        return replace(self, axes=(*self.axes[:position], part, *self.axes[position + 1 :]))

    def resized(self, extents: Iterable[int]) -> Grid:
        grid = self
        for position, extent in enumerate(extents):
            grid = grid.slice(position, 0, extent)
        return grid

    def halve(self, second: bool = False) -> Grid | None:
        """One half along the last axis of even extent."""
        for position, axis in reversed(list(enumerate(self.axes))):
            if axis.extent % 2 == 0:
                return self.slice(position, second * axis.extent // 2, axis.extent // 2)
        return None

    def __repr__(self) -> str:
        return " x ".join(str(axis.extent) for axis in self.axes)


class Dealer:
    """Deals out the factors of a grid as indices, last axis first."""

    def __init__(self, grid: Grid) -> None:
        self._axes = [axis for axis in grid.axes if axis.extent > 1]
        self._dealt = 1

    @property
    def left_of_axis(self) -> int:
        return self._axes[-1].extent // self._dealt if self._axes else 1

    def take(self, factor: int) -> Index:
        if factor == 1:
            return 0
        if self.left_of_axis % factor:
            raise KernelError(f"{factor} does not divide the {self.left_of_axis} left of an axis")
        # The remainder is free for a whole axis, and bounds the index for a slice's members.
        index = self._axes[-1].index // self._dealt % factor
        self._dealt *= factor
        if self.left_of_axis == 1:
            self._axes.pop()
            self._dealt = 1
        return index


@dataclass(frozen=True)
class Split:
    """A layout divided evenly among the subgroups of a grid.

    Each member of `grid` owns `region`; `distributed` are the blocks that tell them apart.
    """

    region: Region
    grid: Grid
    distributed: tuple[Block, ...]


def split_tile(layout: Layout, count: int) -> Tile | None:
    """The innermost tile that goes into the layout exactly `count` times."""
    elements = int(layout.tile.elements)
    tile = largest_inner_tile(layout, elements // count)
    return tile if int(tile.elements) * count == elements else None


def exact_split(layout: Layout, grid: Grid, tile: Tile | None = None) -> Split | None:
    """Gives every element exactly one owner, or fails."""
    piece = split_tile(layout, grid.size) if tile is None else tile
    if piece is None or piece.elements * grid.size != layout.tile.elements:
        return None
    try:
        distributed = layout.partition(piece)[1].blocks
    except KernelError:
        return None
    dealer, origin, steps = Dealer(grid), Coord(), dict(piece)
    for block in distributed:
        left = int(block.size)
        while left > 1:
            factor = math.gcd(left, dealer.left_of_axis)
            if factor == 1:
                return None
            step = steps.get(block.dim, 1)
            origin += Coord({block.dim: dealer.take(factor) * step})
            steps[block.dim] = step * factor
            left //= factor
    return Split(Region(piece, origin), grid, distributed)


def best_split(layout: Layout, grid: Grid) -> Split:
    """The exact split over the largest part of the grid. Guard it by `split.grid.is_member`."""
    smaller = itertools.product(*(range(axis.extent, 0, -1) for axis in grid.axes))
    splits = (exact_split(layout, grid.resized(e)) for e in sorted(smaller, key=math.prod)[::-1])
    return next(split for split in splits if split is not None)
