"""Moving a graph's small maps to its ends, where many can run at once.

Those of its arguments alone, such as batch norms' factors, go to its start. Those that only its
results and its updates of arguments need, such as running statistics, go to its end. On a GPU,
neighbours elsewhere share a launch too.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import cast

from tilewright.graph.nodes import Scatter
from tilewright.graph.partition.launches import Arrays, Buffer, Launch, Role
from tilewright.graph.partition.sweeps import rows
from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.rewrite import loaded_indices, substituter
from tilewright.problems.rows import Bundle, Elements, Rows, Sweep
from tilewright.tensor.tile import index_of

_MOST_BYTES = 2**17
_MOST_SAVED_BYTES = 2**23  # of one that takes memory anyway, as a weight's cast does in training
_MOST_POINTERS = 480  # a kernel's parameters have 4 KB
_MOST_BRIEF_ELEMENTS = 2**16
_DIM = "d0"


def _is_small(launch: Launch, most_bytes: int = _MOST_BYTES) -> bool:
    step = launch.arguments[0]
    if (
        not isinstance(step, Rows)
        or launch.is_constant
        or step.is_ordered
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
    return is_plain and all(isinstance(n, int) and n <= most_bytes for n in sizes)


def _is_early(launch: Launch) -> bool:
    read = (x.buffer for x in launch.arrays if x.buffer not in launch.written)
    given = (Role.ARGUMENT, Role.FROZEN, Role.CONSTANT)
    return all(x.role in given for x in read)


def _rounds_left(launches: Sequence[Launch], can_move: Collection[Launch]) -> dict[Launch, int]:
    """For each that can wait until the end, how many rounds of others have to come after it."""
    rounds: dict[Launch, int] = {}
    needed: dict[Buffer, float] = {}
    for launch in reversed(launches):
        own = max(needed.get(x, 0) for x in launch.written) if launch in can_move else math.inf
        if own < math.inf:
            rounds[launch] = int(own)
        needed |= {x.buffer: max(needed.get(x.buffer, 0), own + 1) for x in launch.arrays}
    return rounds


def _as_part(launch: Launch, arrays: Arrays) -> Rows:
    """With one dimension, and with pointers of the bundle's."""
    step: Rows = launch.arguments[0]
    new: dict[Expr, Index] = {
        x.pointer: arrays.pointer(f"t{len(arrays.given)}", x.buffer) for x in launch.arrays
    }
    digits = step.sizes.unravel(index_of(_DIM))
    moved = substituter(new | {index_of(dim): digit for dim, digit in digits.items()})

    def elements(x: Elements) -> Elements:
        bounds = tuple((moved(value), bound) for value, bound in x.bounds)
        return Elements(cast(Var, new[x.pointer]), x.type, moved(x.offset), bounds)

    stores = tuple((elements(x), moved(term)) for x, term in step.stores)
    loads = tuple((value, elements(x)) for value, x in step.loads)
    return Rows(((_DIM, step.sizes.elements),), loads, (Sweep((), (), stores),))


def _bundle(launches: Sequence[Launch]) -> Launch:
    arrays = Arrays()
    parts = [_as_part(launch, arrays) for launch in launches]
    written = tuple(x for launch in launches for x in launch.written)
    nodes = tuple(x for launch in launches for x in launch.nodes)
    return Launch(rows, (Bundle(tuple(parts)),), (*arrays.given,), written, nodes)


def _bundled(launches: Sequence[Launch]) -> Iterator[Launch]:
    count = max(1, _MOST_POINTERS // max(len(x.arrays) for x in launches))
    for start in range(0, len(launches), count):
        own = launches[start : start + count]
        yield _bundle(own) if own[1:] else own[0]


def gathered(launches: Sequence[Launch], bundles: bool) -> list[Launch]:
    """If it `bundles`, they are merged too. A CPU's threads share them out with no new kernel."""

    def merged(group: Sequence[Launch]) -> Sequence[Launch]:
        if bundles and group[1:]:
            return [*_bundled(group)]
        return [*group[:1], *(replace(x, is_beside=True) for x in group[1:])]

    def most_bytes(x: Launch) -> int:
        is_saved = bundles and _is_early(x) and all(y.role is Role.RESULT for y in x.written)
        return _MOST_SAVED_BYTES if is_saved else _MOST_BYTES

    scattered = {x.written[0] for x in launches if x.nodes and isinstance(x.nodes[0], Scatter)}
    updates = [
        x for x in launches if x.written[0].role is Role.ARGUMENT and x.written[0] not in scattered
    ]
    rest = [x for x in launches if x not in updates]
    small = {
        x
        for x in rest
        if _is_small(x, most_bytes(x)) and scattered.isdisjoint(y.buffer for y in x.arrays)
    }
    early = [x for x in rest if x in small and _is_early(x)]
    rest = [x for x in rest if x not in early]
    rounds = _rounds_left(rest, small)
    ordered = [*merged(early), *(x for x in rest if x not in rounds)]
    for left in sorted({*rounds.values()}, reverse=True):
        ordered += merged([x for x in rest if rounds.get(x) == left])
    return [
        *ordered,
        *(x for x in updates if not _is_small(x)),
        *merged([*filter(_is_small, updates)]),
    ]


def _is_brief(launch: Launch) -> bool:
    """Whether it is a map that takes little longer than its launch, and updates nothing that it
    reads."""
    step = launch.arguments[0]
    if not isinstance(step, Rows) or step.outer != step.sizes or launch.scalars:
        return False
    size, stored = step.sizes.elements, {x.pointer for x, _ in step.stores}
    is_even = all(x.view(step.sizes).sizes.elements == size for x, _ in step.stores)
    is_few = isinstance(size, int) and 0 < size <= _MOST_BRIEF_ELEMENTS
    return is_few and is_even and stored.isdisjoint(x.pointer for _, x in step.loads)


def with_brief_ones_merged(launches: Sequence[Launch]) -> Iterator[Launch]:
    """Those that follow each other, as the rotations and cache updates of a decoding step do."""
    run: list[Launch] = []
    for launch in launches:
        if launch.is_constant:
            yield launch
            continue
        is_brief = _is_brief(launch)
        if run and not (is_brief and all(map(launch.commutes_with, run))):
            yield from _bundled(run)
            run = []
        if is_brief:
            run.append(launch)
        else:
            yield launch
    yield from _bundled(run) if run else ()
