"""Checks of the arguments that are not arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.expr import MAX_SIZE
from tilewright.ir.types import BOOL, Type
from tilewright.problems.score_function import Trace
from tilewright.runtime.arrays import Shape, element_type, name_of_dtype
from tilewright.runtime.machines import check_target

if TYPE_CHECKING:
    from tilewright.targets.base import Target

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
DType: TypeAlias = Any

COMMON_NAMES = ("out_dtype", "precision", "deterministic", "target")


@dataclass(frozen=True)
class Common:
    """The keywords of every operation. Each sum is deterministic, whatever the caller allows."""

    out_type: Type | None
    reduced_precision: bool
    target: str | Target | None


def common(out_dtype: DType, precision: object, deterministic: object, target: Any) -> Common:
    out_type = None
    if out_dtype is not None:
        out_type = element_type(name_of_dtype(out_dtype, "out_dtype"), "out_dtype")
        if out_type is BOOL or out_type.bits < 8:
            raise ArgumentTypeError(f"out_dtype cannot be {out_type.numpy_name}")
    if precision is not None:
        choice("precision", precision, ("tf32",))
    flag("deterministic", deterministic)
    check_target(target)
    return Common(out_type, precision is not None, target)


def frozen(option: Any) -> Any:
    """With tuples for lists, so that it can be part of a key and cannot change."""
    if isinstance(option, np.ndarray):
        option = option.tolist()
    if not isinstance(option, list | tuple | range) or isinstance(option, Trace):
        return option
    return tuple(map(frozen, option))


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} must be a string, not {value!r}")
    return value


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if text(name, value) not in choices:
        listed = " or ".join(repr(str(known)) for known in choices)
        raise ArgumentError(f"{name} must be {listed}, not {value!r}")
    return str(value)


def integer(name: str, value: Any, least: int = -MAX_SIZE, most: int = MAX_SIZE) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    if not least <= number <= most:
        limit = f"at least {least}" if number < least else f"at most {most}"
        raise ArgumentError(f"{name} must be {limit}, not {number}")
    return number


def one_per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ArgumentError(
            f"{name} has {len(value)} entries, but the convolution is {rank}-D: {value}"
        )
    return value


def integers_per_axis(name: str, value: Any, rank: int, least: int) -> Shape:
    return tuple(integer(name, entry, least) for entry in one_per_axis(name, value, rank))


def axes(name: str, value: Any) -> Shape:
    value = frozen(value)
    if not isinstance(value, tuple):
        raise ArgumentTypeError(f"{name} must be a sequence of axes, such as (0,), not {value!r}")
    return tuple(integer(f"each axis in {name}", axis) for axis in value)


def shape(name: str, value: Any) -> Shape:
    if not isinstance(value, tuple):
        raise ArgumentTypeError(f"{name} must be a sequence of sizes, not {value!r}")
    return tuple(integer(f"each size in {name}", size, 0, 2**62) for size in value)
