"""Sharing memory between buffers that are never in use together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.graph.partition.launches import Buffer
from tilewright.ir.estimate import typical

_MOST_WASTE = 4  # a buffer takes no slot that is so many times its size, while it is not tiny
_TINY_BYTES = 2**14


def shared_slots(uses: Sequence[Iterable[Buffer]]) -> list[list[Buffer]]:
    """`uses` has the buffers of each launch in turn. Those of one slot can have one address.

    The slot that was freed last is preferred, since a cache still holds it.
    """
    steps = [list(dict.fromkeys(buffers)) for buffers in uses]
    last_use = {buffer: step for step, buffers in enumerate(steps) for buffer in buffers}
    slots: list[list[Buffer]] = []
    sizes: list[int] = []
    slot_of: dict[Buffer, int] = {}
    free: list[int] = []
    for step, buffers in enumerate(steps):
        for buffer in (x for x in buffers if x not in slot_of):
            size = max(typical(buffer.size_bytes), _TINY_BYTES)
            snug = [slot for slot in free if size <= sizes[slot] <= _MOST_WASTE * size]
            roomy = sorted(
                (x for x in free if sizes[x] >= size > _TINY_BYTES), key=sizes.__getitem__
            )
            grown = sorted(
                (x for x in free if size / _MOST_WASTE <= sizes[x] < size), key=sizes.__getitem__
            )
            if choices := [*snug[-1:], *roomy[:1], *grown[-1:]]:
                free.remove(slot := choices[0])
            else:
                slot = len(slots)
                slots.append([])
                sizes.append(0)
            slots[slot].append(buffer)
            slot_of[buffer], sizes[slot] = slot, max(sizes[slot], size)
        free += [slot_of[buffer] for buffer in buffers if last_use[buffer] == step]
    return slots
