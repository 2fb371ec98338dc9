"""Tensor maps and their copies."""

from dataclasses import replace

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
from tilewright.ir.types import F32
from tilewright.tensor.view import swizzled

BUFFER, MBARRIER = staged("buffer", 2048), staged("mbarrier", 8, 8)
IMAGE = aligned(np.arange(1, 481).reshape(2, 5, 6, 8), np.float32)


def indices(*numbers):
    return tuple(map(index, numbers))


TILED = s.TensorMap(
    "image", F32, X, indices(8, 6, 5, 2), indices(32, 192, 960), (8, 4, 4, 1), (1, 1, 1, 1), 0
)
GATHERED = replace(TILED, box=(8,), steps=(1, 2, 2, 1), gather=s.Im2col(16, (-1, -1), (-1, -1)))


def fetched(map_=TILED, start=(0, 0, 0, 0), shifts=(), expect=512, skew=0, waits=True):
    """The 16 rows of 8 that a load leaves in staging memory."""
    machine, out = Machine(), aligned(np.zeros((16, 8), np.float32))
    x, at = machine.registers(F32, 4), 16 * machine.lane
    body = [
        s.InitMbarrier(MBARRIER, 1),
        s.Arrive(MBARRIER, expect),
        s.TmaCopy(
            s.Action.LOAD, "image", indices(*start), BUFFER + skew, MBARRIER, indices(*shifts)
        ),
        *[s.AwaitMbarrier(MBARRIER, index(0))] * waits,
        load(x, BUFFER, swizzled(at, map_.swizzle_bytes) if map_.swizzle_bytes else at),
        store(x, Y, at),
    ]
    machine.run(body, IMAGE, out, tensor_maps=(map_,))
    return out


@pytest.mark.parametrize("swizzle_bytes", [0, 32])
def test_a_tma_tile_lies_densely_with_zeros_outside_the_map(swizzle_bytes):
    box = fetched(replace(TILED, swizzle_bytes=swizzle_bytes), (4, -1, 2, 1))
    expected = np.pad(IMAGE[1, 2:, :3, 4:], ((0, 1), (1, 0), (0, 4)))
    np.testing.assert_array_equal(box, expected.reshape(16, 8))


def test_steps_skip_elements():
    box = fetched(replace(TILED, box=(8, 4, 7, 1), steps=(1, 1, 2, 1)))
    expected = np.pad(IMAGE[0, ::2, :4], ((0, 1), (0, 0), (0, 0)))
    np.testing.assert_array_equal(box, expected.reshape(16, 8))


def test_a_gather_gives_one_tap_of_successive_windows():
    padded = np.pad(IMAGE, ((0, 1), (1, 1), (1, 1), (0, 0)))
    tap = padded[:, 0:5:2, 2:8:2].reshape(-1, 8)
    np.testing.assert_array_equal(fetched(GATHERED, (0, 1, 1, 0), (2, 0)), tap[4:20])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pointer": X + 4}, "base of tensor map image is misaligned"),
        ({"strides_bytes": indices(36, 192, 960)}, "stride of tensor map image is misaligned"),
        ({"strides_bytes": indices(32, 192, 2**40)}, "stride of tensor map image is out of range"),
        ({"strides_bytes": indices(32, 960, 960)}, "out of bounds"),
        ({"sizes": indices(8, 6, 0, 2)}, "size of tensor map image is out of range"),
        ({"sizes": indices(*[1] * 6)}, "rank 6"),
        ({"box": (8, 257, 1, 1)}, "a side"),
        ({"box": (6, 4, 4, 1)}, "row is misaligned"),
        ({"box": (16, 4, 2, 1), "swizzle_bytes": 32}, "exceeds the swizzle"),
        ({"steps": (1, 9, 1, 1)}, "a step"),
        ({"box": (8,), "gather": s.Im2col(16, (-129, 0), (0, 0))}, "a corner"),
        ({"box": (8,), "gather": s.Im2col(1025, (0, 0), (0, 0))}, "1025 rows"),
    ],
)
def test_a_map_that_breaks_the_rules_is_rejected(changes, cause):
    with rejected(cause):
        fetched(replace(TILED, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"start": (2, 0, 0, 0)}, "start is misaligned"),
        ({"skew": 64}, "staging address is misaligned"),
        ({"skew": 1664}, "out of bounds: byte 2048 of buffer"),
        ({"map_": GATHERED, "shifts": (256, 0)}, "a shift"),
        ({"map_": GATHERED, "shifts": (0, 0), "start": (0, 5, 0, 0)}, "outside the corners"),
        ({"expect": 256}, "loads 512 bytes but announced 256"),
        ({"expect": 1024}, "deadlock.*0 arrivals and 512 bytes"),
        ({"waits": False}, "race: reads byte 0 of buffer, but a TMA load"),
    ],
)
def test_a_load_that_breaks_the_rules_is_rejected(changes, cause):
    with rejected(cause):
        fetched(**changes)


def test_the_table_must_support_tensor_maps():
    with rejected("xe does not support tensor maps"):
        Machine(XE).run([], IMAGE, tensor_maps=(TILED,))


def test_a_group_may_not_end_with_a_load_in_flight():
    copy = s.TmaCopy(s.Action.LOAD, "image", indices(0, 0, 0, 0), BUFFER, MBARRIER)
    body = [s.InitMbarrier(MBARRIER, 1), s.Arrive(MBARRIER, 512), copy]
    with rejected("ends with a TMA load in flight"):
        Machine().run(body, IMAGE, tensor_maps=(TILED,))


def stored(steps, start=(0, 4, 3, 0)):
    """Subgroup 1 fills the buffer with zeros, and subgroup 0 stores it over part of the image."""
    machine, image = Machine(subgroups=2), aligned(IMAGE)
    x = machine.registers(F32, 4)
    first, second = machine.subgroup < 1, machine.subgroup > 0
    copy = s.TmaCopy(s.Action.STORE, "image", indices(*start), BUFFER)
    fence = (s.Fence(s.FenceKind.PROXY),)
    statements = {
        "write": s.If(second, (store(x, BUFFER, 16 * machine.lane),)),
        "writer_fence": s.If(second, fence),
        "reader_fence": s.If(first, fence),
        "barrier": s.Barrier(index(0), 2),
        "store": s.If(first, (copy, s.Commit(s.Queue.TMA_STORE))),
        "wait": s.Wait(s.Queue.TMA_STORE, 0),
    }
    machine.run([*zeroed(x), *map(statements.get, steps.split())], image, tensor_maps=(TILED,))
    return image


@pytest.mark.parametrize("middle", ["writer_fence barrier", "barrier reader_fence"])
def test_a_store_is_clipped_and_its_fence_may_be_on_either_side(middle):
    expected = IMAGE.copy()
    expected[0, 3:, 4:] = 0
    np.testing.assert_array_equal(stored(f"write {middle} store wait barrier write"), expected)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("write barrier store wait", "no proxy fence"),
        ("writer_fence write barrier store wait", "no proxy fence"),
        ("write reader_fence barrier store wait", "no proxy fence"),
        ("write barrier writer_fence store wait", "no proxy fence"),
        ("write writer_fence barrier store", "ends with a TMA store of subgroup 0 in flight"),
        ("write writer_fence barrier store barrier write wait", "race.*a TMA store"),
    ],
)
def test_a_store_out_of_order_is_rejected(steps, cause):
    with rejected(cause):
        stored(steps)


def test_a_store_may_not_start_before_the_map():
    with rejected("negative"):
        stored("write writer_fence barrier store wait", (0, -1, 0, 0))
