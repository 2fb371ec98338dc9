"""GELU and its derivative, each in the one form by which later passes recognise it."""

from __future__ import annotations

import math

from tilewright.ir import values
from tilewright.ir.expr import Expr, Function

DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)


def _twice_below(x: Expr) -> Expr:
    return 1 + values.unary(Function.ERF, x * math.sqrt(0.5))


def gelu(x: Expr) -> Expr:
    return 0.5 * x * _twice_below(x)


def gelu_slope(x: Expr) -> Expr:
    density = values.unary(Function.EXP, x * x * -0.5) * DENSITY_AT_ZERO
    return 0.5 * _twice_below(x) + x * density
