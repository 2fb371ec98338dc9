"""The memory in which a plan keeps its temporaries during a call."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass

from tilewright.ir.arith import round_up
from tilewright.ir.types import U8
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.launching import Place

ALIGNMENT_BYTES = 1024  # the most that a workspace asks for
# Buffers that start at the same place in a page compete for cache sets, so each slot shifts them.
STAGGER_BYTES = 1024


def allocate(place: Place, size_bytes: int) -> tuple[Array, int]:
    """An array to hold, and an aligned address in it."""
    shape = (size_bytes + ALIGNMENT_BYTES,)
    memory, start = place.framework.allocator(shape, (1,), U8, place.device)()
    place.keep_for_graph(memory)
    return memory, round_up(start, ALIGNMENT_BYTES)


@dataclass
class _Block:
    memory: Array = None
    start: int = 0
    size_bytes: int = -1


# All plans that one thread calls share a block, which goes with the last of them.
_BLOCKS: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()


class Arena(threading.local):
    """On the host it is kept between calls, since fresh pages cost more than most kernels. A GPU's
    comes from the framework's cache each time, which knows about streams and captures."""

    def __init__(self, place: Place) -> None:
        self._place, self.stream = place, place.stream
        self._block = _BLOCKS.setdefault(threading.get_ident(), _Block())

    @staticmethod
    def padded(size_bytes: int) -> int:
        return round_up(size_bytes, ALIGNMENT_BYTES) + STAGGER_BYTES

    def of(self, size_bytes: int) -> tuple[Array, int]:
        if self._place.device != HOST:
            return allocate(self._place, size_bytes)
        block = self._block
        if block.size_bytes < size_bytes:
            block.memory, block.size_bytes = None, -1
            block.memory, block.start = allocate(self._place, size_bytes)
            block.size_bytes = size_bytes
        return block.memory, block.start
