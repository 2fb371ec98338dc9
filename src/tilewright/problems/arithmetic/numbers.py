"""The three kinds of value in a formula: conditions, integers and floats.

Each holds its IR in `parts`, beside what is known of it at compile time. So
`replace(number, parts=...)` is the same kind of value in other registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from tilewright.ir import values
from tilewright.ir.expr import Const, Expr
from tilewright.ir.types import BOOL, F32, F64, S32, S64, Kind, Type


@dataclass(frozen=True)
class Condition:
    """A comparison's result, or an element of a bool array."""

    parts: tuple[Expr, ...]


@dataclass(frozen=True)
class Integer:
    """An exact integer from `low` to `high`: one int32 or int64, or several `limbs`.

    `unsigned_max` is not 0 if the value still has an unsigned array's type, whose bits `~` flips.
    `rough` is the value as a float32, within a few roundings, where that avoids 64-bit work.
    """

    parts: tuple[Expr, ...]
    low: int
    high: int
    unsigned_max: int = 0
    rough: Expr | None = None

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def is_literal(self) -> bool:
        return self.low == self.high and all(isinstance(part, Const) for part in self.parts)

    def fits(self, type_: Type) -> bool:
        return type_.limits[0] <= self.low and self.high <= type_.limits[1]


class Origin(Enum):
    """Where a float comes from, which decides how it affects the type of a result."""

    ARRAY = "array"  # it has its type, and a float64 one makes the result float64
    PYTHON = "python"  # it takes the type of the floats that it meets
    NUMPY = "numpy"  # a NumPy float64 scalar
    INTEGERS = "integers"  # it is float64 only to hold integers


@dataclass(frozen=True)
class Float:
    """A float value in a formula.

    It has one part, or two for a long running sum: a total, and a block of its latest terms.
    `rough` is as for an `Integer`. `whole` has a condition, and an int64 that is the exact value
    where that holds.
    """

    parts: tuple[Expr, ...]
    origin: Origin = Origin.ARRAY
    rough: Expr | None = None
    whole: tuple[Expr, Expr] | None = None

    @property
    def type(self) -> Type:
        return self.parts[0].type.scalar


Number: TypeAlias = Condition | Integer | Float


def element(x: Expr, is_bool: bool = False, largest: int | None = None) -> Number:
    """An array's element or a sum, whose magnitude is at most `largest` if it is an integer."""
    type_ = x.type.scalar
    if type_ is BOOL:
        return Condition((x,))
    if is_bool:  # arrays hold these as bytes
        return Condition((~values.equal(convert(x, S32), 0),))
    if type_.kind is Kind.FLOAT:
        return Float((x,))
    low, high = type_.limits
    unsigned_max = high if type_.kind is Kind.UNSIGNED else 0
    if largest is not None:
        low, high = max(low, -largest), min(high, largest)
    held = S32 if type_.limits[1] <= S32.limits[1] else S64
    return Integer((convert(x, held),), low, high, unsigned_max)


def convert(x: Expr, type_: Type) -> Expr:
    """To a type that has arithmetic."""
    if isinstance(x, Const):
        return values.constant(x.value, type_)
    if x.type.kind is Kind.BOOL:
        return values.select(x, values.constant(1, type_), values.constant(0, type_))
    if type_ is F64 and x.type.bits < 32:
        x = values.cast(x, F32)
    return values.cast(x, type_)
