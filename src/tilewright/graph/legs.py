"""Cutting a run of launches into legs, between which memory is allocated and freed.

One native call holds all its arguments, results and temporaries from start to end. A backward pass
starts with all that was saved, so it can afford little more at first, and more with each tensor
that it frees. Its legs are therefore short at first, and then long.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tilewright.graph.memory import Life, packed

# What a leg may add to the least peak: this share of it, or so many bytes.
_SPARE_SHARE, _SPARE_BYTES = 0.01, 2**24
_MOST_LEGS = 8


def legs_of(lives: Sequence[Life], count: int) -> list[range]:
    """Few runs of the `count` steps, whose peak is close to that of a leg for each step."""
    live = np.zeros(count, np.int64)
    for first, last, size_bytes in lives:
        live[max(first, 0) : last + 1] += size_bytes
    least = int(live.max(initial=0))
    spare = max(_SPARE_SHARE * least, _SPARE_BYTES)
    while True:
        legs = [_longest_leg(lives, range(count), least + spare)]
        while legs[-1].stop < count and len(legs) < _MOST_LEGS:
            legs.append(_longest_leg(lives, range(legs[-1].stop, count), least + spare))
        if legs[-1].stop == count:
            return legs
        spare *= 2


def _longest_leg(lives: Sequence[Life], steps: range, most_bytes: float) -> range:
    """What begins and ends inside a leg shares memory. All else that it meets is held."""
    beginning, ending = defaultdict[int, int](int), defaultdict[int, list[Life]](list)
    for life in (x for x in lives if x.last >= steps.start):
        beginning[max(life.first, steps.start)] += life.size_bytes
        if life.first >= steps.start:
            ending[life.last].append(life)
    inside, held, shared = np.zeros(steps.stop, np.int64), 0, 0
    rooms: list[tuple[int, float]] = []  # where it may stop, and the bytes then left to share
    for step in steps:
        held += beginning[step]
        for first, last, size_bytes in ending[step]:
            inside[first : last + 1] += size_bytes
            held, shared = held - size_bytes, max(shared, int(inside[first : last + 1].max()))
        if held + shared <= most_bytes:
            rooms.append((step + 1, most_bytes - held))

    def overflows(stop_and_room: tuple[int, float]) -> bool:
        stop, room = stop_and_room
        return packed([x for step in range(steps.start, stop) for x in ending[step]])[1] > room

    # Packing leaves some gaps, though never in a leg of one step.
    if rooms and overflows(rooms[-1]):
        del rooms[bisect_left(rooms, True, lo=1, key=overflows) :]
    return range(steps.start, rooms[-1][0] if rooms else steps.start)
