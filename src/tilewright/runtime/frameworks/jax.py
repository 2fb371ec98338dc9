"""JAX arrays, used eagerly. This module is imported only once such an array has been seen.

JAX shows no stream, so on a GPU a call waits for its inputs and then for its own kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import Type
from tilewright.runtime.arrays import (
    HOST,
    Array,
    ArrayFacts,
    Device,
    Shape,
    dense_strides,
    element_type,
)
from tilewright.runtime.frameworks.base import ALIGNMENT_OF, Allocator, Framework
from tilewright.runtime.frameworks.numpy import NUMPY, numpy_dtype
from tilewright.targets.cuda.driver import wait_for_default_stream


def _address_of(array: Array) -> int:
    return int(array.block_until_ready().unsafe_buffer_pointer())


def _jax_device(device: Device) -> object:
    found = jax.local_devices(backend=device.kind)
    return next((d for d in found if d.local_hardware_id == device.number), found[0])


def check_unpacked(type_: Type, argument: str) -> None:
    if type_.bits < 8:
        raise ArgumentTypeError(
            f"JAX packs {argument}'s {type_.numpy_name}; pass it as 8-bit values"
        )


def result_dtype(type_: Type) -> Any:
    dtype = numpy_dtype(type_)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ArgumentTypeError(f"out_dtype is {dtype}, which JAX has only with jax_enable_x64")
    return dtype


class JaxFramework(Framework):
    name = "JAX"
    has_strides = False

    def read(self, array: Array, addresses: list[int], numbers: list[float]) -> Hashable:
        address = _address_of(array)
        addresses.append(address)
        return array.shape, array.dtype, array.format, ALIGNMENT_OF[address & 63]

    def facts(self, array: Array, argument: str) -> ArrayFacts:
        if isinstance(array, jax.core.Tracer):
            raise ArgumentTypeError(
                f"{argument} is a JAX tracer: under jit, grad and vmap, use tilewright.jax"
            )
        if array.is_deleted():
            raise ArgumentError(f"{argument} has been deleted or donated")
        place, *others = array.devices()
        if others or place.platform not in ("cpu", "gpu"):
            raise ArgumentError(f"{argument} must be on one CPU or GPU, not {array.devices()}")
        type_ = element_type(array.dtype.name, argument)
        check_unpacked(type_, argument)
        device = HOST if place.platform == "cpu" else Device("cuda", place.local_hardware_id)
        strides = dense_strides(array.shape, array.format.layout.major_to_minor)
        return ArrayFacts(array.shape, strides, type_, device, _address_of(array))

    def copy(self, array: Array) -> Array:
        return array.copy()

    def allocator(self, shape: Shape, strides: Shape, type_: Type, device: Device) -> Allocator:
        dtype = result_dtype(type_)
        if device == HOST:
            return NUMPY.allocator(shape, strides, type_, device)
        place = _jax_device(device)

        def allocate() -> tuple[Array, int]:
            # A copy has a buffer of its own, which a constant's might not be.
            array = jax.numpy.zeros(shape, dtype, device=place).copy()
            return array, _address_of(array)

        return allocate

    def claim(self, out: Array) -> None:
        raise ArgumentTypeError("out cannot be a JAX array, since those are immutable")

    def deliverer(self, device: Device) -> Callable[[Array], Array] | None:
        place = _jax_device(device)

        def deliver(result: Array) -> Array:
            self.settle(device)
            return jax.device_put(result, place) if device == HOST else result

        return deliver

    def settle(self, device: Device) -> None:
        if device != HOST:
            wait_for_default_stream(device.number)


JAX = JaxFramework()
