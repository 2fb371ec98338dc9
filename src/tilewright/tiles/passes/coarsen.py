"""Gives each of a CPU's groups a loop over the innermost tiles.

A group finds its tile by a division for each dimension, which takes longer than copying a few
vectors does. In a loop, what depends on the outer dimensions is computed once.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest

_FEWEST_GROUPS = 16  # for each processor, so that their shares are even
_ENOUGH_STEPS = 16


def coarsened(program: ir.TileProgram, caps: Capabilities) -> ir.TileProgram:
    """For one whose tiles are as `Nest.over` makes them. Copies of blocks are long enough."""
    if any(isinstance(x.method, ir.AsCopy) for x in ir.find(program.body, ir.Store)):
        return program
    tiles, inner = program.tiles, list[str]()
    fewest = _FEWEST_GROUPS * caps.rates.processors
    for dim in reversed([*tiles.counts]) if caps.stages_in_cache else ():
        is_long = typical(tiles.counts.only(inner).elements) >= _ENOUGH_STEPS
        if is_long or typical(tiles.counts.without([dim, *inner]).elements) < fewest:
            break
        inner.insert(0, dim)
    if tiles.counts.only(inner).elements == 1:
        return program
    outer, own = (
        Nest.over(x, tiles.extents) for x in (tiles.sizes.without(inner), tiles.sizes.only(inner))
    )
    return replace(program, tiles=outer, body=(ir.Loop(program.body, own),))
