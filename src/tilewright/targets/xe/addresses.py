"""Addresses for OpenCL buffers, which have none of their own.

The runtime compares addresses, and reads alignment from their low bits. A buffer's handle above
an offset into it serves both, and no host address is as large.
"""

from __future__ import annotations

from typing import Any

from tilewright.targets.xe.devices import opencl

_OFFSET_BITS = 64


def address_of(buffer: Any, offset_bytes: int) -> int:
    return (int(buffer.int_ptr) << _OFFSET_BITS) + offset_bytes


def place_of(address: int) -> tuple[Any, int]:
    """The buffer, which an empty array lacks, and the offset into it."""
    handle, offset_bytes = divmod(address, 1 << _OFFSET_BITS)
    return opencl().Buffer.from_int_ptr(handle) if handle else None, offset_bytes
