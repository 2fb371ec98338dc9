"""Moving arrays between NumPy and the place where a model runs."""

from __future__ import annotations

import ctypes
import weakref
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.ir.types import ELEMENT_TYPES, S64, Type
from tilewright.onnx.source import HostArray
from tilewright.runtime.arrays import HOST, Array, Device, Shape, dense_strides, storage_type
from tilewright.runtime.frameworks.base import Allocator, Framework
from tilewright.runtime.frameworks.numpy import NumpyFramework, address_of, numpy_dtype
from tilewright.runtime.graph_runners import ALIGNMENT_BYTES
from tilewright.runtime.launching import Place
from tilewright.targets.cuda import driver


class Held(NamedTuple):
    """A dense tensor's address, and the array that keeps it valid."""

    array: Array
    address: int


class _Allocation:
    """It is freed in the order of the default stream, so after the kernels that use it."""

    def __init__(self, shape: Shape, type_: Type, gpu: driver.Device) -> None:
        self._shape, self._type = shape, type_
        size_bytes = prod(shape) * storage_type(type_).bytes
        with driver.current(gpu):
            self.address = int(driver.checked(driver.cuda().cuMemAllocAsync(max(size_bytes, 1), 0)))
        weakref.finalize(self, _free, self.address, gpu).atexit = False

    def on_host(self, place: Place) -> HostArray:
        return on_host(Held(self, self.address), self._shape, self._type, place)


def _free(address: int, gpu: driver.Device) -> None:
    with driver.current(gpu), driver.relaxed_capture():  # the collector may run in a capture
        driver.checked(driver.cuda().cuMemFreeAsync(address, 0))


class _OwnDeviceMemory(NumpyFramework):
    """For NumPy arrays on a GPU: it allocates from the driver's pool."""

    name = "tilewright"

    def allocator(self, shape: Shape, strides: Shape, type_: Type, device: Device) -> Allocator:
        gpu = driver.open_device(device.number)

        def allocate() -> tuple[Array, int]:
            memory = _Allocation(shape, type_, gpu)
            return memory, memory.address

        return allocate


OWN_DEVICE_MEMORY = _OwnDeviceMemory()


def placed(array: HostArray, place: Place) -> Held:
    """In row-major order and aligned. On the host, such an array is used as it is."""
    is_dense = array.flags.c_contiguous and array.dtype.isnative
    if place.device == HOST and is_dense and address_of(array) % ALIGNMENT_BYTES == 0:
        return Held(array, address_of(array))
    shape, type_ = array.shape, ELEMENT_TYPES[array.dtype.name]
    held = Held(*place.framework.allocator(shape, dense_strides(shape), type_, place.device)())
    if place.device == HOST:
        held.array[...] = array
    elif array.size:
        dense = np.ascontiguousarray(array, numpy_dtype(type_))
        _copy("cuMemcpyHtoDAsync", held.address, address_of(dense), dense.nbytes, place)
    return held


def on_host(held: Held, shape: Shape, type_: Type, place: Place) -> HostArray:
    """Of a tensor in row-major order."""
    if isinstance(held.array, np.ndarray):
        return held.array
    array = np.empty(shape, numpy_dtype(type_))
    if array.size and place.device == HOST:
        ctypes.memmove(address_of(array), held.address, array.nbytes)
    elif array.size:
        _copy("cuMemcpyDtoHAsync", address_of(array), held.address, array.nbytes, place)
    return array


def given_to(framework: Framework, array: HostArray) -> Array:
    """A row-major array in another library's memory on the host, before its `deliverer`."""
    shape, type_ = array.shape, ELEMENT_TYPES[array.dtype.name]
    if type_ is S64 and framework.name == "JAX":  # which narrows it, unless it has 64-bit types on
        return array
    result, address = framework.allocator(shape, dense_strides(shape), type_, HOST)()
    ctypes.memmove(address, address_of(array), array.nbytes)
    return result


def _copy(function: str, target: int, source: int, size_bytes: int, place: Place) -> None:
    """After the work on the current stream, and finished when this returns."""
    with driver.current(driver.open_device(place.device.number)):
        driver.checked(getattr(driver.cuda(), function)(target, source, size_bytes, place.stream()))
        driver.checked(driver.cuda().cuStreamSynchronize(place.stream()))
