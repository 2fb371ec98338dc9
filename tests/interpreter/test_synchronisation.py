"""Races, deadlocks and mbarriers. A broken program must fail in every order of its subgroups."""

import numpy as np
import pytest

from tests.interpreter.machines import (
    XE,
    Machine,
    X,
    Y,
    aligned,
    index,
    load,
    rejected,
    staged,
    store,
    zeroed,
)
from tilewright.ir import stmt as s
from tilewright.ir.expr import variable
from tilewright.ir.types import F32

BUFFER, MBARRIERS = staged("buffer", 256), staged("mbarriers", 16, 8)
FULL, EMPTY = MBARRIERS, MBARRIERS + 8
BOTH, LANES = s.Barrier(index(0), 2), s.Barrier(index(0), 1)
COMMIT = s.Commit(s.Queue.COPY)


@pytest.fixture(params=range(4))
def pair(request):
    return Machine(subgroups=2, seed=request.param)


def without(name, **statements):
    return tuple(stmt for key, stmt in statements.items() if key != name)


def numbers(count):
    return aligned(np.arange(count), np.float32)


def exchange(machine, omit=None):
    """Each subgroup gets the other's values, and then reuses the buffer."""
    x, out = machine.registers(F32), numbers(64)
    mine, theirs = (128 * n + 4 * machine.lane for n in (machine.subgroup, 1 - machine.subgroup))
    body = without(
        omit,
        fetch=load(x, X, mine),
        write=store(x, BUFFER, mine),
        written=BOTH,
        read=load(x, BUFFER, theirs),
        was_read=BOTH,
        reuse=store(x, BUFFER, mine),
        put=store(x, X, mine),
    )
    machine.run(body, out)
    return out


def test_barriers_order_an_exchange(pair):
    np.testing.assert_array_equal(exchange(pair), np.roll(np.arange(64), 32))


@pytest.mark.parametrize(
    ("omit", "cause"), [("write", "never written"), ("written", "race"), ("was_read", "race")]
)
def test_a_broken_exchange_is_rejected(pair, omit, cause):
    with rejected(cause):
        exchange(pair, omit)


def test_two_subgroups_may_not_write_one_byte(pair):
    x = pair.registers(F32)
    with rejected("race: writes byte 0 of buffer, but a write by subgroup"):
        pair.run([*zeroed(x), store(x, BUFFER, 4 * pair.lane)])


def test_lanes_need_a_barrier_to_see_each_others_writes():
    machine = Machine()
    x, lane = machine.registers(F32), machine.lane
    write, read = [*zeroed(x), store(x, BUFFER, 4 * lane)], load(x, BUFFER, 4 * (31 - lane))
    machine.run([*write, load(x, BUFFER, 4 * lane), LANES, read])
    with rejected("no barrier since another lane wrote it"):
        machine.run([*write, read])


def test_buffers_share_memory_by_their_offsets(pair):
    x, other, at = pair.registers(F32), staged("other", 256), 4 * pair.lane
    first = s.If(pair.subgroup < 1, (store(x, BUFFER, at),), (store(x, other, at),))
    pair.run([*zeroed(x), first])
    shared = {BUFFER.buffer: 0, other.buffer: 0}
    with rejected("race"):
        pair.run([*zeroed(x), first], staging_offsets=shared)
    only_one = s.If(pair.subgroup < 1, first.body)
    with rejected("byte 0 of other, which was never written"):
        pair.run([*zeroed(x), only_one, BOTH, load(x, other, at)], staging_offsets=shared)


def test_an_access_may_not_stray_into_the_next_buffer():
    machine, other = Machine(), staged("other", 256, 16)
    x, pointer = machine.registers(F32), variable("p", BUFFER.type)
    body = [*zeroed(x), store(x, other), s.Let(pointer, BUFFER + 256), store(x, pointer)]
    with rejected("out of bounds: byte 256 of buffer"):
        machine.run(body, staging_offsets={BUFFER.buffer: 0, other.buffer: 256})


def test_a_deadlock_says_who_waits_on_what(pair):
    with rejected(r"deadlock: subgroups \[1\] wait at `Barrier.*` on barrier 0, which has 1 of 2"):
        pair.run([s.If(pair.subgroup > 0, (BOTH,))])


def test_subgroups_must_agree_on_a_barrier(pair):
    with rejected("disagrees on the count"):
        pair.run([s.If(pair.subgroup > 0, (BOTH,), (s.Barrier(index(0), 3),))])


class TestCopies:
    def run(self, omit=None, pending=1, size=4, skew=0):
        machine = Machine()
        x, at, out = machine.registers(F32), 4 * machine.lane, numbers(32)
        body = without(
            omit,
            first=s.CopyAsync(BUFFER + at, X, at + skew, size, machine.lane < 30),
            commit=COMMIT,
            second=s.CopyAsync(BUFFER + 128 + at, X, at % 64, 4),
            commit_again=COMMIT,
            wait=s.Wait(s.Queue.COPY, pending),
            read=load(x, BUFFER, at),
            put=store(x, Y, at),
        )
        machine.run(body, numbers(30), out)
        return out

    def test_a_wait_lands_the_oldest_groups(self):
        assert self.run().tolist() == [*range(30), 0, 0]

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"omit": "wait"}, "an asynchronous copy by subgroup 0"),
            ({"omit": "commit"}, "an asynchronous copy by subgroup 0"),
            ({"pending": 2}, "an asynchronous copy by subgroup 0"),
            ({"skew": 2}, "source is misaligned"),
            ({"skew": 4}, "out of bounds"),
            ({"size": 2}, "does not support an asynchronous copy of 2 bytes"),
        ],
    )
    def test_a_broken_copy_is_rejected(self, changes, cause):
        with rejected(cause):
            self.run(**changes)


def ring(machine, asynchronous, omit=None):
    """Subgroup 0 hands three rows to subgroup 1 through one slot."""
    x, at, i = machine.registers(F32), 4 * machine.lane, variable("i", low=0, high=2)
    if asynchronous:
        fill = {"copy": s.CopyAsync(BUFFER + at, X, 128 * i + at, 4)}
        fill["commit"] = s.ArriveWhenCopied(FULL)
    else:
        fill = {"fetch": load(x, X, 128 * i + at), "write": store(x, BUFFER, at)}
        fill |= {"publish": LANES, "commit": s.Arrive(FULL)}
    producer = without(omit, acquire=s.AwaitMbarrier(EMPTY, (i + 1) % 2), **fill)
    consumer = without(
        omit,
        wait=s.AwaitMbarrier(FULL, i % 2),
        read=load(x, BUFFER, at),
        release=s.Arrive(EMPTY),
        put=store(x, Y, 128 * i + at),
    )
    set_up = s.InitMbarrier(FULL, 32 if asynchronous else 1), s.InitMbarrier(EMPTY, 1)
    body = without(
        omit,
        set_up=s.If(machine.subgroup < 1, set_up),
        start=BOTH,
        loop=s.For(i, *map(index, (0, 3, 1)), (s.If(machine.subgroup < 1, producer, consumer),)),
    )
    out = numbers(96) * 0
    machine.run(body, numbers(96), out)
    return out


@pytest.mark.parametrize("asynchronous", [False, True])
class TestRing:
    def test_mbarriers_order_it(self, pair, asynchronous):
        assert ring(pair, asynchronous).tolist() == list(range(96))

    @pytest.mark.parametrize(
        ("omit", "cause"),
        [
            ("acquire", "race|deadlock"),
            ("wait", "race"),
            ("release", "deadlock.*lacks 1 arrivals"),
            ("commit", "deadlock"),
            ("set_up", "not known to have been set up"),
            ("start", "not known to have been set up"),
        ],
    )
    def test_every_step_is_needed(self, pair, asynchronous, omit, cause):
        with rejected(cause):
            ring(pair, asynchronous, omit)


def test_an_arrival_publishes_writes_only_after_a_barrier_of_the_lanes(pair):
    with rejected("race: reads byte 0 of buffer"):
        ring(pair, False, "publish")


def test_an_mbarrier_may_not_be_overwritten():
    machine = Machine()
    x = machine.registers(F32, uniform=True)
    with rejected("the mbarrier was overwritten"):
        machine.run([s.InitMbarrier(FULL, 1), *zeroed(x), store(x, FULL), s.Arrive(FULL)])


def test_a_phase_takes_only_its_count_of_arrivals():
    with rejected("has all its arrivals"):
        Machine().run([s.InitMbarrier(FULL, 1), s.ArriveWhenCopied(FULL)])


def test_the_table_must_support_mbarriers():
    with rejected("xe does not support mbarriers"):
        Machine(XE).run([s.InitMbarrier(FULL, 1)])
