"""Patches: a halo that producers gather from any layout, and stage with one row for each position.

A patch is a box of positions with its border. A *flat* one is a stretch of the whole padded batch,
read like text: its positions run on from row to row and from image to image, so small and odd
images fill a tile. One row's trailing padding is also the next row's leading padding. The few
positions that fall in the padding are computed, and not stored.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.ir.rewrite import substituter
from tilewright.plan.copy import SWIZZLE_ROWS, Feed, stage_tile
from tilewright.schedules.analysis.windows import WindowAxis
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View

FLAT = "flat"
_ROW = "row"


def _phase(dim: str) -> str:
    return f"{dim}_phase"


@dataclass(frozen=True)
class Patch:
    """A tile is `box` of the `outputs`, or `box[FLAT]` of them in a row.

    Lines of the last dimension start and end on multiples of `unit`, so that words can be moved.
    """

    tracks: Mapping[str, WindowAxis]
    outputs: Tile
    box: Tile
    unit: int

    @property
    def is_flat(self) -> bool:
        return FLAT in self.box

    def _unit(self, dim: str) -> int:
        return self.unit if dim == [*self.tracks][-1] else 1

    def _first_row(self, dim: str) -> int:
        """Of the tensor's rows of phases, the one that position 0's first staged row holds."""
        track = self.tracks[dim]
        unit = self._unit(dim) if track.stride == 1 else 1
        return track.lowest // track.stride // unit * unit

    def _reach(self, dim: str) -> int:
        return self.tracks[dim].highest // self.tracks[dim].stride - self._first_row(dim)

    def _pitch(self, dim: str) -> Index:
        """A flat patch's rows from one line to the next, which share what padding they can."""
        track, outputs = self.tracks[dim], self.outputs[dim]
        if dim == next(iter(self.tracks)):
            return outputs + self._reach(dim)
        rows, first = int(outputs) + self._reach(dim), self._first_row(dim)
        beyond = first + rows + (-int(track.size) // track.stride)
        shared = max(0, min(-first, beyond)) * (track.rest == 0)
        return arith.round_up(max(rows - shared, int(outputs)), self._unit(dim))

    @cached_property
    def lengths(self) -> Tile:
        if self.is_flat:
            return Tile((dim, self._pitch(dim)) for dim in self.tracks)
        sides = ((dim, self.box.extent(dim) + self._reach(dim)) for dim in self.tracks)
        return Tile((dim, arith.round_up(n, self._unit(dim) if n > 1 else 1)) for dim, n in sides)

    def _row_of(self, at: Mapping[str, Index]) -> Index:
        row: Index = 0
        for number, dim in enumerate(self.tracks):
            row = (row * self.lengths[dim] if number else 0) + at[dim]
        return arith.plain(row)

    @cached_property
    def phases(self) -> Tile:
        return Tile((_phase(dim), t.phases) for dim, t in self.tracks.items() if t.phases > 1)

    @cached_property
    def rows(self) -> int:
        """Of each phase."""
        if self.is_flat:
            rows = self.box[FLAT] + self._row_of({dim: self._reach(dim) for dim in self.tracks})
        else:
            rows = math.prod(map(int, self.lengths.values()))
        return arith.round_up(int(rows), SWIZZLE_ROWS)

    @cached_property
    def positions(self) -> Tile:
        """What the tiles are cut from."""
        if not self.is_flat:
            return self.outputs
        last = self._row_of({dim: self.outputs[dim] - 1 for dim in self.tracks})
        return Tile({FLAT: arith.ceil_div(last + 1, self.unit) * self.unit})

    def place(self, row: Index) -> Coord:
        """The position that a row stands for."""
        (outermost, _), *inner = self.lengths.items()
        line = Tile(inner)
        return line.unravel(row % line.elements) | {outermost: row // line.elements}

    def feed(self, source: View, at: Coord, tile_k: int) -> Feed:
        """The patch of the tile at `at`, for `tile_k` terms from `at["k"]`."""
        sizes, old = self.phases | {_ROW: self.rows, "k": tile_k}, source.indexing
        term = at["k"] + index_of("k")
        fixed = substituter({index_of(d): term if d == "k" else at[d] for d in source.sizes})
        axes: dict[str, Index] = {axis: fixed(old.over_dims(x)) for axis, x in old.axes.items()}
        rows = self.place(at[FLAT] + index_of(_ROW)) + at.only(self.tracks)
        for dim, track in self.tracks.items():
            phase = index_of(_phase(dim)) * (track.phases > 1) * track.phase_step
            row = rows[dim] + self._first_row(dim)
            start = track.start % track.phase_step + fixed(track.rest)
            axes[track.axis] = row * track.stride + phase + start
        view = source.with_axes(sizes, axes).where("terms", term, source.sizes["k"])
        return Feed(view, stage_tile(sizes, view.type, "k"), lanes_along=_ROW)

    def windows(self, staged: View, taps: Tile) -> View:
        """The staged patch as a view over the box, the taps and `k`."""
        shifts, phases = {}, {}
        for dim, track in self.tracks.items():
            shifts[dim] = track.offset // track.stride - self._first_row(dim)
            shifts[dim] += index_of(dim) * (dim in self.box)
            phases[_phase(dim)] = track.offset // track.phase_step % track.phases
        row = self._row_of(shifts) + index_of(FLAT) * self.is_flat
        sizes = self.box | taps | staged.sizes.only("k")
        return staged.compose(sizes, **Coord(phases).only(self.phases), **{_ROW: row})
