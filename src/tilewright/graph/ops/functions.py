"""Functions of single elements that take several instructions, for the terms of maps."""

from __future__ import annotations

import math
from functools import partial

from tilewright.graph.ops.maps import floor
from tilewright.ir import values
from tilewright.ir.expr import Const, Expr, Function, Op, Operand
from tilewright.ir.gelu import gelu_slope
from tilewright.ir.types import BOOL, Kind
from tilewright.problems.arithmetic import floats
from tilewright.problems.arithmetic.numbers import convert

exp, log, sin, sqrt, tanh = (floats.FUNCTIONS[x] for x in ("exp", "log", "sin", "sqrt", "tanh"))
absolute, rounded = partial(values.unary, Function.ABS), partial(values.unary, Function.ROUND)


def times(x: Expr, factor: Operand) -> Expr:
    return x if factor == 1 else x * factor


def clamp(x: Expr, min: Operand | None = None, max: Operand | None = None) -> Expr:
    x = x if min is None else values.maximum(x, min)
    return x if max is None else values.minimum(x, max)


def choose(condition: Expr, a: Expr, b: Expr) -> Expr:
    """A select that also takes conditions for its two sides."""
    if a.type is BOOL:
        return (condition & a) | (~condition & b)
    return values.select(condition, a, b)


def ceil(x: Expr) -> Expr:
    return -floor(-x)


def sign(x: Expr) -> Expr:
    return convert(x > 0, x.type) - convert(x < 0, x.type)


def expm1(x: Expr) -> Expr:
    # Near zero `exp(x) - 1` cancels, and `tanh` does not.
    half = tanh(x * 0.5)
    return values.select(absolute(x) < 1, 2 * half / (1 - half), exp(x) - 1)


def log1p(x: Expr) -> Expr:
    whole = 1 + x
    corrected = values.select(values.equal(whole, 1), x, log(whole) * (x / (whole - 1)))
    return values.select(x < 1, corrected, log(whole))


def cos(x: Expr) -> Expr:
    half = sin(x * 0.5)
    return values.fma(-2 * half, half, 1)


def gelu(x: Expr, approximate: str = "none") -> Expr:
    return floats.FUNCTIONS["gelu_tanh" if approximate == "tanh" else "gelu"](x)


def gelu_gradient(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate != "tanh":
        return grad * gelu_slope(x)
    root, cubic = math.sqrt(2 / math.pi), 0.044715
    sigmoid = floats.FUNCTIONS["sigmoid"](2 * root * (x + cubic * x * x * x))
    return grad * sigmoid * (1 + x * (1 - sigmoid) * (2 * root) * (1 + 3 * cubic * x * x))


def silu_gradient(grad: Expr, x: Expr) -> Expr:
    sigmoid = floats.FUNCTIONS["sigmoid"](x)
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def leaky_relu(x: Expr, negative_slope: Operand = 0.01) -> Expr:
    return values.select(x > 0, x, x * negative_slope)


def elu(x: Expr, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Expr:
    return times(values.select(x > 0, x, times(expm1(times(x, input_scale)), alpha)), scale)


def hardsigmoid(x: Expr) -> Expr:
    return clamp(x + 3, 0, 6) * (1 / 6)


def hardswish(x: Expr) -> Expr:
    return x * hardsigmoid(x)


def power(x: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and exponent.value in (1, 2, 3):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if isinstance(exponent, Const) and exponent.value in (0.5, -0.5):
        return sqrt(x) if exponent.value > 0 else 1 / sqrt(x)
    return values.binary(Op.POW, x, exponent)


def quotient(a: Expr, b: Expr) -> Expr:
    """Of integers, towards zero. A divisor of zero counts as one, so its maker must check it."""
    if isinstance(b, Const) and b.value > 0:
        return values.binary(Op.QUOTIENT, a, b)
    is_minus_one = values.equal(b, -1)  # it traps on the least integer
    safe = values.select(values.equal(b, 0) | is_minus_one, 1, b)
    return values.select(is_minus_one, -a, values.binary(Op.QUOTIENT, a, safe))


def floored(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient rounded down, and the remainder, which has the divisor's sign."""
    if a.type.kind is Kind.FLOAT:
        return floats.floor_divide(a, b), floats.remainder(a, b)
    rest = a - (whole := quotient(a, b)) * b
    is_positive = isinstance(b, Const) and b.value > 0
    is_over = rest < 0 if is_positive else ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return values.select(is_over, whole - 1, whole), values.select(is_over, rest + b, rest)
