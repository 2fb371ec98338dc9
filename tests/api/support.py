"""Random arrays in awkward layouts, on either device, and one small call of each operation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.bench import reference
from tilewright.bench.contract import assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYOUTS = ("contiguous", "channels_last", "transposed", "sliced", "expanded", "flipped", "offset")


def dtype_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def draw(shape, dtype="float32", seed=0):
    """Normal floats, or integers over their type's whole range."""
    generator = np.random.default_rng([seed, *shape])
    if "int" in dtype:
        limits = ml_dtypes.iinfo(dtype_named(dtype))
        values = generator.integers(limits.min, limits.max, shape, endpoint=True)
    else:
        values = generator.standard_normal(shape)
    return np.asarray(values).astype(dtype_named(dtype))


def laid_out(array, layout):
    """The same values in other memory, except that `expanded` repeats the first of them.

    Whatever lies between and around the elements is NaN, or for integers a large number.
    """
    if layout == "contiguous" or array.ndim == 0:
        return array
    if layout == "expanded":
        return np.broadcast_to(array[:1], array.shape)
    if layout == "flipped":
        return array[..., ::-1].copy()[..., ::-1]
    if layout in ("channels_last", "transposed"):
        axis = min(1, array.ndim - 1) if layout == "channels_last" else max(array.ndim - 2, 0)
        return np.moveaxis(np.moveaxis(array, axis, -1).copy(), -1, axis)
    poison = 99 if "int" in array.dtype.name else np.nan
    *outer, width = array.shape
    if layout == "offset":
        view = np.full(array.size + 2, poison, array.dtype)[1:-1].reshape(array.shape)
    elif layout == "sliced":
        view = np.full((*outer, 2 * width), poison, array.dtype)[..., ::2]
    else:
        assert layout == "ragged"
        view = np.full((*outer, width + 1), poison, array.dtype)[..., :width]
    view[...] = array
    return view


def to_torch(array, device="cpu"):
    """With the same strides and misalignment, unless a stride is negative, which PyTorch lacks."""
    import torch

    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device=device)
    if min(array.strides, default=0) < 0:
        array = array.copy()
    low, high = np.lib.array_utils.byte_bounds(array)
    shift = low % 16 // array.itemsize
    span = np.lib.stride_tricks.as_strided(
        array.view(f"u{array.itemsize}"), [(high - low) // array.itemsize], [array.itemsize]
    )
    memory = torch.from_numpy(np.concatenate([np.zeros(shift, span.dtype), span]).view(np.uint8))
    strides = [step // array.itemsize for step in array.strides]
    return memory.to(device).view(dtype).as_strided(array.shape, strides, shift)


def on(device, array):
    return (
        array if device == "cpu" or not isinstance(array, np.ndarray) else to_torch(array, device)
    )


def to_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    import torch

    bits = array.cpu().view(getattr(torch, f"int{8 * array.element_size()}"))
    return bits.numpy().view(dtype_named(str(array.dtype).removeprefix("torch.")))


def wide(array):
    return np.asarray(array).astype(np.float64)


def erf(x):
    return np.vectorize(math.erf, otypes=[float])(x)


def reduce_reference(x, axis, op="sum"):
    return np.asarray(getattr(np, op)(wide(x), axis))


REFERENCES = {
    "conv": reference.conv,
    "conv_transpose": reference.conv_transpose,
    "conv_backward_data": reference.conv_backward_data,
    "conv_backward_weights": reference.conv_backward_weights,
    "matmul": reference.matmul,
    "reduce": reduce_reference,
    "reorder": lambda x, layout: wide(x),
}


@dataclass(frozen=True)
class Call:
    """An operation with its arrays' shapes, its other positional arguments and its keywords."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    extra: tuple = ()
    keywords: dict = field(default_factory=dict)

    def draw(self, dtype="float32"):
        return [draw(shape, dtype, seed) for seed, shape in enumerate(self.shapes)]

    def run(self, arrays, device="cpu", **common):
        function: Callable = getattr(tw, self.name)
        return function(*(on(device, a) for a in arrays), *self.extra, **self.keywords, **common)

    def expect(self, arrays):
        return np.asarray(REFERENCES[self.name](*arrays, *self.extra, **self.keywords))

    def check(self, arrays, device="cpu", **common):
        got = to_numpy(self.run(arrays, device, **common))
        want = self.expect(arrays)
        magnitudes = self.expect([abs(wide(a)) for a in arrays]) if want.size < 32 else None
        assert_close(got, want, magnitudes=magnitudes)
        return got


_WINDOW = {"stride": (2, 1), "padding": (1, 0), "groups": 2}
X, W, Y = (2, 6, 7, 9), (10, 3, 2, 3), (2, 10, 4, 7)
CALLS = {
    call.name: call
    for call in (
        Call("conv", (X, W), (), _WINDOW),
        Call("conv_transpose", (Y, W), (), _WINDOW),
        Call("conv_backward_data", (Y, W), (X,), _WINDOW),
        Call("conv_backward_weights", (Y, X), (W,), _WINDOW),
        Call("matmul", ((3, 5, 19), (3, 19, 21))),
        Call("reduce", (X,), ((0, 2),)),
        Call("reorder", (X,), ("nhwc",)),
    )
}
every_operation = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
every_device = pytest.mark.parametrize("device", DEVICES)
