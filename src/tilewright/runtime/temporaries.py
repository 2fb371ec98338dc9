"""Where a plan's temporaries lie: in slots, which make up blocks that some legs of a call hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.graph.memory import Life, Lifetimes, packed, shared_slots
from tilewright.graph.partition.launches import Buffer, Role
from tilewright.ir.arith import round_up
from tilewright.ir.estimate import typical
from tilewright.runtime.arenas import ALIGNMENT_BYTES, STAGGER_BYTES
from tilewright.targets.host_program import Term

_PAGE_BYTES = 4096
_WORTH_PACKING_BYTES = 2**23  # for less, slots are better: they reuse what a cache still holds


class Slot(NamedTuple):
    """One address that a call gives. It has as many bytes as the largest of its `sizes`."""

    offsets: dict[Buffer, int]
    sizes: list[Term]


class Block(NamedTuple):
    """One allocation, which is held from the start of one leg to the end of another or the same."""

    first_leg: int
    last_leg: int
    slots: list[Slot]


def blocks_of(lives: Lifetimes, in_legs: Lifetimes, sizes: Mapping[Buffer, Term]) -> list[Block]:
    """`lives` counts steps, and `in_legs` counts legs."""
    groups = defaultdict[tuple[int, int], dict[Buffer, tuple[int, int]]](dict)
    for buffer, life in lives.items():
        if buffer.role is Role.TEMPORARY:
            groups[in_legs[buffer]][buffer] = life
    return [Block(*held, _slots(group, sizes)) for held, group in groups.items()]


def _slots(lives: Lifetimes, sizes: Mapping[Buffer, Term]) -> list[Slot]:
    """Those of fixed sizes are packed into one, where that saves much."""
    loose = shared_slots(lives)
    if _typical_bytes(loose) > _WORTH_PACKING_BYTES:
        tight, end = _tight(lives, sizes)
        rest = shared_slots({x: life for x, life in lives.items() if x not in tight})
        if _typical_bytes(loose) - _typical_bytes(rest) - end > _WORTH_PACKING_BYTES:
            return [Slot(tight, [end]), *(_centred(x, sizes) for x in rest)]
    return [_centred(x, sizes) for x in loose]


def _tight(lives: Lifetimes, sizes: Mapping[Buffer, Term]) -> tuple[dict[Buffer, int], int]:
    """The offsets of the buffers of fixed sizes, and their end."""
    fixed = {
        x: Life(first, last, round_up(size, ALIGNMENT_BYTES))
        for x, (first, last) in lives.items()
        if isinstance(size := sizes[x], int)
    }
    offsets, end = packed([*fixed.values()])
    # They are staggered afterwards, or two halves would not fit where a whole has been.
    shifted = {x: x + n * STAGGER_BYTES for n, x in enumerate(sorted({*offsets, end}))}
    return dict(zip(fixed, map(shifted.__getitem__, offsets), strict=True)), shifted[end]


def _typical_bytes(slots: Sequence[Sequence[Buffer]]) -> int:
    return sum(max(typical(x.size_bytes) for x in slot) for slot in slots)


def _centred(buffers: Sequence[Buffer], sizes: Mapping[Buffer, Term]) -> Slot:
    """Each buffer of a fixed size lies in the middle.

    Each half of the slot then stays with one half of the threads, whatever its buffer's size, and
    a store seldom has to take its line from the cache of a distant core.
    """
    known = {x: size for x in buffers if isinstance(size := sizes[x], int)}
    most = max(known.values(), default=0)
    offsets = {x: (most - known.get(x, most)) // (2 * _PAGE_BYTES) * _PAGE_BYTES for x in buffers}
    return Slot(offsets, [*{repr(sizes[x]): sizes[x] for x in buffers}.values()])
