"""PyTorch tensors. This module is imported only once a tensor has been seen."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Hashable
from ctypes import CDLL, c_size_t, c_void_p
from functools import cache, partial

import torch

from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import Type
from tilewright.runtime.arrays import (
    HOST,
    Array,
    ArrayFacts,
    Device,
    Shape,
    element_type,
    name_of_dtype,
)
from tilewright.runtime.frameworks.base import ALIGNMENT_OF, Allocator, Framework

# From here on NumPy asks for huge pages too. Faulting small ones in can outlast the kernel.
_HUGE_BYTES = 4 * 2**20


@cache
def _libc() -> CDLL:
    return CDLL(None)


def _empty_strided(device: Device) -> Callable[..., Array]:
    """Takes a shape, strides and a type.

    The allocators that PyTorch's own compiled code calls skip its dispatcher, which is most of
    an allocation's cost. They are private, and cannot be told which GPU to use.
    """
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    direct: Callable[..., Array] | None = getattr(guards, f"_empty_strided_{device.kind}", None)
    if direct and (device == HOST or torch.cuda.device_count() == 1):
        return direct
    place = torch.device(str(device))
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=place
    )


class TorchFramework(Framework):
    name = "PyTorch"

    def read(self, array: Array, addresses: list[int], numbers: list[float]) -> Hashable:
        address = array.data_ptr()
        addresses.append(address)
        return (
            array.shape,
            array.stride(),
            array.dtype,
            array.device,
            address and ALIGNMENT_OF[address & 63],
            array.is_neg(),
            array.requires_grad and torch.is_grad_enabled(),
        )

    def facts(self, array: Array, argument: str) -> ArrayFacts:
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentTypeError(
                f"{argument} requires a gradient, which this function does not record: "
                "use tilewright.torch, or else detach it or use torch.no_grad()"
            )
        if array.layout is not torch.strided or array.is_nested:
            raise ArgumentTypeError(f"{argument} is a sparse or nested tensor, not a strided one")
        if array.device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"{argument} is on the device {array.device}, which has no target")
        type_ = element_type(name_of_dtype(array.dtype, argument), argument)
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise ArgumentTypeError(f"{argument} is a traced or fake tensor, with no memory")
        device = Device(array.device.type, array.device.index or 0)
        return ArrayFacts(tuple(array.shape), array.stride(), type_, device, address)

    def needs_copy(self, array: Array) -> bool:
        return bool(array.is_neg() or array.data_ptr() % array.element_size())

    def copy(self, array: Array) -> Array:
        if "int4" in str(array.dtype):  # PyTorch can name these types, but not copy them
            return array.view(torch.uint8).clone().view(array.dtype)
        return array.detach().clone()

    def allocator(self, shape: Shape, strides: Shape, type_: Type, device: Device) -> Allocator:
        empty, dtype = _empty_strided(device), getattr(torch, type_.numpy_name)

        def allocate() -> tuple[Array, int]:
            array = empty(shape, strides, dtype)
            return array, array.data_ptr()

        def allocate_huge_pages() -> tuple[Array, int]:
            array, address = allocate()
            start = address + -address % mmap.PAGESIZE
            _libc().madvise(
                c_void_p(start), c_size_t(address + size_bytes - start), mmap.MADV_HUGEPAGE
            )
            return array, address

        size_bytes = math.prod(shape) * type_.bytes
        is_large = device == HOST and size_bytes >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")
        return allocate_huge_pages if is_large else allocate

    def claim(self, out: Array) -> None:
        # Autograd must notice if a tensor that it saved is overwritten.
        torch.autograd.graph.increment_version(out)

    def stream(self, device: Device) -> Callable[[], int] | None:
        if device == HOST:
            return None
        return partial(torch._C._cuda_getCurrentRawStream, device.number)

    def settle(self, device: Device) -> None:
        if device != HOST:
            torch.cuda.current_stream(device.number).synchronize()

    def is_capturing(self, device: Device) -> bool:
        if device == HOST:
            return False
        with torch.cuda.device(device.number):
            return bool(torch.cuda.is_current_stream_capturing())

    def is_reserved_for_graph(self, array: Array) -> bool:
        """PyTorch gives its own captures a private pool, but knows nothing of other libraries'."""
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            return bool(backend == "cudaMallocAsync")
        return any(
            0 <= array.data_ptr() - segment["address"] < segment["total_size"]
            for segment in torch.cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
        )


TORCH = TorchFramework()
