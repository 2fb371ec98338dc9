"""The emitted OpenCL C, run through the launcher and held against float64 or the interpreter."""

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, dtype_named, wide
from tests.runtime.test_tf32 import assert_edges_survive
from tests.xe.support import RESULT, SOURCE, aligned, assert_right, loaded, task_of
from tilewright.bench.contract import assert_close
from tilewright.builder.access import load, prefetch, store
from tilewright.builder.kernel import Builder
from tilewright.ir import values
from tilewright.ir.arith import as_index
from tilewright.ir.stmt import Action, Send, Send2D
from tilewright.ir.types import BF16, E4M3, E5M2, F16, F32, S8, S32, U8, UNSIGNED_OF_BITS
from tilewright.plan.block2d import payload_layout
from tilewright.targets.interpreter.target import InterpreterTarget
from tilewright.targets.xe.table import DG2, OPENCL_2D, PVC
from tilewright.targets.xe.target import XeTarget
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View

pytestmark = pytest.mark.usefixtures("queue")


@pytest.mark.parametrize(
    ("descriptor", "target", "options"),
    [
        ("mb1ic32ih5iw17oc40kh3kw3sh2sw2ph1pw1", "xe", {"dt": "bf16", "dir": "fwd_b"}),
        ("mb2ic32ih6oc32kh3ph1", "xe", {"dt": "f16", "dir": "bwd_d"}),
        ("mb2ic19ih7oc21kh3ph1", "xe", {"dt": "bf16", "dir": "bwd_w", "layout": "first"}),
        ("37x128:128x80", "xe-bmg", {"dt": "s8"}),
        ("37x64:64x41", "xe-dg2", {"dt": "f16", "layout": "last"}),
    ],
)
def test_dpas_kernels_are_right(descriptor, target, options):
    assert assert_right(task_of(descriptor, **options), target) == "pipelined/dpas"


@pytest.mark.parametrize(
    ("descriptor", "options"),
    [
        ("g8mb1ic8ih9oc8kh3ph1", {"dt": "f32"}),
        ("mb1ic5iw9oc7kw3pw1", {"dt": "f32", "deconv": True}),
    ],
)
def test_kernels_without_dpas_are_right(descriptor, options):
    assert "dpas" not in assert_right(task_of(descriptor, **options), "xe")


@pytest.mark.usefixtures("staged_operands")
def test_subgroups_share_operands_in_local_memory():
    a, b = draw((67, 57), "bfloat16"), draw((57, 73), "bfloat16")
    assert " barrier(" in tw.explain(tw.matmul, a, b, target="xe").source
    assert_close(tw.matmul(a, b, target="xe"), wide(a) @ wide(b))


def test_tf32_is_used_only_when_asked_for():
    a, b = aligned(draw((40, 48))), aligned(draw((48, 36)))
    assert "tf32" not in tw.explain(tw.matmul, a, b, target="xe").source
    assert "tf32" in tw.explain(tw.matmul, a, b, precision="tf32", target="xe").source
    got = tw.matmul(a, b, precision="tf32", target="xe")
    assert_close(got, wide(a) @ wide(b), coarse_products=True)


def test_tf32_operands_are_rounded():
    assert_edges_survive(
        lambda a, b, _: tw.matmul(aligned(a), aligned(b), precision="tf32", target="xe")
    )


def test_a_maximum_fills_with_minus_infinity_and_keeps_nan():
    x = -abs(draw((9, 37), "bfloat16"))
    x[3, 5] = np.nan
    got = tw.reduce(x, 1, "max", target="xe")
    np.testing.assert_array_equal(wide(got), wide(x).max(1))


def test_a_transpose_goes_through_local_memory():
    x = draw((1, 35, 5, 7), "float16")
    assert "local char" in tw.explain(tw.reorder, x, "nhwc", target="xe").source
    np.testing.assert_array_equal(tw.reorder(x, "nhwc", target="xe"), x)


def both_results(caps, kernel, source, result_bytes):
    """From the emitted kernel and from the interpreter."""
    results = [aligned(np.zeros(result_bytes, np.uint8)) for _ in range(2)]
    for target, result in zip((XeTarget(caps.name), InterpreterTarget(caps)), results, strict=True):
        loaded(target, kernel, aligned(source), result)()
    return results


def test_2d_reads_deal_their_elements_as_the_interpreter_does():
    shapes = [shape for action, shape in OPENCL_2D.shapes if action is Action.LOAD]
    # One of each arrangement, at its least height: that is where payloads are padded.
    least = {(s.bits, s.count, s.width, s.transform): s for s in reversed(shapes)}
    k, written = Builder("reads", PVC, 1), 0
    for shape in [*least.values(), shapes[-1]]:
        type_ = UNSIGNED_OF_BITS[shape.bits]
        image, unit = payload_layout(shape, type_, "x", "y", PVC)
        count = image.size_bytes(PVC.register_bytes) // type_.bytes // PVC.lanes
        slots = k.registers("block", type_, count).slots
        surface = map(as_index, (0, 68, 24, 80, 32 // shape.bits * 3, 0))
        k.emit(Send2D(Action.LOAD, shape, SOURCE, *surface, slots, unit))
        each = max(1, shape.height * shape.width // PVC.lanes)
        for slot in [x for i, x in enumerate(slots) if i % (count // shape.count) < each][::3]:
            k.emit(Send(Action.STORE, False, type_, 1, RESULT, written + k.lane * 4, (slot,)))
            written += PVC.lanes * 4
    got, want = both_results(PVC, k.finish(), draw((24, 80), "uint8"), written)
    assert want.any()
    np.testing.assert_array_equal(got, want)


def test_narrowing_rounds_and_saturates_as_the_interpreter_does():
    edges = [0, -0.0, 0.5, 1.5, -2.5, 1 + 2**-8, 1 + 3 * 2**-11, 2**-10, 3e-8, 460, -6e4, 7e4, 3e9]
    source = np.array([*edges, np.inf, -np.inf, np.nan], np.float32)
    types = (BF16, F16, E4M3, E5M2, S8, U8, S32)
    k = Builder("narrow", PVC, 1)
    value, back = k.registers("value", F32, 2).slots
    k.emit(Send(Action.LOAD, True, F32, 1, SOURCE, as_index(0), (value,)))
    for row, type_ in enumerate(types):
        narrow = k.registers("narrow", type_, 1).slots[0]
        k.assign(narrow, values.cast(value, type_))
        k.assign(back, values.cast(narrow, F32))
        k.emit(Send(Action.STORE, True, F32, 1, RESULT, as_index(row * source.nbytes), (back,)))
    got, want = both_results(PVC, k.finish(), source, len(types) * source.nbytes)
    np.testing.assert_array_equal(got.view(np.float32), want.view(np.float32))


@pytest.mark.parametrize(("caps", "type_"), [(PVC, F32), (DG2, S32)], ids=["pvc-f32", "dg2-s32"])
def test_groups_add_atomically_after_prefetching(caps, type_):
    groups, tile = 5, Tile(m=4, n=32)
    source = np.arange(groups * 128).reshape(groups, -1).astype(dtype_named(type_.numpy_name))
    k = Builder("sum", caps, groups)
    parts = View.of("parts", SOURCE, Layout.dense(type_, Tile(part=groups) | tile))
    part = parts.tile(tile, {"part": k.group})
    prefetch(k, part)
    store(k, View.of("total", RESULT, Layout.dense(type_, tile)), load(k, part), add=True)
    for result in both_results(caps, k.finish(), source, source[0].nbytes):
        np.testing.assert_array_equal(result.view(source.dtype), source.sum(0))
