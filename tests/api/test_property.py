"""Random operations, ranks, shapes, strides, types and epilogues against float64.

`TILEWRIGHT_TEST_SEEDS=100:400` runs other seeds than the usual few.
"""

import os
from random import Random

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import LAYOUTS, Call, draw, every_device, laid_out, on, to_numpy, wide
from tilewright.bench.contract import assert_close

SEEDS = range(*map(int, os.environ.get("TILEWRIGHT_TEST_SEEDS", "0:42").split(":")))
TYPES = ("float32",) * 3 + ("float64", "float16", "bfloat16", "float8_e4m3fn", "int8", "uint8")
SIZES = (1, 1, 2, 3, 5, 8, 16, 17, 33)


def convolution(name, random):
    rank, groups = random.choice((1, 2, 2, 3)), random.choice((1, 1, 2, 5))
    taps, stride, dilation = ([random.randint(1, n) for _ in range(rank)] for n in (4, 3, 2))
    padding = [(random.randint(-1, 3), random.randint(-1, 3)) for _ in range(rank)]
    outputs = [random.randint(1, 24 // rank**2 + 1) for _ in range(rank)]
    sizes = []
    for axis in range(rank):
        reach = (outputs[axis] - 1) * stride[axis] + (taps[axis] - 1) * dilation[axis] + 1
        if reach <= sum(padding[axis]):
            padding[axis] = (0, 0)
        sizes.append(reach - sum(padding[axis]) + random.randrange(stride[axis]))
    batch, ic, oc = random.randint(1, 3), random.choice(SIZES), random.choice(SIZES)
    x, w, y = (batch, groups * ic, *sizes), (groups * oc, ic, *taps), (batch, groups * oc, *outputs)
    shapes, extra = {
        "conv": ((x, w), ()),
        "conv_transpose": ((y, w), ()),
        "conv_backward_data": ((y, w), (x,)),
        "conv_backward_weights": ((y, x), (w,)),
    }[name]
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return Call(name, shapes, extra, keywords)


def matmul(name, random):
    stack = [random.randint(1, 3) for _ in range(random.randint(0, 2))]
    m, n, k = (random.choice((*SIZES, 64, 100)) for _ in range(3))

    def shape(*matrix):
        own = [random.choice((1, size, size)) for size in stack[random.randint(0, 1) :]]
        return (k,) if random.random() < 0.15 else (*own, *matrix)

    return Call(name, (shape(m, k), shape(k, n)))


def on_one_array(name, random):
    shape = tuple(random.choice(SIZES) for _ in range(random.randint(1, 4)))
    axes = random.sample(range(len(shape)), len(shape))
    if name == "reorder":
        return Call(name, (shape,), ("".join("abcd"[axis] for axis in axes),))
    reduced = tuple(axes[: random.randint(1, len(shape))])
    return Call(name, (shape,), (reduced, random.choice(("sum", "mean", "max", "min"))))


MAKERS = [
    ("conv", convolution),
    ("conv_transpose", convolution),
    ("conv_backward_data", convolution),
    ("conv_backward_weights", convolution),
    ("matmul", matmul),
    ("reduce", on_one_array),
    ("reorder", on_one_array),
]
EPILOGUES = [
    (None, lambda y: y, 0),
    (tw.relu, lambda y: np.maximum(y, 0), 0),
    (lambda y, z: tw.abs(y) * 0.5 + z, lambda y, z: abs(y) * 0.5 + z, 1),
    (lambda y, z, u: tw.where(u > 0, y, z), lambda y, z, u: np.where(u > 0, y, z), 2),
]


@every_device
@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_float64(seed, device):
    random = Random(seed)
    name, make = MAKERS[seed % len(MAKERS)]
    call, dtype = make(name, random), random.choice(TYPES)
    arrays = [laid_out(array, random.choice(LAYOUTS)) for array in call.draw(dtype)]
    y = call.expect(arrays)
    traced, plain, count = random.choice(EPILOGUES)
    shapes = [[random.choice((1, size, size)) for size in y.shape] for _ in range(count)]
    operands = [laid_out(draw(s, dtype, i), random.choice(LAYOUTS)) for i, s in enumerate(shapes)]
    # Halving a large integer sum rounds it in float32, so it cannot be exact as an integer.
    out_dtype = "float32" if count == 1 and "int" in dtype else None
    got = call.run(
        arrays,
        device,
        epilogue=traced,
        operands=[on(device, operand) for operand in operands],
        out_dtype=out_dtype,
    )
    want = np.asarray(plain(y, *map(wide, operands)))
    magnitudes = None
    if want.size < 256:
        magnitudes = np.asarray(call.expect([abs(wide(a)) for a in arrays]) + abs(want))
    assert_close(to_numpy(got), want, magnitudes=magnitudes)
