"""As a product's kernel ends on a GPU, it asks for the next product's weights.

Memory would idle while one kernel drains, the next one starts, and small ones run between them.
Where the weights are and how many bytes to fetch are arguments, so equal layers share a kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.graph.partition.launches import Buffer, Role
from tilewright.ir.estimate import typical
from tilewright.runtime.folding import Step
from tilewright.targets.host_program import Term, pointer_names
from tilewright.tiles.lookahead import AHEAD, AHEAD_BYTES

# What memory can deliver between two kernels, and during each small one.
_GAP_BYTES, _KERNEL_BYTES = 6 * 2**20, 5 * 2**20
_CACHED_BYTES = 24 * 2**20  # of those and of what the small kernels move


def _weights(step: Step, sizes: Mapping[Buffer, Term]) -> Buffer | None:
    """The largest array that no kernel of the call writes, packed if the step reads it so."""
    arrays = zip(pointer_names(step.stage.host), step.arrays, strict=True)
    given = (x for name, (x, _) in arrays if x and name != AHEAD.name)
    usable = (
        x
        for x in given
        if x.role.is_fixed or (x.role is Role.ARGUMENT and x is step.launch.arrays[1].buffer)
        if isinstance(sizes[x], int) and x.alignment_bytes % AHEAD.multiple == 0
    )
    return max(usable, key=lambda x: typical(x.size_bytes), default=None)


def _fetching(step: Step, weights: Buffer, size_bytes: int) -> Step:
    host = step.stage.host
    arrays = zip(pointer_names(host), step.arrays, strict=True)
    scalars = zip(host["scalars"], step.scalars, strict=True)
    return step._replace(
        arrays=[(weights, 0) if name == AHEAD.name and x[0] else x for name, x in arrays],
        scalars=[float(size_bytes) if name == AHEAD_BYTES.name else x for name, x in scalars],
    )


def looking_ahead(steps: Sequence[Step], sizes: Mapping[Buffer, Term]) -> list[Step]:
    """With the arguments filled in, of those whose launches have them."""
    found, weights, kernels, moved = [], None, 0, 0
    for step in reversed(steps):
        kernels += len(step.stage.host["launches"])
        if not step.launch.packs:
            moved += sum(typical(x.size_bytes) for x in {x.buffer for x in step.launch.arrays})
        elif weights:
            room = min(_GAP_BYTES + _KERNEL_BYTES * (kernels - 1), _CACHED_BYTES - moved)
            step = _fetching(step, weights, max(0, min(room, typical(weights.size_bytes))))
        if step.launch.packs:
            weights, kernels, moved = _weights(step, sizes), 0, 0
        found.append(step)
    return found[::-1]
