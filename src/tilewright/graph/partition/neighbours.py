"""How a GPU's launch follows the one before it.

Large ones go through their tiles forwards and backwards in turn. A tensor that overflows the cache
leaves only its end there. A kernel that starts at its beginning has pushed that out by the time it
arrives, but one that starts at the end finds it.

Small ones spend much of their time waiting for their first weights, so they overlap: see
`passes.overlap_launches`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.graph.partition.launches import Launch
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.tiles.nest import BACKWARDS

_CACHED_BYTES = 2**24  # so many stay in a GPU's cache, in any order


def _is_large(launch: Launch) -> bool:
    buffers = {x.buffer for x in launch.arrays if not x.buffer.role.is_fixed}
    return sum(typical(x.size_bytes) for x in buffers) > _CACHED_BYTES


def to_and_fro(launches: Sequence[Launch]) -> Iterator[Launch]:
    """The direction is an argument, so a repeated block still needs each kernel once."""
    is_backwards = False
    for launch in launches:
        if _is_large(launch):
            yield replace(launch, scalars=(*launch.scalars, (BACKWARDS, float(is_backwards))))
            is_backwards = not is_backwards
        else:
            yield launch


def _always_runs(launch: Launch) -> bool:
    nodes = (x for node in launch.nodes for x in (node, *node.inputs))  # a scatter's source too
    sizes = [arith.as_index(size) for node in nodes for size in node.shape]
    return bool(launch.nodes) and not launch.is_constant and all(x.low > 0 for x in sizes)


def overlapping(launches: Sequence[Launch]) -> Iterator[Launch]:
    """What no launch writes is settled once one has waited for the work before the graph.

    The last launch is left as it is, so that no other library's kernel starts early.
    """
    written = {buffer for x in launches if not x.is_constant for buffer in x.written}
    last, has_waited = next((x for x in reversed(launches) if not x.is_constant), None), False
    for launch in launches:
        if launch.is_constant or _is_large(launch) or launch is last:
            yield launch
        else:
            settled = (x.pointer for x in launch.arrays if x.buffer not in written)
            yield replace(launch, settled=frozenset(settled) if has_waited else frozenset())
        has_waited |= _always_runs(launch)
