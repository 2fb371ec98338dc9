"""Kernels that between them use all of the language, with their arrays and float64 results."""

import math

import numpy as np

import tilewright as tw
from examples.matmul import matmul, product
from tests.lang.support import BF16, aligned, normal, unwritten, wide
from tilewright import lang


@lang.kernel
def axpy(x, alpha, y):
    i, j = lang.dims(i=y.shape[0], j=y.shape[1])
    for tile in lang.tiles(i, j):
        lang.store(y[i, j][tile], alpha * lang.load(x[j][tile]) + lang.load(y[i, j][tile]))


@lang.kernel
def transpose(x, y):
    i, j = lang.dims(i=x.shape[0], j=x.shape[1])
    for tile in lang.tiles(i, j):
        lang.store(y[j, i][tile], lang.load(x[i, j][tile]))


@lang.kernel(writes=("y", "top"))
def softmax(x, y, top):
    row, column = lang.dims(row=x.shape[0], column=x.shape[1])
    for tile in lang.tiles(row):
        best, total = lang.Accumulator(tile, -math.inf), lang.Accumulator(tile)
        for part in lang.pipeline(x[row, column][tile]):
            values = lang.load(part)
            new = tw.maximum(best, lang.reduce(values, column, op="max"))
            shrinking = tw.exp(best - new)
            best[...] = new
            total[...] = total * shrinking + lang.reduce(tw.exp(values - new), column)
        for part, result in lang.pipeline(x[row, column][tile], y[row, column][tile]):
            lang.store(result, tw.exp(lang.load(part) - best) / total)
        lang.store(top[row][tile], best)


@lang.kernel
def max_pool(x, y):
    (i, p), c, r = lang.dims(m=y.shape[:2], c=y.shape[2], r=3)
    for tile in lang.tiles(y[i, p, c]):
        best = lang.Accumulator(tile, -math.inf)
        for part in lang.pipeline(x.padded(-math.inf)[i, 2 * p + r - 1, c][tile]):
            best[...] = tw.maximum(best, lang.reduce(lang.load(part), r, op="max"))
        lang.store(y[i, p, c][tile], best)


@lang.kernel
def gated(x, gate, up, skip, y):
    row, column, inner = lang.dims(k=x.shape[0], m=y.shape[1], n=x.shape[1])  # misleading names
    views = x[row, inner], gate[inner, column], up[inner, column]
    for tile in lang.tiles(row, column):
        gates, ups = lang.Accumulator(tile), lang.Accumulator(tile, 1)
        for a, b, c in lang.pipeline(*(view[tile] for view in views)):
            lang.multiply(gates, a, b)
            lang.multiply(ups, a, c)
        residual = lang.load(skip[row, column][tile])
        lang.store(y[row, column][tile], tw.silu(gates) * ups + residual)


@lang.kernel
def dequantised(a, codes, scales, c):
    m, n, k = lang.dims(m=c.shape[0], n=c.shape[1], k=a.shape[1])
    for tile in lang.tiles(m, n):
        sums = lang.Accumulator(tile)
        views = a[m, k], codes[k, n], scales[k // 8, n]
        for left, right, scale in lang.pipeline(*(view[tile] for view in views)):
            lang.multiply(sums, left, lang.load(right) / lang.load(scale))
        lang.store(c[m, n][tile], sums)


@lang.kernel
def best_score(a, b, best):
    m, n, k = lang.dims(m=a.shape[0], n=b.shape[1], k=a.shape[1])
    for tile in lang.tiles(m, n):
        sums = lang.Accumulator(tile)
        for left, right in lang.pipeline(a[m, k][tile], b[k, n][tile]):
            lang.multiply(sums, left, right)
        lang.store(best[m][tile], lang.reduce(sums - 100, n, op="max"))


@lang.kernel(writes=("middle", "y"))
def twice(x, w, middle, y):
    batch, m, n, k = lang.dims(b=x.shape[0], m=x.shape[1], n=w.shape[1], k=w.shape[0])
    product(x[batch, m, k], w[k, n], middle[batch, m, n])
    for tile in lang.tiles(batch, n):
        total = lang.Accumulator(tile)
        for part in lang.pipeline(middle[batch, m, n][tile]):
            total += lang.reduce(lang.load(part), m)
        lang.store(y[batch, n][tile], total)


def _axpy():
    x, y = normal(37), normal(5, 37)
    return axpy, [x, 0.5, y], {2: 0.5 * wide(x)[0] + y}


def _transpose():
    x = normal(19, 40, dtype=BF16)
    return transpose, [x, unwritten(40, 19)], {1: wide(x)[0].T}


def _softmax():
    x = aligned(normal(5, 300) - 20)
    powers = np.exp(*wide(x))
    want = {1: powers / powers.sum(1, keepdims=True), 2: x.max(1)}
    return softmax, [x, unwritten(5, 300), unwritten(5)], want


def _max_pool():
    x = aligned(normal(2, 7, 12) - 9)
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)], constant_values=-np.inf)
    want = np.maximum.reduce([padded[:, r : r + 7 : 2] for r in range(3)])
    return max_pool, [x, unwritten(2, 4, 12)], {1: want}


def _gated():
    x, gate, up = (
        normal(20, 136, dtype=BF16),
        normal(136, 24, dtype=BF16),
        normal(24, 136, dtype=BF16).T,
    )
    skip, (a, b, c) = normal(20, 24), wide(x, gate, up)
    want = (a @ b) / (1 + np.exp(-a @ b)) * (a @ c + 1) + skip
    return gated, [x, gate, up, skip, unwritten(20, 24)], {4: want}


def _dequantised():
    a, codes = normal(9, 72, dtype=np.float16), aligned(normal(72, 32) * 20, np.int8)
    scales = aligned(2.0 ** normal(9, 32).round())
    want = wide(a)[0] @ (codes / scales.repeat(8, 0))
    return dequantised, [a, codes, scales, unwritten(9, 32)], {3: want}


def _best_score():
    a, b = normal(21, 32, dtype=BF16), normal(32, 24, dtype=BF16)
    return best_score, [a, b, unwritten(21)], {2: np.matmul(*wide(a, b)).max(1) - 100}


def _twice():
    x, w = normal(2, 9, 6), normal(6, 10)
    middle = np.matmul(*wide(x, w))
    return twice, [x, w, unwritten(2, 9, 10), unwritten(2, 10)], {2: middle, 3: middle.sum(1)}


def _integers():
    a, b = aligned(normal(9, 64) * 40, np.int8), aligned(normal(16, 64) * 40, np.int8).T
    return matmul, [a, b, unwritten(9, 16, dtype=np.int32)], {2: np.matmul(*wide(a, b))}


def _ragged_and_turned():
    a, b = normal(21, 11, dtype=np.float16).T, normal(7, 21, dtype=np.float16).T
    return matmul, [a, b, unwritten(7, 11).T], {2: np.matmul(*wide(a, b))}


def _empty_sum():
    return matmul, [normal(3, 0), normal(0, 5), unwritten(3, 5)], {2: np.zeros((3, 5))}


CASES = {
    make.__name__[1:]: make
    for make in (
        *(_axpy, _transpose, _softmax, _max_pool, _gated, _dequantised, _best_score, _twice),
        *(_integers, _ragged_and_turned, _empty_sum),
    )
}
