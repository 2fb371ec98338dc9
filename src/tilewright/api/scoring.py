"""Tracing a score function, and differentiating it for the backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from tilewright.api import functions as fn
from tilewright.api.tracing import Term, Value, as_value, record
from tilewright.errors import ArgumentTypeError, TilewrightError
from tilewright.problems.formula import LEAVES
from tilewright.problems.score_function import FIRST_OPERAND, POSITIONS, Trace

Score: TypeAlias = Callable[..., Any]

_ROOT_HALF, _ROOT_2_OVER_PI, _GELU_CUBE = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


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


def _gelu_tanh_slope(x: Value) -> Value:
    tanh = fn.tanh(_ROOT_2_OVER_PI * (x + _GELU_CUBE * x**3))
    inner = _ROOT_2_OVER_PI * (1 + 3 * _GELU_CUBE * x * x)
    return 0.5 * (1 + tanh + x * (1 - tanh * tanh) * inner)


def _share(wins: Value, ties: Value) -> Value:
    return fn.where(wins, 1.0, fn.where(ties, 0.5, 0.0))


# The derivatives of a result `y` by each operand. Any other operation is flat, or has no floats.
_SLOPES: dict[str, Callable[..., tuple[Term, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1.0 / b, -y / b),
    "mod": lambda y, a, b: (1.0, -(a // b)),
    "pow": lambda y, a, b: (b * a ** (b - 1.0), y * fn.log(a)),
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: (2 * _share(x > 0, x == 0) - 1,),
    "minimum": lambda y, a, b: (_share(a < b, a == b), _share(b < a, a == b)),
    "maximum": lambda y, a, b: (_share(a > b, a == b), _share(b > a, a == b)),
    "relu": lambda y, x: (fn.where(x > 0, 1.0, 0.0),),
    "leaky_relu": lambda y, x, slope: (fn.where(x > 0, 1.0, slope), fn.minimum(x, 0.0)),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "log": lambda y, x: (1.0 / x,),
    "sin": lambda y, x: (1 - 2 * fn.sin(0.5 * x) ** 2,),
    "tanh": lambda y, x: (1 - y * y,),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * fn.exp(-x * x),),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "silu": lambda y, x: (y + fn.sigmoid(x) * (1 - y),),
    "gelu": lambda y, x: (
        0.5 * (1 + fn.erf(x * _ROOT_HALF) + _ROOT_2_OVER_PI * x * fn.exp(-0.5 * x * x)),
    ),
    "gelu_tanh": lambda y, x: (_gelu_tanh_slope(x),),
}


def _derivative(y: Value, by: Value, known: dict[int, Term | None]) -> Term | None:
    """None where `y` does not depend on it."""
    if y is by:
        return 1.0
    if id(y) in known or not (y._name in _SLOPES or y._name == "where"):
        return known.get(id(y))
    inner = [_derivative(x, by, known) for x in y._fields]
    total: Term | None = None
    if y._name == "where" and any(x is not None for x in inner[1:]):
        total = fn.where(y._fields[0], *(0.0 if x is None else x for x in inner[1:]))
    elif y._name != "where" and any(x is not None for x in inner):
        for slope, x in zip(_SLOPES[y._name](y, *y._fields), inner, strict=True):
            if x is not None:
                term = as_value(slope) * x
                total = term if total is None else term + total
    known[id(y)] = total
    return total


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
    slopes = (_derivative(result, by, {}) for by in (inputs[0], *lookups))
    made = [result, *lookups, *(as_value(0.0 if x is None else x) for x in slopes)]
    formula, numbers, (value, *rest) = record(made)
    pairs = zip(rest[: len(lookups)], rest[len(lookups) + 1 :], strict=True)
    return Trace(formula, value, rest[len(lookups)], tuple(pairs)), numbers
