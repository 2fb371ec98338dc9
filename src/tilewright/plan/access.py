"""The entry to the access planner, which moves a tile between memory and registers.

It tries the target's kinds of load or store (its *messages*) from fastest to slowest, and keeps the
reason why each faster one was refused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.errors import KernelError
from tilewright.ir.types import Space
from tilewright.plan.block2d import plan_block_2d
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.linear import plan_block, plan_scattered
from tilewright.plan.matrices import plan_matrices
from tilewright.plan.request import AccessPlan, MessageKind, Refused, Request

_PLANNERS: dict[MessageKind, Callable[[Request, Capabilities], AccessPlan]] = {
    MessageKind.BLOCK_2D: plan_block_2d,
    MessageKind.MATRICES: plan_matrices,
    MessageKind.BLOCK: plan_block,
    MessageKind.SCATTERED: plan_scattered,
    MessageKind.COMPRESSED_PREFETCH: plan_scattered,
}


def _available(request: Request, caps: Capabilities) -> list[MessageKind]:
    """Fastest first."""
    staged = request.view.space is Space.STAGING
    has = {
        MessageKind.BLOCK_2D: caps.block_2d is not None and not staged,
        MessageKind.MATRICES: request.action in caps.matrix_moves and staged,
        MessageKind.BLOCK: caps.linear.block_bytes > 0,
        MessageKind.SCATTERED: True,
    }
    return [kind for kind in has if has[kind]]


def plan_access(request: Request, caps: Capabilities, downgrade: bool = False) -> AccessPlan:
    """Raises `Refused` for a demanded kind that cannot be had, unless it may `downgrade`."""
    view, layout = request.view, request.layout
    if layout is not None and layout.tile != view.extents:
        raise KernelError(f"the fragment holds {layout.tile}, but {view.name} has {view.extents}")
    refusals = []  # with no tracebacks, whose frames would hold the whole kernel in a cycle
    if request.kind is not MessageKind.OPEN:
        try:
            return _PLANNERS[request.kind](request, caps)
        except Refused as refusal:
            if not downgrade:
                raise
            refusals.append(refusal.with_traceback(None))
        request = replace(request, kind=MessageKind.OPEN)
    *faster, last = _available(request, caps)
    for kind in faster:
        try:
            return replace(_PLANNERS[kind](request, caps), refusals=tuple(refusals))
        except Refused as refusal:
            refusals.append(refusal.with_traceback(None))
    return replace(_PLANNERS[last](request, caps), refusals=tuple(refusals))


def try_plan_access(request: Request, caps: Capabilities) -> AccessPlan | None:
    try:
        return plan_access(request, caps)
    except Refused:
        return None
