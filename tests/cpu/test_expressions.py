"""Arithmetic on floats, integers and indices, against NumPy."""

import math

import numpy as np
import pytest

from tests.cpu.kernels import GROUP, OUT, A, B, addresses
from tilewright.ir import arith, values
from tilewright.ir.expr import Function, Op, size_symbol, variable
from tilewright.ir.kernel import Derived, Program
from tilewright.ir.stmt import Let
from tilewright.ir.types import F32, INDEX, S8, S64

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on NaN and overflow

SPECIAL = [0.0, 1.0, -2.5, 0.1, 1e30, np.inf, -np.inf, np.nan]
COMMON = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
}
BITWISE = {Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor}
SHIFTS = {Op.SHL: np.left_shift, Op.SHR: np.right_shift}


def pairs(left, right, dtype):
    return [x.ravel() for x in np.meshgrid(np.array(left, dtype), np.array(right, dtype))]


def check_operators(machine, operators, a, b):
    for op, reference in operators.items():
        got = machine.map(lambda x, y, op=op: values.binary(op, x, y), a, b)
        np.testing.assert_array_equal(got, reference(a, b), op.name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_operators_keep_nan_and_infinity(machine, dtype):
    check_operators(machine, COMMON | {Op.DIV: np.divide}, *pairs(SPECIAL, SPECIAL, dtype))


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_integer_operators_wrap_and_respect_the_sign(machine, dtype):
    numbers = [0, 1, 77, np.iinfo(dtype).min + 3, np.iinfo(dtype).max]
    check_operators(machine, COMMON | BITWISE, *pairs(numbers, numbers, dtype))
    check_operators(machine, SHIFTS, *pairs(numbers, [0, 1, 31], dtype))


def test_clamping_to_constants_keeps_nan(machine):
    x = np.array(SPECIAL, np.float32)
    got = machine.map(lambda x: values.minimum(6.0, values.maximum(x, 0.0)), x)
    np.testing.assert_array_equal(got, np.clip(x, 0, 6))
    assert np.isnan(machine.map(lambda x: values.maximum(x, math.nan), x)).all()


@pytest.mark.parametrize(("dtype", "bits"), [("float32", 13), ("float64", 30)])
def test_fma_rounds_once_and_nothing_else_fuses(machine, dtype, bits):
    a, b = np.array([1 + 2.0**-bits], dtype), np.array([1 - 2.0**-bits], dtype)
    assert machine.map(lambda x, y: values.fma(x, y, -1.0), a, b)[0] == -(2.0 ** (-2 * bits))
    assert machine.map(lambda x, y: x * y - 1.0, a, b)[0] == 0


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (Function.NEG, np.negative),
        (Function.ABS, np.abs),
        (Function.ROUND, np.rint),
        (Function.SQRT, np.sqrt),
        (Function.EXP, np.exp),
        (Function.LOG, np.log),
        (Function.SIN, np.sin),
        (Function.TANH, np.tanh),
        (Function.ERF, np.vectorize(math.erf)),
    ],
)
def test_functions_of_float64(machine, function, reference):
    x = np.arange(-3, 6, 0.25)
    got = machine.map(lambda x: values.unary(function, x), x)
    np.testing.assert_allclose(got, reference(x), rtol=1e-14)


INDEX_FORMULAS = {
    "floor": lambda x, g: x // 7 + 100 * (x % 7),
    "power of two": lambda x, g: x // 8 + 100 * (x % 8),
    "by a variable": lambda x, g: x // (g + 1) + 1000 * (x % (g + 1)),
    "product": lambda x, g: x * x * g - 3 * x,
    "beyond 32 bits": lambda x, g: (x * 2**33 + g) // 5,
}


@pytest.mark.parametrize("formula", INDEX_FORMULAS.values(), ids=INDEX_FORMULAS)
@pytest.mark.parametrize("kind", ["loaded", "lane", "uniform", "both"])
def test_index_arithmetic_is_that_of_the_integers(machine, formula, kind):
    data = np.arange(-128, 128, dtype=np.int8)
    group, lane = np.divmod(np.arange(data.size), machine.lanes)

    def operand(loaded, lane, group):
        mixed = lane * 3 - group * 5
        return {"loaded": loaded, "lane": lane - 3, "uniform": group - 9, "both": mixed}[kind]

    got = machine.map(
        lambda x: values.cast(
            formula(operand(values.cast(x, INDEX), machine.lane, GROUP), GROUP), S64
        ),
        data,
    )
    np.testing.assert_array_equal(got, formula(operand(data.astype(int), lane, group), group))


def test_index_tests_and_selection(machine):
    def formula(loaded):
        x = values.cast(loaded, INDEX)
        test = arith.within(x, GROUP + 20) | (~arith.equal(x % 5, 1) & (machine.lane < 3))
        return values.cast(values.select(test, values.maximum(x, 4) * 9, (x + 128) ^ 5), S8)

    x = np.arange(-128, 128)
    group, lane = np.divmod(np.arange(x.size), machine.lanes)
    test = ((x >= 0) & (x < group + 20)) | ((x % 5 != 1) & (lane < 3))
    expected = np.where(test, np.maximum(x, 4) * 9, (x + 128) ^ 5).clip(-128, 127)
    np.testing.assert_array_equal(machine.map(formula, x.astype(np.int8)), expected)


@pytest.mark.parametrize(
    "source",
    [lambda lane, g, n: lane ^ 1, lambda lane, g, n: g % n, lambda lane, g, n: (lane * 3 + g) % n],
    ids=["fixed", "uniform", "varying"],
)
def test_shuffle(machine, source):
    n = machine.lanes
    x = np.arange(5 * n, dtype=np.float32)
    got = machine.map(lambda x: values.shuffle(x, source(machine.lane, GROUP, n)), x)
    group, lane = np.divmod(np.arange(x.size), n)
    np.testing.assert_array_equal(got, x[group * n + source(lane, group, n)])


def test_a_function_of_the_lane_is_a_constant_even_when_named(machine):
    partner = variable("partner", machine.lane.type, 0, machine.lanes - 1)
    body, _ = machine.map_body(lambda x: values.shuffle(x, partner), F32)
    source = machine.target.source(machine.program([Let(partner, machine.lane ^ 2), *body]))
    assert "<i32 2, i32 3, i32 0, i32 1" in source
    assert "extractelement" not in source


def test_sizes_scalars_and_magic_division(machine):
    divisor, rows = size_symbol("divisor"), size_symbol("rows")
    magic, scale = variable("magic", INDEX, 0), variable("scale", F32)
    dividend = 2**31 - 1 - GROUP * 1000 - machine.lane
    quotient = values.cast(values.binary(Op.DIV_MAGIC, dividend, magic), S64)
    body = machine.emit(quotient * values.cast(scale, S64), GROUP * machine.lanes * 8)
    derived = (Derived(magic, divisor, is_magic=True),)
    kernel = machine.kernel(body, rows * 2, (rows, divisor, magic, scale), derived=derived)
    run = machine.target.load(Program((A, B, OUT), (kernel,), (divisor, rows), (scale,)))

    for d, count in [(1, 1), (3, 2), (7, 3), (64, 1), (2**31 - 1, 2)]:
        out = np.zeros((2 * count, machine.lanes), np.int64)
        run(addresses(out, out, out), (d, count), (-2.0,))
        group, lane = np.indices(out.shape)
        np.testing.assert_array_equal(out, (2**31 - 1 - group * 1000 - lane) // d * -2)
