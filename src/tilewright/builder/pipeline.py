"""Pipelines: a loop whose tiles are fetched some steps before they are used.

    with pipeline(k, Tile(k=steps), lambda at: [Feed(a(at)), Feed(b(at))], 4) as (_, tiles):
        multiply(k, plan, sums, *tiles)

The body is traced once, and gets each tile wherever this target keeps it. With loaders, that is a
ring of staging slots guarded by signals. With asynchronous copies alone it is a ring that the
workers fill themselves. Otherwise the tile stays where it is, prefetched if that helps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.builder import copy
from tilewright.builder.access import prefetch
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import Odometer, nest
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Index
from tilewright.ir.stmt import (
    Action,
    Arrive,
    ArriveWhenCopied,
    AwaitSignal,
    Commit,
    Fence,
    FenceKind,
    InitSignal,
    Queue,
    Wait,
)
from tilewright.plan.box import BoxPlan
from tilewright.plan.copy import LinearCopy, StagedTile, contiguous_dim, stage_tile
from tilewright.tensor.grid import Grid, best_split
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

_SIGNAL_BYTES = 8


@dataclass(frozen=True)
class Feed:
    """A tile to fetch, and how to stage it; by default, as it is. See `Request` for `loose`."""

    view: View
    staged: StagedTile | None = None
    loose: frozenset[str] = frozenset()

    @property
    def staging(self) -> StagedTile:
        row_dim = contiguous_dim(self.view) or list(self.view.extents)[-1]
        return self.staged or stage_tile(self.view.extents, self.view.type, row_dim)


Feeds: TypeAlias = Callable[[Coord], Sequence[Feed]]
Step: TypeAlias = tuple[Coord, list[View]]


class _Slots:
    """Staging memory for `depth` steps of each feed."""

    def __init__(self, k: Builder, feeds: Sequence[Feed], depth: int) -> None:
        self._tiles = [(feed.view.name, feed.staging) for feed in feeds]
        self._memory = [
            k.staging(f"{name}_ring", tile.size_bytes * depth, tile.alignment)
            for name, tile in self._tiles
        ]

    def views(self, slot: Index) -> list[View]:
        return [
            tile.at(f"staged_{name}", memory + slot * tile.size_bytes)
            for (name, tile), memory in zip(self._tiles, self._memory, strict=True)
        ]


def _plan_copies(
    k: Builder, feeds: Sequence[Feed], staged: Sequence[View], grid: Grid
) -> list[BoxPlan | LinearCopy]:
    pairs = zip(feeds, staged, strict=True)
    return [copy.plan(k, Action.LOAD, feed.view, to, grid, feed.loose) for feed, to in pairs]


def _fill_slot(
    k: Builder, feeds: Sequence[Feed], staged: list[View], full: Expr
) -> tuple[int, bool]:
    """The loaders' copies. Returns how many arrivals they make, and whether all are boxes."""
    assert k.roles is not None
    loader = k.subgroup % k.loaders
    plans = _plan_copies(k, feeds, staged, Grid.of([k.loaders], [loader]))
    boxes = [(p, to) for p, to in zip(plans, staged, strict=True) if isinstance(p, BoxPlan)]
    linear = [p for p in plans if isinstance(p, LinearCopy)]
    if linear:
        k.roles = replace(k.roles, active_loaders=k.loaders)
    if boxes:
        with k.when(arith.equal(loader, 0)):
            k.emit(Arrive(full, sum(p.total_bytes for p, _ in boxes)))
            for p, to in boxes:
                copy.copy_boxes(k, p, to, full)
    for finish in [copy.start_copy(k, p, TRUE) for p in linear]:
        finish()
    arrivals = int(bool(boxes))
    if any(p.asynchronous for p in linear):
        k.emit(ArriveWhenCopied(full))
        arrivals += k.loaders * k.caps.lanes
    if not all(p.asynchronous for p in linear):
        k.barrier(1)
        k.emit(Arrive(full))
        arrivals += k.loaders
    return arrivals, not linear


def _signals(k: Builder, count: int) -> Expr:
    return k.staging("signals", count * _SIGNAL_BYTES, _SIGNAL_BYTES)


def _initialise(k: Builder, signals: Expr, count: int, arrivals: int) -> None:
    with k.writing_to(k.prologue), k.when(arith.equal(k.subgroup, 0)):
        for slot in range(count):
            k.emit(InitSignal(signals + slot * _SIGNAL_BYTES, arrivals))


def _await_filled(k: Builder, full: Expr, parity: Expr, all_boxes: bool) -> None:
    k.emit(AwaitSignal(full, parity))
    if not all_boxes:
        k.emit(Fence(FenceKind.PROXY))


def resident(k: Builder, feeds: Sequence[Feed]) -> list[View]:
    """Tiles that the loaders stage once, for the rest of the kernel."""
    staged, full = _Slots(k, feeds, 1).views(0), _signals(k, 1)
    with k.as_loader():
        arrivals, all_boxes = _fill_slot(k, feeds, staged, full)
    _initialise(k, full, 1, arrivals)
    _await_filled(k, full, arith.as_index(0), all_boxes)
    return staged


@contextmanager
def _with_loaders(k: Builder, counts: Tile, feeds: Feeds, depth: int) -> Iterator[Step]:
    full, empty = _signals(k, depth), _signals(k, depth)
    # The ring goes on turning from one run of the pipeline to the next.
    with k.writing_to(k.prologue):
        slot, parity = k.mutable("slot", 0, 0, depth - 1), k.mutable("parity", 0, 0, 1)
        held = k.mutable("held", -1, -1, depth - 1)

    def release() -> None:
        with k.when(held >= 0):
            k.emit(Arrive(empty + held * _SIGNAL_BYTES))
        k.assign(held, -1)

    k.releases.append(release)
    with nest(k, counts) as at:
        tiles = feeds(at)
        staged = _Slots(k, tiles, depth).views(slot)
        with k.as_loader():
            k.emit(AwaitSignal(empty + slot * _SIGNAL_BYTES, 1 - parity))
            arrivals, all_boxes = _fill_slot(k, tiles, staged, full + slot * _SIGNAL_BYTES)
        _await_filled(k, full + slot * _SIGNAL_BYTES, parity, all_boxes)
        yield at, staged
        k.assign(held, slot)
        if not k.in_flight:
            k.barrier(1)
            release()
        wraps = arith.equal(slot, depth - 1)
        k.assign(parity, values.select(wraps, 1 - parity, parity))
        k.assign(slot, values.select(wraps, 0, slot + 1))
    _initialise(k, full, depth, arrivals)
    _initialise(k, empty, depth, k.workers)
    if k.releases[0] is release:  # an inner pipeline leaves its last step to the outermost
        settle(k)
        k.releases.clear()


def settle(k: Builder) -> None:
    """Waits for the multiplies in flight, and hands back the slots that they read."""
    if k.in_flight:
        k.emit(Wait(Queue.MULTIPLY, 0, tuple(k.in_flight)))
        k.in_flight.clear()
        for release in k.releases:
            release()


@contextmanager
def _with_own_copies(k: Builder, counts: Tile, feeds: Feeds, depth: int) -> Iterator[Step]:
    ahead, current = Odometer(k, counts), Odometer(k, counts)
    tiles = feeds(ahead.position)
    slots = _Slots(k, tiles, depth)
    with k.loop("step", counts.elements + depth - 1) as step:
        # Once everyone is here, the last step's slot is free and this step's has landed.
        if k.caps.async_copy_bytes:
            k.emit(Wait(Queue.COPY, depth - 2))
        k.barrier()
        grid = Grid.of([k.workers], [k.worker])
        plans = _plan_copies(k, tiles, slots.views(step % depth), grid)
        more = step < counts.elements
        finishes = [copy.start_copy(k, p, more) for p in plans if isinstance(p, LinearCopy)]
        if k.caps.async_copy_bytes:
            k.emit(Commit(Queue.COPY))
        with k.when(step >= depth - 1):
            yield current.position, slots.views((step + 1) % depth)
            current.advance()
        for finish in finishes:
            finish()
        ahead.advance()


@contextmanager
def _with_prefetches(k: Builder, counts: Tile, feeds: Feeds, depth: int) -> Iterator[Step]:
    ahead, current = Odometer(k, counts), Odometer(k, counts)
    with k.loop("step", counts.elements + depth - 1) as step:
        with k.when(step < counts.elements):
            for feed in feeds(ahead.position):
                order = feed.staging.layout.made_dense()
                split = best_split(order, Grid.of([k.workers], [k.worker]))
                with k.guarded(split.grid.is_member):
                    prefetch(k, feed.view.sub(split.region))
            ahead.advance()
        with k.when(step >= depth - 1):
            yield current.position, [feed.view for feed in feeds(current.position)]
            current.advance()


@contextmanager
def _in_place(k: Builder, counts: Tile, feeds: Feeds) -> Iterator[Step]:
    with nest(k, counts) as at:
        yield at, [feed.view for feed in feeds(at)]


def pipeline(
    k: Builder, counts: Tile, feeds: Feeds, depth: int = 2, staged: bool = False
) -> AbstractContextManager[Step]:
    """Loops over `counts`, giving the position and its tiles. `depth` is at least 2.

    `staged` asks for staging memory even where tiles can reach it only through registers.
    """
    if k.loaders:
        return _with_loaders(k, counts, feeds, depth)
    if k.caps.async_copy_bytes or staged:
        return _with_own_copies(k, counts, feeds, depth)
    if k.caps.prefetches:
        return _with_prefetches(k, counts, feeds, depth)
    return _in_place(k, counts, feeds)
