"""A machine on which the trial, and not the cost model, picks the schedule and its tiles.

A candidate's rank depends only on its own label and the trial's `pick`. So a trial that is being
shrunk keeps its kind of schedule for as long as that is a candidate.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from tilewright.fuzz.trial import Trial
from tilewright.ir.kernel import Kernel, Program
from tilewright.passes.drop_unused_parameters import drop_unused_parameters
from tilewright.passes.pipeline import PassRecord, lower
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import LinearCopy
from tilewright.plan.request import AccessPlan
from tilewright.plan.tma import TmaPlan
from tilewright.runtime.arrays import Device
from tilewright.runtime.machines import machine_for
from tilewright.runtime.recipes import Recipe, SteeredMachine
from tilewright.schedules.assembly import Assembly, Candidate, Kind
from tilewright.targets.base import Executable, Target
from tilewright.targets.interpreter.target import InterpreterTarget

PASSES = 16  # the number that `lower` runs

_MOST_ATTEMPTS = 6
# These are candidates for nearly every problem, and would crowd out the kinds that seldom are.
_COMMON_WEIGHTS = {"plain": 0.05, "sliding": 0.4, "mma": 0.3, "fma": 0.3}
_RARE_FEATURES, _RARE_WEIGHT = {"summing", "merged"}, 8


@dataclass(frozen=True)
class _Retabled:
    capabilities: Capabilities
    target: Target

    def source(self, program: Program) -> str:
        return self.target.source(program)

    def load(self, program: Program, extents: Sequence[tuple[int, int]] = ()) -> Executable:
        return self.target.load(program, extents)


def named_target(name: str, device: Device | None = None) -> Target:
    if name.startswith("cpu"):
        from tilewright.targets.cpu.target import CpuTarget

        return CpuTarget(name)  # it has more names than the public ones
    return machine_for(name, device, to_run=False).target


def _table(trial: Trial, table: Capabilities) -> Capabilities:
    rates = replace(
        table.rates,
        processors=trial.processors or table.rates.processors,
        far_cache_bytes=1024 * trial.cache_kib or table.rates.far_cache_bytes,
    )
    return replace(table, rates=rates, tma=None if trial.lacks_tma else table.tma)


class Steering:
    """After a call on `machine`, this knows the `labels` taken, and the kinds of schedule and of
    access plan that were `available` and `reached`."""

    def __init__(self, trial: Trial, target: Target) -> None:
        self._trial, self._table = trial, _table(trial, target.capabilities)
        if trial.interpreted:
            target = InterpreterTarget(self._table, trial.pick)
        self.machine = SteeredMachine(
            _Retabled(self._table, target),
            self,
            planner=self._plan,
            loosens=trial.attention.is_general or (trial.is_general and not trial.has_layer),
        )
        self.labels: list[str] = []
        self.available = set(_possible_plans(self._table))
        self.reached: set[str] = set()

    def _plan(self, recipe: Recipe) -> Program:
        program = recipe.program(self.machine, self._shortlist)
        self.reached |= {kind for kernel in program.kernels for kind in _plans(kernel)}
        if program.sizes:
            self.reached.add("general")
        return replace(program, kernels=tuple(map(self._lowered, program.kernels)))

    def _lowered(self, kernel: Kernel) -> Kernel:
        records: list[PassRecord] = []
        lowered = lower(kernel, self._table, records)
        if not self._trial.passes:
            return lowered
        return drop_unused_parameters(records[: self._trial.passes + 1][-1].kernel)

    def _shortlist(self, candidates: list[Candidate]) -> list[Candidate]:
        kinds: dict[Kind, list[Candidate]] = {}
        for candidate in candidates:
            kinds.setdefault(candidate.kind, []).append(candidate)
        self.available.update(*kinds)
        wanted = {kind: each for kind, each in kinds.items() if self._trial.schedule in kind}
        picks = [candidate for candidate in candidates if candidate.kind in wanted]
        if self._trial.pick:
            picks = self._picks(wanted or kinds)
        return [replace(c, build=partial(self._build, c)) for c in (*picks, *candidates)]

    def _picks(self, kinds: dict[Kind, list[Candidate]]) -> list[Candidate]:
        """A schedule is no likelier for coming in many kinds, nor a kind for having many tiles."""
        sizes = Counter(kind[0] for kind in kinds)

        def rank(name: object, weight: float) -> float:
            return Random(f"{self._trial.pick} {name}").expovariate(weight)

        def kind_rank(kind: Kind) -> float:
            if _RARE_FEATURES.intersection(kind):
                return rank(kind, _RARE_WEIGHT / sizes[kind[0]])
            return rank(kind, _COMMON_WEIGHTS.get(kind[0], 1) / sizes[kind[0]])

        # The cheaper a candidate is, the likelier users are to get it.
        return [
            min(enumerate(kinds[kind]), key=lambda x: rank(x[1].label, (1 + x[0]) ** -0.5))[1]
            for kind in sorted(kinds, key=kind_rank)[:_MOST_ATTEMPTS]
        ]

    def _build(self, candidate: Candidate, assembly: Assembly) -> None:
        candidate.build(assembly)
        self.labels.append(candidate.label)
        self.reached.update(candidate.kind)


def _possible_plans(table: Capabilities) -> Iterator[str]:
    yield from ("scattered load", "scattered store")
    if table.linear.block_bytes:
        yield from ("block load", "block store")
    if table.block_2d:
        yield from ("2d load", "2d store", "2d prefetch")
    if table.tma:
        yield from ("TMA tile load", "TMA tile store", "TMA im2col load")
    if table.async_copy_bytes:
        yield "asynchronous copy"
    yield from (f"matrices {action.value}" for action in table.matrix_moves)


def _plans(kernel: Kernel) -> Iterator[str]:
    for plan in kernel.noted:
        if isinstance(plan, LinearCopy):
            if plan.asynchronous:
                yield "asynchronous copy"
            plan = plan.in_global
        if isinstance(plan, AccessPlan):
            yield f"{plan.kind.value} {plan.request.action.value}"
        elif isinstance(plan, TmaPlan):
            mode = "im2col" if plan.tensor_map.gather else "tile"
            yield f"TMA {mode} {plan.request.action.value}"
