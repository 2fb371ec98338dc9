"""Moving small maps of a graph's arguments, such as its batch norms' factors, to its start,
and small updates of its arguments to its end.

There they need not wait for each other, and on a GPU many share one launch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.graph.partition.launches import Arrays, Launch, Role
from tilewright.graph.partition.sweeps import rows
from tilewright.ir.rewrite import loaded_indices
from tilewright.problems.rows import Bundle, Rows
from tilewright.tensor.tile import index_of

_MOST_BYTES = 2**17
_MOST_POINTERS = 192  # a kernel's parameters have 4 KB, and its compiler's time grows


def _is_small(launch: Launch) -> bool:
    step = launch.arguments[0]
    if (
        not isinstance(step, Rows)
        or launch.is_constant
        or step.outer != step.sizes
        or step.dims[1:]
    ):
        return False
    size, written = (
        step.sizes.elements,
        {x.pointer for x in launch.arrays if x.buffer in launch.written},
    )
    is_plain = not any(
        loaded_indices(x.offset)
        or x.pointer in written
        or x.offset.free - {*map(index_of, step.sizes)}
        for _, x in step.loads
    )
    sizes = (size, *(x.size_bytes for x in launch.written))
    return is_plain and all(isinstance(n, int) and n <= _MOST_BYTES for n in sizes)


def _is_late(launch: Launch) -> bool:
    return launch.written[0].role is Role.ARGUMENT


def _is_early(launch: Launch) -> bool:
    read = (x.buffer.role for x in launch.arrays if x.buffer not in launch.written)
    return not _is_late(launch) and {*read} <= {Role.ARGUMENT, Role.FROZEN, Role.CONSTANT}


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
    small = {x for x in launches if _is_small(x)}
    early, late = (
        [x for x in launches if x in small and test(x)] for test in (_is_early, _is_late)
    )
    moved = {*early, *late}
    ends = ([*_bundled(each)] if bundles and each else each for each in (early, late))
    return [*next(ends), *(x for x in launches if x not in moved), *next(ends)]
