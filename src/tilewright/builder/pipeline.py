"""Pipelines: a loop whose tiles are fetched some steps before they are used.

    with pipeline(k, Tile(k=steps), lambda at: [Feed(a(at)), Feed(b(at))], 4) as (_, tiles):
        multiply(k, plan, sums, *tiles)

The body is traced once, and gets each tile wherever this target keeps it. With producers, that is a
ring of staging slots guarded by mbarriers. With asynchronous copies alone it is a ring that the
consumers fill themselves. Otherwise the tile stays where it is, prefetched if that helps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from tilewright.builder import copy
from tilewright.builder.access import prefetch
from tilewright.builder.feed import Slots, plan_copies
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import Odometer, nest
from tilewright.builder.ring import Ring, settle
from tilewright.ir.expr import TRUE
from tilewright.ir.stmt import Commit, Queue, Wait
from tilewright.plan.copy import Feed, LinearCopy
from tilewright.tensor.grid import Grid, best_split
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

Feeds: TypeAlias = Callable[[Coord], Sequence[Feed]]
Step: TypeAlias = tuple[Coord, list[View]]


@contextmanager
def _with_producers(k: Builder, counts: Tile, feeds: Feeds, depth: int) -> Iterator[Step]:
    ring, is_outermost = Ring(k, depth), not k.releases
    k.rings.append(ring)
    k.releases.append(ring.release)
    with nest(k, counts) as at:
        yield at, ring.take(feeds(at))
        ring.advance()
    if is_outermost:  # an inner pipeline leaves its last step to that one
        settle(k)
        k.releases.clear()


@contextmanager
def _with_own_copies(k: Builder, counts: Tile, feeds: Feeds, depth: int) -> Iterator[Step]:
    ahead, current = Odometer(k, counts), Odometer(k, counts)
    tiles = feeds(ahead.position)
    slots = Slots(k, tiles, depth)
    with k.loop("step", counts.elements + depth - 1) as step:
        # Once everyone is here, the last step's slot is free and this step's has landed.
        if k.caps.async_copy_bytes:
            k.emit(Wait(Queue.COPY, depth - 2))
        k.barrier()
        grid = Grid.of([k.consumers], [k.consumer])
        plans = plan_copies(k, tiles, slots.views(tiles, step % depth), grid)
        more = step < counts.elements
        finishes = [copy.start_copy(k, p, more) for p, _ in plans if isinstance(p, LinearCopy)]
        if k.caps.async_copy_bytes:
            k.emit(Commit(Queue.COPY))
        with k.when(step >= depth - 1):
            yield current.position, slots.views(tiles, (step + 1) % depth)
            current.advance()
        for finish in finishes:
            finish()
        ahead.advance()


@contextmanager
def _without_lookahead(k: Builder, counts: Tile, feeds: Feeds) -> Iterator[Step]:
    with nest(k, counts) as at:
        tiles = feeds(at)
        staged = Slots(k, tiles, 1).views(tiles, 0)
        k.barrier()
        for plan, _ in plan_copies(k, tiles, staged, Grid.of([k.consumers], [k.consumer])):
            if isinstance(plan, LinearCopy):
                copy.start_copy(k, plan, TRUE)()
        k.emit(Commit(Queue.COPY))
        k.emit(Wait(Queue.COPY, 0))
        k.barrier()
        yield at, staged


@contextmanager
def _with_prefetches(k: Builder, counts: Tile, feeds: Feeds, depth: int) -> Iterator[Step]:
    ahead, current = Odometer(k, counts), Odometer(k, counts)
    with k.loop("step", counts.elements + depth - 1) as step:
        with k.when(step < counts.elements):
            for feed in feeds(ahead.position):
                order = feed.staging.layout.made_dense()
                split = best_split(order, Grid.of([k.consumers], [k.consumer]))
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
    """Loops over `counts`, giving the position and its tiles.

    `staged` asks for staging memory even where tiles can reach it only through registers.
    """
    if k.producers:
        return _with_producers(k, counts, feeds, depth)
    if k.caps.async_copy_bytes and depth == 1:
        return _without_lookahead(k, counts, feeds)
    if k.caps.async_copy_bytes or staged:
        return _with_own_copies(k, counts, feeds, depth)
    if k.caps.prefetches:
        return _with_prefetches(k, counts, feeds, depth)
    return _in_place(k, counts, feeds)
