"""Large launches go through their tiles forwards and backwards in turn.

A tensor that overflows the cache leaves only its end there. A kernel that starts at its beginning
has pushed that out by the time it arrives, but one that starts at the end finds it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.graph.partition.launches import Launch
from tilewright.ir.estimate import typical
from tilewright.tiles.nest import BACKWARDS

_CACHED_BYTES = 2**24  # so many stay in a GPU's cache, in any order


def to_and_fro(launches: Sequence[Launch]) -> Iterator[Launch]:
    """The direction is an argument, so a repeated block still needs each kernel once."""
    is_backwards = False
    for launch in launches:
        buffers = {x.buffer for x in launch.arrays if not x.buffer.role.is_fixed}
        if sum(typical(x.size_bytes) for x in buffers) > _CACHED_BYTES:
            yield replace(launch, scalars=(*launch.scalars, (BACKWARDS, float(is_backwards))))
            is_backwards = not is_backwards
        else:
            yield launch
