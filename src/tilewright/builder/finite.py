"""Branching on whether numbers are finite."""

from __future__ import annotations

import math

from tilewright.ir import values
from tilewright.ir.expr import Expr, Function


def all_finite(x: Expr) -> Expr:
    """A uniform test of every lane."""
    return ~values.unary(Function.ANY, ~(values.unary(Function.ABS, x) < math.inf))
