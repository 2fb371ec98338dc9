"""Elementary float32 functions as branch-free arithmetic, each within 3 ulp.

Each reduces its argument to a short interval and evaluates a polynomial there. The coefficients,
lowest degree first, are minimax fits for the relative error of the result, rounded to float32 one
at a time with the rest refitted. Every clamp is a select that lets NaN through.
"""

from __future__ import annotations

import math
from functools import reduce

from tilewright.ir.expr import Expr, Function, Op
from tilewright.ir.types import F32, F64, S32
from tilewright.ir.values import binary, bitcast, cast, constant, equal, fma, select, unary

# (exp(r) - 1 - r) / r^2, for |r| <= log(2) / 2
_EXP = (0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743)
# (2**r - 1) / r, for |r| <= 1 / 2
_EXP2 = (0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406)
# (log(1 + f) - f) / f^2, for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (
    *(-0.49999988, 0.33333325, -0.25001603, 0.20002007, -0.16608667),
    *(0.14180936, -0.13245289, 0.12910962, -0.07624563),
)
# (sin(r) - r) / r^3 in r^2, for |r| <= pi / 2
_SIN = (-0.1666666, 0.008333069, -0.00019809778, 2.6061027e-06)
# (tanh(a) - a) / a^3 in a^2, for a <= 0.625
_TANH = (-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203)
# (erf(a) - a) / a in a^2, for a <= 1
_ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -7.997853e-4, 7.806903e-5)
# log(1 - erf(a)) in a - 1, for 1 <= a <= 4
_ERFC = (-1.8496056, -2.638963, -0.8431683, -0.041282956, 0.009495929, -0.0015195302, 1.0214942e-4)

_LOG2_HIGH = 0.693359375  # so short that its product with an exponent is exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# From each size of a float32 on, 1 / pi as two float64s, less the leading bits whose product with
# it is an even integer.
_OVER_PI = (
    (0.0, 0.3183098861837907, -1.9678676675182486e-17),
    (2.0**50, 1.284127663345183e-08, -2.7170920538718753e-25),
    (2.0**77, 3.583247455607534e-17, -1.0721436282893004e-33),
    (2.0**104, 5.554714071658402e-25, -2.6488254541402194e-41),
)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_FRACTION_BITS = 23
_TF32_STEP, _TF32_LARGEST = 2**13, (2 - 2**-10) * 2**127  # the step is in a float32's last places


def polynomial(x: Expr, coefficients: tuple[float, ...]) -> Expr:
    highest: Expr = constant(coefficients[-1], F32)
    return reduce(lambda value, c: fma(value, x, c), reversed(coefficients[:-1]), highest)


def _odd_polynomial(x: Expr, coefficients: tuple[float, ...]) -> Expr:
    square = x * x
    return fma(polynomial(square, coefficients) * square, x, x)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return select(x < low, low, select(x > high, high, x))


def _times_sign(value: Expr, x: Expr) -> Expr:
    return bitcast(bitcast(value, S32) ^ (bitcast(x, S32) & -(2**31)), F32)


def _power_of_two(exponent: Expr) -> Expr:
    return bitcast(binary(Op.SHL, exponent + 127, _FRACTION_BITS), F32)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`exp(x)` as a number near 1 and an exponent of 2."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LOG2_LOW, fma(n, -_LOG2_HIGH, x))
    return polynomial(r, (1.0, 1.0, *_EXP)), bitcast(rounded, S32) - _ROUNDER_BITS


def _moderate_exp(x: Expr) -> Expr:
    """For results that neither overflow nor underflow."""
    fraction, exponent = _exp_parts(x)
    return fraction * _power_of_two(exponent)


def _times_power_of_two(x: Expr, exponent: Expr) -> Expr:
    half = binary(Op.SHR, exponent, 1)  # two factors reach the denormals and infinity
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def exp(x: Expr) -> Expr:
    return _times_power_of_two(*_exp_parts(_clamp(x, -104.0, 89.0)))


def exp2(x: Expr) -> Expr:
    """With zero in place of the denormals."""
    within = _clamp(x, -127.0, 128.0)
    rounded = within + (_ROUNDER + 127)
    r = within - (rounded - (_ROUNDER + 127))
    power = bitcast(binary(Op.SHL, bitcast(rounded, S32), _FRACTION_BITS), F32)
    return polynomial(r, (1.0, *_EXP2)) * power


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """`f` and `n` with `x = (1 + f) * 2**n`, for a positive finite `x`."""
    is_denormal = x < 2.0**-126
    bits = bitcast(select(is_denormal, x * 2.0**_FRACTION_BITS, x), S32)
    exponent = binary(Op.SHR, bits - _SQRT_HALF_BITS, _FRACTION_BITS)
    f = bitcast(bits - binary(Op.SHL, exponent, _FRACTION_BITS), F32) - 1
    return f, cast(exponent, F32) - select(is_denormal, float(_FRACTION_BITS), 0.0)


def _or_special_log(x: Expr, result: Expr) -> Expr:
    special = select(equal(x, 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, cast(special, result.type))


def log(x: Expr) -> Expr:
    f, n = _log_parts(x)
    result = fma(n, _LOG2_HIGH, fma(n, _LOG2_LOW, fma(polynomial(f, _LOG) * f, f, f)))
    return _or_special_log(x, result)


def power(x: Expr, y: Expr) -> Expr:
    """The logarithm is taken in float64, since `y` magnifies its error."""
    size = unary(Function.ABS, x)
    f, n = (cast(part, F64) for part in _log_parts(size))
    s = f / (f + 2)
    series: Expr = constant(0, F64)  # log(1 + f) is 2 atanh(s)
    for degree in (11, 9, 7, 5, 3, 1):
        series = series * (s * s) + 2 / degree
    scaled = _or_special_log(size, series * s + n * math.log(2)) * cast(y, F64)
    high = cast(scaled, F32)
    low = select(unary(Function.ABS, high) < 128, cast(scaled - cast(high, F64), F32), 0.0)
    fraction, exponent = _exp_parts(_clamp(high, -105.0, 90.0))
    result = _times_power_of_two(fma(fraction, low, fraction), exponent)
    is_whole, half = equal(unary(Function.ROUND, y), y), y * 0.5
    is_odd = is_whole & ~equal(unary(Function.ROUND, half), half)
    result = select(is_odd, _times_sign(result, x), select(equal(size, 1), 1.0, result))
    result = select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return select(equal(y, 0) | equal(x, 1), 1.0, result)


def sin(x: Expr) -> Expr:
    wide = cast(unary(Function.ABS, x), F64)
    high: Expr = constant(_OVER_PI[0][1], F64)
    low: Expr = constant(_OVER_PI[0][2], F64)
    for start, own_high, own_low in _OVER_PI[1:]:
        high, low = select(wide < start, high, own_high), select(wide < start, low, own_low)
    # In half turns, less an even number of them, and then less the nearest whole one.
    turns = fma(wide, low, fma(wide, high, unary(Function.ROUND, wide * high * 0.5) * -2))
    n = unary(Function.ROUND, turns)
    value = _odd_polynomial(cast((turns - n) * math.pi, F32), _SIN)
    return _times_sign(select(equal(n, 0), value, -value), x)


def tanh(x: Expr) -> Expr:
    a = unary(Function.ABS, x)
    far = 1 - 2 / (_moderate_exp(select(a > 10, 20.0, a + a)) + 1)
    return _times_sign(select(a < 0.625, _odd_polynomial(a, _TANH), far), x)


def erf(x: Expr) -> Expr:
    a = unary(Function.ABS, x)
    near = fma(polynomial(a * a, _ERF), a, a)
    far = 1 - _moderate_exp(polynomial(select(a > 4, 3.0, a - 1), _ERFC))
    return _times_sign(select(a < 1, near, far), x)


def tf32(x: Expr) -> Expr:
    """Ties go away from zero. A number that would overflow is rounded down."""
    bits = bitcast(x, S32)
    up = select(unary(Function.ABS, x) < _TF32_LARGEST, bits + _TF32_STEP // 2, bits)
    return select(equal(x, x), bitcast(binary(Op.AND, up, -_TF32_STEP), F32), math.nan)
