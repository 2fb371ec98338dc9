"""Gives each staging buffer its place in the group's memory.

Top-level barriers of all subgroups cut a kernel into epochs, and buffers that have no epoch in
common share memory. A lone subgroup that starts nothing asynchronous needs no barriers: each of
its top-level statements is an epoch.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilewright.errors import KernelError
from tilewright.ir.arith import round_up
from tilewright.ir.expr import Buffer
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import (
    Action,
    Alloc,
    Barrier,
    CopyAsync,
    InitMbarrier,
    Let,
    Queue,
    Set,
    Stmt,
    TmaCopy,
    Wait,
)
from tilewright.ir.types import Kind, Space
from tilewright.ir.walk import statements_of
from tilewright.passes.analysis import is_asynchronous_multiply, mentioned_in
from tilewright.plan.capabilities import Capabilities


def assign_staging(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    allocated = [stmt.buffer for stmt in statements_of(kernel.body) if isinstance(stmt, Alloc)]
    buffers = [buffer for buffer in dict.fromkeys(allocated) if buffer.space is Space.STAGING]
    if not buffers:
        return kernel
    lifetimes = _lifetimes(kernel, set(buffers))
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(buffers, key=lambda b: (-b.alignment, -b.bytes)):
        at = 0
        for other in sorted(offsets, key=offsets.__getitem__):
            if lifetimes[buffer] & lifetimes[other] and at + buffer.bytes > offsets[other]:
                at = max(at, round_up(offsets[other] + other.bytes, buffer.alignment))
        offsets[buffer] = at

    kernel = replace(kernel, staging_offsets=offsets)
    if kernel.staging_bytes > capabilities.staging_bytes:
        sizes = ", ".join(f"{buffer.name} {buffer.bytes}" for buffer in buffers)
        raise KernelError(
            f"{kernel.name} needs {kernel.staging_bytes} bytes of staging memory ({sizes}), "
            f"but {capabilities.name} has {capabilities.staging_bytes}"
        )
    return kernel


def _queue_of(stmt: Stmt) -> Queue | None:
    if isinstance(stmt, TmaCopy) and stmt.action is Action.STORE:
        return Queue.TMA_STORE
    if isinstance(stmt, CopyAsync):
        return Queue.COPY
    return Queue.MULTIPLY if is_asynchronous_multiply(stmt) else None


def _holds_for_good(stmt: Stmt) -> bool:
    """Work that ends on an mbarrier, and addresses kept in variables, are not followed."""
    if isinstance(stmt, (Let, Set)):
        return stmt.value.type.kind is not Kind.FLOAT
    return isinstance(stmt, (InitMbarrier, TmaCopy)) and _queue_of(stmt) is None


def _lifetimes(kernel: Kernel, buffers: set[Buffer]) -> dict[Buffer, set[int]]:
    in_order = kernel.subgroups == 1 and not any(
        isinstance(stmt, TmaCopy) or _queue_of(stmt) for stmt in statements_of(kernel.body)
    )
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    held: defaultdict[Queue | None, set[Buffer]] = defaultdict(set)  # until that queue is drained
    epoch = 0
    for top in kernel.body:
        used = (buffers & mentioned_in((top,))).union(*held.values())
        for buffer in used:
            first.setdefault(buffer, epoch)
            last[buffer] = epoch
        for stmt in statements_of((top,)) if used else ():
            if isinstance(stmt, Wait) and stmt.pending == 0:
                held[stmt.queue].clear()
            elif (queue := _queue_of(stmt)) or _holds_for_good(stmt):
                held[queue] |= buffers & mentioned_in((stmt,))
        epoch += in_order or (isinstance(top, Barrier) and top.subgroups == kernel.subgroups)
    return {b: set(range(first.get(b, 0), last.get(b, -1) + 1)) for b in buffers}
