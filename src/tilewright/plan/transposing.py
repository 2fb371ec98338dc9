"""Transposes a tile on its way to staging memory, in the registers that it passes through.

The lanes lie along the source's neighbours, so that their loads share cache lines. Each lane loads
a word from each of several rows, which leaves it holding whole 16-byte pieces of the staged rows.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir.expr import TRUE
from tilewright.ir.stmt import Action
from tilewright.plan.access import plan_access
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import LinearCopy, contiguous_dim
from tilewright.plan.request import MessageKind, Request
from tilewright.plan.run import prove_run
from tilewright.tensor.fragment import LANE, SLOT, FragmentLayout
from tilewright.tensor.grid import Grid
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

WORD_BYTES = 4
ROUND_LOADS = 32  # of each lane, and as many registers


def _layout(request: Request, row_dim: str, along: str, caps: Capabilities) -> FragmentLayout:
    view = request.view
    first, count = contiguous_dim(view), WORD_BYTES // view.type.bytes
    layout = FragmentLayout()
    if first and first != row_dim and view.extents.extent(first) % max(count, 1) == 0 < count:
        words = prove_run(request, Tile({first: count}), WORD_BYTES, request.prover())
        layout = layout.repeated(first, count if words else 1)
    loads = math.gcd(view.extents.extent(row_dim), ROUND_LOADS)
    return layout.repeated(along, caps.lanes, LANE).repeated(row_dim, loads, SLOT)


def plan_transposing(
    request: Request, staged: View, along: str, grid: Grid, caps: Capabilities
) -> list[LinearCopy]:
    """In each round, each of the grid's subgroups moves one block. The view must be a whole one."""
    view, (axis,) = request.view, grid.axes
    layout = _layout(request, staged.indexing.layout.blocks[0].dim, along, caps)
    # With `along` outermost, the blocks that are left over in the last round are all masked.
    sizes = view.extents.only([along]) | view.extents
    counts = Tile((dim, -(-sizes.extent(dim) // layout.tile.extent(dim))) for dim in sizes)
    rounds = []
    for first in range(0, int(counts.elements), grid.size):
        number = first + axis.index
        inner = counts.without([along])
        place = inner.unravel(number % inner.elements) | {along: number // inner.elements}
        region = Region(layout.tile, Coord((d, x * layout.tile[d]) for d, x in place.items()))
        load = replace(request, view=view.sub(region), layout=layout)
        store = Request(
            Action.STORE,
            staged.sub(region),
            request.lane,
            layout=layout,
            kind=MessageKind.SCATTERED,
        )
        rounds.append(
            LinearCopy(plan_access(load, caps), plan_access(store, caps), TRUE, False, ())
        )
    return rounds
