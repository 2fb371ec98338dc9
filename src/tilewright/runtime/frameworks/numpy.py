"""NumPy arrays, with the types of ml_dtypes."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import Type
from tilewright.runtime.arrays import (
    ALIGNMENT_BYTES,
    HOST,
    Array,
    ArrayFacts,
    Device,
    Shape,
    dense_strides,
    element_type,
)
from tilewright.runtime.frameworks.base import ALIGNMENT_OF, Allocator, Framework


def numpy_dtype(type_: Type) -> np.dtype[Any]:
    if hasattr(np, type_.numpy_name):
        return np.dtype(type_.numpy_name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, type_.numpy_name))  # type: ignore[no-any-return]


def _address_reader() -> Callable[[Array], int]:
    """`array.ctypes.data` takes over a microsecond; NumPy's C interface keeps the same pointer in
    the first field of the object, where it is read five times faster."""
    word_at, offset = ctypes.c_size_t.from_address, object.__basicsize__

    def from_object(array: Array) -> int:
        return word_at(id(array) + offset).value

    probe = np.empty(1)
    return from_object if from_object(probe) == probe.ctypes.data else lambda a: a.ctypes.data


address_of = _address_reader()


class NumpyFramework(Framework):
    name = "NumPy"

    def read(self, array: Array, addresses: list[int], numbers: list[float]) -> Hashable:
        address = address_of(array)
        addresses.append(address)
        return array.__class__, array.shape, array.strides, array.dtype, ALIGNMENT_OF[address & 63]

    def facts(self, array: Array, argument: str) -> ArrayFacts:
        if hasattr(array, "mask"):
            raise ArgumentTypeError(f"{argument} is a masked array; pass its .filled() values")
        type_ = element_type(array.dtype.name, argument)
        strides = tuple(step // array.itemsize for step in array.strides)
        return ArrayFacts(array.shape, strides, type_, HOST, address_of(array))

    def needs_copy(self, array: Array) -> bool:
        return not (array.flags.aligned and array.dtype.isnative)

    def copy(self, array: Array) -> Array:
        facts = self.facts(array, "an array")
        strides = dense_strides(facts.shape, facts.memory_order)
        duplicate, _ = self.allocator(facts.shape, strides, facts.type, HOST)()
        duplicate[...] = array
        return duplicate

    def allocator(self, shape: Shape, strides: Shape, type_: Type, device: Device) -> Allocator:
        dtype, byte = numpy_dtype(type_), np.dtype(np.uint8)
        size_bytes = math.prod(shape) * dtype.itemsize + ALIGNMENT_BYTES
        strides_bytes = tuple(step * dtype.itemsize for step in strides)

        def allocate() -> tuple[Array, int]:
            memory = np.empty(size_bytes, byte)
            start = address_of(memory)
            offset = -start % ALIGNMENT_BYTES
            return np.ndarray(shape, dtype, memory, offset, strides_bytes), start + offset

        return allocate

    def claim(self, out: Array) -> None:
        if not out.flags.writeable:
            raise ArgumentError("out is read-only")


NUMPY = NumpyFramework()
