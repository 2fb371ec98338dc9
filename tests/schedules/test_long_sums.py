"""Long sums: equal float terms, which all round the same way, and integers that pass 2^31."""

from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.cpu.stand_ins import target_named
from tests.schedules.forcing import TABLES, machine_taking, with_processors
from tilewright.bench import reference
from tilewright.targets.interpreter.target import InterpreterTarget

LEFT, RIGHT = 0.7, 0.9


def product_operands(terms, dtype):
    return np.full((5, terms), LEFT, dtype), np.full((terms, 24), RIGHT, dtype), tw.matmul


def both_channels_last(first, second, dtype):
    pairs = (first, LEFT), (second, RIGHT)
    return (np.moveaxis(np.full(shape, value, dtype), -1, 1) for shape, value in pairs)


def window_operands(terms, dtype):
    return *both_channels_last((1, 10, 10, terms // 9), (64, 3, 3, terms // 9), dtype), tw.conv


def gradient_operands(terms, dtype, groups=1):
    def middle_taps(dy, x, **more):
        shape = 32, 32 // groups, 3, 3
        return tw.conv_backward_weights(dy, x, shape, padding=1, groups=groups, **more)[..., 1, 1]

    return *both_channels_last(*[(terms // 256, 16, 16, 32)] * 2, dtype), middle_taps


def assert_sums_equal_terms(make, terms, dtype, machine, move=np.asarray):
    a, b, function = make(terms, dtype)
    got = function(move(a), move(b), out_dtype="float32", target=machine)
    want = float(a.flat[0]) * float(b.flat[0]) * terms
    np.testing.assert_allclose(np.array(got.tolist()), want, rtol=1e-5)


@pytest.mark.parametrize(
    ("words", "make", "terms"),
    [
        ("tiled", product_operands, 3001),
        ("tiled", window_operands, 9 * 700),
        ("staged", product_operands, 5003),
        ("staged", product_operands, 300_007),
        ("staged", gradient_operands, 2**17),
        ("winograd", window_operands, 9 * 3000),
        ("winograd", gradient_operands, 2**17),
        ("sliding", partial(gradient_operands, groups=32), 2**15),
        ("sliding staged", partial(gradient_operands, groups=32), 2**15),
        ("plain", product_operands, 200_001),
    ],
)
def test_equal_terms_keep_float32s_bound_on_the_cpu(words, make, terms):
    machine = machine_taking(target_named("cpu"), *words.split())
    assert_sums_equal_terms(make, terms, np.float32, machine)


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("tiled", product_operands),
        ("tiled splits", product_operands),
        ("staged splits", product_operands),
        ("winograd", gradient_operands),
        ("sliding", partial(gradient_operands, groups=32)),
    ],
)
def test_so_do_those_of_a_sum_whose_length_varies(words, make):
    target = target_named("cpu")
    target = SimpleNamespace(
        capabilities=with_processors(target.capabilities, 64), load=target.load
    )
    machine = machine_taking(target, *words.split(), loosens=True)
    for terms in (2**12, 256, 2**17 + 256):
        assert_sums_equal_terms(make, terms, np.float32, machine)


@pytest.mark.parametrize(("name", "word"), [("cpu-amx", "amx"), ("cpu-avx512-bf16", "dot")])
def test_bfloat16_terms_keep_a_float32_results_bound(name, word):
    chance = np.random.default_rng(1)
    a, b = (chance.uniform(1, 2, s).astype(ml_dtypes.bfloat16) for s in ((3, 20_001), (20_001, 17)))
    a[:, 0], a[0, 1:], b[:, 0] = 2**22, 1.25, 1  # each later term is then half lost
    got = tw.matmul(a, b, out_dtype="float32", target=machine_taking(target_named(name), word))
    np.testing.assert_allclose(got, a.astype(float) @ b.astype(float), rtol=1e-5)


GPU_CASES = [
    ("sm90", "fma", product_operands, np.float32),
    ("sm90", "wgmma", product_operands, np.float16),
    ("sm90", "halo", window_operands, np.float16),
    ("sm90", "summing", gradient_operands, np.float16),
    ("sm80", "mma", product_operands, np.float16),
    ("sm80", "sliding", partial(gradient_operands, groups=32), np.float32),
]


@pytest.mark.parametrize(
    ("table", "word", "make", "dtype"),
    [*GPU_CASES[:-1], ("pvc", "dpas", product_operands, np.float16)],
)
def test_gpu_kernels_flush_their_sums_soundly(table, word, make, dtype):
    machine = machine_taking(InterpreterTarget(with_processors(TABLES[table], 1)), word)
    assert_sums_equal_terms(make, 2304, dtype, machine)


@pytest.mark.gpu
@pytest.mark.parametrize(("table", "word", "make", "dtype"), GPU_CASES)
def test_equal_terms_keep_float32s_bound_on_a_gpu(table, word, make, dtype):
    import torch

    from tilewright.targets.cuda.target import CudaTarget

    machine = machine_taking(CudaTarget(f"cuda-{table}", 0), word)
    terms = 9 * 2**12
    assert_sums_equal_terms(make, terms, dtype, machine, lambda x: torch.from_numpy(x).cuda())


@pytest.mark.parametrize(("shape", "axis"), [((3_000_017,), 0), ((70_001, 20), 0), ((3, 10**6), 1)])
@pytest.mark.parametrize("op", ["sum", "mean"])
def test_a_reduction_of_equal_terms_keeps_its_bound(shape, axis, op):
    x = np.full(shape, LEFT, np.float32)
    np.testing.assert_allclose(tw.reduce(x, axis, op), getattr(np, op)(x, axis, float), rtol=1e-5)


def test_float64_keeps_its_bound():
    a, b, _ = product_operands(2**19, np.float64)
    got = tw.matmul(a, b, target=machine_taking(target_named("cpu"), "staged"))
    np.testing.assert_allclose(got, LEFT * RIGHT * 2**19, rtol=1e-12)


@pytest.mark.parametrize("word", ["staged", "plain"])
def test_an_infinity_in_a_compensated_sum_stays_infinite(word):
    a, b, _ = product_operands(400_000, np.float32)
    a[0, 7], a[1, 7], a[2, [7, -7]] = np.inf, -np.inf, (np.inf, -np.inf)
    got = tw.matmul(a, b, target=machine_taking(target_named("cpu"), word))
    np.testing.assert_array_equal(got[:3, 0], [np.inf, -np.inf, np.nan])
    assert np.isfinite(got[3:]).all()


def high_bytes(*shape):
    return np.random.default_rng(shape).integers(240, 256, shape, np.uint8)


@pytest.mark.parametrize("terms", [33_025, 33_026, 50_021, 98_304])
def test_a_product_of_bytes_is_exact_or_saturates(terms):
    a, b = high_bytes(3, terms), high_bytes(terms, 5)
    a[0], b[:, 0], a[1] = 255, 255, a[1] // 4
    want = a.astype(np.int64) @ b
    np.testing.assert_array_equal(tw.matmul(a, b, out_dtype="int64"), want)
    np.testing.assert_array_equal(tw.matmul(a, b), np.minimum(want, 2**31 - 1))


@pytest.mark.parametrize("target", ["interpreter", "xe-sim"])
def test_a_long_product_of_bytes_is_exact_on_gpu_tables(target):
    a, b = high_bytes(1, 40_001), high_bytes(40_001, 2)
    got = tw.matmul(a, b, out_dtype="int64", target=target)
    np.testing.assert_array_equal(got, a.astype(np.int64) @ b)


@pytest.mark.parametrize(
    ("name", "shapes", "more", "keywords"),
    [
        ("conv", ((1, 5003, 4, 4), (3, 5003, 3, 3)), (), {"padding": 1}),
        ("conv", ((1, 1, 40_100), (2, 1, 40_001)), (), {}),
        ("conv_transpose", ((1, 20_000, 3), (20_000, 2, 3)), (), {"stride": 2}),
        (
            "conv_backward_weights",
            ((2, 2, 199, 199), (2, 3, 199, 199)),
            ((2, 3, 3, 3),),
            {"padding": 1},
        ),
    ],
)
def test_long_convolutions_of_bytes_are_exact(name, shapes, more, keywords):
    arrays = [high_bytes(*shape) for shape in shapes]
    want = getattr(reference, name)(*(x.astype(float) for x in arrays), *more, **keywords)
    assert want.max() > 2**31
    got = getattr(tw, name)(*arrays, *more, **keywords, out_dtype="int64")
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("zero_point", "terms"),
    [(-128, 20_000), (np.full(4, -100, np.int8), 30_000), (np.full(4, -3_000_000, np.int32), 9)],
)
def test_a_zero_point_makes_no_sum_wrap(zero_point, terms):
    a, b = high_bytes(3, terms), high_bytes(terms, 4)
    want = (a.astype(np.int64) + 128) @ (b.astype(np.int64) - zero_point)
    assert want.min() > 2**31
    left, bias = tw.Quantized(a, None, -128), np.arange(4, dtype=np.float32)
    exact = tw.matmul(left, tw.Quantized(b, None, zero_point), out_dtype="int64")
    np.testing.assert_array_equal(exact, want)
    scaled = tw.matmul(left, tw.Quantized(b, 2.0**-30, zero_point), bias)
    np.testing.assert_allclose(scaled, want / 2**30 + bias, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "terms"), [(np.uint8, 9 * 10**6), (np.int16, 70_000), (np.int32, 3)]
)
def test_a_reduction_of_integers_does_not_wrap(dtype, terms):
    x = np.full(terms, np.iinfo(dtype).max, dtype)
    assert tw.reduce(x, None, out_dtype="int64") == int(x[0]) * terms
    assert tw.reduce(x, None, out_dtype="int32") == 2**31 - 1


def test_a_mean_of_int64_does_not_wrap():
    np.testing.assert_allclose(tw.reduce(np.full(5, 2**62), None, "mean"), 2.0**62, rtol=1e-7)
