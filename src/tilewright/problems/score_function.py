"""A user's function of attention scores as data, and its translation to IR.

It is one `Formula` that holds the function and its derivatives, with one more instruction:
`("lookup", operand, *indices)`. Its inputs are the score, the four `POSITIONS`, and the operands.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.types import S32, S64, Type
from tilewright.problems.access import Access
from tilewright.problems.arithmetic.numbers import Integer, Number, element
from tilewright.problems.arithmetic.operators import COMPARISONS
from tilewright.problems.arithmetic.promotion import to_float
from tilewright.problems.formula import Formula, evaluate, exact_positions
from tilewright.problems.stored import Stored
from tilewright.tensor.loaded import bounded, index_in
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

POSITIONS = ("batch", "head", "query", "key")
FIRST_OPERAND = 1 + len(POSITIONS)

_ON_INDICES: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "minimum": values.minimum,
    "maximum": values.maximum,
    "abs": lambda x: values.maximum(x, -x),
    "relu": lambda x: values.maximum(x, 0),
}
_DIVISIONS = {"floordiv": operator.floordiv, "mod": operator.mod}
_LOGICAL: dict[str, Callable[..., Expr]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
_NO_INDEX = (
    "score can index an operand only with integers: its positions, Python ints and lookups, "
    "combined by + - *, // and % of positive ints, abs, tw.where, tw.clip, tw.minimum and the like"
)


class Trace(NamedTuple):
    """`value` is the position of the result in the `formula`, and `slope` that of its derivative
    by the score. `slopes` pairs the position of a lookup with that of the derivative by it."""

    formula: Formula
    value: int
    slope: int | None = None
    slopes: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class ScoreFunction:
    trace: Trace
    operands: tuple[Stored, ...]
    numbers: tuple[Var, ...]
    booleans: frozenset[int]  # the operands whose bytes are bools

    @property
    def lookups(self) -> Iterator[int]:
        return (n for n, (name, *_) in enumerate(self.trace.formula) if name == "lookup")

    def operand_of(self, lookup: int) -> int:
        formula = self.trace.formula
        return int(formula[formula[lookup][1]][1]) - FIRST_OPERAND


def view_at(tensor: Stored, positions: Sequence[Index], sizes: Tile) -> View:
    """Over those of the dimensions that the positions have."""
    free = {leaf for x in positions for leaf in arith.as_index(x).free}
    axes = tuple(f"axis_{number}" for number in range(tensor.rank))
    used = sizes.only(dim for dim in sizes if index_of(dim) in free)
    return Access(tensor.name, axes, used, dict(zip(axes, positions, strict=True))).view(tensor)


def broadcast_positions(tensor: Stored, positions: Sequence[Index]) -> list[Index]:
    """The last of the positions, with 0 along any axis in which the tensor does not change."""
    own = positions[len(positions) - tensor.rank :]
    return [x if axis.varies else 0 for x, axis in zip(own, tensor.axes, strict=True)]


class Indices:
    """Where a function reads its operands, for the score at `axes` of an array of this `shape`.

    The axes are expressions of dimensions with these `sizes`.
    """

    def __init__(
        self, function: ScoreFunction, shape: Sequence[Index], axes: Sequence[Index], sizes: Tile
    ) -> None:
        self.function, self.sizes, self._axes = function, sizes, axes
        batch = sum(x * arith.product(shape[n + 1 : -3]) for n, x in enumerate(axes[:-3]))
        self.positions: list[Expr] = [arith.as_index(x) for x in (batch, *axes[-3:])]

    def _index(self, position: int) -> Expr:
        name, *fields = self.function.trace.formula[position]
        if name == "integer" and len(fields) == 1:
            return arith.number(int(fields[0]))
        if name == "input" and 0 < fields[0] < FIRST_OPERAND:
            return self.positions[int(fields[0]) - 1]
        if name == "lookup" and (view := self.view(position)).type.is_integer:
            return index_in(view)
        if name == "where":
            return values.select(self._condition(fields[0]), *map(self._index, fields[1:]))
        if name in _ON_INDICES:
            return _ON_INDICES[name](*map(self._index, fields))
        if name in _DIVISIONS and (divisor := self._index(fields[1])).low > 0:
            return arith.as_index(_DIVISIONS[name](self._index(fields[0]), divisor))
        raise ArgumentTypeError(_NO_INDEX)

    def _condition(self, position: int) -> Expr:
        name, *fields = self.function.trace.formula[position]
        if name in COMPARISONS:
            return values.binary(COMPARISONS[name], *map(self._index, fields))
        if name in _LOGICAL:
            return _LOGICAL[name](*map(self._condition, fields))
        raise ArgumentTypeError(_NO_INDEX)

    def _given(self, lookup: int) -> list[Expr]:
        return [self._index(x) for x in self.function.trace.formula[lookup][2:]]

    def of(self, lookup: int) -> list[Index]:
        """As in NumPy, a negative index counts from the end. With none, the operand broadcasts."""
        tensor = self.function.operands[self.function.operand_of(lookup)]
        if not (given := self._given(lookup)):
            return broadcast_positions(tensor, self._axes)
        return [
            x if bounded(x, self.sizes).low >= 0 else values.select(x < 0, x + size, x)
            for x, size in zip(given, tensor.shape, strict=True)
        ]

    def view(self, lookup: int) -> View:
        tensor = self.function.operands[self.function.operand_of(lookup)]
        return view_at(tensor, self.of(lookup), self.sizes)

    def check(self, lookup: int) -> None:
        number = self.function.operand_of(lookup)
        name, shape = f"score_operands[{number}]", self.function.operands[number].shape
        if (given := self._given(lookup)) and len(given) != len(shape):
            raise ArgumentError(
                f"{name} has {len(shape)} axes, but {len(given)} indices were given"
            )
        for axis, (x, size) in enumerate(zip(given, shape, strict=False)):
            reach = bounded(x, self.sizes)
            if reach.low < -int(size) or reach.high >= int(size):
                raise ArgumentError(
                    f"an index from {reach.low} to {reach.high} may be out of bounds for axis "
                    f"{axis} of {name}, which has {size} elements: limit it with tw.clip"
                )


def evaluator(
    indices: Indices,
    score: Expr,
    loaded: Callable[[int], Expr],
    over_dims: Callable[[Expr], Expr],
    real: Type,
) -> Callable[[int], Expr]:
    """Gives the value at any position of the formula. `loaded` gives a lookup's element, and
    `over_dims` rewrites a position for the dimensions of the program."""
    function = indices.function
    formula = tuple(
        ("input", -1 - position) if instruction[0] == "lookup" else instruction
        for position, instruction in enumerate(function.trace.formula)
    )

    def given(number: int) -> Number:
        if number < 0:
            is_bool = function.operand_of(-1 - number) in function.booleans
            return element(loaded(-1 - number), is_bool)
        if not 0 < number < FIRST_OPERAND:  # an operand itself is only ever looked into
            return element(score)
        position = indices.positions[number - 1]
        reach = bounded(position, indices.sizes)
        type_ = S32 if reach.high <= S32.limits[1] else S64
        return Integer((values.cast(over_dims(position), type_),), reach.low, reach.high)

    def value_at(position: int) -> Expr:
        steps = formula[: position + 1]
        exact = exact_positions(steps, False, False)
        return to_float(evaluate(steps, given, function.numbers, real, exact), real)

    return value_at
