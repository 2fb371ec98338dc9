"""Applying a function to a staged tile where it lies, such as a norm and an activation to a halo.

Each element is computed once, however many taps then read it. Padding stays zero.
"""

from __future__ import annotations

from collections.abc import Callable

from tilewright.builder.access import load, store
from tilewright.builder.fragment import map_elements
from tilewright.builder.kernel import Builder
from tilewright.ir import arith
from tilewright.plan.copy import Feed
from tilewright.tensor.fragment import LANE, SLOT, FragmentLayout
from tilewright.tensor.grid import Grid
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES, View

_ROW = "row"


def start_rewriting(k: Builder, feed: Feed, staged: View, grid: Grid) -> Callable[[], None]:
    """Loads the function's operands, and returns what has the grid's subgroups go through the rows.

    A lane keeps to the same few columns, and so to the same elements of the operands.
    """
    assert feed.rewrite
    (function, operands), source = feed.rewrite, feed.view
    column = feed.staging.layout.blocks[0].dim
    run = SWIZZLE_PIECE_BYTES // staged.type.bytes
    across = staged.sizes.extent(column) // run
    layout = FragmentLayout.of(
        (column, run, SLOT),
        (column, across, LANE),
        (_ROW, k.caps.lanes // across, LANE),
        (_ROW, k.copies_in_flight, SLOT),
    )
    with k.unnoted():
        held = [load(k, x.tile(source.extents, source.origin), layout) for x in operands]
    inside, rows = staged, staged.sizes.without([column])
    for mask in source.masks():
        moving = Coord((dim, index_of(dim)) for dim in staged.sizes)
        inside = inside.where(mask.name, source.at(mask.value, moving), mask.bound)
    step, (subgroups,) = layout.tile.extent(_ROW), grid.axes
    k.note(f"rewrite {source.name} where it is staged, {step} rows at a time")

    def rewrite() -> None:
        count = arith.ceil_div(rows.elements, step)
        with k.loop("rows", count, subgroups.index, subgroups.extent) as turn, k.unnoted():
            whole, masked = (
                x.fuse(_ROW, rows).tile(Tile({_ROW: step}), {_ROW: turn * step})
                for x in (staged, inside)
            )
            store(k, masked, map_elements(k, function, load(k, whole, layout), *held))

    return rewrite
