"""From a problem to a program: each step takes the schedule that the cost model finds cheapest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from tilewright.ir.expr import Var
from tilewright.ir.kernel import Program
from tilewright.ir.requirements import Requirements
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.request import Refused
from tilewright.problems.operations import Contraction, Map, Problem
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cpu.staged.candidates import staged_candidates
from tilewright.schedules.cpu.tiled.candidates import tiled_candidates
from tilewright.schedules.generic.plain import kernel as plain
from tilewright.schedules.generic.plain.candidates import plain_candidate
from tilewright.schedules.generic.sliding.candidates import sliding_candidates
from tilewright.schedules.gpu.pipelined.candidates import pipelined_candidates
from tilewright.schedules.gpu.pipelined.prefetched import prefetched_candidates
from tilewright.schedules.rewrites.whole import with_whole


def choices(assembly: Assembly, step: Contraction) -> list[Candidate]:
    """Cheapest first. The plain schedule takes anything, so there is always one."""
    caps = assembly.caps
    gpu_model = prefetched_candidates if caps.prefetches else pipelined_candidates
    model = tiled_candidates if caps.stages_in_cache else gpu_model
    offers = [*model(assembly, step), plain_candidate(caps, step)]
    if caps.stages_in_cache:
        offers += staged_candidates(assembly, step, min(offer.clocks for offer in offers))
    offers += sliding_candidates(assembly, step, min(offer.clocks for offer in offers))
    if step.whole and caps.async_copy_bytes:
        offers = with_whole(assembly, step, offers)
    return sorted(offers, key=lambda choice: choice.clocks)


def _first_that_builds(
    assembly: Assembly, offers: Sequence[Candidate]
) -> tuple[Assembly, Candidate]:
    for choice in offers[:-1]:
        attempt = assembly.fork()
        try:
            choice.build(attempt)
        except Refused:
            continue
        return attempt, choice
    offers[-1].build(assembly)
    return assembly, offers[-1]


def build_program(
    problem: Problem,
    capabilities: Capabilities,
    constants: frozenset[Var] = frozenset(),
    known: Requirements | None = None,
    shortlist: Callable[[list[Candidate]], Sequence[Candidate]] = list,
    sought: tuple[str, ...] = (),
) -> Program:
    """`known` are facts about the sizes that are symbols. `shortlist` overrides the cost model."""
    assembly = Assembly(capabilities, known or Requirements(), constants, sought=sought)
    assembly.workspaces += problem.workspaces
    steps = deque(problem.steps)
    while steps:
        step, before = steps.popleft(), len(assembly.kernels)
        if isinstance(step, Contraction):
            assembly, taken = _first_that_builds(assembly, shortlist(choices(assembly, step)))
            if step.whole and taken.is_whole:
                del assembly.kernels[before - step.whole.fills : before]
                for _ in step.whole.later:
                    steps.popleft()
        elif isinstance(step, Map):
            plain.add_map(assembly, step)
            written = {w.pointer for w in assembly.workspaces} & step.output.pointer.free
            if step.inputs and all(map(assembly.is_constant, step.inputs)):
                assembly.constants |= written
        else:
            plain.add_sum(assembly, step)
    kernels, workspaces = tuple(assembly.kernels), tuple(assembly.workspaces)
    return Program(problem.arrays, kernels, problem.sizes, problem.scalars, workspaces)
