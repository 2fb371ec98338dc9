"""Tracing a score function, and differentiating it for the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from tilewright.api.derivatives import derivative
from tilewright.api.tracing import Value, as_value, record
from tilewright.errors import ArgumentTypeError, TilewrightError
from tilewright.problems.formula import LEAVES
from tilewright.problems.score_function import FIRST_OPERAND, POSITIONS, Trace

Score: TypeAlias = Callable[..., Any]


class _Operand(Value):
    """Indexed, it gives that element. As it is, it broadcasts against the scores."""

    __slots__ = ()
    __iter__ = None

    def __getitem__(self, where: Any) -> Value:
        indices = where if isinstance(where, tuple) else (where,)
        if any(x is None or x is Ellipsis or isinstance(x, slice) for x in indices):
            raise ArgumentTypeError(
                "score reads one element of an operand: give every axis an index"
            )
        return Value("lookup", (self._fields[0], *map(as_value, indices)))


def _parts_of(y: Value, found: dict[int, Value]) -> dict[int, Value]:
    """Gathers every value that `y` is made of."""
    if id(y) not in found and y._name not in LEAVES:
        found[id(y)] = y
        for x in y._fields:
            _parts_of(x, found)
    return found


def trace_score(
    score: Score, operands: int, wrt: Collection[object] | None = None
) -> tuple[Trace, list[float]]:
    """The trace and its numbers. With `wrt`, it has the derivatives by the score and by those
    operands."""
    if not callable(score):
        raise ArgumentTypeError(f"score must be a function, not {score!r}")
    inputs = [Value("input", (number,)) for number in range(FIRST_OPERAND + operands)]
    arrays = [_Operand("lookup", (x,)) for x in inputs[FIRST_OPERAND:]]
    try:
        returned = score(*inputs[:FIRST_OPERAND], *arrays)
    except TilewrightError:
        raise
    except (TypeError, AttributeError, IndexError) as error:
        raise ArgumentTypeError(
            f"score could not be traced on (s, {', '.join(POSITIONS)}) and {operands} operands (it "
            f"may use arithmetic, comparisons and tilewright's functions): {error}"
        ) from error
    if returned is None or isinstance(returned, tuple | list):
        raise ArgumentTypeError(f"score must return one value, not {type(returned).__name__}")
    result = as_value(returned)
    if wrt is None:
        formula, numbers, (value,) = record([result])
        return Trace(formula, value), numbers
    lookups = [
        x
        for x in _parts_of(result, {}).values()
        if x._name == "lookup" and x._fields[0]._fields[0] - FIRST_OPERAND in wrt
    ]
    slopes = (derivative(result, by, {}) for by in (inputs[0], *lookups))
    made = [result, *lookups, *(as_value(0.0 if x is None else x) for x in slopes)]
    formula, numbers, (value, *rest) = record(made)
    pairs = zip(rest[: len(lookups)], rest[len(lookups) + 1 :], strict=True)
    return Trace(formula, value, rest[len(lookups)], tuple(pairs)), numbers
