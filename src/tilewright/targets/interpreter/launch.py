"""Runs one kernel: its groups one after another, and their subgroups in a seeded order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from random import Random

import numpy as np

from tilewright.errors import ExecutionError
from tilewright.ir.expr import Expr, Var
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import substitute
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.interpreter.clocks import Agents, Work
from tilewright.targets.interpreter.context import Context
from tilewright.targets.interpreter.fault import Fault, quote, require
from tilewright.targets.interpreter.global_memory import GlobalMemory
from tilewright.targets.interpreter.registers import Registers
from tilewright.targets.interpreter.staging import Staging
from tilewright.targets.interpreter.state import Group, Pause, Subgroup
from tilewright.targets.interpreter.statements import compile_block
from tilewright.targets.interpreter.tma import CompiledMap
from tilewright.targets.interpreter.values import Value, bounds_checker, convert


def _check_declared(var: Var, value: Value) -> None:
    check = bounds_checker(var)
    if check and (complaint := check(value)):
        raise Fault(complaint)


def _deadlock(paused: Mapping[Subgroup, Pause]) -> Fault:
    waiting: dict[str, list[int]] = {}
    for subgroup, pause in paused.items():
        cause = f"at {quote(subgroup.statement)} on {pause.awaited}"
        waiting.setdefault(cause, []).append(subgroup.number)
    lines = (f"subgroups {numbers} wait {cause}" for cause, numbers in waiting.items())
    return Fault(f"deadlock: {'; '.join(lines)}")


class CompiledKernel:
    def __init__(self, kernel: Kernel, capabilities: Capabilities) -> None:
        self._kernel = kernel
        try:
            context = self._context = Context(kernel, capabilities)
            supported, staged = context.require_supported, kernel.staging_bytes
            supported(kernel.lanes == capabilities.lanes, f"subgroups of {kernel.lanes} lanes")
            supported(kernel.subgroups <= capabilities.subgroups, f"{kernel.subgroups} subgroups")
            supported(staged <= capabilities.staging_bytes, f"{staged} bytes of staging memory")
            self._maps = [CompiledMap(map_, context) for map_ in kernel.tensor_maps]
        except Fault as fault:
            raise ExecutionError(f"{kernel.name}: {fault}") from None
        self._parameters = {*kernel.parameters, *(derived.var for derived in kernel.derived)}
        given = {kernel.group, kernel.subgroup, kernel.lane, *self._parameters}
        self._body = compile_block(kernel.body, context, set(given))

    @property
    def zero_pages(self) -> set[int]:
        return self._context.value.zero_pages

    def _bind(self, arguments: Mapping[str, Value], sizes: Mapping[Var, int]) -> dict[Expr, Value]:
        given = {**arguments, **{var.name: x for var, x in self._kernel.derive(sizes).items()}}
        values: dict[Expr, Value] = {}
        for var in self._parameters:
            require(var.name in given, f"the program does not give the parameter {var}")
            values[var] = convert(given[var.name], var.type)
            _check_declared(var, values[var])
        lanes = self._kernel.lanes
        values[self._kernel.lane] = np.arange(lanes) if lanes > 1 else 0
        return values

    def run(
        self,
        arguments: Mapping[str, Value],
        sizes: Mapping[Var, int],
        memory: GlobalMemory,
        order: Random,
        counts: Counter[str],
    ) -> None:
        kernel, agents = self._kernel, Agents(self._kernel.subgroups)
        invariants: list[dict[Expr, Value]] = [{} for _ in range(kernel.subgroups)]
        groups = int(substitute(kernel.groups, sizes))
        memory.begin_kernel()
        where = kernel.name
        try:
            values = self._bind(arguments, sizes)
            for number in order.sample(range(groups), groups):
                where = f"{kernel.name}, group {number}"
                _check_declared(kernel.group, number)
                staging = Staging(self._context.placement, agents)
                group, subgroups = Group(number, memory, staging, agents, counts), []
                for position, known in enumerate(invariants):
                    own = {**values, kernel.group: number, kernel.subgroup: position}
                    subgroups.append(Subgroup(group, position, Registers(kernel.lanes, own), known))
                for map_ in self._maps:
                    map_(subgroups[0])
                self._run_group(subgroups, order, where)
        except Fault as fault:
            raise ExecutionError(f"{where}: {fault}") from None

    def _run_group(self, subgroups: list[Subgroup], order: Random, where: str) -> None:
        coroutines = {subgroup: self._body(subgroup) for subgroup in subgroups}
        paused = dict.fromkeys(subgroups, Pause())
        while paused:
            ready = [subgroup for subgroup, pause in paused.items() if pause.ready()]
            if not ready:
                raise _deadlock(paused)
            subgroup = order.choice(ready)
            try:
                paused[subgroup] = next(coroutines[subgroup])
            except StopIteration:
                del paused[subgroup]
            except Fault as fault:
                at = f"subgroup {subgroup.number}, at {quote(subgroup.statement)}"
                raise ExecutionError(f"{where}, {at}: {fault}") from None
        # The next group would get this staging memory while it was still in use.
        for subgroup in subgroups:
            storing = subgroup.queues[Work.TMA_STORE].landings
            require(not storing, f"ends with a TMA store of subgroup {subgroup.number} in flight")
        loading = any(
            mbarrier.loads_in_flight for mbarrier in subgroups[0].group.mbarriers.values()
        )
        require(not loading, "ends with a TMA load in flight")
