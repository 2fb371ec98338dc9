"""An epilogue as data, and its translation to IR.

A formula is a tuple of instructions, each of which refers to earlier ones by position; the last
gives the result. `lambda y, skip: tw.relu(y + 0.5 * skip)` is

    (("input", 0), ("number", 0), ("input", 1), ("mul", 1, 2), ("add", 0, 3), ("relu", 4))

It is cheap to make and to hash, and the 0.5 is not in it. An `integer` holds its value. A `number`
or an `integer` that is no plain Python float or int ends with its type's name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from tilewright.errors import ArgumentError
from tilewright.ir import values
from tilewright.ir.expr import Cast, Expr, Var
from tilewright.ir.rewrite import nodes_of
from tilewright.ir.types import BOOL, F32, F64, Type
from tilewright.problems.arithmetic import integers, operators
from tilewright.problems.arithmetic.numbers import Condition, Float, Number, Origin, convert
from tilewright.problems.arithmetic.promotion import Precision

Formula: TypeAlias = tuple[tuple[Any, ...], ...]

LEAVES = ("input", "number", "integer")
_DEEPEST = 400  # IR nodes; passes recurse through them, within Python's 1,000 frames
_SHORT = 16  # so many instructions cannot get that deep
# A small change in an operand can change these results by any amount.
_SENSITIVE = frozenset({*operators.COMPARISONS, "floordiv", "mod", "sin"})


def shows_float32(stored: Type) -> bool:
    """Whether an array of this type holds integers that float32 would round."""
    return stored.bits > 16 and (stored.is_integer or stored is F64)


@lru_cache(maxsize=256)
def exact_positions(formula: Formula, is_exact: bool, requantises: bool) -> frozenset[int]:
    """The instructions in which float32 may not stand in for float64. `is_exact` is for the last.

    If the result `requantises` to a narrow integer, `round` is no more sensitive than the store.
    """
    exact = {len(formula) - 1} if is_exact else set()
    for position in reversed(range(len(formula))):
        name, *fields = formula[position]
        if name in _SENSITIVE or (name == "round" and not requantises):
            exact.add(position)
        if name == "where":
            exact.add(fields[0])
        if position in exact and name not in LEAVES:
            exact.update(fields)
    return frozenset(exact)


def exact_inputs(formula: Formula, exact: Iterable[int]) -> set[int]:
    return {formula[position][1] for position in exact if formula[position][0] == "input"}


def scalar(value: Expr, type_name: str = "") -> Float:
    """A Python float, or a NumPy scalar of the named type."""
    if type_name in ("", "float64"):
        return Float((value,), Origin.NUMPY if type_name else Origin.PYTHON)
    return Float((convert(value, F32),))


def evaluate(
    formula: Formula,
    get_input: Callable[[int], Number],
    numbers: Sequence[Expr],
    real: Type,
    exact: frozenset[int],
) -> Number:
    """The formula's value. Floats are at least as wide as `real`, and see `exact_positions`."""
    done: list[Number] = []
    for position, (name, *fields) in enumerate(formula):
        if name == "input":
            done.append(get_input(fields[0]))
        elif name == "number":
            done.append(scalar(numbers[fields[0]], *fields[1:]))
        elif name == "integer" and fields[1:]:
            done.append(Condition((values.constant(fields[0], BOOL),)))
        elif name == "integer":
            done.append(integers.literal(fields[0]))
        else:
            operands = [done[each] for each in fields]
            done.append(operators.apply(name, operands, Precision(real, position in exact)))
    if len(formula) > _SHORT and _depth(done[-1].parts) > _DEEPEST:
        raise ArgumentError(
            "this is too long a chain of operations: shorten it, or keep its integers within "
            "64 bits with tw.clip, & or %, since wider ones take several steps for each"
        )
    return done[-1]


def _depth(roots: Sequence[Expr]) -> int:
    level, depth = set(roots), 0
    while level:
        level, depth = {operand for node in level for operand in node.operands}, depth + 1
    return depth


def needs_float64(scalars: Iterable[Var], results: Iterable[Expr]) -> bool:
    """Whether any of these float64 variables is used without first being rounded to float32."""
    wide, results = set(scalars), list(results)
    users = (node for node in nodes_of(results) if not wide.isdisjoint(node.operands))
    narrowings = (isinstance(node, Cast) and node.target is F32 for node in users)
    return not (wide.isdisjoint(results) and all(narrowings))
