"""The staged schedule: what the fuzzer's random numbers would not show."""

from dataclasses import replace

import numpy as np
import pytest

from tests.cpu.stand_ins import target_named
from tests.schedules.cases import Tensor, convolution_case, dense_convolution, matmul_case
from tests.schedules.forcing import cheapest_with, lowered, with_processors
from tests.schedules.running import assert_right
from tilewright.bench.arrays import numpy_dtype
from tilewright.bench.contract import assert_close
from tilewright.ir.expr import size_symbol
from tilewright.ir.types import BF16, F32, S8, S32, U8
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.interpreter.target import InterpreterTarget

LAST = (0, 2, 3, 1)


def result_of(case, target, *words, **inputs):
    """For tensors that lie in their logical order."""
    program = lowered(case, with_processors(target.capabilities, 2), cheapest_with(*words))
    arrays = [np.asarray(inputs[t.name], numpy_dtype(t.type.numpy_name)) for t in case.inputs]
    arrays.append(np.empty(case.output.shape, numpy_dtype(case.output.type.numpy_name)))
    spaces = [np.empty(int(space.size_bytes) + 64, np.uint8) for space in program.workspaces]
    starts = [space.ctypes.data + -space.ctypes.data % 64 for space in spaces]
    target.load(program)([*(array.ctypes.data for array in arrays), *starts])
    return arrays[-1], case.expected({name: x.astype(float) for name, x in inputs.items()})


def layer(channels, size, taps, dilation=1, type_=F32, filters=16):
    x = Tensor("x", type_, (1, channels, size, size), alignment=4)
    w = Tensor("w", type_, (filters, channels, taps, taps), alignment=4)
    y = Tensor("y", F32, (1, filters, size, size), alignment=4)
    padding = (taps // 2 * dilation,) * 2
    return convolution_case("conv", x, w, y, (1, 1), padding, (dilation,) * 2)


def strided(function, taps, stride, dilation=1, size=22, batch=1, groups=1, channels=16, order=()):
    outputs = (size + 2 - (taps - 1) * dilation - 1) // stride + 1
    shapes = {
        "x": (batch, channels, size, size),
        "w": (channels, channels // groups, taps, taps),
        "y": (batch, channels, outputs, outputs),
    }
    roles = {"conv": "xwy", "conv_backward_data": "ywx", "conv_backward_weights": "yxw"}[function]
    tensors = (
        Tensor(n, F32, shapes[r], order, alignment=4) for n, r in zip("xwy", roles, strict=True)
    )
    return convolution_case(function, *tensors, (stride,) * 2, (1, 1), (dilation,) * 2, groups)


def normal(tensor):
    values = np.random.default_rng(len(tensor.name)).standard_normal(tensor.shape)
    return values.astype(numpy_dtype(tensor.type.numpy_name))


@pytest.mark.parametrize(
    ("name", "word", "case"),
    [
        ("cpu", "winograd", layer(16, 13, 3)),
        ("cpu", "winograd", layer(8, 14, 5, dilation=2)),
        ("cpu", "winograd", strided("conv", 5, 2)),
        ("cpu", "skipping", layer(8, 9, 3, dilation=6)),
        ("cpu-avx512-bf16", "skipping", layer(32, 9, 3, dilation=6, type_=BF16)),
        ("cpu-amx", "amx", layer(3, 9, 3, type_=BF16)),
    ],
)
def test_what_is_not_finite_reaches_only_the_outputs_that_depend_on_it(name, word, case):
    x, w = map(normal, case.inputs)
    nonfinite_x, nonfinite_w = x.copy(), w.copy()
    nonfinite_x[0, 1, 2, 3], nonfinite_x[0, 2, -1, -1] = np.nan, np.inf
    nonfinite_w[3, 2, 0, 0] = -np.inf
    for inputs in ({"x": nonfinite_x, "w": w}, {"x": x, "w": nonfinite_w}):
        with np.errstate(invalid="ignore"):
            got, want = result_of(case, target_named(name), word, **inputs)
        assert_close(got, want)
        assert np.isfinite(got).mean() > 0.5


@pytest.mark.parametrize(
    ("words", "case"),
    [
        (["winograd"], strided("conv", 4, 2, order=LAST)),
        (["winograd"], strided("conv_backward_weights", 5, 2, channels=24, order=LAST)),
        (["winograd"], strided("conv_backward_weights", 3, 1, dilation=2, batch=2)),
        (["sliding", "staged"], strided("conv", 3, 1, groups=18, channels=72, order=LAST)),
        (["sliding"], strided("conv_backward_data", 3, 2, groups=16)),
    ],
)
def test_phases_and_narrow_groups_are_right(words, case):
    table = with_processors(CpuTarget().capabilities, 2)
    assert_right(case, lowered(case, table, cheapest_with(*words)), CpuTarget())


def test_a_split_of_a_weight_gradient_is_summed_again_alone():
    case = strided("conv_backward_weights", 3, 1, size=64, batch=9)
    x, w = map(normal, case.inputs)
    x[0, 1, 2, 3], w[-1, 2, -1, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        got, want = result_of(case, CpuTarget(), "winograd", x=x, w=w)
    assert_close(got, want)
    assert np.isfinite(got).mean() > 0.8


def test_a_transform_that_overflows_is_summed_again():
    case = layer(16, 8, 3)
    x, w = np.sign(normal(case.inputs[0])) * 2e38, normal(case.inputs[1]) * 1e-6
    got, want = result_of(case, CpuTarget(), "winograd", x=x, w=w)
    assert np.isfinite(got).all()
    assert_close(got, want)


def test_winograd_keeps_its_bound_on_a_long_sum_with_a_large_mean():
    case = layer(1024, 8, 3)
    x, w = abs(normal(case.inputs[0])) + 3, normal(case.inputs[1])
    assert_close(*result_of(case, CpuTarget(), "winograd", x=x, w=w))


@pytest.mark.parametrize(
    ("name", "left", "word"),
    [
        ("cpu-amx", S8, "amx"),
        ("cpu-amx", U8, "amx"),
        ("cpu-avx512-vnni", U8, "dot"),
        ("cpu-avx2", U8, "dot"),
        ("cpu-neon-dot", S8, "dot"),
    ],
)
def test_integers_are_exact_at_the_ends_of_their_range(name, left, word):
    shapes = {"a": (left, (5, 70)), "b": (S8, (70, 20)), "c": (S32, (5, 20))}
    case = matmul_case(*(Tensor(n, *facts, alignment=1) for n, facts in shapes.items()))
    chance = np.random.default_rng(0)
    a, b = (chance.choice(tensor.type.limits, tensor.shape) for tensor in case.inputs)
    a[0], b[:, 0] = max(left.limits, key=abs), -128
    np.testing.assert_array_equal(*result_of(case, target_named(name), word, a=a, b=b))


@pytest.mark.parametrize(
    ("name", "type_", "word"), [("cpu", F32, "winograd"), ("cpu-amx", BF16, "amx")]
)
def test_one_kernel_takes_any_batch_and_size(name, type_, word):
    symbols, target = (size_symbol("mb"), size_symbol("size")), target_named(name)
    case = dense_convolution(type_, symbols[0], 32, symbols[1], 24)
    program = lowered(case, with_processors(target.capabilities, 2), cheapest_with(word))
    for sizes in ((1, 1), (2, 7), (1, 37)):
        assert_right(case, program, target, sizes=dict(zip(symbols, sizes, strict=True)))


@pytest.mark.parametrize("taps", [514, 515])
def test_a_thin_sum_of_integers_is_exact_on_both_sides_of_float32s_limit(taps):
    shapes = {"x": (U8, (1, 1, taps + 9)), "w": (S8, (1, 1, taps)), "y": (S32, (1, 1, 10))}
    tensors = [Tensor(name, *facts, alignment=1) for name, facts in shapes.items()]
    case = convolution_case("conv", *tensors, (1,), (0,), (1,))
    x, w = np.full(tensors[0].shape, 255), np.full(tensors[1].shape, -128)
    w[..., 0] = -127  # an odd sum, which float32 would round beyond its limit
    np.testing.assert_array_equal(*result_of(case, CpuTarget(), "sliding", x=x, w=w))


@pytest.mark.parametrize("words", [("sliding",), ("sliding", "staged")])
@pytest.mark.parametrize(("type_", "weight"), [(S8, -127), (U8, 255)])
def test_a_long_thin_sum_of_integers_is_exact_in_float_steps(words, type_, weight):
    shapes = {"x": (U8, (1, 2, 31, 50)), "w": (type_, (2, 1, 31, 31)), "y": (S32, (1, 2, 1, 20))}
    tensors = [Tensor(name, *facts, alignment=1) for name, facts in shapes.items()]
    case = convolution_case("conv", *tensors, (1, 1), (0, 0), (1, 1), groups=2)
    x, w = np.full(tensors[0].shape, 255), np.full(tensors[1].shape, weight)
    np.testing.assert_array_equal(*result_of(case, CpuTarget(), *words, x=x, w=w))


def test_one_weight_is_staged_too():
    case = layer(1, 20, 1, filters=1)
    table = with_processors(CpuTarget().capabilities, 2)
    assert_right(case, lowered(case, table, cheapest_with("sliding", "staged")), CpuTarget())


@pytest.mark.parametrize(("word", "taps"), [("tiled", 1), ("staged", 3)])
def test_taps_that_see_only_padding_are_not_multiplied(word, taps):
    case = replace(layer(8, 6, 3, dilation=6, filters=8), bias=None)
    table = with_processors(CpuTarget("cpu-avx2").capabilities, 1)
    program = lowered(case, table, cheapest_with("skipping", word))
    counts = assert_right(case, program, InterpreterTarget(table)).counts
    assert counts["multiplications"] < (taps + 1) * 8 * 8 * 36  # of nine taps
