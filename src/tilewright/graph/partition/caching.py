"""Arguments by which a GPU's launches leave in the cache what the next ones read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.graph.partition.launches import Array, Launch
from tilewright.ir.estimate import typical
from tilewright.tiles.lookahead import AHEAD, AHEAD_BYTES
from tilewright.tiles.nest import BACKWARDS

_CACHED_BYTES = 2**24  # so many stay in a GPU's cache, in any order


def to_and_fro(launches: Sequence[Launch]) -> Iterator[Launch]:
    """Large launches go through their tiles forwards and backwards in turn.

    A tensor that overflows the cache leaves only its end there. A kernel that starts at its
    beginning has pushed that out by the time it arrives, but one that starts at the end finds it.
    The direction is an argument, so a repeated block still needs each kernel once.
    """
    is_backwards = False
    for launch in launches:
        buffers = {x.buffer for x in launch.arrays if not x.buffer.role.is_fixed}
        if sum(typical(x.size_bytes) for x in buffers) > _CACHED_BYTES:
            yield replace(launch, scalars=(*launch.scalars, (BACKWARDS, float(is_backwards))))
            is_backwards = not is_backwards
        else:
            yield launch


def with_lookahead(launch: Launch) -> Launch:
    """A product fetches nothing until a plan has found where the next one's weights are packed."""
    if not launch.packs:
        return launch
    arrays = *launch.arrays, Array(AHEAD, launch.written[0], 0)
    return replace(launch, arrays=arrays, scalars=(*launch.scalars, (AHEAD_BYTES, 0)))
