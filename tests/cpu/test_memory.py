"""Messages of every shape of address and mask."""

import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest

from tests.cpu.kernels import GROUP, OUT, A, B, load, move, store
from tilewright.ir import values
from tilewright.ir.arith import as_index
from tilewright.ir.expr import TRUE, ZERO, Address, Buffer, Zeros, variable
from tilewright.ir.stmt import Action, Alloc, Barrier, Let, Send, Set
from tilewright.ir.types import F32, F64, INDEX, S16, S32, Space

GROUPS, ROW = 20, 128

# In elements, of a lane and a group. Each works on expressions and on NumPy's arrays.
PLACES = {
    "block": lambda lane, g: g * ROW,
    "uniform": lambda lane, g: g * ROW + 1,
    "strided": lambda lane, g: g * ROW + lane * 3,
    "sparse": lambda lane, g: g * ROW + lane * 7,
    "computed": lambda lane, g: g * ROW + (lane + g) % 17 * 2,
}
MASKS = [
    lambda lane, g: g >= 0,
    lambda lane, g: g % 3 < 2,
    lambda lane, g: lane < 3,
    lambda lane, g: (lane < 2) & (lane > 0) & (g > 1),
    lambda lane, g: lane < g,
    lambda lane, g: (lane < g) & (g % 3 < 2),
]


def positions(machine, place):
    """Of each group's two elements for each lane."""
    g, j, lane = np.indices((GROUPS, 2, machine.lanes))
    return PLACES[place](lane, g) + (j * machine.lanes + lane if place == "block" else j), lane, g


@pytest.mark.parametrize("type_", [S16, F32, F64], ids=str)
@pytest.mark.parametrize("place", PLACES)
def test_loads(machine, place, type_):
    cases = list(itertools.product(MASKS, (None, -7)))
    held = machine.registers("held", type_, 2)
    offset = PLACES[place](machine.lane, GROUP) * type_.bytes
    body = [Alloc(held)]
    for number, (mask, fill) in enumerate(cases):
        options = {"mask": mask(machine.lane, GROUP), "fill": fill and values.constant(fill, type_)}
        body += [
            load(held.slots, A, offset, is_block=place == "block", **options),
            store(held.slots, OUT, (number * GROUPS + GROUP) * held.bytes),
        ]
    a = np.arange(1, 1 + GROUPS * ROW).astype(type_.numpy_name)
    out = machine.run(body, a, a, np.ones((len(cases), GROUPS, 2, machine.lanes), a.dtype), GROUPS)

    at, lane, g = positions(machine, place)
    expected = [np.where(mask(lane, g), a[at], fill or 0) for mask, fill in cases]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("type_", [S16, F32, F64], ids=str)
@pytest.mark.parametrize("place", PLACES)
def test_stores(machine, place, type_):
    held = machine.registers("held", type_, 2)
    body = [Alloc(held), load(held.slots, A)]
    for number, mask in enumerate(MASKS):
        offset = (number * GROUPS * ROW + PLACES[place](machine.lane, GROUP)) * type_.bytes
        options = {"is_block": place == "block", "mask": mask(machine.lane, GROUP)}
        body.append(store(held.slots, OUT, offset, **options))
    a = np.arange(1, 1 + 2 * machine.lanes).astype(type_.numpy_name).reshape(2, -1)
    out = machine.run(body, a, a, np.zeros((len(MASKS), GROUPS * ROW), a.dtype), GROUPS)

    at, lane, g = positions(machine, place)
    expected = np.zeros_like(out)
    for row, mask in zip(expected, MASKS, strict=True):
        row[at[mask(lane, g)]] = np.broadcast_to(a, at.shape)[mask(lane, g)]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.skipif(sys.platform == "win32", reason="uses mprotect")
@pytest.mark.parametrize("type_", [S16, F32], ids=str)
@pytest.mark.parametrize("is_block", [True, False])
def test_masked_lanes_touch_nothing_past_the_end(machine, type_, is_block):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    forbidden = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(forbidden, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    size = machine.lanes + 3
    data = pages[: mmap.PAGESIZE].view(type_.numpy_name)[-size:]
    data[:] = np.arange(size)

    held = machine.registers("held", type_)
    position = GROUP * machine.lanes + (machine.lane if is_block else machine.lane ^ 1)
    offset = (GROUP * machine.lanes if is_block else position) * type_.bytes
    options = {"is_block": is_block, "mask": position < size}
    doubled = values.cast(values.cast(held.slots[0], F32) * 2.0, type_)
    body = [
        Alloc(held),
        Send(Action.PREFETCH, is_block, type_, 4, A, offset, ()),
        load(held.slots, A, offset, **options),
        Set(held.slots[0], doubled),
        store(held.slots, A, offset, **options),
    ]
    np.testing.assert_array_equal(machine.run(body, data, data, data, 4), np.arange(size) * 2)


@pytest.mark.parametrize("live", [1, 2, 3])
def test_a_mask_with_a_false_half_holds_for_data_that_fills_two_registers(machine, live):
    held, mask = machine.registers("held", F64), (machine.lane < live) & (GROUP > 0)
    named = variable("mask", mask.type)
    body = [
        Let(named, mask),
        Alloc(held),
        load(held.slots, A, mask=named),
        store(held.slots, OUT, GROUP * held.bytes),
    ]
    a = np.ones(machine.lanes)
    out = machine.run(body, a, a, np.full((2, machine.lanes), 9.0), 2)
    assert out.sum(axis=1).tolist() == [0, live]


def test_a_gather_reaches_beyond_32_bits(machine):
    a = np.arange(machine.lanes, dtype=np.float32)
    offsets = 2**40 + np.arange(machine.lanes)[::-1] * 4
    index, held = machine.registers("index", INDEX), machine.registers("held", F32)
    body = [
        Alloc(index),
        Alloc(held),
        load(index.slots, B),
        load(held.slots, A + -(2**40), index.slots[0], is_block=False),
        store(held.slots, OUT),
    ]
    np.testing.assert_array_equal(machine.run(body, a, offsets, np.zeros_like(a)), a[::-1])


@pytest.mark.parametrize(
    ("action", "type_"), [(Action.ATOMIC_ADD, S32), (Action.ATOMIC_FLOAT_ADD, F32)]
)
def test_atomics_lose_nothing(machine, action, type_):
    one, lane = machine.registers("one", type_), machine.lane
    add = move(action, one.slots, OUT, lane % 2 * 4, is_block=False, mask=lane < GROUP)
    out = np.zeros(2, type_.numpy_name)
    machine.run([Alloc(one), Set(one.slots[0], values.constant(1, type_)), add], *[out] * 3, 5000)
    g, lane = np.indices((5000, machine.lanes))
    np.testing.assert_array_equal(out, np.bincount(lane[lane < g] % 2))


def test_staging_is_aligned_and_private(machine):
    held = machine.registers("held", F32)
    staging = Buffer("staging", F32, machine.lanes, Space.STAGING, alignment=256)
    misalignment = values.cast(values.cast(Address(staging), INDEX), F32) - 512.0
    body = [
        Alloc(held),
        Alloc(staging),
        load(held.slots, A, GROUP * held.bytes),
        store(held.slots, Address(staging)),
        Barrier(ZERO, 1),
        load(held.slots, Address(staging), (machine.lanes - 1 - machine.lane) * 4, is_block=False),
        *machine.emit(held.slots[0] + misalignment, GROUP * held.bytes),
    ]
    a = np.random.default_rng(0).random((20000, machine.lanes), np.float32)
    out = machine.run(body, a, a, np.zeros_like(a), len(a), staging_offsets={staging: 512})
    np.testing.assert_array_equal(out, a[:, ::-1])


def test_a_pointer_may_be_turned_to_the_zero_page(machine):
    held = machine.registers("held", F32)
    pointer = values.select(GROUP < 1, A, Zeros(65536))
    last = as_index(65536 - held.bytes)
    body = [
        Alloc(held),
        load(held.slots, pointer, last, mask=TRUE),
        store(held.slots, OUT, GROUP * held.bytes),
    ]
    a = np.ones(16384, np.float32)
    out = machine.run(body, a, a, np.full((2, machine.lanes), 9, np.float32), 2)
    assert out.tolist() == [[1] * machine.lanes, [0] * machine.lanes]
