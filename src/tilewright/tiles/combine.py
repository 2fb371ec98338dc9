"""The ways in which a reduction combines its terms."""

from __future__ import annotations

import math
from enum import Enum

from tilewright.ir import values
from tilewright.ir.expr import Expr, Op
from tilewright.ir.types import Kind, Type


class Combine(Enum):
    SUM = "sum"
    MAX = "max"
    MIN = "min"

    def __call__(self, a: Expr, b: Expr) -> Expr:
        return values.binary({"sum": Op.ADD, "max": Op.MAX, "min": Op.MIN}[self.value], a, b)

    def neutral(self, type_: Type) -> Expr:
        """The term that changes nothing."""
        low, high = (-math.inf, math.inf) if type_.kind is Kind.FLOAT else type_.limits
        return values.constant({"sum": 0, "max": low, "min": high}[self.value], type_)


class Statistic(Enum):
    """Of some terms."""

    SUM = "sum"
    COUNT = "count"
    MEAN = "mean"
    SQUARES = "squares"  # the sum of the squared deviations from the mean
