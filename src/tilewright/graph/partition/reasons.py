"""Why a graph was cut after each launch, as its readers show it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from tilewright.graph.nodes import Product, Reduce, Scatter
from tilewright.graph.partition.launches import Buffer, Launch, Role
from tilewright.ir.estimate import typical
from tilewright.problems.factors import Factor

_BY_ROLE = {Role.RESULT: "it is a result of the graph", Role.ARGUMENT: "it updates an argument"}


def _need_of(reader: Launch, buffer: Buffer) -> str:
    first = reader.nodes[0] if reader.nodes else None
    if isinstance(first, Product):
        factors = {y.pointer for x in reader.arguments if isinstance(x, Factor) for y in x.tensors}
        if not factors or any(x.pointer in factors for x in reader.arrays if x.buffer is buffer):
            words = re.findall("[A-Z][a-z]+", type(first).__name__)
            return f"it is an input of a later {' '.join(words).lower()}"
        return "it joins a later product's epilogue"
    if isinstance(first, Scatter):
        return "it is scattered"
    if typical(buffer.size_bytes) * 2 < max(typical(x.buffer.size_bytes) for x in reader.arrays):
        return "each element is read many times"
    if any(isinstance(x, Reduce) for x in reader.nodes):
        return "its reader reduces it"
    return "its reader takes it in another arrangement"


def reasons_for(launches: Sequence[Launch]) -> list[str]:
    """For each, why the largest tensor that it writes has to be in memory."""
    readers, reasons = defaultdict[Buffer, list[Launch]](list), []
    for launch in reversed(launches):
        buffer = max(launch.written, key=lambda x: typical(x.size_bytes))
        needs = dict.fromkeys(_need_of(x, buffer) for x in reversed(readers[buffer]))
        reasons.append(_BY_ROLE.get(buffer.role) or "; ".join(needs) or "a gradient comes with it")
        for read in {x.buffer for x in launch.arrays} - {*launch.written}:
            readers[read].append(launch)
    return reasons[::-1]
