"""The table of types: every operator at every type against NumPy and Python's integers."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, every_device, on, to_numpy
from tilewright.bench.arrays import numpy_dtype
from tilewright.fuzz import arithmetic, expressions

# Between them, each type is on each side, and each is stored.
TYPES = [
    ("int32", "int32", "int32"),
    ("int64", "int64", "int64"),
    ("uint8", "uint8", "uint8"),
    ("uint32", "int8", "float32"),
    ("int16", "uint32", "uint32"),
    ("bool", "bool", "int16"),
    ("int8", "float16", "int8"),
    ("float32", "float32", "float32"),
    ("float32", "float64", "float64"),
    ("bfloat16", "int32", "bfloat16"),
    ("float16", "uint16", "uint16"),
    ("uint16", "float8_e4m3fn", "float16"),
    ("float8_e5m2", "bfloat16", "float8_e4m3fn"),
    ("float8_e4m3fn", "int16", "float8_e5m2"),
    ("float64", "float8_e5m2", "int32"),
]


def every_expression(are_whole):
    for name in expressions.OPERATORS:
        if are_whole or name not in expressions.BITWISE:
            yield f"{name} a" if name in expressions.UNARY else f"{name} a b"
    yield from ("floordiv a 7", "mod a -5", "mod a 8", "pow a 3", "gt a 0.6", "mod a =0.3")


def assert_right(texts, types, device, target=None):
    """All in one kernel, as compiling is most of the cost."""
    a, b = (arithmetic.edge_values(name, 32, seed) for seed, name in enumerate(types[:2]))
    out = on(device, np.zeros((len(texts), 32, 32), numpy_dtype(types[2])))
    arithmetic.calculate(on(device, a), on(device, b), texts, out, target=target)
    real = "float64" if "float64" in types else "float32"
    results = zip(texts, to_numpy(out), strict=True)
    faults = (expressions.violation(text, a[:, None], b, got, real) for text, got in results)
    assert not list(filter(None, faults))


@pytest.mark.parametrize(
    ("device", "target"),
    [("cpu", None), ("cpu", "interpreter"), pytest.param("cuda", None, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("types", TYPES, ids=" ".join)
def test_every_operator_at_every_type(types, device, target):
    texts = tuple(every_expression("float" not in types[0] + types[1]))
    assert_right(texts, types, device, target)


def test_an_integer_product_is_never_a_negative_zero():
    assert_right(("truediv 0.5 mul a b",), ("int32", "int32", "float32"), "cpu")


@every_device
@pytest.mark.parametrize("bits", [35, 100])
def test_a_wide_integer_is_rounded_once(bits, device):
    ties = np.array([[2**24 + 1], [-(2**24) - 3]], np.int64).repeat(3, 1)
    got = tw.reorder(
        on(device, ties),
        "ab",
        epilogue=lambda y, nudge: y * 2**bits + nudge,
        operands=(on(device, np.array([-1, 0, 1], np.int64)),),
        out_dtype="float32",
    )
    np.testing.assert_array_equal(to_numpy(got), (ties + np.array([-1, -1, 1])) * 2.0**bits)


@every_device
def test_integers_stay_exact_past_64_bits(device):
    texts = (
        "floordiv mul a b add a 3",
        "mod mul mul a a b 1000003",
        "rshift mul a b 64",
        "rshift add lshift a b 1 b",
        "xor and_ mul a b 18446744073709551615 b",
        "lt mul a a mul b b",
        "maximum sub mul a b mul b b 5",
        "pow a and_ b 7",
    )
    assert_right(texts, ("int64", "int64", "int64"), device)


def big_sums():
    """Two int8 matrices, and their product, much of which float32 cannot hold."""
    chance = np.random.default_rng(7)
    a, b = (
        chance.integers(90, 128, (3, 2500), np.int8),
        chance.integers(90, 128, (2500, 20), np.int8),
    )
    a[1] *= -1
    return a, b, a.astype(np.int64) @ b


@every_device
@pytest.mark.parametrize(
    ("epilogue", "dtype"),
    [
        (lambda y: (y * 1518500250 + (1 << 44)) >> 45, "int16"),
        (lambda y: y * 3000 / 2**12, "int32"),
        (lambda y: y * 1.0 + 2, "int32"),
        (lambda y: (y - (y | 1) * 1.0 < -0.5) * 100, "int8"),
        (lambda y: y - 29500001.0, "float32"),
        (lambda y: y % 2.0, "float16"),
    ],
)
def test_an_integer_sum_neither_wraps_nor_loses_its_low_bits(epilogue, dtype, device):
    a, b, sums = big_sums()
    got = tw.matmul(on(device, a), on(device, b), epilogue=epilogue, out_dtype=dtype)
    want = epilogue(sums)
    np.testing.assert_array_equal(
        to_numpy(got), (want.round() if "int" in dtype else want).astype(dtype)
    )


@every_device
def test_a_bias_near_the_end_of_int32_does_not_wrap(device):
    a, b, sums = big_sums()
    bias = np.array([2**31 - 1, -(2**31), 2**31 - 10**7, 5 - sums[0, 3]] * 5, np.int32)
    arrays, total = [on(device, x) for x in (a, b, bias)], sums + bias
    np.testing.assert_array_equal(to_numpy(tw.matmul(*arrays)), total.clip(-(2**31), 2**31 - 1))
    scaled = tw.matmul(*arrays, epilogue=lambda y: tw.relu(y) * 0.25, out_dtype="float32")
    np.testing.assert_allclose(to_numpy(scaled), np.maximum(total, 0) * 0.25, rtol=3e-7)


def test_a_scale_or_a_mean_keeps_an_int32_result_exact():
    a, b, sums = big_sums()
    got = tw.matmul(tw.Quantized(a, 3.0), b, out_dtype="int32")
    np.testing.assert_array_equal(got, 3 * sums)
    x = sums.astype(np.int32).repeat(2, 1).reshape(3, 20, 2)
    np.testing.assert_array_equal(tw.reduce(x, 2, "mean", out_dtype="int32"), sums)


def test_a_bool_operand_is_a_condition_and_a_uint8_one_has_eight_bits():
    x, flags = np.arange(6, dtype=np.int32), np.array([1, 0, 1, 1, 0, 0])
    for dtype, want in ((bool, 1 - flags), (np.uint8, 255 - flags)):
        got = tw.reorder(x, "a", epilogue=lambda _, z: ~z, operands=(flags.astype(dtype),))
        np.testing.assert_array_equal(got, want)
    got = tw.reorder(x, "a", epilogue=lambda y: ~((y > 2) & True))
    np.testing.assert_array_equal(got, x <= 2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("threshold", [0.7, np.float32(0.7), np.float64(0.7)], ids=repr)
def test_a_number_is_compared_at_numpys_precision(dtype, threshold):
    z = np.array([0.7, np.float32(0.7), np.float16(0.7), 0.7 - 1e-12], dtype)
    y = np.zeros(4, ml_dtypes.bfloat16)
    got = tw.reorder(
        y, "a", epilogue=lambda _, z: (z >= threshold) + 2 * (z > threshold), operands=(z,)
    )
    np.testing.assert_array_equal(got.astype(int), (z >= threshold) + 2 * (z > threshold))


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda y: y & 1, "& takes integers and comparisons"),
        (lambda y: ~y, "~ takes integers"),
        (lambda y: 1 << y, "<< takes integers"),
        (lambda y: ((y > 0) + 2**30) ** 20 % 7, "could need .* bits"),
        (lambda y: sum([(y > 0) << 63] * 250), "too long a chain"),
    ],
)
def test_what_has_no_meaning_is_refused(epilogue, message):
    out = np.zeros(5, np.float32)
    with pytest.raises(tw.TilewrightError, match=message):
        tw.reorder(draw((5,)), "a", epilogue=epilogue, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, z: tw.clip(tw.round(tw.relu(y) * 0.01) + 3, -128, 127),
        lambda y, z: y * z / np.sqrt(7) + 1.5,
        lambda y, z: tw.gelu(y * 100000 / 2**26),
    ],
)
def test_requantising_needs_no_64_bit_arithmetic(epilogue):
    a, b, bias = draw((64, 64), "int8"), draw((64, 64), "int8"), draw((64,), "int32")
    keywords = {"operands": (draw((64,)),), "out_dtype": "int8", "target": "cpu-avx2"}
    source = tw.explain(tw.matmul, a, b, bias, epilogue=epilogue, **keywords).source
    assert not re.search(r"x (double|i64)>", source)


@every_device
def test_a_sine_of_any_size(device):
    x = (np.logspace(0, 38.5, 300) * np.resize([1, -1], 300)).astype(np.float32)
    got = to_numpy(tw.reorder(on(device, x), "a", epilogue=tw.sin))
    np.testing.assert_allclose(got, [math.sin(each) for each in x], rtol=1e-6)


@every_device
@pytest.mark.parametrize("divisor", [0.3, -7.0, 2.0**-20])
def test_float_division_just_beside_whole_quotients(divisor, device):
    exact = np.round(draw((2000,)) * np.logspace(0, 9, 2000)).astype(np.float32) * np.float32(
        divisor
    )
    x = np.stack([exact, np.nextafter(exact, np.inf), np.nextafter(exact, -np.inf)])
    for operator in (lambda y: y // divisor, lambda y: y % divisor):
        got = to_numpy(tw.reorder(on(device, x), "ab", epilogue=operator))
        assert got.tobytes() == operator(x).tobytes()
