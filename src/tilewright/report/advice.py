"""What a user could change about an array so that a faster plan would take it."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import arith
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Action
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import LinearCopy
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.request import AccessPlan, MessageKind, Request
from tilewright.plan.tma import TmaPlan
from tilewright.problems.dimensions import family_of
from tilewright.tensor.view import View

Plan = AccessPlan | TmaPlan | LinearCopy

# By the name that a kernel demands it by: what people call it, and what its refusals do.
PLAN_NAMES = {
    "tma": ("TMA", "TMA"),
    "async": ("cp.async", "asynchronous copy"),
    "2d": ("2D block messages", "2D block"),
    "block": ("block messages", "block"),
}
_CHANNELS = ("ic", "oc")


def plans_of(kernel: Kernel) -> list[Plan]:
    return [noted for noted in kernel.noted if isinstance(noted, Plan)]


def multiplies_of(kernel: Kernel) -> list[MultiplyPlan]:
    return [noted for noted in kernel.noted if isinstance(noted, MultiplyPlan)]


def request_of(plan: Plan) -> Request:
    return plan.in_global.request if isinstance(plan, LinearCopy) else plan.request


def kind_of(plan: Plan) -> str | None:
    """Its key in `PLAN_NAMES`."""
    if isinstance(plan, AccessPlan):
        return {MessageKind.BLOCK_2D: "2d", MessageKind.BLOCK: "block"}.get(plan.kind)
    return "tma" if isinstance(plan, TmaPlan) else "async" if plan.asynchronous else None


def offered(caps: Capabilities) -> dict[str, tuple[int, int]]:
    """The target's kinds, fastest first, with the bytes that divide an address and a row."""
    kinds = {}
    if caps.tma:
        kinds["tma"] = caps.tma.alignment, caps.tma.alignment
    if caps.async_copy_bytes:
        kinds["async"] = min(caps.async_copy_bytes), min(caps.async_copy_bytes)
    if caps.block_2d:
        kinds["2d"] = caps.block_2d.base_alignment, caps.block_2d.pitch_alignment
    if caps.linear.block_bytes:
        kinds["block"] = (caps.linear.block_load_alignment or 1,) * 2
    return kinds


def plans_for(view: View, kernel: Kernel) -> list[Plan]:
    """Those that load or store the view's array."""
    asked = ((plan, request_of(plan)) for plan in plans_of(kernel))
    return [
        plan
        for plan, request in asked
        if request.view.pointer.free == view.pointer.free and request.action is not Action.PREFETCH
    ]


def change_for(kind: str, view: View, caps: Capabilities) -> str | None:
    """None where the array's own layout is not what stands in the way."""
    (address_bytes, row_bytes), size = offered(caps)[kind], view.type.bytes
    allows = f"would allow {PLAN_NAMES[kind][0]}"
    blocks = [b for b in view.indexing.layout.normalised().blocks if b.stride != 0]
    if not blocks:
        return None
    inner, *outer = blocks
    if inner.stride != 1:
        return f"no axis is contiguous: a dense copy {allows}"
    if family_of(inner.dim) and any(block.dim in _CHANNELS for block in outer):
        return f"channels are not innermost: channels-last {allows}"
    ragged = [b for b in outer if (arith.as_index(b.known_stride) * size).multiple % row_bytes]
    if ragged and ragged[0].stride == inner.size:
        what = "channels" if inner.dim in _CHANNELS else "elements in a row"
        return f"{inner.size} {what}: a multiple of {row_bytes // size} {allows}"
    if ragged:
        return f"a stride of {ragged[0].stride}: a multiple of {row_bytes // size} {allows}"
    if view.pointer.multiple % address_bytes:
        return f"its address is misaligned: a multiple of {address_bytes} bytes {allows}"
    return None


def unmet_demand(kind: str, view: View, kernel: Kernel, caps: Capabilities) -> str | None:
    """Why the kernel does not move the view's array by this kind of plan, unless it does."""
    name, refused_as = PLAN_NAMES[kind]
    if kind not in offered(caps):
        return f"{view.name} cannot go by {name}, which {caps.name} does not have"
    others = [plan for plan in plans_for(view, kernel) if kind_of(plan) != kind]
    if not others:
        return None
    needs = [f"it needs {r.need}" for r in others[0].refusals if r.plan.endswith(refused_as)]
    reasons = [*needs[:1], *filter(None, [change_for(kind, view, caps)])]
    if not reasons and kind in ("tma", "async") and kind_of(others[0]) != "tma":
        reasons = ["only the operands and results of a tensor-core multiply are staged for it"]
    return "; ".join([f"{view.name} cannot go by {name}", *reasons, f"the plan is: {others[0]}"])


def changes(views: Sequence[View], kernels: Sequence[Kernel], caps: Capabilities) -> list[str]:
    """For each view that a matrix instruction's kernel cannot move by the target's best plan."""
    fast = [k for k in kernels if any(plan.instruction.spelling for plan in multiplies_of(k))]
    lines = []
    for view in views if fast else ():
        best, plans = next(iter(offered(caps))), [p for k in fast for p in plans_for(view, k)]
        if all(kind_of(plan) == best for plan in plans) and plans:
            continue
        if change := change_for(best, view, caps):
            lines.append(f"{view.name}: {change}" + ", with no copy first" * (not plans))
    return list(dict.fromkeys(lines))
