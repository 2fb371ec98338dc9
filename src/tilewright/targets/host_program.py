"""What the host does for a program, as data that JSON can hold and that needs no IR to evaluate.

A term is a number, the name of a size, or an operator and its operands. `(m + 7) / 8` is

    ["/", ["+", 7, "m"], 8]
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypedDict

from tilewright.ir import magic

VERSION = 3  # of the types below

Term: TypeAlias = int | str | list[Any]

_OPERATORS: dict[str, Callable[..., int]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "/": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "==": operator.eq,
    "within": lambda value, bound: 0 <= value < bound,
    "not": operator.not_,
    "select": lambda condition, if_true, if_false: if_true if condition else if_false,
    "magic": magic.encode,
    "div_magic": magic.divide,
}


class Gather(TypedDict):
    rows: int
    lower: list[int]
    upper: list[int]


class TensorMap(TypedDict):
    """The IR's tensor map, whose surface starts `offset_bytes` after the pointer of that name."""

    pointer: str
    offset_bytes: Term
    data_type: str  # as the driver's enumeration ends
    sizes: list[Term]
    strides_bytes: list[Term]
    box: list[int]
    steps: list[int]
    swizzle_bytes: int
    gather: Gather | None


class Launch(TypedDict):
    """One kernel. Its other terms may name the `derived` values as well as the sizes."""

    name: str
    groups: Term
    threads: int  # in a group
    most_steps: int  # statements that a subgroup runs, which is a rough measure of its time
    weight_sweeps: list[int]  # as a kernel's
    staging_bytes: int
    parameters: dict[str, str]  # the name of each one's type, in order
    derived: dict[str, Term]
    tensor_maps: list[TensorMap]


class Workspace(TypedDict):
    name: str
    alignment_bytes: int
    size_bytes: Term


class HostProgram(TypedDict):
    arrays: list[str]
    sizes: list[str]
    scalars: list[str]
    workspaces: list[Workspace]
    requirements: list[Term]
    launches: list[Launch]


def evaluate(term: Term, values: Mapping[str, int]) -> int:
    if isinstance(term, int):
        return term
    if isinstance(term, str):
        return values[term]
    return _OPERATORS[term[0]](*[evaluate(operand, values) for operand in term[1:]])


def renamed(term: Term, names: Mapping[str, Term]) -> Term:
    """With a term in place of each of its names."""
    if isinstance(term, list):
        return [term[0], *(renamed(operand, names) for operand in term[1:])]
    return names[term] if isinstance(term, str) else term


def pointer_names(program: HostProgram) -> list[str]:
    """In the order in which a call gives their addresses."""
    return [*program["arrays"], *(workspace["name"] for workspace in program["workspaces"])]


def accepts(program: HostProgram, sizes: Mapping[str, int]) -> bool:
    return all(evaluate(fact, sizes) for fact in program["requirements"])
