"""The tile program of a `Bundle`: each part has a range of the tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import values
from tilewright.ir.rewrite import substituter
from tilewright.problems.rows import Bundle, Rows
from tilewright.schedules.assembly import Assembly
from tilewright.tensor.tile import Tile
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest, origin_of
from tilewright.tiles.passes.distribute import dealt
from tilewright.tiles.products import Distribution
from tilewright.tiles.writer import Writer

_SUBGROUPS, _RUN = 4, 4
_FEW_TILES, _MOST_STEPS = 512, 8
_PART = "part"


class _Range(NamedTuple):
    """The tiles from `first` to `end` each take so many `steps` of a part's `nest`."""

    part: Rows
    nest: Nest
    steps: int
    first: int
    end: int


def _add_parts(t: Writer, ranges: Sequence[_Range], dim: str) -> None:
    """A tile finds its part by halving, since each test that it jumps to is code not yet cached."""
    if half := len(ranges) // 2:
        is_early = origin_of(_PART) < ranges[half].first
        for condition, own in ((is_early, ranges[:half]), (~is_early, ranges[half:])):
            with t.when(condition):
                _add_parts(t, own, dim)
        return
    ((part, nest, steps, first, end),) = ranges
    start = values.minimum(values.maximum(origin_of(_PART) - first, 0), end - first - 1) * steps
    with t.loop(nest.narrowed(dim, start, values.minimum(steps, nest.counts[dim] - start))):
        loaded = substituter({value: t.load(x.view(part.sizes)) for value, x in part.loads})
        for place, term in part.stores:
            t.store(place.view(part.sizes), loaded(term))


def add_bundle(assembly: Assembly, step: Bundle) -> None:
    caps, t, ranges, end = assembly.caps, Writer(), [], 0
    dim = next((dim for part in step.parts for dim in part.sizes), "only")
    tile = Tile({dim: caps.lanes * _RUN})
    for part in step.parts:
        nest = Nest.over(Tile({dim: part.sizes[dim]}), tile)
        length = int(nest.counts[dim])
        steps = min(_MOST_STEPS, -(-length // _FEW_TILES))  # to repay the search for its part
        ranges.append(_Range(part, nest, steps, end, end := end - (-length // steps)))
    _add_parts(t, ranges, dim)
    home = Distribution(dealt(tile, 1 if caps.linear.block_lane_masks else _RUN, caps.lanes))
    subgroups, tiles = min(caps.subgroups, _SUBGROUPS), Nest.over(Tile({_PART: end}))
    assembly.add(
        t.program("bundle", tiles, subgroups=subgroups, owner=ir.Owner.SUBGROUP, home=home)
    )
