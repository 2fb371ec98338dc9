"""How much storage a kernel needs, read from its IR."""

from __future__ import annotations

from itertools import accumulate

from tilewright.ir.arith import round_up
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Alloc, Block
from tilewright.ir.types import Space
from tilewright.ir.walk import blocks_of
from tilewright.passes.analysis import mentioned_in


def peak_register_bytes(kernel: Kernel) -> int:
    """For one subgroup. A buffer counts from its allocation to its last use."""
    return _peak_bytes(kernel.body, Space.REGISTER)


def peak_staging_bytes(kernel: Kernel) -> int:
    """For one group: exact once `assign_staging` has run, and a lower bound before."""
    return kernel.staging_bytes or _peak_bytes(kernel.body, Space.STAGING)


def _peak_bytes(block: Block, space: Space) -> int:
    last_use = {leaf: at for at, stmt in enumerate(block) for leaf in mentioned_in((stmt,))}
    changes = [0] * (len(block) + 1)
    for at, stmt in enumerate(block):
        if isinstance(stmt, Alloc) and stmt.buffer.space is space:
            size_bytes = round_up(stmt.buffer.bytes, stmt.buffer.alignment)
            changes[at] += size_bytes
            changes[last_use.get(stmt.buffer, at) + 1] -= size_bytes
    inner = [max((_peak_bytes(b, space) for b in blocks_of(stmt)), default=0) for stmt in block]
    return max(map(sum, zip(accumulate(changes), [*inner, 0], strict=True)))
