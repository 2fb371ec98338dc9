"""The kinds of input that have broken other libraries, each on every operation."""

import json
import mmap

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
    to_numpy,
)
from tilewright.bench import reference

pytestmark = every_device


def convolutions(x, w, **keywords):
    """All four convolutions of one forward problem."""
    y = reference.conv(np.zeros(x), np.zeros(w), **keywords).shape
    return [
        Call("conv", (x, w), (), keywords),
        Call("conv_transpose", (y, w), (), keywords),
        Call("conv_backward_data", (y, w), (x,), keywords),
        Call("conv_backward_weights", (y, x), (w,), keywords),
    ]


def each(*calls):
    return pytest.mark.parametrize("call", calls, ids=[call.name for call in calls])


@every_operation
@pytest.mark.parametrize("layout", ["sliced", "expanded", "flipped", "ragged"])
def test_any_strides_with_nan_between_the_elements(call, layout, device):
    call.check([laid_out(array, layout) for array in call.draw()], device)


@every_operation
def test_misaligned_bases(call, device):
    call.check([laid_out(array, "offset") for array in call.draw("float16")], device)


@each(
    *convolutions((1, 1, 9, 1), (24, 1, 3, 1), padding=(1, 0)),
    Call("matmul", ((1, 1, 7), (1, 7, 1))),
    Call("reduce", ((1, 1, 9, 1),), (1,)),
    Call("reorder", ((1, 1, 9, 1),), ("nhwc",)),
)
def test_axes_of_size_one_may_have_any_stride(call, device):
    def with_odd_strides(array):
        pairs = zip(array.shape, array.strides, strict=True)
        strides = [step if size > 1 else 12345 * array.itemsize for size, step in pairs]
        return np.lib.stride_tricks.as_strided(array, array.shape, strides)

    arrays = [laid_out(array, "channels_last") for array in call.draw()]
    call.check(arrays, device)
    compiled = tw.cache_info().compiled
    call.check([with_odd_strides(array) for array in arrays], device)
    assert tw.cache_info().compiled == compiled


@each(
    *convolutions((0, 4, 5), (6, 4, 3)),
    *convolutions((2, 0, 5), (6, 0, 3)),
    *convolutions((2, 4, 5), (0, 4, 3)),
    Call("matmul", ((4, 5, 0), (4, 0, 7))),
    Call("matmul", ((0, 5, 3), (3, 7))),
    Call("reduce", ((3, 0, 2),), (1,)),
    Call("reduce", ((3, 0, 2),), (2,)),
    Call("reorder", ((3, 0, 2),), ("acb",)),
)
def test_an_empty_sum_is_zero_and_still_has_its_epilogue(call, device):
    got = to_numpy(call.run(call.draw(), device, epilogue=lambda y: y + 3))
    assert got.shape == call.expect(call.draw()).shape
    assert (got == 3).all()


@every_operation
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_reaches_only_the_outputs_that_depend_on_it(call, value, device):
    arrays = call.draw()
    activations = arrays[1 if call.name == "conv_backward_weights" else 0]
    activations.flat[0] = activations.flat[activations.shape[-1]] = value
    got = call.check(arrays, device)
    assert 0 < np.count_nonzero(~np.isfinite(got)) < got.size / 2


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("conv")])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_padding_is_a_real_zero_against_weights_that_are_not_finite(name, value, device):
    arrays = CALLS[name].draw()
    arrays[0 if name == "conv_backward_weights" else 1].flat[0] = value
    got = CALLS[name].check(arrays, device)
    assert np.isnan(got).any()
    assert np.isfinite(got).any()


@each(
    Call("conv", ((1, 512, 5), (2, 512, 3))),
    Call("conv_transpose", ((1, 1536, 3), (1536, 2, 1))),
    Call("conv_backward_data", ((1, 1536, 3), (1536, 2, 1)), ((1, 2, 3),)),
    Call("conv_backward_weights", ((3, 2, 512), (3, 2, 513)), ((2, 2, 2),)),
    Call("matmul", ((20, 1536), (1536, 36))),
    Call("reduce", ((3, 1536),), (1,)),
)
def test_long_bfloat16_sums_are_kept_in_float32(call, device):
    ones = [np.ones(shape, dtype_named("bfloat16")) for shape in call.shapes]
    assert (call.check(ones, device) == 1536).all()


@every_operation
def test_int8_products_do_not_saturate(call, device):
    extremes = [np.full(shape, -128, np.int8) for shape in call.shapes]
    for arrays in (call.draw("int8"), extremes):
        got = to_numpy(call.run(arrays, device))
        assert got.dtype == (np.int8 if call.name == "reorder" else np.int32)
        assert (got == call.expect(arrays)).all()


@each(
    *convolutions((2, 24, 10, 10), (24, 1, 3, 3), stride=2, padding=1, groups=24),
    *convolutions((2, 10, 23), (4, 10, 5), stride=3, padding=1),
    *convolutions((2, 5, 24, 15), (3, 5, 3, 4), stride=(2, 1), padding=(3, 1), dilation=(4, 1)),
    *convolutions((2, 6, 1, 1), (1, 6, 93, 1), stride=(1, 2), padding=47),
)
def test_awkward_geometry(call, device):
    call.check(call.draw(), device)


@each(
    *convolutions((66000, 1, 2), (1, 1, 2)),
    Call("matmul", ((66000, 1, 2), (66000, 2, 1))),
    Call("reduce", ((66000, 2),), (1,)),
    Call("reorder", ((66000, 2, 2),), ("acb",)),
)
def test_a_batch_above_65535(call, device):
    call.check(call.draw(), device)


def spread_out(array, device):
    """The array with 2**32 elements between the ends of its first axis, nearly all untouched."""
    strides = (2**32 // (len(array) - 1) + 64, *array.strides[1:])
    size = strides[0] * (len(array) - 1) + array[0].size
    if device == "cpu":
        view = np.ndarray(array.shape, array.dtype, mmap.mmap(-1, size), 0, strides)
        view[...] = array
        return view
    import torch

    view = torch.empty(size, dtype=torch.int8, device=device).as_strided(array.shape, strides)
    return view.copy_(torch.from_numpy(array))


@every_operation
def test_offsets_past_32_bits(call, device):
    arrays = call.draw("int8")
    want = call.expect(arrays).clip(-128, 127)
    out = spread_out(np.zeros(want.shape, np.int8), device)
    call.run([spread_out(arrays[0], device), *arrays[1:]], device, out=out)
    assert (to_numpy(out) == want).all()


def test_an_unfolded_size_past_32_bits(device):
    call = Call("conv", ((1, 1, 2**20 + 4100), (1, 1, 4100)))
    ramp = np.arange(call.shapes[0][-1], dtype=np.float32) % 7
    got = to_numpy(call.run([ramp[None, None], np.ones(call.shapes[1], np.float32)], device))
    sums = np.concatenate([[0], ramp.cumsum(dtype=np.float64)])
    assert (got[0, 0] == sums[4100:] - sums[:-4100]).all()


def test_too_much_output_padding_is_refused(device):
    call = CALLS["conv_transpose"]
    with pytest.raises(ValueError, match="output_padding"):
        call.run(call.draw(), device, output_padding=(2, 0))


def call_of(case):
    x, w = tuple(case["x"]), tuple(case["w"])
    if case["op"] == "matmul":
        return Call("matmul", (x, w))
    keywords = {key: case[key] for key in ("stride", "padding", "dilation", "groups")}
    if case["op"] == "conv_transpose":
        keywords["output_padding"] = case["output_padding"]
        return Call("conv_transpose", (x, w), (), keywords)
    return next(call for call in convolutions(x, w, **keywords) if call.name == case["op"])


def test_the_reported_cases_themselves(shared, device, subtests):
    for line in (shared / "cases/reported.jsonl").read_text().splitlines():
        case = json.loads(line)
        call = call_of(case)
        first, second = call.draw(case["dtype"])
        if case["fill"] == "ones":
            first, second = np.ones_like(first), np.ones_like(second)
        elif case["fill"] == "nan_corner":
            first.flat[0] = np.nan
        arrays = [laid_out(first, case["x_layout"]), laid_out(second, case["w_layout"])]
        if case["bias"]:
            arrays.append(draw(call.expect(arrays).shape[1:2]))
        with subtests.test(case["id"]):
            if case["expect"] == "match":
                call.check(arrays, device)
            else:
                with pytest.raises(tw.ArgumentError):
                    call.run(arrays, device)
