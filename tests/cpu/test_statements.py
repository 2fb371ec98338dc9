"""Loops and branches, and the values that registers carry through them."""

import numpy as np
import pytest

from tests.cpu.kernels import GROUP, OUT, A, B, addresses, load, store
from tilewright.errors import KernelError
from tilewright.ir import values
from tilewright.ir.arith import as_index, equal
from tilewright.ir.expr import ZERO, Buffer, variable
from tilewright.ir.kernel import Program, Workspace
from tilewright.ir.stmt import Alloc, Commit, For, If, Let, Queue, Set, While
from tilewright.ir.types import F32, INDEX, S64, Space, pointer_type

ONE = as_index(1)


def stored(machine, body, value, groups):
    body = [*body, *machine.emit(values.cast(value, S64), GROUP * machine.lanes * 8)]
    out = np.zeros((groups, machine.lanes), np.int64)
    return machine.run(body, out, out, out, groups)


def test_nested_loops_may_be_empty_and_read_their_bounds_once(machine):
    total, stop = machine.registers("total", INDEX), Buffer("stop", INDEX, 1)
    (t,), (s,) = total.slots, stop.slots
    i, j = variable("i", low=0), variable("j", low=0)
    inner = For(j, ZERO, i, ONE, (Set(t, t + j * machine.lane + 1),))
    outer = For(i, as_index(2), s, as_index(3), (inner, Set(s, ZERO)))
    body = [Alloc(total), Alloc(stop), Set(t, as_index(5)), Set(s, GROUP), outer]
    expected = [
        [5 + sum(j * n + 1 for i in range(2, g, 3) for j in range(i)) for n in range(machine.lanes)]
        for g in range(12)
    ]
    assert stored(machine, body, t, 12).tolist() == expected


def test_while_and_if_count_collatz_steps(machine):
    state = Buffer("state", INDEX, 2, low=0)
    n, steps = state.slots
    halve = If(equal(n % 2, 0), (Set(n, n // 2),), (Set(n, 3 * n + 1),))
    loop = While(n > 1, (halve, Set(steps, steps + 1)))
    body = [Alloc(state), Set(n, GROUP + 1), Set(steps, ZERO), loop]
    assert stored(machine, body, steps, 9)[:, 0].tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19]


def test_a_loop_swaps_registers_and_keeps_one_first_written_inside(machine):
    pair = machine.registers("pair", INDEX, 3)
    x, y, marked = pair.slots
    i, old = variable("i", low=0), variable("old", x.type)
    round_ = (Let(old, x), Set(x, y), Set(y, old + y), If(equal(i, 4), (Set(marked, x),)))
    loop = For(i, ZERO, as_index(10), ONE, round_)
    body = [Alloc(pair), Set(x, ZERO), Set(y, machine.lane), loop]
    assert stored(machine, body, x * 100 + marked, 1)[0, :3].tolist() == [0, 5505, 11010]


def test_what_one_arm_computed_is_computed_again_after_it(machine):
    total = machine.registers("total", INDEX)
    (t,) = total.slots
    body = [Alloc(total), Set(t, ZERO), If(GROUP < 1, (Set(t, GROUP * 7 + 1),))]
    assert stored(machine, body, t + GROUP * 7, 3)[:, 0].tolist() == [1, 7, 14]


def test_a_kernel_sees_all_that_the_one_before_it_wrote(machine):
    groups, held = 3000, machine.registers("held", F32)
    scratch = variable("scratch", pointer_type(Space.GLOBAL))

    def copy(source, destination, row):
        moves = [load(held.slots, source, row * held.bytes)]
        moves += [store(held.slots, destination, GROUP * held.bytes)]
        return machine.kernel([Alloc(held), *moves], groups, (scratch,))

    kernels = copy(A, scratch, GROUP), copy(scratch, OUT, groups - 1 - GROUP)
    workspace = Workspace(scratch, as_index(groups * held.bytes))
    run = machine.target.load(Program((A, B, OUT), kernels, workspaces=(workspace,)))
    a = np.random.default_rng(0).random((groups, machine.lanes), np.float32)
    out, between = np.zeros_like(a), np.zeros_like(a)
    run(addresses(a, a, out, between))
    np.testing.assert_array_equal(out, a[::-1])


def test_no_groups_write_nothing(machine):
    out = np.zeros(machine.lanes, np.float32)
    assert not machine.run(machine.emit(values.constant(1, F32)), out, out, out, 0).any()


def test_a_statement_for_another_target_is_refused(machine):
    with pytest.raises(KernelError, match="cannot run this Commit"):
        machine.target.source(machine.program([Commit(Queue.COPY)]))
