"""Copies between global and staging memory."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from tilewright.builder.access import Loading, load, request, store, store_planned
from tilewright.builder.fragment import convert, pieces, rounded_to_tf32
from tilewright.builder.kernel import Builder
from tilewright.ir.expr import Expr
from tilewright.ir.stmt import Action, CopyAsync, TmaCopy
from tilewright.plan.copy import LinearCopy, plan_copy
from tilewright.plan.request import Refused
from tilewright.plan.tma import TmaPlan, plan_tma
from tilewright.plan.transposing import plan_transposing
from tilewright.tensor.algebra import largest_inner_tile
from tilewright.tensor.grid import Grid, best_split
from tilewright.tensor.view import View

_ROUNDED_SLOTS = 16


def plan(
    k: Builder,
    action: Action,
    view: View,
    staged: View,
    grid: Grid,
    loose: Collection[str] = (),
    rounds_to_tf32: bool = False,
) -> TmaPlan | LinearCopy:
    asked = replace(request(k, action, view), loose=frozenset(loose), rounds_to_tf32=rounds_to_tf32)
    caps = k.caps if k.loads_by_tma or action is Action.STORE else replace(k.caps, tma=None)
    chosen = plan_copy(asked, staged, grid, caps)
    k.requirements |= chosen.requirements
    k.note(chosen, *(f"  {view.name}: {refusal}" for refusal in chosen.refusals))
    return chosen


def plan_transposed(
    k: Builder, view: View, staged: View, grid: Grid, along: str, rounds_to_tf32: bool
) -> list[LinearCopy]:
    asked = replace(request(k, Action.LOAD, view), rounds_to_tf32=rounds_to_tf32)
    rounds = plan_transposing(asked, staged, along, grid, k.caps)
    for each in rounds:
        k.requirements |= each.requirements
    k.note(f"{rounds[0]}, transposed, in {len(rounds)} rounds")
    return rounds


def goes_by_tma(
    k: Builder, action: Action, view: View, staged: View, loose: Collection[str] = ()
) -> bool:
    if k.caps.tma is not None:
        with suppress(Refused):
            asked = replace(request(k, action, view), loose=frozenset(loose))
            return bool(plan_tma(asked, staged, k.caps.tma))
    return False


def copy_by_tma(k: Builder, boxes: TmaPlan, staged: View, mbarrier: Expr | None = None) -> None:
    """To be run by one subgroup."""
    name = k.tensor_map(boxes.request.view.name, boxes.tensor_map)
    for box in boxes.messages:
        where = staged.pointer + box.staging_offset_bytes
        k.emit(TmaCopy(boxes.request.action, name, box.coordinates, where, mbarrier, box.shifts))


def start_copy(k: Builder, copy: LinearCopy, when: Expr) -> Callable[[], None]:
    """Issues a copy's reads, and returns what emits its writes: other work can go in between."""
    loads = copy.in_global.request.action is Action.LOAD
    source, target = (copy.in_global, copy.in_staging)[:: 1 if loads else -1]
    if copy.asynchronous:
        with k.guarded(when & copy.guard):
            for read, write in zip(source.messages, target.messages, strict=True):
                where = target.request.view.pointer + write.offset_bytes
                origin = (source.request.view.pointer, read.offset_bytes)
                k.emit(CopyAsync(where, *origin, source.lane_bytes, read.mask, write.mask))
        return lambda: None
    with k.unnoted():
        loading = Loading(k, source)
    with k.guarded(when & copy.guard):
        fragment = loading.whole()

    def finish() -> None:
        with k.guarded(when & copy.guard), k.unnoted():
            converted = convert(k, fragment, target.request.view.type)
            if source.request.rounds_to_tf32:
                converted = rounded_to_tf32(k, converted)
            store_planned(k, target, converted)

    return finish


def round_in_place(k: Builder, staged: View) -> None:
    """The consumers round a staged tile to TF32, each its own share, a few registers at a time."""
    order = staged.indexing.layout
    split = best_split(order, Grid.of([k.consumers], [k.consumer]))
    share = order.partition(split.region.tile)[0]
    piece = largest_inner_tile(share, _ROUNDED_SLOTS * k.caps.lanes)
    k.note(f"round {staged.name} to TF32 where it lies")
    with k.guarded(split.grid.is_member), k.unnoted():
        for region in pieces(split.region.tile, piece):
            part = staged.sub(split.region).sub(region)
            store(k, part, rounded_to_tf32(k, load(k, part)))
