"""Moving small maps of a graph's arguments, such as its batch norms' factors, to its start.

There they need not wait for each other, and on a GPU many share one launch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.graph.partition.launches import Arrays, Launch, Role
from tilewright.graph.partition.sweeps import rows
from tilewright.ir.rewrite import loaded_indices
from tilewright.problems.rows import Bundle, Rows

_MOST_ELEMENTS = 2**14
_MOST_POINTERS = 192  # a kernel's parameters have 4 KB, and its compiler's time grows


def _is_early(launch: Launch) -> bool:
    step = launch.arguments[0]
    if (
        not isinstance(step, Rows)
        or launch.is_constant
        or not len(step.outer) == len(step.dims) == 1
    ):
        return False
    size = step.dims[0][1]
    given = (Role.ARGUMENT, Role.FROZEN, Role.CONSTANT)
    is_ready = all(x.buffer.role in given or x.buffer in launch.written for x in launch.arrays)
    whole = all(
        isinstance(x.size_bytes, int) and x.size_bytes <= 8 * _MOST_ELEMENTS for x in launch.written
    )
    is_plain = not any(loaded_indices(x.offset) or len(x.offset.free) > 1 for _, x in step.loads)
    return isinstance(size, int) and is_ready and whole and is_plain and not _reads_its_own(launch)


def _reads_its_own(launch: Launch) -> bool:
    """As one part of a concatenation may read another."""
    written = {x.pointer for x in launch.arrays if x.buffer in launch.written}
    return any(x.pointer in written for _, x in launch.arguments[0].loads)


def _bundle(launches: Sequence[Launch]) -> Launch:
    arrays, parts = Arrays(), []
    for launch in launches:
        step: Rows = launch.arguments[0]
        new = {x.pointer: arrays.pointer(f"t{len(arrays.given)}", x.buffer) for x in launch.arrays}
        stores = tuple((x._replace(pointer=new[x.pointer]), term) for x, term in step.stores)
        loads = tuple((value, x._replace(pointer=new[x.pointer])) for value, x in step.loads)
        parts.append(replace(step, loads=loads, sweeps=(step.sweeps[0]._replace(stores=stores),)))
    written = tuple(x for launch in launches for x in launch.written)
    nodes = tuple(x for launch in launches for x in launch.nodes)
    return Launch(rows, (Bundle(tuple(parts)),), (*arrays.given,), written, nodes)


def _bundled(launches: Sequence[Launch]) -> Iterator[Launch]:
    count = max(1, _MOST_POINTERS // max(len(x.arrays) for x in launches))
    for start in range(0, len(launches), count):
        own = launches[start : start + count]
        yield _bundle(own) if own[1:] else own[0]


def gathered(launches: Sequence[Launch], bundles: bool) -> list[Launch]:
    """If it `bundles`, they are merged too. On a CPU a small kernel costs less than its compile."""
    early = [x for x in launches if _is_early(x)]
    rest = [x for x in launches if x not in early]
    return [*(_bundled(early) if bundles and early else early), *rest]
