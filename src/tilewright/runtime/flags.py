"""Flags that a kernel sets and the host reads: 32-bit words, which start as zero."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from tilewright.runtime.arrays import HOST, Device

_WORD_BYTES, _PAGE_BYTES = 4, 4096


class Flags:
    """In the host's memory. `address` is where a kernel finds them."""

    def __init__(self, count: int) -> None:
        self._words: Any = (ctypes.c_int32 * count)()
        self.address = ctypes.addressof(self._words)

    def take(self) -> list[int]:
        """The positions of those that are set, which are then cleared."""
        raised = [position for position, word in enumerate(self._words[:]) if word]
        for position in raised:
            self._words[position] = 0
        return raised


class _QueueFlags(Flags):
    """In an OpenCL buffer, for one call. Taking them waits for the queue."""

    def __init__(self, count: int, device: Device) -> None:
        from tilewright.runtime.frameworks.pyopencl import queue_numbered
        from tilewright.targets.xe.addresses import address_of
        from tilewright.targets.xe.devices import opencl

        super().__init__(count)
        self._cl, self._queue = opencl(), queue_numbered(device.number)
        copied = self._cl.mem_flags.READ_WRITE | self._cl.mem_flags.COPY_HOST_PTR
        self._buffer = self._cl.Buffer(self._queue.context, copied, hostbuf=self._words)
        self.address = address_of(self._buffer, 0)

    def take(self) -> list[int]:
        self._cl.enqueue_copy(self._queue, self._words, self._buffer)
        return super().take()


def flags_to_wait_for(count: int, device: Device) -> Flags:
    """For one call on the host or an OpenCL queue. `take` sees all that was launched before it."""
    return Flags(count) if device == HOST else _QueueFlags(count, device)


# For each GPU, what is left of its newest page: the host's address, the GPU's, and the bytes.
_UNUSED: dict[Device, tuple[int, int, int]] = {}
_UNUSED_LOCK = threading.Lock()


class MappedFlags(Flags):
    """In pinned host memory that a CUDA GPU writes, so that reading them waits for nothing.

    They are never freed: that would synchronise, and a captured graph may still set them.
    """

    def __init__(self, count: int, device: Device) -> None:
        size_bytes = count * _WORD_BYTES
        with _UNUSED_LOCK:
            host, self.address, left = _UNUSED.get(device, (0, 0, 0))
            if left < size_bytes:
                left = max(size_bytes, _PAGE_BYTES)
                host, self.address = _mapped_memory(left, device)
            _UNUSED[device] = host + size_bytes, self.address + size_bytes, left - size_bytes
        ctypes.memset(host, 0, size_bytes)
        self._words = (ctypes.c_int32 * count).from_address(host)


def _mapped_memory(size_bytes: int, device: Device) -> tuple[int, int]:
    """Its address for the host, and for the GPU."""
    from tilewright.targets.cuda.driver import checked, cuda, current, open_device, relaxed_capture

    driver = cuda()
    with current(open_device(device.number)), relaxed_capture():
        host = checked(driver.cuMemHostAlloc(size_bytes, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        return int(host), int(checked(driver.cuMemHostGetDevicePointer(host, 0)))
