"""Weights that are kept in a mapped file which has no name.

They take memory only while they are read: to be packed, for a shape that needs another packing, or
as the rows of an embedding that are used.
"""

from __future__ import annotations

import ctypes
import mmap
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.runtime import disk

LEAST_BYTES = 2**14  # of an array that is worth pages of its own
_AROUND_BYTES = 2**21  # the most that the system maps beside a page that is read
# Linux caches a long write in large pages, and an embedding's row would bring in a whole one.
_RUN_BYTES = 2**16

_STARTS: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def written(arrays: Iterable[Iterable[Any]]) -> tuple[mmap.mmap, list[int]]:
    """And where each array starts. Each is given as buffers of bytes, and gets whole pages."""
    (folder := disk.folder()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        starts = []
        for pieces in arrays:
            starts.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
            for flat in (np.frombuffer(x, np.uint8).data for x in pieces):
                file.writelines(flat[n : n + _RUN_BYTES] for n in range(0, len(flat), _RUN_BYTES))
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)
    _STARTS[memory] = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return memory, starts


def drop_pages(address: int, size_bytes: int) -> None:
    """For weights that have just been packed. Memory that is not in such a file is left alone."""
    for memory, start in list(_STARTS.items()) if hasattr(mmap, "MADV_DONTNEED") else ():
        if 0 <= (offset := address - start) < len(memory):
            first = max(0, offset - offset % mmap.PAGESIZE - _AROUND_BYTES)
            memory.madvise(mmap.MADV_DONTNEED, first, offset - first + size_bytes + _AROUND_BYTES)
