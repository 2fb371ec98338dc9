"""Multiplies: operands from registers and through descriptors, and their waits."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.interpreter.machines import (
    Machine,
    X,
    Y,
    Z,
    aligned,
    index,
    load,
    rejected,
    staged,
    store,
    zeroed,
)
from tilewright.ir import stmt as s
from tilewright.ir import values
from tilewright.ir.types import BF16, F32, INDEX

A, B, MBARRIER = staged("a", 8192), staged("b", 4096), staged("mbarrier", 8, 8)
SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
RIGHT = "load await zero fence multiply commit wait put"


def descriptor(pointer, row_bytes, transposed=False, leading_bytes=0):
    low = values.cast(pointer, INDEX) // 16 + (leading_bytes // 16 << 16)
    return s.Descriptor(low, 8 * row_bytes // 16 | SWIZZLE_CODES[row_bytes] << 30, transposed)


def boxes(name, pointer, shape, buffer, row_bytes):
    """A matrix's tensor map, and the loads that stage it as one strip after another."""
    rows, columns = shape
    sizes, box = (index(columns), index(rows)), (row_bytes // 2, rows)
    map_ = s.TensorMap(name, BF16, pointer, sizes, (index(2 * columns),), box, (1, 1), row_bytes)
    return map_, [
        s.TmaCopy(s.Action.LOAD, name, (index(x), index(0)), buffer + 2 * x * rows, MBARRIER)
        for x in range(0, columns, box[0])
    ]


def product(steps=RIGHT, row_bytes=128, transposed=False, in_registers=False, seed=0):
    """Returns the 64 x 32 product by a warpgroup of four subgroups, and NumPy's."""
    machine, random, depth = (
        Machine(subgroups=4, seed=seed),
        np.random.default_rng(0),
        row_bytes // 2,
    )
    a, b = (random.integers(-4, 5, shape) for shape in ((64, depth), (32, depth)))
    b_stored, b_row_bytes = (b.T, min(row_bytes, 64)) if transposed else (b, row_bytes)
    a_map, a_loads = boxes("a", X, a.shape, A, row_bytes)
    b_map, b_loads = boxes("b", Y, b_stored.shape, B, b_row_bytes)
    sums, fragment = machine.registers(F32, 16), machine.registers(BF16, depth // 2)

    def pairs(message, slots, pointer, columns):
        row, column = 16 * machine.subgroup + machine.lane // 4, machine.lane % 4 * 2
        for i in range(0, len(slots), 2):
            element = (row + i // 2 % 2 * 8) * columns + column + i // 4 * 8
            yield message(slots[i : i + 2], pointer, element * slots[0].type.bytes)

    def multiply(k):
        if transposed:
            right = descriptor(B + k * b_row_bytes, b_row_bytes, True, depth * b_row_bytes)
        else:
            right = descriptor(B + 2 * k, row_bytes)
        if in_registers:
            return s.Multiply("wgmma.registers", sums, fragment[k // 2 : k // 2 + 8], right)
        return s.Multiply("wgmma", sums, descriptor(A + 2 * k, row_bytes), right)

    first, barrier = machine.subgroup < 1, s.Barrier(index(0), 4)
    loads = s.If(first, (s.Arrive(MBARRIER, 2 * (a.size + b.size)), *a_loads, *b_loads))
    statements = {
        "load": [loads],
        "await": [s.AwaitMbarrier(MBARRIER, index(0))],
        "zero": zeroed(sums),
        "fragment": list(pairs(load, fragment, X, depth)),
        "fence": [s.Fence(s.FenceKind.MULTIPLY, sums)],
        "multiply": [multiply(k) for k in range(0, depth, 16)],
        "commit": [s.Commit(s.Queue.MULTIPLY)],
        "wait": [s.Wait(s.Queue.MULTIPLY, 0, sums)],
        "wait_for_older": [s.Wait(s.Queue.MULTIPLY, 1)],
        "barrier": [barrier],
        "scribble": [s.If(first, (store(fragment[:1], B),))],
        "put": list(pairs(store, sums, Z, 32)),
    }
    body = [s.If(first, (s.InitMbarrier(MBARRIER, 1),)), barrier]
    body += [stmt for step in steps.split() for stmt in statements[step]]
    out = aligned(np.zeros((64, 32), np.float32))
    machine.run(
        body, aligned(a, bfloat16), aligned(b_stored, bfloat16), out, tensor_maps=(a_map, b_map)
    )
    return out, a @ b.T


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("row_bytes", [32, 64, 128])
def test_descriptors_read_what_tma_wrote(row_bytes, transposed):
    np.testing.assert_array_equal(*product(row_bytes=row_bytes, transposed=transposed))


def test_an_operand_may_come_from_registers():
    np.testing.assert_array_equal(*product(f"fragment {RIGHT}", in_registers=True))


def test_multiplies_follow_each_other_without_a_wait():
    out, once = product(RIGHT.replace("commit", "commit multiply commit wait_for_older"))
    np.testing.assert_array_equal(out, 2 * once)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (RIGHT.replace("await", ""), "race"),
        (RIGHT.replace("zero", ""), "never written"),
        (RIGHT.replace("fence", ""), "no multiply fence"),
        (RIGHT.replace("commit", ""), "reads r0.0. before the wait"),
        (RIGHT.replace(" wait", " wait_for_older"), "reads r0.0. before the wait"),
        (RIGHT.replace("commit", "zero commit"), "writes r0.0. before the wait"),
        (RIGHT.replace("commit", "commit barrier load"), "race.*an asynchronous multiply"),
        (f"{RIGHT} load await", "race.*an asynchronous multiply|all its arrivals"),
        (RIGHT.replace("zero", "zero fragment scribble barrier"), "no proxy fence"),
    ],
)
def test_a_missing_step_is_rejected(steps, cause, seed):
    with rejected(cause):
        product(steps, seed=seed)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (RIGHT.replace("fence", "fence fragment"), "no multiply fence since r1"),
        ("fragment " + RIGHT.replace("commit", "commit fragment"), "writes r1.0. before the wait"),
    ],
)
def test_a_register_operand_is_in_use_from_the_fence_to_the_wait(steps, cause):
    with rejected(cause):
        product(steps, in_registers=True)


def test_only_some_instructions_transpose():
    with rejected("does not support this operand transposed"):
        product(f"fragment {RIGHT}", transposed=True, in_registers=True)


def scaled(instruction, scale, replicated=True, operand_type=F32):
    machine, out = Machine(), aligned(np.arange(32), np.float32)
    sums, b, at = machine.registers(F32), machine.registers(F32), 4 * machine.lane
    a = machine.registers(operand_type, uniform=replicated)
    given = values.constant(scale, operand_type) if replicated else b[0]
    body = [load(b, X, at), s.Set(a[0], given), *zeroed(sums)]
    machine.run([*body, s.Multiply(instruction, sums, a, b), store(sums, X, at)], out)
    return out


def test_an_operand_that_tf32_would_truncate_is_rejected():
    assert scaled("fma", 1 + 2**-10 + 2**-11)[1] == 1 + 2**-10 + 2**-11
    assert scaled("tf32", 1 + 2**-10)[1] == 1 + 2**-10
    with rejected("was not rounded to TF32"):
        scaled("tf32", 1 + 2**-10 + 2**-11)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"instruction": "dpas"}, "does not support the instruction dpas"),
        ({"instruction": "wgmma"}, "through a descriptor"),
        ({"replicated": False}, "copies of an element differ"),
        ({"operand_type": BF16}, "is bf16, not f32"),
    ],
)
def test_operands_must_suit_the_instruction(changes, cause):
    with rejected(cause):
        scaled(**{"instruction": "fma", "scale": 2} | changes)
