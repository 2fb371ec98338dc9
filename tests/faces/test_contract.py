import numpy as np
import pytest

from tilewright.bench.arrays import numpy_dtype
from tilewright.bench.contract import assert_close, check

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
WANT = np.random.default_rng(0).standard_normal((300, 400))


@pytest.mark.parametrize("name", FLOATS)
def test_one_rounding_passes_and_one_wrong_corner_fails(name):
    got = WANT.astype(numpy_dtype(name))
    assert check(got, WANT).ok
    got[-1, -1] = WANT[-1, -1] + 0.5
    assert "1 of 120000 elements are wrong, first [299, 399]" in check(got, WANT).violation


def test_a_small_error_everywhere_fails_by_its_norm():
    got = (WANT * (1 + 3e-5)).astype(np.float32)
    assert "relative L2 error is 3e-05" in check(got, WANT).violation
    assert check(got, WANT, coarse_products=True).ok


@pytest.mark.parametrize(
    ("got", "ok"),
    [
        ([np.nan, np.inf, 1], True),
        ([np.nan, np.inf, np.nan], False),
        ([0, np.inf, 1], False),
        ([np.nan, -np.inf, 1], False),
        ([np.nan, np.inf, 2], False),
    ],
)
def test_values_that_are_not_finite_must_be_in_the_same_places(got, ok):
    assert check(np.array(got, np.float32), np.array([np.nan, np.inf, 1])).ok == ok


def test_each_element_can_be_held_to_its_own_terms():
    want, magnitudes = np.array([1e9, 1.0, 0.0]), np.array([1e9, 2.0, 0.0])
    for error, ok in (([0, 1e-5, 0], True), ([0, 3e-5, 0], False), ([0, 0, 1e-20], False)):
        got = (want + error).astype(np.float32)
        assert check(got, want, magnitudes=magnitudes).ok
        assert check(got, want, magnitudes=magnitudes, each=True).ok == ok


def test_where_terms_cancel_the_error_is_relative_to_their_magnitudes():
    got, want = np.array([2e-7], np.float32), np.array([1e-7])
    assert not check(got, want).ok
    assert check(got, want, magnitudes=np.array([2.0])).ok


def test_integers_are_exact_and_saturate():
    want = np.array([2.0**30, -5.0])
    assert check(np.array([2**30, -5], np.int32), want).ok
    assert not check(np.array([2**30 + 1, -5], np.int32), want).ok
    assert check(np.array([255, 0], np.uint8), want).ok


def test_float8_saturates_and_float16_overflows():
    want = np.array([1e6, 1.0])
    assert check(np.array([448, 1], numpy_dtype("float8_e4m3fn")), want).ok
    assert check(np.array([np.inf, 1], np.float16), want).ok
    assert not check(np.array([65504, 1], np.float16), want).ok


def test_zeros_and_empty_results():
    assert check(np.zeros(3, np.float32), np.zeros(3)).ok
    assert not check(np.full(3, 1e-9, np.float32), np.zeros(3)).ok
    assert check(np.zeros((0, 3), np.float32), np.zeros((0, 3))).ok


def test_shapes_do_not_broadcast():
    with pytest.raises(AssertionError, match=r"the shape is \(1, 3\), not \(2, 3\)"):
        assert_close(np.zeros((1, 3)), np.zeros((2, 3)))


def test_tensors_get_the_same_verdict_as_arrays():
    torch = pytest.importorskip("torch")
    got = WANT.astype(np.float16)
    got[3, 7] = 9
    verdict = check(torch.from_numpy(got), torch.from_numpy(WANT))
    assert verdict.violation == check(got, WANT).violation
    assert verdict.error == pytest.approx(check(got, WANT).error)
