"""1D messages and matrix moves."""

from dataclasses import replace

import numpy as np
import pytest

from tests.interpreter.machines import (
    GROUP,
    HOPPER,
    XE,
    Machine,
    X,
    Y,
    aligned,
    load,
    rejected,
    send,
    staged,
    store,
    zeroed,
)
from tilewright.ir import values
from tilewright.ir.expr import Zeros
from tilewright.ir.stmt import Action, Barrier, MoveMatrices, Send, Set
from tilewright.ir.types import F32, INDEX, S16


def numbers(count, dtype=np.float32):
    return aligned(np.arange(count), dtype)


def test_a_masked_lane_loads_the_fill_and_stores_nothing():
    machine, out = Machine(), aligned(np.zeros(62), np.float32)
    pair, lane = machine.registers(F32, 2), machine.lane
    fetch = load(pair, X, 8 * lane, mask=lane < 30, fill=values.constant(-1, F32))
    machine.run([fetch, store(pair, Y, 8 * lane, mask=lane < 31)], numbers(60), out)
    assert out.tolist() == [*range(60), -1, -1]


def test_a_block_deals_its_elements_to_the_lanes_in_turn():
    machine, out = Machine(XE), numbers(32)
    pair = machine.registers(F32, 2)
    machine.run([load(pair, X, 4, block=True), store(pair, Y, 8 * machine.lane)], numbers(33), out)
    assert out.reshape(16, 2).tolist() == [[1 + lane, 17 + lane] for lane in range(16)]


def test_a_header_gives_the_address():
    machine, out = Machine(XE), numbers(16)
    x, (header,) = machine.registers(F32), machine.registers(INDEX)
    fill = Set(header, values.cast(X, INDEX) + 8 * machine.lane)
    machine.run([fill, load(x, X, header=header), store(x, Y, block=True)], numbers(32), out)
    assert out.tolist() == list(range(0, 32, 2))


@pytest.mark.parametrize(
    ("offset", "cause"),
    [(8, "out of bounds: byte 256 of x"), (-8, "out of bounds: byte -8 of x"), (4, "misaligned")],
)
def test_a_slot_lies_in_its_array_and_is_aligned_to_its_whole_size(offset, cause):
    machine = Machine()
    pair = machine.registers(F32, 2)
    machine.run([load(pair, X, 8 * machine.lane)], numbers(64))
    with rejected(cause):
        machine.run([load(pair, X, 8 * machine.lane + offset)], numbers(64))


def test_a_block_store_needs_more_alignment_than_a_load():
    machine = Machine(XE)
    x = machine.registers(F32)
    machine.run([load(x, X, 4, block=True), store(x, X, 16, block=True)], numbers(32))
    with rejected("misaligned: 4 bytes past a multiple of 16"):
        machine.run([load(x, X, 4, block=True), store(x, X, 4, block=True)], numbers(32))


def test_a_message_must_be_in_the_table():
    hopper, xe = Machine(), Machine(XE)
    for machine, message, what in (
        (hopper, load(hopper.registers(F32), X, block=True), "a block of 128 bytes"),
        (hopper, load(hopper.registers(F32, 3), X), "a scattered slot of 12 bytes"),
        (xe, load(xe.registers(F32, 4), X), "a scattered slot of 16 bytes"),
        (xe, load(xe.registers(F32, 16), X, block=True), "a payload of 1024 bytes"),
        (xe, load(xe.registers(F32), X, block=True, mask=xe.lane < 3), "blocks masked"),
        (xe, send(Action.ATOMIC_ADD, xe.registers(F32), X), "atomic_add of f32"),
    ):
        with rejected(f"does not support {what}"):
            machine.run([message], numbers(256))


def test_a_prefetch_may_point_anywhere():
    machine = Machine(XE)
    prefetch = Send(Action.PREFETCH, False, F32, 1, X, 64 * machine.lane, ())
    assert machine.run([prefetch], numbers(1))["Send"] == 1


def test_the_zero_page_is_bounded_and_read_only():
    machine, out = Machine(), numbers(2) + 5
    x = machine.registers(F32, uniform=True)
    pointer = values.select(GROUP < 1, X, Zeros(64))
    machine.run([load(x, pointer), store(x, Y, 4 * GROUP)], numbers(1) + 3, out, groups=2)
    assert out.tolist() == [3, 0]
    with rejected("byte 64 of the zero page"):
        machine.run([load(x, Zeros(64), 64)])
    with rejected("read-only"):
        machine.run([*zeroed(x), store(x, Zeros(64))])


def test_groups_may_add_to_one_element_but_not_store_to_it():
    machine, total = Machine(), numbers(2)
    (x,), at = machine.registers(F32), machine.lane % 2 * 4
    ones = Set(x, values.constant(1, F32))
    machine.run([ones, send(Action.ATOMIC_FLOAT_ADD, [x], X, at)], total, groups=3)
    assert total.tolist() == [48, 49]
    with rejected("groups . and . both store to byte 0 of x"):
        machine.run([ones, store([x], X, at)], total, groups=2)


class TestMatrices:
    def run(self, action, transposed=False, skew=0, capabilities=HOPPER):
        """Between four dense matrices in staging memory and eight slots, in the given direction."""
        machine, out = Machine(capabilities), numbers(256, np.int16)
        slots, buffer, at = machine.registers(S16, 8), staged("s", 1024), 16 * machine.lane
        move = MoveMatrices(action, buffer, at + skew, slots, transposed)
        there, back = store(slots, buffer, at), load(slots, buffer, at)
        there, back = (there, move) if action is Action.LOAD else (move, back)
        body = [load(slots, X, at), there, Barrier(GROUP, 1), back, store(slots, X, at)]
        machine.run(body, out)
        return out

    @pytest.mark.parametrize("transposed", [False, True])
    def test_each_lane_holds_two_neighbours_of_each_matrix(self, transposed):
        matrices = np.arange(256).reshape(4, 8, 8)
        matrices = matrices.transpose(0, 2, 1) if transposed else matrices
        held = [
            m[lane // 4, 2 * (lane % 4) + j] for lane in range(32) for m in matrices for j in (0, 1)
        ]
        assert self.run(Action.LOAD, transposed).tolist() == held
        assert self.run(Action.STORE, transposed)[held].tolist() == list(range(256))

    def test_rows_are_aligned(self):
        with rejected("a matrix row is misaligned"):
            self.run(Action.LOAD, skew=8)

    def test_the_table_must_support_it(self):
        with rejected("does not support a matrix store"):
            self.run(Action.STORE, capabilities=replace(HOPPER, matrix_moves={Action.LOAD}))
