"""Multiplies that must agree with each other, and with the loops beside them, on a tiling."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from examples.attention import attention
from examples.matmul import matmul
from examples.mlp import mlp
from tests.lang.support import (
    BF16,
    TARGETS,
    aligned,
    assert_close,
    normal,
    steered,
    unwritten,
    wide,
)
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


@on_each_table
def test_what_several_tiles_share_is_stored_by_one_of_them(target):
    @lang.kernel(writes=("c", "totals"))
    def with_row_totals(a, b, before, c, totals):
        m, n, k = lang.dims(m=20, n=100, k=32)
        for tile in lang.tiles(m, n, n=32):
            sums, total = lang.Accumulator(tile), lang.Accumulator(m, lang.load(before[m][tile]))
            for left, right in lang.pipeline(a[m, k][tile], b[k, n][tile]):
                lang.multiply(sums, left, right)
                total += lang.reduce(lang.load(left), k)
            lang.store(c[m, n][tile], sums + total)
            lang.store(totals[m][tile], total)

    a, b, totals = normal(20, 32, dtype=BF16), normal(32, 100, dtype=BF16), normal(20)
    want = wide(a)[0].sum(1) + totals
    with_row_totals(a, b, totals, c := unwritten(20, 100), totals, target=target)
    assert_close(totals, want)
    assert_close(c, np.matmul(*wide(a, b)) + want[:, None])


def test_a_tiling_that_overflows_staging_memory_does_not_come_free():
    q, k, v = (normal(1, 1, *shape, dtype=BF16) for shape in ((60, 256), (96, 256), (96, 16)))
    target = steered(
        TARGETS["sm80"], lambda candidates: [x for x in candidates[:1] if x.clocks > 0]
    )
    attention(q, k, v, 0.05, out := unwritten(1, 1, 60, 16), target=target)
    assert error(out, attended(q, k, v, 0.05)) < BOUNDS[BF16]


@lang.kernel
def squared(a, b, c):
    """`(a @ b) @ (a @ b).T`, whose second product has no type but float32."""
    m, n, k, p = lang.dims(m=16, n=16, k=32, p=16)
    for tile in lang.tiles(m, p):
        result = lang.Accumulator(tile)
        for columns in lang.pipeline(n):
            left, right = lang.Accumulator((m, n)), lang.Accumulator((p, n))
            for step in lang.pipeline(k):
                lang.multiply(left, a[m, k][tile][step], b[k, n][columns][step])
                lang.multiply(right, a[p, k][tile][step], b[k, n][columns][step])
            lang.multiply(result, left, right)
        lang.store(c[m, p][tile], result)


@on_each_table
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, np.float64])
def test_two_products_are_the_operands_of_a_third(dtype, target):
    a, b = normal(16, 32, dtype=dtype), normal(32, 16, dtype=dtype)
    squared(a, b, c := unwritten(16, 16), target=target)
    product = np.matmul(*wide(a, b))
    assert_close(c, product @ product.T, 1e-3)


def test_a_product_of_integers_that_is_repeated_does_not_wrap():
    @lang.kernel
    def repeated(a, c):
        m, n, r, k = lang.dims(m=16, n=16, r=5000, k=32)
        for tile in lang.tiles(m, n):
            sums = lang.Accumulator(tile)
            for step in lang.pipeline(r, k):
                lang.multiply(sums, a[m, k][tile][step], a[n, k][tile][step])
            lang.store(c[m, n][tile], sums)

    repeated(np.full((16, 32), -128, np.int8), c := unwritten(16, 16, dtype=np.int64))
    assert (c == 5000 * 32 * 128**2).all()


def test_a_dynamic_product_may_first_come_with_one_result():
    dynamic = lang.kernel(dynamic={"a": (0,), "c": (0,)})(matmul.__wrapped__)
    for rows in (1, 9):
        a, b, c = normal(rows, 64), normal(64, 1), unwritten(rows, 1)
        dynamic(a, b, c)
        assert_close(c, np.matmul(*wide(a, b)))


@on_each_table
def test_a_first_product_may_have_no_terms(target):
    x, w1, bias, w2 = (np.full(shape, 9, BF16) for shape in ((4, 0), (0, 8), (8,), (8, 8)))
    mlp(x, w1, bias, w2, y := unwritten(4, 8), target=target)
    assert (y == 8 * 9 * 9).all()


@lang.kernel(writes=("a", "c"))
def overwriting(a, b, c, too_early):
    m, n, k = lang.dims(m=16, n=64, k=32)
    for tile in lang.tiles(m, n, m=16, n=64, warps=1 if too_early else 4):
        sums = lang.Accumulator(tile)
        for left, right in lang.pipeline(a[m, k][tile], b[k, n][tile]):
            lang.multiply(sums, value := lang.load(left), right)
            if too_early:
                lang.store(left, 2 * value)
        lang.store(c[m, n][tile], sums)
        for part in lang.pipeline(a[m, k][tile]):
            lang.store(part, 0)


@pytest.mark.parametrize(
    ("too_early", "cause"), [(True, "pipeline that multiplies it"), (False, "read and store")]
)
def test_a_store_cannot_overtake_the_reads_of_other_warps(too_early, cause):
    arrays = (lang.Array(shape, "bfloat16") for shape in ((16, 32), (32, 64), (16, 64)))
    with pytest.raises(tw.KernelError, match=cause):
        str(tw.explain(overwriting, *arrays, too_early, target="cuda-sm80"))


@on_each_table
@pytest.mark.parametrize("dtype", [BF16, np.int8])
def test_a_chain_and_a_plain_product_add_to_one_result(dtype, target):
    @lang.kernel
    def with_bypass(x, w, p, q, y):
        m, k, h, n = lang.dims(m=64, k=32, h=32, n=32)
        for tile in lang.tiles(m, n):
            result = lang.Accumulator(tile)
            for units in lang.pipeline(h):
                hidden = lang.Accumulator((m, h))
                for parts in lang.pipeline(x[m, k][tile], w[k, h][units]):
                    lang.multiply(hidden, *parts)
                lang.multiply(result, hidden, w[h, n][tile][units])
                lang.multiply(result, p[m, h][tile][units], q[n, h][tile][units])
            lang.store(y[m, n][tile], result)

    x, w = normal(64, 32, dtype=BF16), normal(32, 32, dtype=BF16)
    p, q = aligned(x * 9, dtype), aligned(w * 9, dtype)
    with_bypass(x, w, p, q, y := unwritten(64, 32), target=target)
    x, w, p, q = wide(x, w, p, q)
    assert error(y, x @ w @ w + p @ q.T) < BOUNDS[BF16]


@pytest.mark.parametrize("target", [TARGETS["sm90"], TARGETS["sm80"]], ids=["sm90", "sm80"])
def test_a_load_is_stored_between_two_products_and_used_after_them(target):
    @lang.kernel(writes=("first", "second"))
    def both(a, b, shift, first, second):
        m, n, k = lang.dims(m=64, n=128, k=16)
        for tile in lang.tiles(m, n, m=64, n=128):
            sums = lang.Accumulator(tile)
            for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
                lang.multiply(sums, *parts)
            shifts = lang.load(shift[m, n][tile])
            lang.store(first[m, n][tile], sums + shifts)
            for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
                lang.multiply(sums, *parts)
            lang.store(second[m, n][tile], sums - shifts)

    a, b, shift = normal(64, 16, dtype=BF16), normal(16, 128, dtype=BF16), normal(64, 128)
    both(a, b, shift, unwritten(64, 128), second := unwritten(64, 128), target=target)
    assert_close(second, 2 * np.matmul(*wide(a, b)) - shift)
