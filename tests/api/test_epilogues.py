"""Tracing and fusing epilogues."""

import math
import re
import types

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import (
    CALLS,
    draw,
    dtype_named,
    erf,
    every_device,
    every_operation,
    on,
    to_numpy,
    wide,
)
from tilewright.api.tracing import Value
from tilewright.bench.contract import assert_close

GAIN = 2.0


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FUNCTIONS = {
    "relu": (tw.relu, lambda x: np.maximum(x, 0)),
    "leaky_relu": (tw.leaky_relu, lambda x: np.where(x < 0, 0.01 * x, x)),
    "gelu": (tw.gelu, lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2)))),
    "gelu_tanh": (lambda x: tw.gelu(x, approximate="tanh"), gelu_tanh),
    "logistic": (lambda x: tw.silu(x) + tw.sigmoid(x), lambda x: (x + 1) / (1 + np.exp(-x))),
    "bounded": (
        lambda x: tw.tanh(x) + 2 * tw.sin(x) + 4 * tw.erf(x),
        lambda x: np.tanh(x) + 2 * np.sin(x) + 4 * erf(x),
    ),
    "growth": (
        lambda x: tw.exp(x) + tw.log(tw.abs(x)) - tw.sqrt(abs(x)),
        lambda x: np.exp(x) + np.log(abs(x)) - np.sqrt(abs(x)),
    ),
    "limits": (
        lambda x: tw.clip(tw.round(x * 4), -3, 2.5) + tw.minimum(x, 0) * tw.maximum(-x, 1),
        lambda x: np.clip(np.round(x * 4), -3, 2.5) + np.minimum(x, 0) * np.maximum(-x, 1),
    ),
    "comparisons": (
        lambda x: tw.where((x > 0) & ~(x >= 1) | (x <= -1), 1 - x, x < -0.5) + (x != x * 1),
        lambda x: np.where((x > 0) & ~(x >= 1) | (x <= -1), 1 - x, x < -0.5) + (x != x * 1),
    ),
    "powers": (lambda x: x**3 + abs(x) ** 1.5 + 2**x + (x * x + 1) ** -1.0 + x // 2 + x % 2,) * 2,
}


@every_device
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, device):
    traced, plain = FUNCTIONS[name]
    x = draw((70,))
    x[0] = np.nan
    assert_close(to_numpy(tw.reorder(on(device, x), "a", epilogue=traced)), plain(wide(x)))


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


GATES = {
    "gelu": (tw.gelu, lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2),
    "gelu_tanh": FUNCTIONS["gelu_tanh"],
    "silu": (tw.silu, lambda x: x * logistic(x)),
    "sigmoid": (tw.sigmoid, logistic),
}


@pytest.mark.parametrize("target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GATES)
def test_a_gpus_short_activations_keep_float32s_precision(name, target):
    traced, plain = GATES[name]
    sizes = [*np.linspace(0, 8, 800), *np.logspace(-30, 38, 300), 87.5, 88.8, math.inf, math.nan]
    x = np.outer([1, -1], sizes).astype(np.float32).ravel()
    given = on("cuda", x) if target == "cuda" else x
    got = to_numpy(tw.reorder(given, "a", epilogue=traced, target=target))
    with np.errstate(all="ignore"):
        want = plain(wide(x))
    finite = np.isfinite(x)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    x, got, want = x[finite], got[finite], want[finite]
    # Where the gate is all but shut, its error is a rounding of 1, as in any `1 + erf(x)`.
    slack = 1e-7 * np.minimum(abs(x), 8) if "gelu" in name else 1e-36
    assert np.all(abs(got - want) <= 1e-5 * abs(want) + slack)
    assert_close(got[abs(x) <= 8], want[abs(x) <= 8])


@pytest.mark.parametrize("target", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gpus_16_bit_gelu_is_off_by_little_more_than_its_rounding(target):
    sizes = [*np.linspace(0, 20, 2000), 1e-4, 6e4, math.inf, math.nan]
    x = np.outer([1, -1], sizes).astype(np.float16).ravel()
    given = on("cuda", x) if target == "cuda" else x
    got = wide(to_numpy(tw.reorder(given, "a", epilogue=tw.gelu, target=target)))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, GATES["gelu"][1](wide(x)), 2**-11 + 2e-5, 3e-7)


@pytest.mark.parametrize("name", GATES)
def test_a_gpus_activations_call_no_library_and_do_not_divide(name):
    x = draw((70,))
    source = tw.explain(tw.reorder, x, "a", epilogue=GATES[name][0], target="cuda-sm90").source
    assert "ex2.approx" in source
    assert ("rcp.approx" in source) == (name != "gelu")
    assert not re.search(r"(erf|tanh|exp)f\(", source)


@every_device
@pytest.mark.parametrize("name", ["gelu", "growth"])
def test_float64_stays_float64(name, device):
    traced, plain = FUNCTIONS[name]
    x = draw((70,), "float64")
    got = tw.reorder(on(device, x), "a", epilogue=lambda y: traced(y * 0.1))
    assert_close(to_numpy(got), plain(x * 0.1))


@every_device
@every_operation
def test_operands_of_any_type_broadcast(call, device):
    arrays = call.draw()
    y = call.expect(arrays)
    operands = (
        draw(y.shape, "float16"),
        draw((y.shape[-2], 1), "int8"),
        draw(y.shape[-1:]) > 0,
        draw((), "float64"),
    )
    got = call.run(
        arrays,
        device,
        epilogue=lambda y, skip, row, keep, gain: tw.where(keep, tw.relu(y + skip), row * gain),
        operands=[on(device, operand) for operand in operands],
    )
    skip, row, keep, gain = map(wide, operands)
    assert_close(to_numpy(got), np.where(keep, np.maximum(y + skip, 0), row * gain))


def test_integer_epilogues_are_exact():
    a, b = np.full((2, 2048), 127, np.int8), np.full((2048, 3), 127, np.int8)
    got = tw.matmul(a, b, np.array([1, 3, -(2**26)], np.int32), epilogue=lambda y: tw.relu(y) + 2)
    assert got.tolist() == [[2048 * 127**2 + 3, 2048 * 127**2 + 5, 2]] * 2


def test_captured_floats_are_read_on_every_call_and_compile_nothing(monkeypatch):
    call, settings, shift = CALLS["matmul"], types.SimpleNamespace(slope=0.5), 1.0
    arrays = call.draw()
    y = call.expect(arrays)

    def epilogue(y):
        return tw.leaky_relu(y * GAIN + shift, settings.slope)

    layer = tw.Matmul(arrays[1][0], epilogue=epilogue)
    layer(arrays[0])
    call.run(arrays, epilogue=epilogue)
    compiled = tw.cache_info().compiled
    for gain, shift, settings.slope in ((3.0, 0.0, 0.25), (1.0, np.float32(-2), 1.0)):
        monkeypatch.setitem(globals(), "GAIN", gain)
        z = y * gain + shift
        want = np.where(z < 0, z * settings.slope, z)
        assert_close(call.run(arrays, epilogue=epilogue), want)
        assert_close(layer(arrays[0])[0], want[0])
    assert tw.cache_info().compiled == compiled


def test_a_new_function_with_the_same_structure_compiles_nothing():
    x = draw((5,))
    tw.reorder(x, "a", epilogue=lambda y: 2.0 * y)
    compiled = tw.cache_info().compiled
    assert (tw.reorder(x, "a", epilogue=lambda z: np.float32(4) * z) == 4 * x).all()
    assert tw.cache_info().compiled == compiled


def test_an_epilogue_may_ignore_the_sum():
    assert (tw.reorder(draw((5,)), "a", epilogue=lambda y: 1.5) == 1.5).all()


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda y: max(0, y), "tw.where"),
        (lambda y: max(y, 0), "tw.maximum"),
        (math.exp, "tw.exp"),
        (np.exp, "could not be traced"),
        (lambda y: y.sum(), "could not be traced"),
        (lambda y: y * np.ones(5), "operands="),
        (lambda y: np.ones(5) * y, "operands="),
        (lambda y, skip: y + skip, "0 operands"),
        (lambda y: None, "must return one value"),
        (lambda y: y + 1j, "complex"),
        ("relu", "must be a function"),
    ],
)
def test_what_cannot_be_traced_is_explained(epilogue, message):
    with pytest.raises(tw.ArgumentTypeError, match=message):
        tw.reorder(draw((5,)), "a", epilogue=epilogue)


@every_device
@pytest.mark.parametrize(
    ("dtype", "given", "rounded"),
    [
        (
            "bfloat16",
            [257, 259, 2**26 + 2**18, 2**26 + 2**18 + 1],
            [256, 260, 2**26, 2**26 + 2**19],
        ),
        ("float16", [2049, 2051, 65519, 65520], [2048, 2052, 65504, math.inf]),
    ],
)
def test_an_integer_is_rounded_once_to_a_narrow_float(dtype, given, rounded, device):
    x = np.outer([1, -1], given).astype(np.int32)
    got = to_numpy(tw.reorder(on(device, x), "ab", out_dtype=dtype))
    np.testing.assert_array_equal(wide(got), np.outer([1, -1], rounded))


@pytest.mark.parametrize(
    "target", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("dtype", "narrow"), [("float32", "bfloat16"), ("float32", "float16"), ("float64", "float32")]
)
def test_a_formula_can_round_to_a_narrower_float_and_go_on(dtype, narrow, target):
    def epilogue(y):
        return Value(f"to_{narrow}", (y,)) / 7.0

    ties = [257, 259, 2049, 2051, 2**24 + 1, 2**24 + 3]
    x = np.array([*draw((50,), dtype), *ties, 65520, -3.4e38, 1e-7, -0.0, math.nan], dtype)
    got = tw.reorder(
        on("cuda", x) if target == "cuda" else x, "a", epilogue=epilogue, target=target
    )
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            to_numpy(got), x.astype(dtype_named(narrow)).astype(dtype) / 7
        )
