"""CuPy arrays. This module is imported only once such an array has been seen."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import cupy

from tilewright.ir.types import Type
from tilewright.runtime.arrays import Array, ArrayFacts, Device, Shape, element_type
from tilewright.runtime.frameworks.base import ALIGNMENT_OF, Allocator, Framework
from tilewright.runtime.frameworks.numpy import numpy_dtype


class CupyFramework(Framework):
    name = "CuPy"

    def read(self, array: Array, addresses: list[int], numbers: list[float]) -> Hashable:
        memory = array.data
        addresses.append(memory.ptr)
        alignment = ALIGNMENT_OF[memory.ptr & 63]
        return self, array.shape, array.strides, array.dtype, memory.device_id, alignment

    def facts(self, array: Array, argument: str) -> ArrayFacts:
        type_ = element_type(array.dtype.name, argument)
        strides = tuple(step // array.itemsize for step in array.strides)
        device = Device("cuda", array.data.device_id)
        return ArrayFacts(array.shape, strides, type_, device, array.data.ptr)

    def needs_copy(self, array: Array) -> bool:
        return any(offset % array.itemsize for offset in (array.data.ptr, *array.strides))

    def copy(self, array: Array) -> Array:
        with array.device:
            return array.copy(order="K")

    def allocator(self, shape: Shape, strides: Shape, type_: Type, device: Device) -> Allocator:
        dtype = numpy_dtype(type_)
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        stored_shape = tuple(shape[axis] for axis in order)
        logical_order = tuple(order.index(axis) for axis in range(len(shape)))

        def allocate() -> tuple[Array, int]:
            with cupy.cuda.Device(device.number):
                array = cupy.empty(stored_shape, dtype).transpose(logical_order)
            return array, array.data.ptr

        return allocate

    def stream(self, device: Device) -> Callable[[], int] | None:
        return lambda: cupy.cuda.get_current_stream(device.number).ptr

    def settle(self, device: Device) -> None:
        with cupy.cuda.Device(device.number):
            cupy.cuda.get_current_stream().synchronize()

    def is_capturing(self, device: Device) -> bool:
        return bool(cupy.cuda.get_current_stream(device.number).is_capturing())

    def is_reserved_for_graph(self, array: Array) -> bool:
        """A stream-ordered allocation becomes a node of the graph, and so must its release."""
        return isinstance(array.data.mem, cupy.cuda.MemoryAsync)


CUPY = CupyFramework()
