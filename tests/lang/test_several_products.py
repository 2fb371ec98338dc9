"""Multiplies that must agree with each other, and with the loops beside them, on a tiling."""

import numpy as np
import pytest

import tilewright as tw
from examples.attention import attention
from tests.lang.support import BF16, assert_close, normal, steered, unwritten, wide
from tests.lang.test_across_tiles import on_each_table
from tests.lang.test_chains import BOUNDS, attended, error
from tests.schedules.forcing import with_processors
from tilewright import lang
from tilewright.targets.cuda.table import SM90
from tilewright.targets.interpreter.target import InterpreterTarget


@pytest.mark.parametrize(("keys", "size"), [(64, 256), (100, 32)])
def test_two_warpgroups_go_from_tile_to_tile_without_deadlock(keys, size):
    def shortlist(candidates):
        wanted = {"j64", f"d{size}", f"e{min(size, 128)}", "m2"}
        return [x for x in candidates if wanted <= {*x.label.split()}]

    q, k, v = (normal(1, 1, length, size, dtype=BF16) for length in (200, keys, keys))
    out, target = unwritten(*q.shape), InterpreterTarget(with_processors(SM90, 1))
    attention(q, k, v, 0.2, out, target=steered(target, shortlist))
    assert error(out, attended(q, k, v, 0.2)) < BOUNDS[BF16]


def test_attention_takes_dynamic_lengths():
    axes = dict.fromkeys(("q", "k", "v", "out"), (2,))
    dynamic = lang.kernel(dynamic=axes)(attention.__wrapped__)
    for queries, keys in ((70, 150), (1, 2), (130, 3)):
        q, k, v = (normal(1, 1, length, 32, dtype=BF16) for length in (queries, keys, keys))
        dynamic(q, k, v, 0.2, out := unwritten(*q.shape), True, target="interpreter")
        assert error(out, attended(q, k, v, 0.2, True)) < BOUNDS[BF16]


@on_each_table
def test_products_agree_on_which_dimension_is_the_batch(target):
    @lang.kernel
    def shared_and_own(x, w, y, z, out):
        band, m, n, k = lang.dims(band=2, m=16, n=24, k=8)  # the library has bands of its own
        for tile in lang.tiles(band, m, n):
            sums = lang.Accumulator(tile)
            for step in lang.pipeline(k):
                lang.multiply(sums, x[m, k][tile][step], w[k, n, band][tile][step])
                lang.multiply(sums, z[band, k, n][tile][step], y[band, m, k][tile][step])
            lang.store(out[band, m, n][tile], sums)

    arrays = normal(16, 8), normal(8, 24, 2), normal(2, 16, 8), normal(2, 8, 24)
    shared_and_own(*arrays, out := unwritten(2, 16, 24), target=target)
    x, w, y, z = wide(*arrays)
    assert_close(out, x @ w.transpose(2, 0, 1) + y @ z)


@on_each_table
def test_tf32_and_float32_products_share_an_accumulator(target):
    @lang.kernel
    def twice(a, b, c):
        m, n, k = lang.dims(m=32, n=32, k=32)
        for tile in lang.tiles(m, n):
            sums = lang.Accumulator(tile)
            for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
                lang.multiply(sums, *parts, precision="tf32")
                lang.multiply(sums, *parts)
            lang.store(c[m, n][tile], sums)

    a = normal(32, 32)
    twice(a, a, c := unwritten(32, 32), target=target)
    assert_close(c, 2 * np.matmul(*wide(a, a)), 1e-3)


@on_each_table
def test_a_dimension_is_summed_by_a_multiply_and_by_a_reduction(target):
    @lang.kernel
    def shifted(a, b, shifts, c):
        m, n, r, k = lang.dims(m=16, n=16, r=3, k=16)
        for tile in lang.tiles(m, n):
            sums = lang.Accumulator(tile)
            for left, right in lang.pipeline(a[r, m, k][tile], b[r, k, n][tile]):
                lang.multiply(sums, lang.load(left), right)
            for part in lang.pipeline(shifts[m, r][tile]):
                sums += lang.reduce(lang.load(part), r)
            lang.store(c[m, n][tile], sums)

    a, shifts, c = normal(3, 16, 16), normal(16, 3), unwritten(16, 16)
    shifted(a, a, shifts, c, target=target)
    assert_close(c, np.matmul(*wide(a, a)).sum(0) + shifts.sum(1, keepdims=True))


def test_an_operand_cannot_be_overwritten_while_other_tiles_multiply_it():
    @lang.kernel(writes="a")
    def in_place(a, b):
        m, n, k = lang.dims(m=8, n=300, k=300)
        for tile in lang.tiles(m, n):
            sums = lang.Accumulator(tile)
            for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
                lang.multiply(sums, *parts)
            lang.store(a[m, n][tile], sums)

    with pytest.raises(tw.KernelError, match=r"could overwrite a\[m, k\]"):
        in_place(normal(8, 300), normal(300, 300))
