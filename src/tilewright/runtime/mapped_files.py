"""Weights that are kept in a mapped file which has no name.

They take memory only while they are read: to be packed, for a shape that needs another packing, or
as the rows of an embedding that are used.
"""

from __future__ import annotations

import mmap
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

from tilewright.runtime import disk

LEAST_BYTES = 2**14  # of an array that is worth pages of its own

_MAPS: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def written(arrays: Iterable[Iterable[Any]]) -> tuple[mmap.mmap, list[int]]:
    """And where each array starts. Each is given as buffers of bytes, and gets whole pages."""
    (folder := disk.folder()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        starts = []
        for pieces in arrays:
            starts.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
            file.writelines(pieces)
        file.flush()
        _MAPS.add(memory := mmap.mmap(file.fileno(), 0))
    return memory, starts


def drop_pages() -> None:
    """For when weights have just been packed."""
    for memory in list(_MAPS) if hasattr(mmap, "MADV_DONTNEED") else ():
        memory.madvise(mmap.MADV_DONTNEED)
