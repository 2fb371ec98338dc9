"""Reductions along dimensions that are cut among tiles, which a second kernel finishes."""

import numpy as np
import pytest

import tilewright as tw
from tests.lang.support import TARGETS, aligned, assert_close, normal, unwritten, wide
from tilewright import lang

on_each_table = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@lang.kernel(dynamic={"x": (0,)})
def over_rows(x, y, op):
    m, n = lang.dims(m=x.shape[0], n=x.shape[1])
    for tile in lang.tiles(m, n):
        lang.store(y[n][tile], lang.reduce(lang.load(x[m, n][tile]), m, op=op))


@pytest.mark.parametrize(("op", "want"), [("sum", 0), ("max", -np.inf), ("min", np.inf)])
def test_a_reduction_of_no_rows_is_stored(op, want):
    y = unwritten(5)
    over_rows(unwritten(0, 5), y, op)
    assert (y == want).all()


@pytest.mark.parametrize(("dtype", "op"), [(np.int32, "sum"), (np.uint8, "max"), (np.int8, "min")])
def test_integers_stay_exact(dtype, op):
    x = aligned(np.random.default_rng(0).integers(1, np.iinfo(dtype).max, (9000, 3)), dtype)
    y = unwritten(3, dtype=np.int64)
    over_rows(x, y, op)
    np.testing.assert_array_equal(y, getattr(x.astype(np.int64), op)(0))


@on_each_table
def test_a_result_may_use_what_another_overwrites(target):
    @lang.kernel(writes=("total", "change"))
    def update(x, total, change):
        m, n = lang.dims(m=x.shape[0], n=x.shape[1])
        for tile in lang.tiles(m, n):
            old, new = lang.load(total[n][tile]), lang.reduce(lang.load(x[m, n][tile]), m)
            lang.store(total[n][tile], new)
            lang.store(change[n][tile], new - old)

    x, total, change = normal(5000, 3), normal(3), unwritten(3)
    want = x.sum(0, float) - total
    update(x, total, change, target=target)
    assert_close(change, want)


@on_each_table
def test_rows_and_columns_are_reduced_in_one_loop(target):
    @lang.kernel(writes=("means", "peaks"))
    def margins(x, weights, means, peaks):
        m, n = lang.dims(m=x.shape[0], n=x.shape[1])
        for tile in lang.tiles(m, n):
            value, weight = lang.load(x[m, n][tile]), lang.load(weights[m][tile])
            lang.store(means[n][tile], lang.reduce(value * weight, m) / lang.reduce(weight, m))
            lang.store(peaks[m][tile], lang.reduce(value, n, op="max"))

    x, weights, means, peaks = normal(40, 1100), abs(normal(40)), unwritten(1100), unwritten(40)
    margins(x, weights, means, peaks, target=target)
    assert_close(means, np.average(wide(x)[0], 0, weights))
    np.testing.assert_array_equal(peaks, x.max(1))


@on_each_table
def test_a_short_reduction_feeds_one_across_tiles(target):
    @lang.kernel
    def sum_of_peaks(x, y):
        m, n = lang.dims(m=x.shape[0], n=x.shape[1])
        for tile in lang.tiles(m, n):
            peaks = lang.reduce(lang.load(x[m, n][tile]), n, op="max")
            lang.store(y[()][tile], lang.reduce(peaks, m))

    x, y = normal(1000, 12), unwritten()
    sum_of_peaks(x, y, target=target)
    assert_close(y, x.max(1).sum(dtype=float))


@lang.kernel
def over_a_batch(a, b, c):
    g, m, n, k = lang.dims(g=3, m=8, n=16, k=16)
    for tile in lang.tiles(g, m, n):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(a[g, m, k][tile], b[g, k, n][tile]):
            lang.multiply(sums, *parts)
        if len(c.shape) == 2:
            lang.store(c[m, n][tile], lang.reduce(sums, g, op="max"))
        else:
            lang.store(c[g, m, n][tile], sums - lang.reduce(sums, g))


@on_each_table
def test_products_are_reduced_along_their_batch(target):
    a, b, c = normal(3, 8, 16), normal(3, 16, 16), unwritten(8, 16)
    over_a_batch(a, b, c, target=target)
    assert_close(c, np.matmul(*wide(a, b)).max(0))
    with pytest.raises(tw.KernelError, match="one element along g"):
        over_a_batch(a, b, unwritten(3, 8, 16), target=target)
