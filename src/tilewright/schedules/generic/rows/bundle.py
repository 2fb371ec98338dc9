"""The tile program of a `Bundle`: each part has a range of the tiles."""

from __future__ import annotations

from tilewright.ir import arith, values
from tilewright.ir.rewrite import substituter
from tilewright.problems.rows import Bundle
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


def add_bundle(assembly: Assembly, step: Bundle) -> None:
    caps, t, first = assembly.caps, Writer(), 0
    dim = next((dim for part in step.parts for dim in part.sizes), "only")
    tile = Tile({dim: caps.lanes * _RUN})
    for part in step.parts:
        nest = Nest.over(Tile({dim: part.sizes[dim]}), tile)
        length, own = int(nest.counts[dim]), origin_of(_PART) - first
        steps = min(_MOST_STEPS, -(-length // _FEW_TILES))  # to repay the search for its part
        count = -(-length // steps)
        inside = values.minimum(values.maximum(own, 0), count - 1)
        turns = nest.narrowed(dim, inside * steps, values.minimum(steps, length - inside * steps))
        with t.when(arith.within(own, count)), t.loop(turns):
            loaded = substituter({value: t.load(x.view(part.sizes)) for value, x in part.loads})
            for place, term in part.stores:
                t.store(place.view(part.sizes), loaded(term))
        first += count
    home = Distribution(dealt(tile, 1 if caps.linear.block_lane_masks else _RUN, caps.lanes))
    subgroups, tiles = min(caps.subgroups, _SUBGROUPS), Nest.over(Tile({_PART: first}))
    assembly.add(
        t.program("bundle", tiles, subgroups=subgroups, owner=ir.Owner.SUBGROUP, home=home)
    )
