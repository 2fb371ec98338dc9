"""Tilings of a program that has no multiply: each subgroup takes a tile of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tilewright.errors import KernelError
from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import contiguous_dim
from tilewright.problems.operations import Fused
from tilewright.schedules.generic.fused.kernel import Tiling
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.passes.distribute import dealt, run_length

_SUBGROUPS = 4
_ROWS = (2, 1, 4)  # vectors that each lane holds, the usual number first
_CUT_ROWS = 8  # times as many, where each tile leaves a part of a reduction to be added later
_MOST_SLOTS = 256


def covering(size: int, most: int) -> int:
    return min(most, 1 << (size - 1).bit_length())


def lane_tilings(
    step: Fused,
    draft: ir.TileProgram,
    caps: Capabilities,
    whole: Mapping[str, int],
    cut: tuple[str, ...],
) -> Iterator[tuple[Tiling, float]]:
    """Lanes lie along the dimension in which the largest view is contiguous."""
    sizes = Dimensions(draft).sizes
    pins = {dim: covering(n, 2 * n) for dim, n in whole.items()} | dict(step.pins)
    stored, loaded = ir.find(draft.body, ir.Store), ir.find(draft.body, ir.Load)
    sources = (*(x.target for x in stored), *(x.source for x in loaded))
    views = [view for view in sources if isinstance(view, View)]
    main = max(views, key=lambda view: typical(view.sizes.elements))
    first = contiguous_dim(main) or next(reversed(list(main.sizes)), None)
    order = [dim for dim in (first, *reversed(list(draft.tiles.sizes))) if dim and sizes[dim] != 1]
    run = min(run_length(caps, view.type) for view in views)
    for rank, rows in enumerate(_ROWS):
        extents = dict.fromkeys(order, 1) | pins
        for dim in [dim for dim in dict.fromkeys(order) if dim not in pins]:
            most = caps.lanes * run * rows * (_CUT_ROWS if dim in cut else 1)
            room = max(1, most // math.prod(extents.values()))
            extents[dim] = covering(typical(sizes[dim]), 1 << room.bit_length() - 1)
            if dim == first and caps.linear.block_lane_masks:  # a vector lies along one dimension
                extents[dim] = max(extents[dim], caps.lanes)
        tile = Tile(extents)
        if int(tile.elements) > _MOST_SLOTS * caps.lanes:
            raise KernelError(
                f"a tile of {tile} does not fit the registers of {caps.name}, which hold "
                f"{_MOST_SLOTS * caps.lanes} elements: step through it with lang.pipeline"
            )
        subgroups = step.subgroups or min(_SUBGROUPS, caps.subgroups)
        yield Tiling(tile, subgroups, layout=dealt(tile, run, caps.lanes), cut=cut), 1 + rank / 10
