"""What the compiler knows of an array, whichever framework owns it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import BOOL, E2M1, ELEMENT_TYPES, U8, U64, Type

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

ALIGNMENT_BYTES = 64  # of the arrays that are made here, and the most that any target asks for


class Device(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.number}"


HOST = Device("cpu")


def element_type(dtype_name: str, argument: str) -> Type:
    type_ = ELEMENT_TYPES.get(dtype_name)
    if type_ is None or type_ in (U64, E2M1):
        cause = "complex numbers are" if dtype_name.startswith("complex") else "which is"
        raise ArgumentTypeError(f"{argument} has type {dtype_name}, {cause} not supported")
    return type_


def storage_type(type_: Type) -> Type:
    """Array libraries give a whole byte to a boolean and to a 4-bit integer."""
    return U8 if type_ is BOOL or type_.bits < 8 else type_


def name_of_dtype(dtype: Any, argument: str) -> str:
    """The NumPy name of any framework's type."""
    text = str(dtype).removeprefix("torch.")
    if text in ELEMENT_TYPES or type(dtype).__module__ == "torch":
        return text
    try:
        return str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{argument} must be an element type, not {dtype!r}") from None


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """In elements, for axes that lie in memory in `order`, outermost first."""
    strides, span = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], span = span, span * max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True)
class ArrayFacts:
    """An array's shape, strides, type, device and address, whichever framework owns it."""

    shape: Shape
    strides: Shape  # in elements
    type: Type
    device: Device | None  # None for a placeholder
    address: int

    @property
    def item_bytes(self) -> int:
        return storage_type(self.type).bytes

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def steps(self) -> list[tuple[int, int]]:
        """`(stride, size)` of the axes that have more than one element."""
        return [(step, n) for step, n in zip(self.strides, self.shape, strict=True) if n > 1]

    @property
    def extent_bytes(self) -> tuple[int, int]:
        """The half-open range, relative to the address, in which the elements lie."""
        if self.is_empty:
            return 0, 0
        reaches = [step * (size - 1) * self.item_bytes for step, size in self.steps]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.item_bytes

    @property
    def may_overlap_itself(self) -> bool:
        reach = 0
        for step, size in sorted((abs(step), size) for step, size in self.steps):
            if step <= reach:
                return not self.is_empty
            reach += step * (size - 1)
        return False

    @property
    def memory_order(self) -> list[int]:
        """The axes from outermost to innermost; a repeated one goes outside."""
        return sorted(range(len(self.shape)), key=lambda i: -(abs(self.strides[i]) or math.inf))

    @property
    def canonical_strides(self) -> Shape:
        """Libraries put anything in the stride of a size-1 axis. Here it is the outermost."""
        span = max((abs(step) * size for step, size in self.steps), default=1) or 1
        return tuple(s if n > 1 else span for s, n in zip(self.strides, self.shape, strict=True))

    def alignment_bytes(self, useful_bytes: int) -> int:
        """One of three classes, and no more than is useful, so that few kernels exist."""
        classes = (c for c in (ALIGNMENT_BYTES, 16) if c <= useful_bytes and self.address % c == 0)
        return next(classes, self.item_bytes)


class Placeholder:
    """An array's shape, type and strides with no memory behind them, for `tw.explain`."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype_name: str,
        strides_in_elements: Sequence[int] | None = None,
    ) -> None:
        self.shape = tuple(map(int, shape))
        self.dtype_name = dtype_name
        strides = dense_strides(self.shape) if strides_in_elements is None else strides_in_elements
        self.strides_in_elements = tuple(map(int, strides))
        if len(self.strides_in_elements) != len(self.shape) or min(self.shape, default=0) < 0:
            raise ArgumentError(f"{self} needs a stride for each axis, and no negative size")

    def __repr__(self) -> str:
        return f"Placeholder({self.shape}, {self.dtype_name!r}, {self.strides_in_elements})"
