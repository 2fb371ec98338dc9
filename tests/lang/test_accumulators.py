"""Accumulators and reductions keep integers exact, and long sums within the numerical contract."""

import math

import numpy as np
import pytest

import tilewright as tw
from examples.matmul import matmul
from tests.api.support import draw, on, to_numpy
from tests.lang.kernels import softmax
from tests.lang.support import BF16, TARGETS, aligned
from tilewright import lang

PLACES = [
    *(pytest.param("cpu", target, id=name) for name, target in TARGETS.items()),
    pytest.param("cuda", "cuda", marks=pytest.mark.gpu, id="cuda"),
    pytest.param("cuda", "cuda-sm80", marks=pytest.mark.gpu, id="cuda-sm80"),
]
everywhere = pytest.mark.parametrize(("device", "target"), PLACES)
on_hardware = pytest.mark.parametrize(("device", "target"), [PLACES[0], *PLACES[-2:]])


def result(kernel, *arguments, shape, dtype, device="cpu", target=None):
    out = on(device, aligned(np.zeros(shape), dtype))
    kernel(*(on(device, x) for x in arguments), out, target=target)
    return to_numpy(out)


@lang.kernel
def gather(x, step, start, dtype, y):
    """`step` takes the accumulator, a part of each row, and the dimension along the rows."""
    i, j = lang.dims(i=x.shape[0], j=x.shape[1])
    for tile in lang.tiles(i):
        total = lang.Accumulator(tile, start, dtype)
        for part in lang.pipeline(x[i, j][tile]):
            step(total, lang.load(part), j)
        lang.store(y[i][tile], total)


def add(total, x, j):
    total += lang.reduce(x, j)


def add_squares(total, x, j):
    total += lang.reduce(x * x, j)


def count_odd(total, x, j):
    total[...] = lang.reduce(x % 2 == 1, j) + total


def highest(total, x, j):
    total[...] = tw.maximum(total, lang.reduce(x, j, op="max"))


def add_modulo(total, x, j):
    total += lang.reduce(x, j)
    total %= 1009


def clipped(exact):
    return [min(max(x, -(2**63)), 2**63 - 1) for x in exact]


@everywhere
@pytest.mark.parametrize(
    ("step", "element", "start", "dtype", "reference"),
    [
        (add, "int32", 0, None, lambda x: x.sum(1)),
        (add, "uint32", 5, "int32", lambda x: x.sum(1) + 5),
        (add, "int64", 0, "int64", lambda x: x.sum(1)),
        (add_squares, "int16", 0.0, None, lambda x: (x * x).sum(1)),
        (count_odd, "int32", 0, None, lambda x: (x % 2).sum(1)),
        (highest, "int32", -math.inf, None, lambda x: x.max(1)),
        (add_modulo, "int64", 0, "int32", lambda x: x.sum(1) % 1009),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_integers_are_gathered_exactly(step, element, start, dtype, reference, device, target):
    x = draw((3, 700), element)
    x[0, 350:] = ~x[0, :350]  # a large running sum that comes back to a small one
    got = result(
        gather, x, step, start, dtype, shape=3, dtype=np.int64, device=device, target=target
    )
    assert got.tolist() == clipped(reference(x.astype(object)))


def test_an_integer_accumulator_that_could_grow_without_bound_is_refused():
    def horner(total, x, j):
        total[...] = total * 31 + lang.reduce(x, j)

    with pytest.raises(tw.KernelError, match=r"without bound(.|\n)*total \* 31"):
        result(gather, draw((2, 500), "uint8"), horner, 0, "int64", shape=2, dtype=np.int64)


@on_hardware
@pytest.mark.parametrize(
    ("value", "count", "dtype", "bound"),
    [
        (0.3, 3 * 2**20, np.float32, 1e-5),
        (0.7, 2**24, np.float64, 1e-12),
        (math.inf, 2**17, np.float32, 0),
    ],
)
def test_a_long_sum_of_equal_terms_keeps_the_contract(value, count, dtype, bound, device, target):
    x = np.full((1, count), value, dtype)
    got = result(gather, x, add, 0, None, shape=1, dtype=dtype, device=device, target=target)
    np.testing.assert_allclose(got, float(x[0, 0]) * count, rtol=bound)


@on_hardware
def test_a_rescaled_running_sum_keeps_it_too(device, target):
    x = np.full((1, 2**21), -1.3, np.float32)
    x[0, 1000] = 0
    y, top = on(device, np.empty_like(x)), on(device, np.empty(1, np.float32))
    softmax(on(device, x), y, top, target=target)
    want = 1 / (1 + (x.size - 1) * math.exp(x[0, 0]))
    np.testing.assert_allclose(to_numpy(y)[0, 1000], want, rtol=1e-5)


@on_hardware
@pytest.mark.parametrize(
    ("dtype", "terms"), [(np.float32, 3000), (np.float32, 2**19), (BF16, 2**19)]
)
def test_a_long_product_keeps_the_contract(dtype, terms, device, target):
    a = aligned(np.linspace(0.51, 0.99, 8)[:, None].repeat(terms, 1), dtype)
    b = aligned(np.full((terms, 8), 0.37), dtype)
    got = result(matmul, a, b, shape=(8, 8), dtype=np.float32, device=device, target=target)
    np.testing.assert_allclose(got, a[:, :1].astype(float) * b[0].astype(float) * terms, rtol=1e-5)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_blocks_of_a_product_add_up(target):
    a, b = aligned(draw((9, 1104)), BF16), aligned(draw((1104, 16)), BF16)
    got = result(matmul, a, b, shape=(9, 16), dtype=np.float32, target=target)
    np.testing.assert_allclose(got, a.astype(float) @ b.astype(float), atol=1e-4)


@pytest.mark.parametrize(("device", "target"), [*PLACES[:2], *PLACES[-2:]])
def test_a_long_integer_product_does_not_wrap(device, target):
    a, b = (
        aligned(np.full((2, 36000), 255), np.uint8),
        aligned(np.full((8, 36000), 254), np.uint8).T,
    )
    got = result(matmul, a, b, shape=(2, 8), dtype=np.int64, device=device, target=target)
    assert (got == 255 * 254 * 36000).all()


@everywhere
def test_integer_sums_take_any_start_and_any_later_change(device, target):
    @lang.kernel
    def halved(a, b, bias, c):
        m, n, k = lang.dims(m=a.shape[0], n=b.shape[1], k=a.shape[1])
        for tile in lang.tiles(m, n):
            sums = lang.Accumulator(tile, lang.load(bias[n][tile]))
            for parts in lang.pipeline(a[m, k][tile], b[k, n][tile]):
                lang.multiply(sums, *parts)
            sums ^= 1
            sums *= 0.5
            lang.store(c[m, n][tile], sums * 2)

    a, b = aligned(draw((5, 32), "int8"), np.int8), aligned(draw((8, 32), "int8"), np.int8).T
    bias = np.array([2**31 - 1, -(2**31)] * 4, np.int32)
    got = result(halved, a, b, bias, shape=(5, 8), dtype=np.int64, device=device, target=target)
    np.testing.assert_array_equal(got, (a.astype(np.int64) @ b + bias) ^ 1)


def test_float_arguments_have_pythons_precision():
    @lang.kernel
    def blend(x, decay, y):
        (i,) = lang.dims(i=x.shape[0])
        for tile in lang.tiles(i):
            lang.store(y[i][tile], lang.load(x[i][tile]) * (1 - decay))

    x = draw((9,))
    got = result(blend, x, 0.999999, shape=9, dtype=np.float32)
    np.testing.assert_array_equal(got, x * (1 - 0.999999))
