"""Taking LLVM's code and tables out of the resident memory, of which they soon hold 60 MB.

They come back from the library's file when they are next used.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import platform
import re
import struct
from functools import cache
from pathlib import Path

from tilewright.ir.arith import round_up

_FIRST_MAPPING = re.compile(rb"(?m)^(\w+)-\w+ r..p 0+ .*/libllvmlite\.so$")
_ELF_HEADER, _SEGMENT = struct.Struct("32xQ16xH"), struct.Struct("2I8xQ8xQ16x")
_LOADED, _WRITABLE = 1, 2


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@cache
def _unchanged_ranges() -> list[tuple[int, int]]:
    """The starts and ends of its read-only segments. LLVM is loaded by now, and stays.

    The mappings alone would not do: the loader also protects the pages that it has relocated.
    """
    with contextlib.suppress(OSError):
        if found := _FIRST_MAPPING.search(Path("/proc/self/maps").read_bytes()):
            base = int(found[1], 16)
            table, count = _ELF_HEADER.unpack(ctypes.string_at(base, _ELF_HEADER.size))
            segments = _SEGMENT.iter_unpack(ctypes.string_at(base + table, count * _SEGMENT.size))
            return [
                (round_up(base + start, mmap.PAGESIZE), base + start + size)
                for kind, flags, start, size in segments
                if kind == _LOADED and not flags & _WRITABLE
            ]
    return []


def unmap_compiler() -> None:
    if library := glibc():
        for start, end in _unchanged_ranges():
            length = max(0, end - end % mmap.PAGESIZE - start)
            library.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
