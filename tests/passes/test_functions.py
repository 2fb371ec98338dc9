"""Expanded float32 functions against float64."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.passes.kernels import GROUP, PLAIN, counter, kernel_of, load, loop, register, run, store
from tilewright.ir import values
from tilewright.ir.expr import Function, Unary
from tilewright.ir.stmt import Alloc, Set
from tilewright.ir.types import F32, F64
from tilewright.passes.analysis import nodes_in
from tilewright.passes.expand_functions import expand_functions

REFERENCES = {
    Function.EXP: np.exp,
    Function.LOG: np.log,
    Function.SIN: np.sin,
    Function.TANH: np.tanh,
    Function.ERF: np.vectorize(math.erf),
}
COUNT = 4096
EDGES = [0, math.inf, math.nan, 1e-45, 1e-39, 1.1754944e-38, 0.625, 1, 4, 88.72, 88.73, 103.9, 1e9]


def mapping(function, type_=F32):
    i, x = counter("i", COUNT // 32), register("x")
    value = values.cast(values.unary(function, values.cast(x, type_)), F32)
    offset = 128 * i + 64 * GROUP
    return kernel_of(Alloc(x.buffer), loop(i, load(x, offset), Set(x, value), store(x, offset)))


def arguments():
    random = np.random.default_rng(1)
    spread = [random.uniform(0, 5, 900), random.uniform(0, 110, 400), math.pi * np.arange(100)]
    sizes = np.concatenate([EDGES, *spread, 10 ** random.uniform(-44, 9, COUNT)])[: COUNT // 2]
    return np.concatenate([sizes, -sizes]).astype(np.float32)


@pytest.mark.parametrize("function", REFERENCES, ids=lambda function: function.value)
def test_expansions_are_within_three_ulp(function):
    kernel, x = expand_functions(mapping(function), PLAIN), arguments()
    assert not any(isinstance(n, Unary) and n.function in REFERENCES for n in nodes_in(kernel.body))
    actual = run(kernel, source=x)
    with np.errstate(all="ignore"):
        expected = REFERENCES[function](x.astype(np.float64)).astype(np.float32)
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), is_nan)
    np.testing.assert_array_equal(np.isinf(actual), np.isinf(expected))
    np.testing.assert_array_equal(np.signbit(actual[~is_nan]), np.signbit(expected[~is_nan]))
    np.testing.assert_array_max_ulp(actual[~is_nan], expected[~is_nan], maxulp=3)


def test_native_and_float64_functions_are_left_to_the_emitter():
    native, wide = mapping(Function.EXP), mapping(Function.EXP, F64)
    assert expand_functions(native, replace(PLAIN, functions=frozenset({"exp"}))) == native
    assert expand_functions(wide, PLAIN) == wide
