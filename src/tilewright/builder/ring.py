"""Rings: staging slots that a kernel's producers fill and its consumers read, with mbarriers
between."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.builder import copy
from tilewright.builder.feed import Slots, offsets_in_slot, plan_copies
from tilewright.builder.kernel import Builder
from tilewright.builder.rewriting import start_rewriting
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr
from tilewright.ir.stmt import (
    Action,
    Arrive,
    ArriveWhenCopied,
    AwaitMbarrier,
    Fence,
    FenceKind,
    InitMbarrier,
    MoveMatrices,
    Queue,
    Send,
    Stmt,
    Wait,
)
from tilewright.ir.types import Space
from tilewright.ir.walk import statements_of
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import SWIZZLE_ROWS, Feed, LinearCopy
from tilewright.plan.request import Refused
from tilewright.plan.tma import TmaPlan
from tilewright.tensor.grid import Grid
from tilewright.tensor.view import SWIZZLE_LINE_BYTES, View

SLOT_ALIGNMENT = SWIZZLE_ROWS * SWIZZLE_LINE_BYTES
_MBARRIER_BYTES = 8
_COPIER_REGISTERS, _PRODUCER_REGISTERS, _FEWEST_REGISTERS = 56, 40, 32
_REGISTERS_BESIDE_SUMS = 48


class _Filled(NamedTuple):
    arrivals: int  # on the slot's `full` mbarrier
    needs_fence: bool  # between the copies and the multiply that reads them
    unrounded: list[View]  # TF32 operands whose copies could not convert them
    has_boxes: bool  # whose next copy could overtake the consumers' own loads


def _through_registers(
    k: Builder, copies: list[LinearCopy], await_room: Callable[[], None]
) -> None:
    """Registers are one more stage: they are filled before the slot is free, and as they empty."""
    unfinished: deque[Callable[[], None]] = deque()
    for plan in copies[: k.copies_in_flight]:
        unfinished.append(copy.start_copy(k, plan, TRUE))
    await_room()
    for plan in copies[k.copies_in_flight :]:
        unfinished.popleft()()
        unfinished.append(copy.start_copy(k, plan, TRUE))
    for finish in unfinished:
        finish()


def _copiers(k: Builder) -> tuple[Expr, Grid]:
    """This producer's number, and the grid of those that do more than issue boxes."""
    producer = k.subgroup % k.producers
    copier = values.maximum(producer - k.tma_producers, 0)
    return producer, Grid.of([k.producers - k.tma_producers], [copier])


def _hand_over(k: Builder, full: Expr) -> None:
    """What a producer's lanes have stored."""
    k.emit(Fence(FenceKind.PROXY))
    k.barrier(1)
    k.emit(Arrive(full))


def _fill(
    k: Builder,
    feeds: Sequence[Feed],
    staged: list[View],
    full: Expr,
    await_room: Callable[[], None] = lambda: None,
) -> _Filled:
    """The producers' copies."""
    assert k.roles is not None
    producer, grid = _copiers(k)
    ((copiers, copier),) = ((x.extent, x.index) for x in grid.axes)
    plans = plan_copies(k, feeds, staged, grid)
    boxes = [(plan, to) for plan, to in plans if isinstance(plan, TmaPlan)]
    linear = [plan for plan, _ in plans if isinstance(plan, LinearCopy)]
    asynchronous = [plan for plan in linear if plan.asynchronous]
    if linear:
        k.roles = replace(k.roles, active_producers=k.producers)

    def start_asynchronous() -> None:
        await_room()
        if boxes:
            with k.guarded(arith.equal(copier, 0) if linear else TRUE):
                k.emit(Arrive(full, sum(plan.total_bytes for plan, _ in boxes)))
                for plan, to in boxes:
                    copy.copy_by_tma(k, plan, to, full)
        for each in asynchronous:
            copy.start_copy(k, each, TRUE)

    arrivals = int(bool(boxes))
    with k.guarded(producer >= k.tma_producers if linear else arith.equal(producer, 0)):
        _through_registers(k, [p for p in linear if not p.asynchronous], start_asynchronous)
        if asynchronous:  # measured, and not promised: they land even if this producer has ended
            k.emit(ArriveWhenCopied(full))
            arrivals += copiers * k.caps.lanes
        if len(asynchronous) < len(linear):
            _hand_over(k, full)
            arrivals += copiers
    unrounded = [
        to
        for plan, to in plans
        if isinstance(plan, LinearCopy)
        if plan.asynchronous and plan.in_global.request.rounds_to_tf32
    ]
    return _Filled(arrivals, bool(asynchronous), unrounded, bool(boxes))


def _fill_and_rewrite(
    k: Builder,
    feed: Feed,
    staged: View,
    landed: tuple[Expr, Expr],
    full: Expr,
    await_room: Callable[[], None],
) -> _Filled:
    """A box completes on the mbarrier `landed`, which is given with its parity. Its producer goes
    on to the next, while the others apply the feed's function. Only then is the slot `full`."""
    assert k.roles is not None
    k.roles, (producer, grid) = replace(k.roles, active_producers=k.producers), _copiers(k)
    ((plan, _),) = plan_copies(k, [feed], [staged], grid)
    if not isinstance(plan, TmaPlan):
        raise Refused("rewriting", f"a box of {feed.view.name}")
    with k.when(arith.equal(producer, k.tma_producers - 1)):
        await_room()
        k.emit(Arrive(landed[0], plan.total_bytes))
        copy.copy_by_tma(k, plan, staged, landed[0])
    with k.guarded(producer >= k.tma_producers):
        rewrite = start_rewriting(k, feed, staged, grid)
        k.emit(AwaitMbarrier(*landed))
        rewrite()
        _hand_over(k, full)
    return _Filled(grid.size, False, [], True)


def _mbarriers(k: Builder, count: int) -> Expr:
    return k.staging("mbarriers", count * _MBARRIER_BYTES, _MBARRIER_BYTES)


def _initialise(k: Builder, mbarriers: Expr, count: int, arrivals: int) -> None:
    with k.writing_to(k.prologue), k.when(arith.equal(k.subgroup, 0)):
        for slot in range(count):
            k.emit(InitMbarrier(mbarriers + slot * _MBARRIER_BYTES, arrivals))


def _await_filled(k: Builder, full: Expr, parity: Expr, filled: _Filled) -> None:
    """Consumers round what `cp.async` brought while their last multiply runs. Passing it through
    the
    producers' registers would leave only one step in flight, which took up to twice as long."""
    k.emit(AwaitMbarrier(full, parity))
    for staged in filled.unrounded:
        copy.round_in_place(k, staged)
    if filled.needs_fence:
        k.emit(Fence(FenceKind.PROXY))
    if filled.unrounded:
        k.barrier()


def _lanes_read_staging(step: Sequence[Stmt]) -> bool:
    return any(
        s.action is Action.LOAD and s.pointer.type.space is Space.STAGING
        for s in statements_of(tuple(step))
        if isinstance(s, Send | MoveMatrices)
    )


def resident(k: Builder, feeds: Sequence[Feed]) -> list[View]:
    """Tiles that the producers stage once, for the rest of the kernel."""
    staged, full = Slots(k, feeds, 1).views(feeds, 0), _mbarriers(k, 1)
    with k.as_producer():
        filled = _fill(k, feeds, staged, full)
    _initialise(k, full, 1, filled.arrivals)
    _await_filled(k, full, arith.as_index(0), filled)
    return staged


def settle(k: Builder) -> None:
    """Waits for the multiplies in flight, and hands back the slots that they read."""
    if k.in_flight:
        k.emit(Wait(Queue.MULTIPLY, 0, tuple(k.in_flight)))
        k.in_flight.clear()
        for release in k.releases:
            release()


class Ring:
    """A circular buffer of staging slots between a kernel's producers and its consumers.

    Each slot has a full and an empty mbarrier. Their phase carries over from one tile to the next,
    so a persistent kernel loads that while it stores this one. The first feeds fix the slots' size.
    """

    def __init__(self, k: Builder, depth: int) -> None:
        self._k, self._depth = k, depth
        self._full, self._empty = _mbarriers(k, depth), _mbarriers(k, depth)
        with k.writing_to(k.prologue):
            self._slot, self._parity = (
                k.mutable("slot", 0, 0, depth - 1),
                k.mutable("phase", 0, 0, 1),
            )
            self._held = k.mutable("held", -1, -1, depth - 1)
        self._slots: Slots | None = None
        self._filled, self._step_start = _Filled(0, False, [], False), 0

    def can_also_take(self, feeds: Sequence[Feed]) -> bool:
        """An mbarrier counts the same arrivals every time, so only boxes can share a ring."""
        if self._slots is None or self._filled.arrivals != 1:
            return False
        pairs = zip(feeds, self._slots.views(feeds, 0), strict=True)
        return offsets_in_slot(feeds)[-1] <= self._slots.slot_bytes and all(
            copy.goes_by_tma(self._k, Action.LOAD, feed.view, to, feed.loose) for feed, to in pairs
        )

    def take(self, feeds: Sequence[Feed]) -> list[View]:
        """The producers fill the next slot, and the consumers wait for it. `advance` must
        follow."""
        k, is_first = self._k, self._slots is None
        self._slots = self._slots or Slots(k, feeds, self._depth, SLOT_ALIGNMENT)
        staged, own = self._slots.views(feeds, self._slot), self._slot * _MBARRIER_BYTES
        full = self._full + own
        await_room = partial(k.emit, AwaitMbarrier(self._empty + own, 1 - self._parity))
        with k.as_producer():
            if feeds[0].rewrite:
                (feed,), landed = feeds, _mbarriers(k, self._depth)
                _initialise(k, landed, self._depth, 1)
                at = landed + own, self._parity
                self._filled = _fill_and_rewrite(k, feed, staged[0], at, full, await_room)
            else:
                self._filled = _fill(k, feeds, staged, full, await_room)
        if is_first:
            _initialise(k, self._full, self._depth, self._filled.arrivals)
            _initialise(k, self._empty, self._depth, k.consumers)
        self._step_start = len(k.body)
        _await_filled(k, full, self._parity, self._filled)
        return staged

    def advance(self) -> None:
        """A slot that multiplies are still reading is held until `release`."""
        k, slot = self._k, self._slot
        if self._filled.has_boxes and _lanes_read_staging(k.body[self._step_start :]):
            k.emit(Fence(FenceKind.PROXY))  # or the slot's next box could overtake those reads
        if k.in_flight:
            k.assign(self._held, slot)
        else:
            k.barrier(1)
            k.emit(Arrive(self._empty + slot * _MBARRIER_BYTES))
        wraps = arith.equal(slot, self._depth - 1)
        k.assign(self._parity, values.select(wraps, 1 - self._parity, self._parity))
        k.assign(slot, values.select(wraps, 0, slot + 1))

    def release(self) -> None:
        with self._k.when(self._held >= 0):
            self._k.emit(Arrive(self._empty + self._held * _MBARRIER_BYTES))
        self._k.assign(self._held, -1)


def even_registers(caps: Capabilities, subgroups: int) -> int:
    """For each lane, if a processor has so many subgroups."""
    return min(caps.processor_registers // subgroups, caps.registers) // 8 * 8


def _most_beside(
    caps: Capabilities, consumers: int, producers: int, resident: int, kept: int
) -> int:
    even = even_registers(caps, (consumers + producers) * resident)
    spare = max(0, even - kept) * producers // consumers * caps.register_budgets
    return min(even + spare, caps.registers) // 8 * 8


def most_consumer_registers(
    caps: Capabilities, consumers: int, producers: int, producers_copy: bool, resident: int = 1
) -> int:
    """For each lane, if the producers keep as few as they can."""
    kept = _COPIER_REGISTERS if producers_copy else _FEWEST_REGISTERS
    return _most_beside(caps, consumers, producers, resident, kept)


def most_sum_slots(
    caps: Capabilities, consumers: int, producers: int, producers_copy: bool, resident: int
) -> int:
    most = most_consumer_registers(caps, consumers, producers, producers_copy, resident)
    return most - _REGISTERS_BESIDE_SUMS


def register_budgets(
    caps: Capabilities,
    sum_slots: int,
    consumers: int,
    producers: int,
    producers_copy: bool,
    resident: int = 1,
) -> tuple[int, int]:
    """For each lane of a producer and of a consumer. Producers that only issue boxes need very
    few."""
    even = even_registers(caps, (consumers + producers) * resident)
    needed = arith.round_up(sum_slots + _REGISTERS_BESIDE_SUMS, 8)
    if needed <= even or not caps.register_budgets:
        return even, even
    total = even * (consumers + producers)
    if producers_copy:
        return (total - needed * consumers) // producers // 8 * 8, needed
    most = partial(_most_beside, caps, consumers, producers, resident)
    is_short = most(_PRODUCER_REGISTERS) < min(needed, most(_FEWEST_REGISTERS))
    least = _FEWEST_REGISTERS if is_short else _PRODUCER_REGISTERS
    return least, most(least)


def share_registers(k: Builder, sum_slots: int) -> None:
    """Producers hand registers to consumers that are short of them."""
    if k.roles is not None:
        copy = k.roles.active_producers > 1
        producer, consumer = register_budgets(
            k.caps, sum_slots, k.consumers, k.producers, copy, k.resident_groups
        )
        if (_PRODUCER_REGISTERS if copy else _FEWEST_REGISTERS) <= producer < consumer:
            k.roles = replace(k.roles, producer_registers=producer, consumer_registers=consumer)
