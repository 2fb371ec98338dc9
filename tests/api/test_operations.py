"""What each operation's arguments mean."""

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import (
    CALLS,
    Call,
    draw,
    dtype_named,
    every_device,
    every_operation,
    laid_out,
    on,
    to_numpy,
    wide,
)
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.interpreter.target import InterpreterTarget


@every_operation
@pytest.mark.parametrize("target", ["interpreter", "xe-sim"])
def test_simulated_targets(call, target):
    call.check(call.draw("float16"), target=target)


@every_device
@pytest.mark.parametrize(
    "call",
    [
        Call("conv", ((2, 3, 4, 5, 6), (4, 3, 2, 3, 2), (4,)), (), {"stride": (1, 2, 1)}),
        Call("conv", ((1, 4, 20), (12, 1, 3), (12,)), (), {"groups": 4, "dilation": 3}),
        Call("conv", ((1, 3, 9, 9), (5, 3, 3, 3)), (), {"padding": [(2, -1), (-2, 4)]}),
        Call("conv_transpose", ((1, 3, 2, 3, 4), (3, 5, 2, 2, 2), (5,)), (), {"stride": 2}),
        Call(
            "conv_transpose", ((2, 4, 6), (4, 3, 2), (3,)), (), {"stride": 3, "output_padding": 2}
        ),
        Call("matmul", ((17,), (2, 17, 5), (5,))),
        Call("matmul", ((2, 5, 17), (17,))),
        Call("matmul", ((17,), (17,))),
        Call("matmul", ((2, 3, 1, 4, 6), (2, 1, 5, 6, 7), (4, 1))),
    ],
    ids=lambda call: f"{call.name}{call.shapes}",
)
def test_ranks_and_bias(call, device):
    call.check(call.draw(), device)


def test_same_padding_puts_the_odd_element_after():
    x, w = draw((1, 2, 7, 8)), draw((3, 2, 4, 3))
    got = tw.conv(x, w, stride=(1, 2), padding="same")
    assert_close(got, reference.conv(x, w, stride=(1, 2), padding=[(1, 2), (0, 1)]))
    assert tw.conv(x, w, padding="valid").shape == (1, 3, 4, 6)


@pytest.mark.parametrize(("taps", "padding"), [(5, (1, 1)), (6, (1, 2)), (2, (0, -1))])
def test_transposed_same_padding_multiplies_the_size(taps, padding):
    x, w = draw((1, 2, 7)), draw((2, 3, taps))
    got = tw.conv_transpose(x, w, stride=3, padding="same")
    assert got.shape == (1, 3, 21)
    assert_close(got, reference.conv_transpose(x, w, stride=3, padding=[padding]))


@every_device
@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_padding_modes(mode, numpy_mode, device):
    x, w, padding = draw((2, 3, 6, 19)), draw((4, 3, 3, 3)), [(2, 1), (0, 3)]
    got = tw.conv(on(device, x), on(device, w), padding=padding, padding_mode=mode)
    want = reference.conv(np.pad(x, [(0, 0), (0, 0), *padding], numpy_mode), w)
    assert_close(to_numpy(got), want)


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("conv")])
def test_the_result_follows_channels_last_activations(name):
    call = CALLS[name]
    first, second = call.draw()
    assert call.check([first, second]).flags.c_contiguous
    got = call.check([laid_out(first, "channels_last"), second])
    dense = got if name == "conv_backward_weights" else np.moveaxis(got, 1, -1)
    assert dense.flags.c_contiguous


def test_one_channel_is_not_taken_for_channels_last():
    x = laid_out(draw((1, 1, 5, 6)), "channels_last")
    assert tw.conv(x, draw((4, 1, 1, 1))).flags.c_contiguous


def test_channels_last_shapes():
    def last(array):
        return np.moveaxis(array, 1, -1).copy()

    x, w, bias, gain = draw((2, 3, 6, 5)), draw((4, 3, 3, 2)), draw((4,)), draw((4,), seed=1)
    y = reference.conv(x, w, bias)
    got = tw.conv(
        last(x), w, bias, channels_last=True, epilogue=lambda y, g: y * g, operands=[gain]
    )
    assert got.flags.c_contiguous
    assert_close(got, last(y) * gain)
    y = y.astype(np.float32)
    want = last(reference.conv_transpose(y, w))
    assert_close(tw.conv_transpose(last(y), w, channels_last=True), want)
    assert_close(tw.conv_backward_data(last(y), w, want.shape, channels_last=True), want)
    got = tw.conv_backward_weights(last(y), last(x), w.shape, channels_last=True)
    assert_close(got, reference.conv_backward_weights(y, x, w.shape))


@every_device
@pytest.mark.parametrize(
    ("op", "axis", "dtype", "result"),
    [
        ("sum", (0, 2, 3), "bfloat16", "bfloat16"),
        ("sum", None, "float64", "float64"),
        ("sum", -1, "float8_e4m3fn", "float32"),
        ("sum", (), "uint8", "int32"),
        ("mean", 1, "float32", "float32"),
        ("mean", (1, 3), "int8", "float32"),
        ("mean", 3, "int32", "float32"),
        ("max", 2, "int8", "int8"),
        ("max", (0, 3), "float16", "float16"),
        ("min", 3, "float32", "float32"),
    ],
)
def test_reduce(op, axis, dtype, result, device):
    call = Call("reduce", ((3, 5, 4, 19),), (axis, op))
    assert call.check(call.draw(dtype), device).dtype == dtype_named(result)


def test_the_mean_of_nothing_is_nan():
    assert np.isnan(tw.reduce(np.zeros((2, 0), np.float32), 1, "mean")).all()


@every_device
@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float64", "float64", "float64"),
        ("float8_e4m3fn", "float8_e5m2", "float32"),
        ("uint8", "int8", "int32"),
        ("uint8", "uint8", "int32"),
    ],
)
@pytest.mark.parametrize("name", ["conv", "matmul"])
def test_types(name, a, b, result, device):
    call = CALLS[name]
    arrays = [call.draw(a)[0], call.draw(b)[1]]
    assert call.check(arrays, device).dtype == dtype_named(result)


@every_device
def test_tf32_is_used_only_on_request(device):
    call = Call("matmul", ((64, 64), (64, 64)))
    arrays = call.draw()
    call.check(arrays, device)
    got = to_numpy(call.run(arrays, device, precision="tf32"))
    assert_close(got, call.expect(arrays), coarse_products=True)


@every_device
@pytest.mark.parametrize("dtype", ["int8", "uint8", "float8_e4m3fn", "float16"])
def test_narrowing_rounds_to_even_and_saturates(dtype, device):
    x = np.array([0.5, 1.5, 2.5, -2.5, 17, 19, 1000, -1000, 2049], np.float32)
    want = {
        "int8": [0, 2, 2, -2, 17, 19, 127, -128, 127],
        "uint8": [0, 2, 2, 0, 17, 19, 255, 0, 255],
        "float8_e4m3fn": [0.5, 1.5, 2.5, -2.5, 16, 20, 448, -448, 448],
        "float16": [0.5, 1.5, 2.5, -2.5, 17, 19, 1000, -1000, 2048],
    }
    assert wide(to_numpy(tw.reorder(on(device, x), "a", out_dtype=dtype))).tolist() == want[dtype]


class CountingTarget:
    """The interpreter, keeping the programs that it loads so that their counts can be read."""

    def __init__(self):
        self.capabilities, self._loaded = CpuTarget("cpu-avx2").capabilities, []

    def load(self, program, extents):
        self._loaded.append(InterpreterTarget(self.capabilities).load(program, extents))
        return self._loaded[-1]

    @property
    def multiplications(self):
        return sum(program.counts["multiplications"] for program in self._loaded)


@pytest.mark.parametrize("name", ["conv_transpose", "conv_backward_data", "conv_backward_weights"])
def test_no_inserted_zero_is_multiplied(name):
    x, w, y = (1, 16, 16, 16), (16, 16, 3, 3), (1, 16, 8, 8)
    keywords = {"stride": 2, "padding": 1}
    call = {
        "conv_transpose": Call(name, (y, w), (), keywords | {"output_padding": 1}),
        "conv_backward_data": Call(name, (y, w), (x,), keywords),
        "conv_backward_weights": Call(name, (y, x), (w,), keywords),
    }[name]
    target = CountingTarget()
    call.check([laid_out(array, "channels_last") for array in call.draw()], target=target)
    needed = np.prod(w) * 8 * 8
    # Inserted zeros would make it four times as many; ragged tiles add a little.
    assert 0.8 * needed <= target.multiplications <= 1.6 * needed


@pytest.mark.parametrize(("taps", "padding"), [(4, 0), (5, 1), (40, 3)])
def test_a_transpose_of_one_position_multiplies_each_weight_once(taps, padding):
    chance = np.random.default_rng(0)
    x = chance.standard_normal((3, 8, 1, 1), np.float32)
    w = chance.standard_normal((8, 5, taps, taps), np.float32)
    geometry = {"stride": 2, "padding": padding, "groups": 2}
    assert_close(tw.conv_transpose(x, w, **geometry), reference.conv_transpose(x, w, **geometry))
    assert "k (ic4)" in str(tw.explain(tw.conv_transpose, x, w, **geometry))
