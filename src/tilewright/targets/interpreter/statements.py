"""Blocks of statements, compiled once to coroutines: scopes, assignments and control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tilewright.errors import ExecutionError
from tilewright.ir import stmt as s
from tilewright.ir.expr import Buffer, Expr, Fma, Var
from tilewright.ir.rewrite import nodes_of
from tilewright.ir.types import Kind
from tilewright.ir.walk import expressions_of
from tilewright.targets.interpreter import block2d, messages, multiply, synchronisation, tma
from tilewright.targets.interpreter.context import Context
from tilewright.targets.interpreter.fault import Fault, quote
from tilewright.targets.interpreter.placement import is_staged
from tilewright.targets.interpreter.state import Evaluate, Pause, Step, Subgroup
from tilewright.targets.interpreter.values import Value, bounds_checker

Routine: TypeAlias = Callable[[Subgroup], Iterator[Pause]]
Scope: TypeAlias = set[Var | Buffer]


def _binder(var: Var) -> Callable[[Subgroup, Value], None]:
    check = bounds_checker(var)

    def bind(subgroup: Subgroup, value: Value) -> None:
        if check and (complaint := check(value)):
            raise Fault(complaint)
        subgroup.values[var] = value

    return bind


def _assigned(name: Expr, value: Expr, context: Context) -> Evaluate:
    return context.vector(value) if name.type.lanes > value.type.lanes else context.value(value)


def _compile_let(let: s.Let, context: Context) -> Step:
    bind, value = _binder(let.var), _assigned(let.var, let.value, context)
    return lambda subgroup: bind(subgroup, value(subgroup))


def _compile_set(stmt: s.Set, context: Context) -> Step:
    slot, value_of = stmt.slot, _assigned(stmt.slot, stmt.value, context)
    check = bounds_checker(slot)

    def run(subgroup: Subgroup) -> None:
        value = value_of(subgroup)
        subgroup.registers.write(slot, value)
        if check and (complaint := check(value)):
            subgroup.registers.poison(slot, complaint)

    return run


def _compile_alloc(alloc: s.Alloc, context: Context) -> Step:
    if not is_staged(alloc.buffer):
        slots = alloc.buffer.slots
        return lambda subgroup: subgroup.registers.forget(slots)
    place = context.placement.places.get(alloc.buffer)
    # Among several subgroups, one may get here when another has already begun to write.
    if place is None or context.kernel.subgroups > 1:
        return lambda subgroup: None
    return lambda subgroup: subgroup.group.staging.forget(place)


def _compile_for(loop: s.For, context: Context, scope: Scope) -> Step:
    bounds = [context.uniform(bound) for bound in (loop.start, loop.stop, loop.step)]
    bind, body = _binder(loop.index), compile_block(loop.body, context, scope | {loop.index})

    def run(subgroup: Subgroup) -> Iterator[Pause]:
        start, stop, step = (bound(subgroup) for bound in bounds)
        if step < 1:
            raise Fault(f"the step {step} is not positive")
        for index in range(start, stop, step):
            subgroup.statement = loop
            bind(subgroup, index)
            yield from body(subgroup)

    return run


def _compile_while(loop: s.While, context: Context, scope: Scope) -> Step:
    condition, body = context.value(loop.condition), compile_block(loop.body, context, scope)

    def run(subgroup: Subgroup) -> Iterator[Pause]:
        while condition(subgroup):
            yield from body(subgroup)
            yield Pause()
            subgroup.statement = loop
            subgroup.shared.clear()

    return run


def _compile_if(branch: s.If, context: Context, scope: Scope) -> Step:
    condition = context.value(branch.condition)
    body, otherwise = (compile_block(b, context, scope) for b in (branch.body, branch.otherwise))
    return lambda subgroup: (body if condition(subgroup) else otherwise)(subgroup)


_COMPOUND: dict[type[s.Stmt], Callable[[Any, Context, Scope], Step]] = {
    s.For: _compile_for,
    s.While: _compile_while,
    s.If: _compile_if,
}
_SIMPLE: dict[type[s.Stmt], Callable[[Any, Context], Step]] = {
    s.Let: _compile_let,
    s.Set: _compile_set,
    s.Alloc: _compile_alloc,
    s.Send: messages.compile_send,
    s.MoveMatrices: messages.compile_move_matrices,
    s.CopyAsync: messages.compile_copy_async,
    s.Send2D: block2d.compile_send_2d,
    s.TmaCopy: tma.compile_tma_copy,
    s.Multiply: multiply.compile_multiply,
    s.Commit: synchronisation.compile_commit,
    s.Wait: synchronisation.compile_wait,
    s.Fence: synchronisation.compile_fence,
    s.Barrier: synchronisation.compile_barrier,
    s.InitMbarrier: synchronisation.compile_init_mbarrier,
    s.Arrive: synchronisation.compile_arrive,
    s.ArriveWhenCopied: synchronisation.compile_arrive_when_copied,
    s.AwaitMbarrier: synchronisation.compile_await_mbarrier,
    s.AwaitLastLaunch: synchronisation.compile_overlap,
    s.StartNextLaunch: synchronisation.compile_overlap,
    s.SetRegisterBudget: synchronisation.compile_register_budget,
}


def _evaluated(stmt: s.Stmt) -> list[Expr]:
    """A header stands in for the fields that filled it, whose variables may have gone."""
    match stmt:
        case s.Send(header=header) if header is not None:
            return [header, stmt.mask, *stmt.slots, *([] if stmt.fill is None else [stmt.fill])]
        case s.Send2D(header=header_2d) if header_2d is not None:
            return [*vars(header_2d).values(), stmt.mask, *stmt.slots]
    return expressions_of(stmt)


def _compile_statement(stmt: s.Stmt, context: Context, scope: Scope) -> Step:
    for leaf in {leaf for value in _evaluated(stmt) for leaf in value.free} - scope:
        if not is_staged(leaf):
            raise Fault(f"{leaf.name} is not in scope")
    if type(stmt) in _COMPOUND:
        return _COMPOUND[type(stmt)](stmt, context, scope)
    if type(stmt) not in _SIMPLE:
        raise Fault(f"{type(stmt).__name__} must be lowered before the kernel can run")
    return _SIMPLE[type(stmt)](stmt, context)


def _fused_multiplications(stmt: s.Stmt) -> int:
    computed = [x for x in expressions_of(stmt) if x.operands and x.type.kind is not Kind.INDEX]
    return sum(node.type.lanes for node in nodes_of(computed) if isinstance(node, Fma))


def compile_block(block: s.Block, context: Context, outer: Scope) -> Routine:
    scope, steps = set(outer), []
    for stmt in block:
        try:
            step = _compile_statement(stmt, context, scope)
        except Fault as fault:
            raise ExecutionError(f"{context.kernel.name}, at {quote(stmt)}: {fault}") from None
        steps.append((stmt, step, type(stmt).__name__, _fused_multiplications(stmt)))
        if isinstance(stmt, s.Let | s.Alloc):
            scope.add(stmt.var if isinstance(stmt, s.Let) else stmt.buffer)

    def run(subgroup: Subgroup) -> Iterator[Pause]:
        counts, shared = subgroup.group.counts, subgroup.shared
        for stmt, step, name, multiplications in steps:
            subgroup.statement = stmt
            shared.clear()
            counts[name] += 1
            if multiplications:
                counts["multiplications"] += multiplications
            coroutine = step(subgroup)
            if coroutine is not None:
                yield from coroutine

    return run
