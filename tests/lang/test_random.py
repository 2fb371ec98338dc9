"""Products of random shapes, types and layouts, with either operand computed, on every table."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lang.support import BF16, TARGETS, aligned, assert_close, normal, unwritten, wide
from tilewright import lang

SIZES = st.sampled_from([1, 2, 7, 8, 16, 24, 33, 64, 72])


@lang.kernel
def product(a, b, c, computed):
    m, n, k = lang.dims(m=a.shape[0], n=b.shape[1], k=a.shape[1])
    for tile in lang.tiles(m, n):
        sums = lang.Accumulator(tile)
        for left, right in lang.pipeline(a[m, k][tile], b[k, n][tile]):
            # Past the end these are NaN, which must not reach the sums.
            if "a" in computed:
                left = lang.load(left) * lang.load(left) / lang.load(left)
            if "b" in computed:
                right = lang.load(right) * lang.load(right) / lang.load(right)
            lang.multiply(sums, left, right)
        lang.store(c[m, n][tile], sums)


@settings(max_examples=settings().max_examples // 4)
@given(
    st.tuples(SIZES, SIZES, SIZES),
    st.sampled_from([BF16, np.float16, np.float32, np.float64, np.int8]),
    st.tuples(*[st.booleans()] * 3),
    st.sampled_from(["", "a", "b", "ab"]),
    st.sampled_from(list(TARGETS)),
)
def test_a_product_is_right(sizes, dtype, turned, computed, target):
    m, n, k = sizes
    a, b = (aligned(normal(*shape) * 9, dtype) for shape in ((m, k), (k, n)))
    a, b, c = (
        aligned(x.T, x.dtype).T if turn else x
        for x, turn in zip((a, b, unwritten(m, n)), turned, strict=True)
    )
    product(a, b, c, computed * (dtype is not np.int8), target=TARGETS[target])
    assert_close(c, np.matmul(*wide(a, b)))
