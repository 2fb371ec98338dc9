"""Quantised inputs against their dequantised values."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import (
    CALLS,
    W,
    draw,
    dtype_named,
    every_device,
    laid_out,
    on,
    to_numpy,
    to_torch,
    wide,
)
from tilewright.bench.contract import assert_close


def scales(*shape):
    return (abs(draw(shape)) + 0.5) / 64


def real(x):
    if not isinstance(x, tw.Quantized):
        return wide(x)
    parts = [wide(1 if x.scale is None else x.scale), wide(x.zero_point)]
    if x.group_size:
        depth = x.values.shape[-2]
        parts = [p.repeat(x.group_size, -2)[..., :depth, :] if p.ndim else p for p in parts]
    return (wide(x.values) - parts[1]) * parts[0]


def moved(device, x):
    if not isinstance(x, tw.Quantized):
        return on(device, x)
    return tw.Quantized(*(on(device, p) for p in (x.values, x.scale, x.zero_point)), x.group_size)


def check(name, device, first, second, result, *bias):
    """Each input is a type, or a type with the other arguments of `Quantized`."""
    call = CALLS[name]
    inputs = [
        draw(shape, kind)
        if isinstance(kind, str)
        else tw.Quantized(draw(shape, kind[0]), *kind[1:])
        for shape, kind in zip(call.shapes, (first, second), strict=True)
    ]
    got = to_numpy(call.run([*(moved(device, x) for x in inputs), *bias], device))
    assert got.dtype == dtype_named(result)
    assert_close(got, call.expect([*map(real, inputs), *bias]))


@every_device
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "matmul"])
def test_zero_points_give_exact_integers_and_padding_is_a_real_zero(name, device):
    check(name, device, ("uint8", None, 131), ("int8", None, -7), "int32")


@every_device
@pytest.mark.parametrize(
    ("name", "first", "second", "result"),
    [
        ("conv", ("uint8", 0.02, 100), ("int8", scales(W[0], 1, 1, 1)), "float32"),
        (
            "conv",
            ("int8", scales(6, 1, 1)),
            ("uint8", 0.1, draw((10, 1, 1, 1), "uint8")),
            "float32",
        ),
        ("conv", "bfloat16", ("int8", scales(W[0], 1, 1, 1)), "bfloat16"),
        ("conv", ("float8_e4m3fn", 0.5), ("float8_e4m3fn", scales()), "float32"),
        ("conv_transpose", ("int8", scales(2, 1, 1, 1)), ("int8", scales(3, 1, 1)), "float32"),
        ("conv_transpose", "float32", ("int8", scales(W[0], 1, 1, 1)), "float32"),
        ("matmul", ("int8", scales(3, 5, 1)), ("int8", scales(21)), "float32"),
        ("matmul", ("uint8", None, 127.5), "int8", "float32"),
        ("matmul", "float16", ("uint8", scales(3, 21), draw((3, 21), "uint8"), 8), "float16"),
    ],
)
def test_scales(name, first, second, result, device):
    check(name, device, first, second, result)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int4", 0), ("uint4", 8)])
def test_four_bit_weights_with_group_scales(dtype, zero_point):
    check("matmul", "cpu", "float32", (dtype, scales(3, 5, 21), zero_point, 4), "float32")


def packed(values, axis):
    halves = np.moveaxis(values.astype(np.int8), axis, 0)
    pairs = np.moveaxis((halves[0::2] & 15) | (halves[1::2] << 4), 0, axis)
    return np.ascontiguousarray(pairs).view(values.dtype.name.replace("4", "8"))


@every_device
@pytest.mark.parametrize("axis", [-2, -1])
@pytest.mark.parametrize(("dtype", "zero_point"), [("int4", 0), ("uint4", draw((5, 22), "uint8"))])
def test_four_bit_weights_packed_two_to_a_byte(dtype, zero_point, axis, device):
    a, b = draw((7, 18)), tw.Quantized(draw((18, 22), dtype), scales(5, 22), zero_point, 4)
    weights = replace(moved(device, replace(b, values=packed(b.values, axis))), packed_axis=axis)
    assert_close(to_numpy(tw.matmul(on(device, a), weights)), wide(a) @ real(b))
    assert_close(to_numpy(tw.Matmul(weights)(on(device, a))), wide(a) @ real(b))


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize(("shape", "axis"), [((2, 40, 6), 1), ((2, 1), 0), ((3, 2), 1)])
def test_packed_weights_may_be_a_transposed_torch_tensor(shape, axis, target):
    pytest.importorskip("torch")
    a, b = draw((3, shape[-2]), "int8"), draw(shape, "int4")
    weights = tw.Quantized(to_torch(laid_out(packed(b, axis), "transposed")), packed_axis=axis)
    assert_close(to_numpy(tw.matmul(to_torch(a), weights, target=target)), wide(a) @ wide(b))


@pytest.mark.parametrize(
    ("values", "axis", "reason"),
    [
        (draw((2, 2, 3), "uint8"), 0, "must be -2"),
        (draw((2, 3), "uint8"), "k", "must be an integer"),
        (draw((2, 3), "uint4"), 0, "int8 or uint8"),
        (draw((2,), "uint8"), 0, "only a matmul's matrix b"),
        (draw((4, 3), "uint8"), 0, "summed axis: 4 and 8"),
    ],
)
def test_wrong_packing_is_refused(values, axis, reason):
    with pytest.raises(tw.TilewrightError, match=reason):
        tw.matmul(draw((5, 4)), tw.Quantized(values, packed_axis=axis))


@pytest.mark.parametrize("tag", ["aB2b", "Ab2a", "BA2a4b"])
@pytest.mark.parametrize("axis", [0, 1])
def test_packed_bytes_may_be_blocked(tag, axis):
    pairs = draw((6, 10), "uint8")
    codes = np.stack([pairs & 15, pairs >> 4], axis + 1).reshape((12, 10) if axis == 0 else (6, 20))
    a, b = draw((5, len(codes))), tw.Quantized(tw.reorder(pairs, tag), 0.5, 3, packed_axis=axis)
    assert_close(tw.matmul(a, b), a.astype(float) @ (codes - 3.0) / 2)


def test_the_bias_is_added_after_the_scales():
    check("conv", "cpu", ("int8", 0.01), ("int8", 0.03), "float32", draw(W[:1]))


def test_new_scales_and_zero_points_compile_nothing():
    check("matmul", "cpu", ("uint8", 0.5, 3), ("int8", 0.25), "float32")
    compiled = tw.cache_info().compiled
    check("matmul", "cpu", ("uint8", 0.1, 200), ("int8", 2), "float32")
    assert tw.cache_info().compiled == compiled


def test_a_layer_requantises_in_its_epilogue():
    a = tw.Quantized(draw((5, 19), "uint8"), 0.05, 120)
    b = tw.Quantized(draw((19, 21), "int8"), scales(21), 3)
    layer = tw.Matmul(b, epilogue=lambda y: y / 0.5 + 10, out_dtype=np.int8)
    for _ in range(2):
        assert_close(layer(a), real(a) @ real(b) / 0.5 + 10)
