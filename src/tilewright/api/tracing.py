"""Tracing an epilogue: running it on values that record what is done to them.

This happens on every call, since only running the function shows which floats it captures now.
So a value is small and knows no IR, and a trace gives just a formula and a list of numbers.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from tilewright.api.limits import MAX_OPERATIONS
from tilewright.errors import ArgumentError, ArgumentTypeError, TilewrightError
from tilewright.problems.formula import Formula

Epilogue: TypeAlias = Callable[..., Any]
Term: TypeAlias = "Value | Changing | float"

_MAX_REPEATED_EXPONENT = 64
_MAX_REPEATED_FLOAT_EXPONENT = 8  # a higher power of an int64 would be refused as too wide


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Term], Value]:
    if swapped:
        return lambda self, other: Value(name, (as_value(other), self))
    return lambda self, other: Value(name, (self, as_value(other)))


def _comparison(name: str, swapped: bool = False) -> Callable[[Value, Term], Value]:
    """Only here can a narrow NumPy scalar be told from a Python float: it is never rounded."""

    def compare(self: Value, other: Term) -> Value:
        is_narrow = isinstance(other, np.float32 | np.float16)
        right = Value("number", (float(other), "float32")) if is_narrow else as_value(other)  # type: ignore[arg-type]
        return Value(name, (right, self) if swapped else (self, right))

    return compare


class Value:
    """One element inside an epilogue. Use arithmetic, comparisons and tilewright's functions."""

    __slots__ = ("_fields", "_name")
    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operator to this class

    def __init__(self, name: str, fields: tuple[Any, ...]) -> None:
        self._name, self._fields = name, fields

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swapped=True)
    __rpow__ = _operator("pow", swapped=True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", swapped=True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", swapped=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", swapped=True)
    __le__, __ge__ = _comparison("le"), _comparison("le", swapped=True)
    __eq__ = _comparison("eq")  # type: ignore[assignment]
    __ne__ = _comparison("ne")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __pow__(self, exponent: Term) -> Value:
        """A square root or a small whole power is quicker than the general one."""
        if isinstance(exponent, int | float | np.integer | np.floating):
            if exponent == 0.5:
                return Value("sqrt", (self,))
            is_whole = isinstance(exponent, int | np.integer)
            most = _MAX_REPEATED_EXPONENT if is_whole else _MAX_REPEATED_FLOAT_EXPONENT
            if 0 < abs(exponent) <= most and exponent == int(exponent):
                power = self
                for _ in range(abs(int(exponent)) - 1):
                    power = power * self
                return 1 / power if exponent < 0 else power
        return Value("pow", (self, as_value(exponent)))

    def __neg__(self) -> Value:
        return Value("neg", (self,))

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return Value("abs", (self,))

    def __round__(self) -> Value:
        return Value("round", (self,))

    def __invert__(self) -> Value:
        return Value("not", (self,))

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError(
            "an epilogue is traced, so it cannot branch on a value with if, and, or, min or max: "
            "use tw.where, & and |, tw.minimum and tw.maximum"
        )

    def __float__(self) -> NoReturn:
        raise ArgumentTypeError(
            "an epilogue is traced, so its values are not Python numbers: "
            "use tw.exp, tw.sqrt and the like in place of the math module"
        )

    __int__ = __index__ = __float__

    def __repr__(self) -> str:
        return f"<traced {self._name}>"


class Changing(ABC):
    """A variable of a kernel, which stands for whatever it holds when it is used."""

    @abstractmethod
    def _now(self) -> Value: ...


def as_value(term: object) -> Value:
    if type(term) is Value:
        return term
    if type(term) is float:
        return Value("number", (term,))
    if isinstance(term, bool | np.bool_):
        return Value("integer", (int(term), "bool"))
    if isinstance(term, int | np.integer):
        return Value("integer", (int(term),))
    if isinstance(term, float | np.floating):
        is_wide = isinstance(term, np.floating) and term.itemsize >= 8
        return Value("number", (float(term), "float64") if is_wide else (float(term),))
    if isinstance(term, Value):
        return term
    if isinstance(term, Changing):
        return term._now()
    if hasattr(term, "shape"):
        raise ArgumentTypeError(
            "only an epilogue's own arguments and numbers can be used in it and with tw.relu and "
            "the like: pass an array through operands=(...)"
        )
    raise ArgumentTypeError(f"an epilogue works on values and numbers, not {type(term).__name__}")


class Traced(NamedTuple):
    """An epilogue that has been traced already."""

    formula: Formula
    numbers: tuple[float, ...]


# The traces of functions that capture nothing and take no operand.
_FIXED: dict[int, tuple[Formula, tuple[float, ...]]] = {}


def trace_once(epilogue: Epilogue) -> None:
    """For a function that lives as long as the process."""
    formula, numbers = trace(epilogue, 0)
    _FIXED[id(epilogue)] = formula, tuple(numbers)


def fixed_trace(epilogue: Epilogue | None) -> tuple[Formula | None, tuple[float, ...]] | None:
    """The trace with no operands, if it is the same on every call."""
    return (None, ()) if epilogue is None else _FIXED.get(id(epilogue))


def trace(epilogue: Epilogue | Traced, operands: int) -> tuple[Formula, list[float]]:
    if isinstance(epilogue, Traced):
        return epilogue.formula, list(epilogue.numbers)
    if not operands and (fixed := _FIXED.get(id(epilogue))):
        return fixed[0], list(fixed[1])
    try:
        result = epilogue(*[Value("input", (position,)) for position in range(operands + 1)])
    except TilewrightError:
        raise
    except (TypeError, AttributeError) as error:
        check_epilogue(epilogue)
        raise ArgumentTypeError(
            f"epilogue could not be traced on the sum and {operands} operands (it may use "
            f"arithmetic, comparisons and tilewright's functions): {error}"
        ) from error
    if result is None or isinstance(result, tuple | list):
        raise ArgumentTypeError(f"epilogue must return one value, not {type(result).__name__}")
    return record([as_value(result)])[:2]


def record(results: list[Value]) -> tuple[Formula, list[float], list[int]]:
    """One formula for them all, with its numbers and the position of each."""
    instructions: list[tuple[Any, ...]] = []
    numbers: list[float] = []
    seen: dict[int, int] = {}
    try:
        positions = [_record(x, instructions, numbers, seen) for x in results]
    except RecursionError:
        raise ArgumentError(
            f"epilogue is too long a chain of operations: at most {MAX_OPERATIONS} are supported"
        ) from None
    return tuple(instructions), numbers, positions


def check_epilogue(epilogue: object) -> None:
    if epilogue is not None and not callable(epilogue):
        raise ArgumentTypeError(f"epilogue must be a function such as tw.relu, not {epilogue!r}")


def _record(
    value: Value, instructions: list[tuple[Any, ...]], numbers: list[float], seen: dict[int, int]
) -> int:
    """The position of the value's instruction, which is added after those that it needs."""
    position = seen.get(id(value))
    if position is None:
        name, fields = value._name, value._fields
        if name == "number":
            instructions.append((name, len(numbers), *fields[1:]))
            numbers.append(fields[0])
        elif name in ("input", "integer"):
            instructions.append((name, *fields))
        else:
            instructions.append((name, *[_record(x, instructions, numbers, seen) for x in fields]))
        position = seen[id(value)] = len(instructions) - 1
    return position
