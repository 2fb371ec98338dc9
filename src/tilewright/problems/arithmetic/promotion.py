"""Which float type an operation is computed in, and how each operand gets there.

NumPy computes in float64 wherever an integer meets a float that could not hold it. That is slow on
a GPU, so float32 stands in where the result is only scaled and stored: in `y * 0.01`, but not in
`y * 0.01 > 3` or in `y - 16777216.0`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.ir.expr import Expr
from tilewright.ir.types import F32, F64, Type
from tilewright.problems.arithmetic import integers
from tilewright.problems.arithmetic.numbers import (
    Condition,
    Float,
    Integer,
    Number,
    Origin,
    convert,
)

_EXACT_IN_FLOAT32 = 2**24
_JOINS_FLOAT32 = 2**16  # NumPy's float32 takes integers of up to 16 bits


@dataclass(frozen=True)
class Precision:
    """How precisely an operation must be computed.

    No float is computed in less than `real`. `exact` is set where a small error could change the
    result by much, as before a comparison; float32 may then not stand in for float64.
    """

    real: Type
    exact: bool


def is_python_number(x: Number) -> bool:
    return (
        x.origin is Origin.PYTHON
        if isinstance(x, Float)
        else isinstance(x, Integer) and x.is_literal
    )


def _holds_integers_above(limit: int, x: Number) -> bool:
    if isinstance(x, Float):
        return x.origin is Origin.INTEGERS
    return isinstance(x, Integer) and not x.is_literal and x.magnitude > limit


def float_type(
    operands: Sequence[Number], precision: Precision, scales: bool
) -> tuple[Type, Origin]:
    """An operation `scales` if it keeps relative errors small: a product does, a sum does not."""
    floats = [x for x in operands if isinstance(x, Float)]
    if floats and all(is_python_number(x) or _is_numpy_scalar(x) for x in operands):
        widest = F64 if precision.real is F64 or any(x.type is F64 for x in floats) else F32
        return widest, Origin.NUMPY if any(map(_is_numpy_scalar, floats)) else Origin.PYTHON
    typed = [x for x in floats if x.origin is Origin.ARRAY]
    if precision.real is F64 or any(x.type is F64 for x in typed):
        return F64, Origin.ARRAY
    limit = _JOINS_FLOAT32 if precision.exact else _EXACT_IN_FLOAT32
    if (precision.exact or not scales) and any(_holds_integers_above(limit, x) for x in operands):
        return F64, Origin.INTEGERS
    if precision.exact and (not typed or any(map(_is_numpy_scalar, floats))):
        return F64, Origin.INTEGERS
    return F32, Origin.ARRAY


def _is_numpy_scalar(x: Number) -> bool:
    return isinstance(x, Float) and x.origin is Origin.NUMPY


def to_float(x: Number, type_: Type) -> Expr:
    """Rounded once."""
    if isinstance(x, Integer):
        return integers.to_float(x, type_)
    return convert(reduce(operator.add, x.parts), type_)


def to_rough_float(x: Number) -> Expr:
    """A float32 by the quickest way."""
    return to_float(x, F32) if isinstance(x, Condition) or x.rough is None else x.rough
