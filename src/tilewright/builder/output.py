"""Storing a warpgroup's tile piece by piece, through staging memory where that widens the
writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.builder import copy
from tilewright.builder.access import request, store
from tilewright.builder.fragment import Fragment, convert, pieces
from tilewright.builder.kernel import Builder
from tilewright.builder.ring import SLOT_ALIGNMENT
from tilewright.ir import arith
from tilewright.ir.expr import TRUE, variable
from tilewright.ir.stmt import Action, Commit, Fence, FenceKind, Queue, Wait
from tilewright.ir.types import Space, Type, pointer_type
from tilewright.plan.access import plan_access
from tilewright.plan.copy import contiguous_dim, stage_tile
from tilewright.plan.tma import TmaPlan
from tilewright.tensor.fragment import SLOT, SUBGROUP, FragmentLayout
from tilewright.tensor.grid import Grid
from tilewright.tensor.tile import Region, Tile
from tilewright.tensor.view import SWIZZLE_LINE_BYTES, SWIZZLE_PIECE_BYTES, View

_PIECE_SIDE = 64
_ANYWHERE = variable("staged", pointer_type(Space.STAGING), multiple=SLOT_ALIGNMENT)


@dataclass(frozen=True)
class OutputStaging:
    """Each warpgroup has `buffers` buffers of one `piece`, and uses them in turn."""

    piece: Tile
    buffers: int
    least_direct_bytes: int = SWIZZLE_PIECE_BYTES  # a lane that stores so many needs no staging
    pads_rows: bool = False  # that end the view, to a swizzle's width, so that one box takes them


def choose_piece(layout: FragmentLayout, type_: Type) -> Tile:
    """Up to 64 a side, or less for wide types, and never less than the lanes cover."""
    piece = {}
    for dim, extent in layout.tile.items():
        top = layout.digits_of(dim)[-1]
        least = int(extent) // (top.size if top.level is SLOT else 1)
        most = min(_PIECE_SIDE, SWIZZLE_LINE_BYTES // type_.bytes, int(extent))
        piece[dim] = max(least, most // least * least)
    return Tile(piece)


def is_large(operand: View, result: View) -> bool:
    """Whether an epilogue's operand is like a residual, and not like a bias."""
    return operand.touched_bytes * 8 > result.touched_bytes


def _worth_staging(k: Builder, view: View, layout: FragmentLayout, least_bytes: int) -> bool:
    if not k.caps.async_copy_bytes or contiguous_dim(view) is None:
        return False
    direct = plan_access(request(k, Action.STORE, view, layout), k.caps)
    return direct.lane_bytes < least_bytes


def _padded(view: View, region: Region, row_dim: str) -> View:
    width, size = region.tile.extent(row_dim), view.sizes[row_dim]
    is_last = (
        isinstance(size, int)
        and view.origin[row_dim] == 0
        and region.origin[row_dim] + width >= size
    )
    wider = region.tile | {row_dim: 1 << (width - 1).bit_length()}
    return view.sub(Region(wider, region.origin) if is_last else region)


def store_in_pieces(
    k: Builder,
    view: View,
    layout: FragmentLayout,
    produce: Callable[[Region], Fragment],
    staging: OutputStaging,
) -> None:
    """Stores the fragments that `produce` makes for the pieces of a warpgroup's tile."""
    regions = pieces(layout.tile, staging.piece)
    if not _worth_staging(
        k, view.sub(regions[0]), layout.inner(staging.piece), staging.least_direct_bytes
    ):
        for region in regions:
            store(k, view.sub(region), produce(region))
        return
    size, row_dim = layout.count(SUBGROUP), contiguous_dim(view) or ""
    parts = [view.sub(region) for region in regions]
    if staging.pads_rows:
        padded = _padded(view, regions[-1], row_dim)
        staged = stage_tile(padded.extents, view.type, row_dim).at("output", _ANYWHERE)
        if copy.goes_by_tma(k, Action.STORE, padded, staged):  # lanes would read the padding
            parts = [_padded(view, region, row_dim) for region in regions]
    tiles = [stage_tile(part.extents, view.type, row_dim) for part in parts]
    alignment = max(tile.alignment for tile in tiles)
    piece_bytes = arith.round_up(tiles[0].size_bytes, alignment)
    buffers = min(staging.buffers, len(regions))
    # Stores of as many like pieces can share, since to the waits below they are as further tiles.
    size_bytes = piece_bytes * buffers * (k.consumers // size)
    memory = k.shared_staging("output", size_bytes, alignment, (size, buffers, len(regions)))
    member, boxed = k.consumer % size, False
    for number, (region, part, tile) in enumerate(zip(regions, parts, tiles, strict=True)):
        buffer = k.consumer // size * buffers + number % buffers
        staged = tile.at("output", memory + buffer * piece_bytes)
        plan = copy.plan(k, Action.STORE, part, staged, Grid.of([size], [member]))
        fragment = convert(k, produce(region), view.type)
        boxed |= isinstance(plan, TmaPlan)
        if k.caps.tma is not None:
            # The stores since this buffer's last one, perhaps in the previous tile, may go on.
            since = (
                buffers - 1 if number >= buffers else (len(regions) - 1 - number) % buffers + number
            )
            k.emit(Wait(Queue.TMA_STORE, since))
        k.barrier(size)
        store(
            k,
            staged
            if part.extents == view.sub(region).extents
            else staged.tile(fragment.layout.tile),
            fragment,
        )
        if isinstance(plan, TmaPlan):
            k.emit(Fence(FenceKind.PROXY))
        k.barrier(size)
        if isinstance(plan, TmaPlan):
            with k.guarded(arith.equal(member, 0)):
                copy.copy_by_tma(k, plan, staged)
        else:
            copy.start_copy(k, plan, TRUE)()
        if k.caps.tma is not None:
            k.emit(Commit(Queue.TMA_STORE))
    if boxed:
        k.ending.append(Wait(Queue.TMA_STORE, 0))
