"""Roles, decided control flow and dead code."""

from dataclasses import replace

import pytest

from tests.passes.kernels import (
    GROUP,
    SOURCE,
    counter,
    kernel_of,
    load,
    loop,
    register,
    store,
)
from tilewright.errors import KernelError
from tilewright.ir import values
from tilewright.ir.expr import FALSE, TRUE, ZERO, Address, Buffer, variable
from tilewright.ir.kernel import Roles
from tilewright.ir.stmt import Alloc, Barrier, CopyAsync, If, Let, Role, Set, SetRegisterBudget
from tilewright.ir.types import F32, INDEX, Space
from tilewright.passes.remove_dead_code import remove_dead_code
from tilewright.passes.simplify import simplify
from tilewright.passes.split_roles import split_roles

K, X = counter("k", 4), register("x")
RING = Buffer("ring", F32, 64, Space.STAGING)


def counting(name):
    slot = register(name, INDEX)
    return slot, (Alloc(slot.buffer), Set(slot, ZERO)), Set(slot, slot + 1)


def test_each_role_keeps_only_the_counters_that_it_needs():
    head, start_head, advance_head = counting("head")
    tail, start_tail, advance_tail = counting("tail")
    copy = CopyAsync(Address(RING), SOURCE, 16 * head, 16)
    work = (load(X, 64 * tail, pointer=Address(RING)), store(X, 64 * K))
    kernel = kernel_of(
        Barrier(ZERO, 8),
        Alloc(RING),
        *start_head,
        *start_tail,
        Alloc(X.buffer),
        loop(K, Role((copy,)), *work, advance_head, advance_tail),
        Barrier(ZERO + 1, 4),
        subgroups=8,
        roles=Roles(producers=4, active_producers=1, producer_registers=40, consumer_registers=232),
    )
    loading = If(kernel.subgroup < 1, (*start_head, loop(K, copy, advance_head)))
    working = (*start_tail, Alloc(X.buffer), loop(K, *work, advance_tail), Barrier(ZERO + 1, 4))
    assert split_roles(kernel).body == (
        Barrier(ZERO, 8),
        Alloc(RING),
        If(
            kernel.subgroup < 4,
            (SetRegisterBudget(40, grows=False), loading),
            (SetRegisterBudget(232, grows=True), *working),
        ),
    )


def test_a_role_in_the_prologue_is_refused():
    kernel = kernel_of(Role((store(X, 0),)), Barrier(ZERO, 2), subgroups=2, roles=Roles(1, 1))
    with pytest.raises(KernelError, match="before a barrier of all subgroups"):
        split_roles(kernel)


def test_decided_loops_and_branches_go():
    kernel = kernel_of(
        loop(K, store(X, 0), stop=0),
        loop(K, If(K < 3, (store(X, 64 * K),), (store(X, 4),)), start=2, stop=3),
        loop(K, If(GROUP < 1, (If(TRUE, (), (store(X, 8),)),))),
    )
    assert simplify(kernel).body == (store(X, 128),)


def test_a_loop_that_may_not_run_stays():
    kernel = kernel_of(loop(K, store(X, 0), stop=GROUP))
    assert simplify(kernel) == kernel


def test_masked_off_messages_leave_only_their_fill():
    fill = values.constant(-1, F32)
    zeroing = CopyAsync(Address(RING), SOURCE, ZERO, 16, FALSE)
    kernel = kernel_of(load(X, 0, FALSE, fill), load(X, 0, FALSE), store(X, 0, FALSE), zeroing)
    assert simplify(kernel).body == (Set(X, fill), Set(X, values.constant(0, F32)), zeroing)


def test_what_nobody_reads_goes():
    _, start, advance = counting("idle")
    used, unused = Buffer("pair", X.type, 2).slots
    live = loop(K, load(used, 64 * K), store(used, 64 * K))
    dead = (advance, Let(variable("spare"), K + 1), load(unused, 0), If(K < 1, (Set(X, used),)))
    kernel = kernel_of(
        *start, Alloc(X.buffer), Alloc(used.buffer), replace(live, body=live.body + dead)
    )
    assert remove_dead_code(kernel).body == (Alloc(used.buffer), live)
