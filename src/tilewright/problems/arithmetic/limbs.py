"""Integers of more than 64 bits, as digits in base 2**28, lowest first.

Each limb is an int64, so a column of products cannot overflow. The last limb has the sign, and the
others are from 0 to 2**28 - 1: -5 in two limbs is `(2**28 - 5, -1)`. One limb is a plain int64.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from tilewright.ir import values
from tilewright.ir.expr import Expr, Function, Op
from tilewright.ir.types import F64, S64

Limbs: TypeAlias = tuple[Expr, ...]

BITS = 28
_BASE = 2**BITS
_ZERO, _ONE = values.constant(0, S64), values.constant(1, S64)


def count_for(low: int, high: int) -> int:
    return max(high, ~low).bit_length() // BITS + 1


def of_constant(value: int, count: int) -> Limbs:
    digits = [(value >> BITS * i) % _BASE for i in range(count - 1)]
    return tuple(values.constant(x, S64) for x in (*digits, value >> BITS * (count - 1)))


def _total(terms: Sequence[Expr]) -> Expr:
    return reduce(operator.add, [x for x in terms if x is not _ZERO] or [_ZERO])


def carried(columns: Sequence[Expr], count: int) -> Limbs:
    """`count` limbs for the sum of `columns[i] * 2**(28 * i)`, which must fit them."""
    limbs: list[Expr] = []
    carry: Expr = _ZERO
    for i in range(count - 1):
        total = _total([*columns[i : i + 1], carry])
        limbs.append(total & _BASE - 1)
        carry = values.binary(Op.SHR, total, BITS)
    # These may wrap, since their total is known to fit.
    higher = zip(columns[count:], range(BITS, 64, BITS), strict=False)
    shifted = [values.binary(Op.SHL, x, shift) for x, shift in higher]
    return *limbs, _total([*columns[count - 1 : count], *shifted, carry])


def product(a: Limbs, b: Limbs) -> list[Expr]:
    """Its columns."""
    columns: list[list[Expr]] = [[] for _ in range(len(a) + len(b) - 1)]
    for i, x in enumerate(a):
        for j, y in enumerate(b):
            if x is not _ZERO and y is not _ZERO:
                columns[i + j].append(x * y)
    return list(map(_total, columns))


def power_of_two(exponent: Expr, count: int) -> Limbs:
    """Zero for an int64 exponent that is negative, or too large for the limbs."""
    places = (exponent - BITS * i for i in range(count))
    return tuple(
        values.select((x >= 0) & (x < BITS), values.binary(Op.SHL, _ONE, x), 0) for x in places
    )


def less(a: Limbs, b: Limbs) -> Expr:
    result = a[0] < b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        result = (x < y) | (values.equal(x, y) & result)
    return result


def to_float64(limbs: Limbs, to_odd: bool = False) -> Expr:
    """Rounding `to_odd` lets a second, narrower rounding give what a single one would."""
    high, *digits = (values.cast(x, F64) for x in reversed(limbs))
    low: Expr = values.constant(0, F64)  # what rounding has lost from `high`
    for digit in digits:
        shifted = high * _BASE
        high = shifted + digit
        low = low * _BASE + ((shifted - high) + digit)
    result = high + low
    if not to_odd:
        return result
    lost, bits = (high - result) + low, values.bitcast(result, S64)
    towards_lost = values.select((lost < 0) ^ (result < 0), bits - 1, bits + 1)
    stays = values.equal(lost, 0) | values.equal(bits & 1, 1)
    return values.bitcast(values.select(stays, bits, towards_lost), F64)


def nearest(x: Expr, count: int) -> Limbs:
    """The integer nearest to a float64."""
    columns = []
    for i in reversed(range(count)):
        digit = values.unary(Function.ROUND, x * 2.0 ** (-BITS * i))
        columns.append(values.cast(digit, S64))
        x = x - digit * 2.0 ** (BITS * i)
    return carried(columns[::-1], count)
