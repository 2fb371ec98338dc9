"""Lets a kernel stage its weights while the launch before it is still running.

    if subgroup < 1:                    if subgroup < 1:
      for k: copy(a), copy(b)     ->      await the last launch
                                          for k: copy(a)
                                          start the next launch
                                        else if subgroup < 2:
                                          for k: copy(b)

Here `b` is `settled`: nothing that may still be running writes it. Its producer fills the ring at
once, and each slot's mbarrier counts both producers. This runs on what `split_roles` has made.

A kernel starts the next only after its own wait. So when one begins, all launches but the last
have ended.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilewright.ir import stmt as s
from tilewright.ir.expr import Address, Buffer, Expr, LoadedIndex
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import nodes_of, substituter
from tilewright.ir.walk import (
    blocks_of,
    expressions_of,
    map_all_expressions,
    statements_of,
    transform,
)
from tilewright.plan.capabilities import Capabilities

_SETTING_UP = s.Let, s.Set, s.Alloc, s.InitMbarrier, s.Barrier, s.SetRegisterBudget
_ISSUING = s.TmaCopy, s.Arrive, s.AwaitMbarrier
_AWAIT, _START = s.AwaitLastLaunch(), s.StartNextLaunch()


def overlap_launches(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """Only a kernel that has its own `AwaitLastLaunch` is left with `settled` arrays."""
    settled, waiting = kernel.settled, replace(kernel, settled=None)
    if settled is None or not capabilities.overlaps_launches:
        return waiting
    if kernel.roles is None:
        return replace(waiting, body=(_START, *kernel.body))
    *prologue, roles = kernel.body
    assert isinstance(roles, s.If)
    issuing = roles.body[-1] if kernel.roles.active_producers == 1 and roles.body else None
    if not (isinstance(issuing, s.If) and _only_issues(*prologue, issuing)) or _has_indices(kernel):
        return replace(waiting, body=(*prologue, replace(roles, body=(*roles.body, _START))))
    unsettled = {*kernel.pointers} - settled
    early = {x.name for x in kernel.tensor_maps if unsettled.isdisjoint(x.pointer.free)}
    late = _without(early, issuing.body)
    both = replace(issuing, body=(_AWAIT, *late, _START))
    if late != issuing.body:
        second = _without({x.name for x in kernel.tensor_maps} - early, issuing.body)
        both = replace(both, otherwise=(s.If(kernel.subgroup < 2, _as_second(kernel, second)),))
        prologue = [*_counting_one_more(tuple(prologue), issuing.body)]
    roles = replace(roles, body=(*roles.body[:-1], both), otherwise=(_AWAIT, *roles.otherwise))
    return replace(kernel, body=(*prologue, roles))


def _only_issues(*block: s.Stmt) -> bool:
    return all(isinstance(x, _SETTING_UP + _ISSUING) or blocks_of(x) for x in statements_of(block))


def _has_indices(kernel: Kernel) -> bool:
    """A loaded index is an expression, which a later pass may move above the wait."""
    used = (x for stmt in statements_of(kernel.body) for x in expressions_of(stmt))
    return any(isinstance(x, LoadedIndex) for x in nodes_of(used))


def _without(maps: Collection[str], block: s.Block) -> s.Block:
    return transform(
        block, lambda x: () if isinstance(x, s.TmaCopy) and x.map_name in maps else (x,)
    )


def _as_second(kernel: Kernel, block: s.Block) -> s.Block:
    """The first producer announces all of a slot's bytes, which may be after some have landed."""
    arriving = transform(block, lambda x: (s.Arrive(x.mbarrier) if isinstance(x, s.Arrive) else x,))
    return map_all_expressions(arriving, substituter({kernel.subgroup: 0}))


def _buffers(mbarrier: Expr) -> set[Buffer]:
    return {x.buffer for x in nodes_of([mbarrier]) if isinstance(x, Address)}


def _counting_one_more(prologue: s.Block, issuing: s.Block) -> s.Block:
    arrivals = (x for x in statements_of(issuing) if isinstance(x, s.Arrive))
    full = {buffer for x in arrivals for buffer in _buffers(x.mbarrier)}

    def counting(x: s.Stmt) -> s.Block:
        if isinstance(x, s.InitMbarrier) and _buffers(x.mbarrier) & full:
            return (replace(x, arrivals=x.arrivals + 1),)
        return (x,)

    return transform(prologue, counting)
