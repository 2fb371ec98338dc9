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


@lang.kernel(writes=("mean", "top"))
def column_statistics(x, shift, mean, top):
    row, column = lang.dims(row=x.shape[0], column=x.shape[1])
    for tile in lang.tiles(row, column, row=8):
        part, moved = lang.load(x[row, column][tile]), lang.load(shift[column][tile])
        lang.store(mean[column][tile], lang.reduce(part, row) / x.shape[0] + moved)
        lang.store(top[column][tile], lang.reduce(part, row, op="max"))


@lang.kernel(writes=("c", "squares"))
def product_and_norms(a, b, c, squares):
    m, n, k = lang.dims(m=a.shape[0], n=b.shape[1], k=a.shape[1])
    for tile in lang.tiles(m, n, n=32):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
            lang.multiply(sums, *parts)
        lang.store(c[m, n][tile], sums)
        lang.store(squares[m][tile], lang.reduce(sums * sums, n))


@lang.kernel
def normalised_product(x, w, y):
    m, n, k = lang.dims(m=x.shape[0], n=w.shape[1], k=x.shape[1])
    for tile in lang.tiles(m, n):
        squares, sums = lang.Accumulator(m), lang.Accumulator(tile)
        for part in lang.pipeline(x[m, k][tile]):
            squares += lang.reduce(lang.load(part) ** 2, k)
        for part, weights in lang.pipeline(x[m, k][tile], w[k, n][tile]):
            lang.multiply(sums, lang.load(part) / tw.sqrt(squares), weights)
        lang.store(y[m, n][tile], sums)


@lang.kernel
def two_products(a, b, c, d, y):
    m, n, k, j = lang.dims(m=y.shape[0], n=y.shape[1], k=a.shape[1], j=c.shape[1])
    for tile in lang.tiles(m, n):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
            lang.multiply(sums, *parts)
        sums[...] = tw.relu(sums)
        for left, right in lang.pipeline(c[m, j][tile], d[j, n][tile]):
            lang.multiply(sums, right, left)
        lang.store(y[m, n][tile], sums)


@lang.kernel
def decaying_product(a, b, y):
    m, n, k, t = lang.dims(m=y.shape[0], n=y.shape[1], k=a.shape[2], t=a.shape[0])
    for tile in lang.tiles(m, n):
        sums = lang.Accumulator(tile)
        for step in lang.pipeline(t):
            sums *= 0.5
            for parts in lang.pipeline(a[t, m, k][tile][step], b[k, n][tile]):
                lang.multiply(sums, *parts)
        lang.store(y[m, n][tile], sums)


@lang.kernel
def ramps(x, y):
    (i, j), c = lang.dims(m=x.shape[:2], c=x.shape[2])
    for tile in lang.tiles(i, c):
        value = lang.load(x[i, j, c][tile])
        lang.store(y[i, j, c][tile], tw.where(c > j, value * (i - 2 * c), j / x.shape[1]))


def _column_statistics():
    x, shift = normal(75, 21), normal(21)
    want = {2: wide(x)[0].mean(0) + shift, 3: x.max(0)}
    return column_statistics, [x, shift, unwritten(21), unwritten(21)], want


def _product_and_norms():
    a, b = normal(21, 32, dtype=BF16), normal(32, 72, dtype=BF16)
    c = np.matmul(*wide(a, b))
    return product_and_norms, [a, b, unwritten(21, 72), unwritten(21)], {2: c, 3: (c * c).sum(1)}


def _normalised_product():
    x, w = normal(19, 40), normal(40, 24)
    want = wide(x)[0] / np.linalg.norm(*wide(x), axis=1, keepdims=True) @ w
    return normalised_product, [x, w, unwritten(19, 24)], {2: want}


def _two_products():
    arrays = [normal(*shape, dtype=BF16) for shape in ((20, 136), (136, 24), (20, 72), (72, 24))]
    a, b, c, d = wide(*arrays)
    return two_products, [*arrays, unwritten(20, 24)], {4: np.maximum(a @ b, 0) + c @ d}


def _decaying_product():
    a, b = normal(3, 20, 32, dtype=BF16), normal(32, 24, dtype=BF16)
    want = np.tensordot([0.25, 0.5, 1], np.matmul(*wide(a, b)), 1)
    return decaying_product, [a, b, unwritten(20, 24)], {2: want}


def _ramps():
    x, (i, j, c) = normal(3, 5, 7), np.indices((3, 5, 7))
    return ramps, [x, unwritten(3, 5, 7)], {1: np.where(c > j, x * (i - 2 * c), j / 5)}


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
        *(_integers, _ragged_and_turned, _empty_sum, _ramps),
        *(_column_statistics, _product_and_norms, _normalised_product),
        *(_two_products, _decaying_product),
    )
}
