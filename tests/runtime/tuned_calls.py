"""The calls of `samples/tuning-v1-every-kind.json`, on machines whose sizes are fixed.

Release 0.1.0 wrote that file. It gave each of these calls a candidate of a kind that no earlier
call had, and added that candidate's `kinds` to the entry.
"""

import itertools

import ml_dtypes

import tilewright as tw
from tilewright import lang
from tilewright.runtime.arrays import Placeholder

TARGETS = ("cpu-avx512", "cpu-amx", "cuda-sm80", "cuda-sm90")
THREADS, CACHE_BYTES = 4, {1: 48 * 1024, 2: 1024 * 1024}


@lang.kernel
def product(a, b, c):
    m, n, k = lang.dims(m=c.shape[0], n=c.shape[1], k=a.shape[1])
    for tile in lang.tiles(m, n):
        sums = lang.Accumulator(tile)
        for a_part, b_part in lang.pipeline(a[m, k][tile], b[k, n][tile]):
            lang.multiply(sums, a_part, b_part)
        lang.store(c[m, n][tile], sums)


@lang.kernel
def doubled(x, y):
    m, n = lang.dims(m=x.shape[0], n=x.shape[1])
    for tile in lang.tiles(m, n):
        lang.store(y[m, n][tile], lang.load(x[m, n][tile]) * 2)


def array(dtype, *shape, last=False):
    order = [0, *range(2, len(shape)), 1] if last else list(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return Placeholder(shape, dtype, tuple(strides))


def calls(target):
    """Each is an operation, its arguments and its keywords."""
    dtype = "float32" if target == "cpu-avx512" else ml_dtypes.bfloat16.__name__
    for batch, last in itertools.product((2, 8), (True, False)):
        # Channels, groups, outputs, side, taps and stride.
        for c, groups, outputs, side, taps, stride in (
            (64, 1, 64, 16, 3, 1),
            (32, 1, 48, 14, 3, 2),
            (3, 1, 32, 32, 3, 1),
            (64, 8, 64, 16, 3, 1),
            (32, 32, 32, 24, 7, 1),
        ):
            x = array(dtype, batch, c, side, side, last=last)
            w = array(dtype, outputs, c // groups, taps, taps, last=last)
            y = array(dtype, batch, outputs, side // stride, side // stride, last=last)
            keywords = {"stride": stride, "padding": taps // 2, "groups": groups}
            yield tw.conv, (x, w), keywords
            yield tw.conv_backward_weights, (y, x, w.shape), keywords
            if stride > 1:
                yield tw.conv_backward_data, (y, w, x.shape), keywords
    for rows, type_ in itertools.product((64, 256), (dtype, "float32")[: 1 + ("cuda" in target)]):
        a, b, c = array(type_, rows, 2048), array(type_, 2048, 128), array(type_, rows, 128)
        yield tw.matmul, (a, b), {}
        yield product, (a, b, c), {}
        yield doubled, (c, c), {}
