"""pyopencl arrays. This module is imported only once such an array has been seen.

An array's device is its queue, numbered in the order in which queues are met. Kernels go on that
queue, so they follow and precede the caller's own work there.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable
from typing import Any

import pyopencl as cl
import pyopencl.array

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import Type
from tilewright.runtime.arrays import Array, ArrayFacts, Device, Shape, element_type
from tilewright.runtime.frameworks.base import ALIGNMENT_OF, Allocator, Framework
from tilewright.runtime.frameworks.numpy import numpy_dtype
from tilewright.targets.xe.addresses import address_of

_QUEUES: list[Any] = []
_QUEUES_LOCK = threading.Lock()


def queue_numbered(number: int) -> Any:
    return _QUEUES[number]


def _device_of(queue: Any) -> Device:
    with _QUEUES_LOCK:
        if queue not in _QUEUES:
            _QUEUES.append(queue)
        return Device("xe", _QUEUES.index(queue))


def _address(array: Array) -> int:
    return 0 if array.base_data is None else address_of(array.base_data, array.offset)


class PyOpenClFramework(Framework):
    name = "pyopencl"

    def read(self, array: Array, addresses: list[int], numbers: list[float]) -> Hashable:
        addresses.append(_address(array))
        if array.events:  # which may be another queue's
            cl.enqueue_barrier(array.queue, wait_for=array.events)
        alignment = ALIGNMENT_OF[array.offset & 63]
        return self, array.shape, array.strides, array.dtype, array.queue, alignment

    def facts(self, array: Array, argument: str) -> ArrayFacts:
        type_, queue = element_type(array.dtype.name, argument), array.queue
        if queue is None:
            raise ArgumentError(f"{argument} has no queue: pass {argument}.with_queue(queue)")
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ArgumentError(f"{argument} is on an out-of-order queue: use an in-order one")
        if not isinstance(array.base_data, cl.MemoryObjectHolder | None):
            raise ArgumentTypeError(f"{argument} is in shared virtual memory, not in a buffer")
        item_bytes = array.dtype.itemsize
        if any(offset % item_bytes for offset in (array.offset, *array.strides)):
            raise ArgumentError(f"{argument} must be aligned to its elements")
        strides = tuple(step // item_bytes for step in array.strides)
        return ArrayFacts(array.shape, strides, type_, _device_of(queue), _address(array))

    def copy(self, array: Array) -> Array:
        """Keeps the strides, as OpenCL copies only runs of bytes."""
        low, high = self.facts(array, "an array").extent_bytes
        queue = array.queue
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, max(1, high - low))
        if high > low:
            span = {"byte_count": high - low, "src_offset": array.offset + low}
            cl.enqueue_copy(queue, buffer, array.base_data, wait_for=array.events, **span)
        layout = {"offset": -low, "strides": array.strides}
        return pyopencl.array.Array(queue, array.shape, array.dtype, data=buffer, **layout)

    def allocator(self, shape: Shape, strides: Shape, type_: Type, device: Device) -> Allocator:
        queue, dtype = queue_numbered(device.number), numpy_dtype(type_)
        size_bytes = max(1, math.prod(shape) * dtype.itemsize)
        strides_bytes = tuple(step * dtype.itemsize for step in strides)

        def allocate() -> tuple[Array, int]:
            buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size_bytes)
            array = pyopencl.array.Array(queue, shape, dtype, data=buffer, strides=strides_bytes)
            return array, address_of(buffer, 0)

        return allocate

    def claim(self, out: Array) -> None:
        if out.base_data is not None and out.base_data.flags & cl.mem_flags.READ_ONLY:
            raise ArgumentError("out is in a read-only buffer")

    def settle(self, device: Device) -> None:
        queue_numbered(device.number).finish()


PYOPENCL = PyOpenClFramework()
