"""The host's memory by the page: huge pages for packed weights, and giving back idle ones."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Iterable

from tilewright.ir.arith import round_up
from tilewright.targets.cpu.compiler_pages import glibc

_HUGE_PAGE_BYTES = 2**21
_LEAST_BYTES = 2**16  # of a piece that is worth whole pages


class Pages:
    """One mapping in huge pages, from which arrays of the `sizes` can each take a piece.

    Arrays of a megabyte or two would get small pages, whose faults take longer than packing does.
    """

    def __init__(self, sizes: Iterable[int]) -> None:
        total = sum(round_up(x, mmap.PAGESIZE) for x in sizes if x >= _LEAST_BYTES)
        self._offset = self._end = 0
        if total < 2 * _HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
            return
        with contextlib.suppress(OSError):
            self._memory = mmap.mmap(-1, total + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
            self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            first = -self._start % _HUGE_PAGE_BYTES
            self._memory.madvise(mmap.MADV_HUGEPAGE, first, total - total % _HUGE_PAGE_BYTES)
            self._offset, self._end = first, first + total

    def take(self, size_bytes: int) -> tuple[object, int] | None:
        """An object that holds the piece, and its address. None if it is too small for one."""
        offset, length = self._offset, round_up(size_bytes, mmap.PAGESIZE)
        if size_bytes < _LEAST_BYTES or offset + length > self._end:
            return None
        self._offset += length
        piece = memoryview(self._memory)[offset : offset + length]
        free = weakref.finalize(piece, self._memory.madvise, mmap.MADV_DONTNEED, offset, length)
        free.atexit = False
        return piece, self._start + offset


def trim_heap() -> None:
    """`malloc` would keep the holes that large tensors and the compiler leave."""
    if library := glibc():
        library.malloc_trim(0)
