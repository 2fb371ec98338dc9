"""Sharing memory between buffers that are never in use together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.graph.partition.launches import Buffer
from tilewright.ir.estimate import typical

_MOST_WASTE = 4  # a buffer takes no slot that is so many times its size, while it is not tiny
_TINY_BYTES = 2**14
_BRIEF_STEPS = 8  # a buffer that lives longer would keep a far larger slot from those that need it


class Life(NamedTuple):
    """Some memory, and the first and last steps that need it.

    An argument's first step is -1, and a result's last is beyond all steps.
    """

    first: int
    last: int
    size_bytes: int


Lifetimes: TypeAlias = Mapping[Buffer, tuple[int, int]]  # first and last steps, by the first


def lifetimes(uses: Sequence[Iterable[Buffer]]) -> Lifetimes:
    """`uses` has the buffers of each step in turn."""
    found: dict[Buffer, tuple[int, int]] = {}
    for step, buffers in enumerate(uses):
        found |= {x: (found[x][0] if x in found else step, step) for x in buffers}
    return found


def shared_slots(lives: Lifetimes) -> list[list[Buffer]]:
    """The buffers of one slot can have one address, whatever their sizes turn out to be.

    The slot that was freed last is preferred, since a cache still holds it.
    """
    slots: list[list[Buffer]] = []
    sizes: list[int] = []
    ends: list[int] = []
    for buffer, (first, last) in lives.items():
        size = max(typical(buffer.size_bytes), _TINY_BYTES)
        free = sorted((x for x, end in enumerate(ends) if end < first), key=ends.__getitem__)
        snug = [slot for slot in free if size <= sizes[slot] <= _MOST_WASTE * size]
        is_guest = size > _TINY_BYTES and last - first <= _BRIEF_STEPS
        by_size = sorted(free, key=sizes.__getitem__)
        roomy = [x for x in by_size if is_guest and sizes[x] >= size]
        grown = [x for x in by_size if size / _MOST_WASTE <= sizes[x] < size]
        slot = next(iter([*snug[-1:], *roomy[:1], *grown[-1:]]), len(slots))
        if slot == len(slots):
            slots.append([])
            sizes.append(0)
            ends.append(0)
        slots[slot].append(buffer)
        sizes[slot], ends[slot] = max(sizes[slot], size), last
    return slots


def packed(lives: Sequence[Life]) -> tuple[list[int], int]:
    """An offset for each, with little room between them, and the bytes that they take in all.

    The largest come first, and each takes the lowest gap that is free for all its life.
    """
    offsets, total = [0] * len(lives), 0
    taken = defaultdict[int, list[tuple[int, int]]](list)
    for number, (first, last, size) in sorted(enumerate(lives), key=lambda x: -x[1].size_bytes):
        during, offset = [taken[step] for step in range(first, last + 1)], 0
        for start, end in sorted(set().union(*during)):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[number], total, own = offset, max(total, offset + size), (offset, offset + size)
        for ranges in during:
            ranges.append(own)
    return offsets, total
