"""Gives the producers and the consumers each their own copy of the loops that they share.

    barrier                         barrier
    for k:                          if subgroup < producers:
      producers: copy(k)       ->       for k: copy(k)
      multiply(k)                   else:
                                      for k: multiply(k)

The two sides are sibling scopes, so they use the same variables and buffers.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import KernelError
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Alloc, Barrier, Block, If, Role, SetRegisterBudget, Stmt
from tilewright.ir.types import Space
from tilewright.ir.walk import blocks_of, map_blocks, statements_of, transform
from tilewright.passes.remove_dead_code import prune, results_of


def split_roles(kernel: Kernel) -> Kernel:
    roles = kernel.roles
    if roles is None:
        return kernel
    ends = [
        position + 1
        for position, stmt in enumerate(kernel.body)
        if isinstance(stmt, Barrier) and stmt.subgroups == kernel.subgroups
    ]
    end = max(ends, default=0)
    prologue, rest = kernel.body[:end], kernel.body[end:]
    if any(isinstance(stmt, Role) for stmt in statements_of(prologue)):
        raise KernelError(f"{kernel.name} has producers' work before a barrier of all subgroups")

    staging = tuple(filter(_allocates_staging, statements_of(rest)))
    rest = transform(rest, lambda stmt: () if _allocates_staging(stmt) else (stmt,))
    loading = prune(_producer_side(rest))
    if roles.active_producers < roles.producers:
        loading = (If(kernel.subgroup < roles.active_producers, loading),)
    working = prune(transform(rest, lambda stmt: () if isinstance(stmt, Role) else (stmt,)))
    branch = If(
        kernel.subgroup < roles.producers,
        _budget(roles.producer_registers, grows=False) + loading,
        _budget(roles.consumer_registers, grows=True) + working,
    )
    return replace(kernel, body=(*prologue, *staging, branch))


def _allocates_staging(stmt: Stmt) -> bool:
    return isinstance(stmt, Alloc) and stmt.buffer.space is Space.STAGING


def _budget(registers: int, grows: bool) -> Block:
    return (SetRegisterBudget(registers, grows),) if registers else ()


def _producer_side(block: Block) -> Block:
    """The roles' bodies, among whatever has no effect of its own."""
    kept: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, Role):
            kept += stmt.body
        elif isinstance(stmt, Alloc) or results_of(stmt) or blocks_of(stmt):
            kept.append(map_blocks(stmt, _producer_side))
    return tuple(kept)
