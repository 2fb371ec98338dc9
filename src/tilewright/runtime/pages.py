"""The host's memory by the page: huge pages for packed weights, and giving back idle ones."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import platform
import re
import weakref
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tilewright.ir.arith import round_up

_HUGE_PAGE_BYTES = 2**21
_LEAST_BYTES = 2**16  # of a piece that is worth whole pages
_COMPILERS_CODE = re.compile(rb"(?m)^(\w+)-(\w+) r-xp .*/libllvmlite\.so$")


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


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """`malloc` would keep the holes that large tensors and the compiler leave."""
    if library := _glibc():
        library.malloc_trim(0)


@cache
def _compilers_code() -> list[tuple[int, int]]:
    """Where its mappings start and end. LLVM is loaded by now, and stays."""
    with contextlib.suppress(OSError):
        found = _COMPILERS_CODE.findall(Path("/proc/self/maps").read_bytes())
        return [(int(start, 16), int(end, 16)) for start, end in found]
    return []


def unmap_compiler() -> None:
    """Takes LLVM's code out of the resident memory. It comes back from its file when it is run."""
    if library := _glibc():
        for start, end in _compilers_code():
            extent = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            library.madvise(*extent, mmap.MADV_DONTNEED)
