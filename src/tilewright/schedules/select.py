"""From a problem to a program: each step takes the schedule that the cost model finds cheapest."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.ir.estimate import supposing, typical
from tilewright.ir.expr import Var
from tilewright.ir.kernel import Program
from tilewright.ir.requirements import Requirements
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.request import Refused
from tilewright.problems.operations import (
    Chained,
    Contraction,
    Fused,
    Grouped,
    Map,
    Pair,
    Problem,
    Searched,
    Step,
    Tallied,
)
from tilewright.problems.rows import Bundle, Rows
from tilewright.problems.steps import views_of
from tilewright.schedules.analysis.order import significant
from tilewright.schedules.assembly import Assembly, Candidate, Packing
from tilewright.schedules.cost.kernels import pass_clocks
from tilewright.schedules.folders import searches
from tilewright.schedules.generic.fused.candidates import fused_candidates
from tilewright.schedules.generic.fused.contraction import as_contraction
from tilewright.schedules.generic.plain import kernel as plain
from tilewright.schedules.generic.rows.bundle import add_bundle
from tilewright.schedules.generic.rows.kernel import add_rows
from tilewright.schedules.regimes import planned_sizes
from tilewright.schedules.rewrites.narrow_weights import NarrowWeights
from tilewright.schedules.rewrites.repack import repack_clocks, with_copies, with_source_in_rows
from tilewright.schedules.rewrites.whole import with_whole
from tilewright.tiles.lines import Mistake
from tilewright.tiles.nest import BACKWARDS

_ATTEMPTS = 4  # a mistake that so many of a program's tilings share is its writer's
_FEWEST_PACKED_COLUMNS = 16
_SEARCHES: dict[type, str] = {
    x: f"{x.__name__.lower()}_candidates" for x in (Grouped, Chained, Tallied)
}
_APART = "apart"


def _packing_rank(assembly: Assembly, step: Contraction) -> Callable[[Candidate], int]:
    """A constant matrix has one layout for any number of rows, so that it is stored only once.

    That is the shared one where a candidate offers it, unless the columns are too few to fill it.
    """
    if not assembly.is_constant(step.b) or len(significant(step.k)) > 1 or step.whole:
        return lambda candidate: 0
    order = [Packing.SHARED, Packing.NONE, Packing.OWN]
    if typical(step.n.elements) < min(assembly.caps.lanes, _FEWEST_PACKED_COLUMNS):
        order = [Packing.NONE, Packing.SHARED, Packing.OWN]
    return lambda candidate: order.index(candidate.packing)


def _narrow_candidates(assembly: Assembly, step: Contraction) -> list[Candidate]:
    if (weights := NarrowWeights.of(step)) is None:
        return []
    packing = (
        0
        if weights.is_packed and assembly.caps.stages_in_cache
        else repack_clocks(assembly, step.b) * weights.bits / 32
    )
    found = (
        replace(x, clocks=x.clocks + packing, has_prologues=True)
        for search in searches(assembly.caps.stages_in_cache, "narrow_candidates")
        for x in search(assembly, step, weights)
    )
    return sorted(found, key=lambda candidate: candidate.clocks)


def contraction_candidates(assembly: Assembly, step: Contraction) -> list[Candidate]:
    """Best first. The plain schedule takes anything, so there is always one."""
    caps, found, rank = (
        assembly.caps,
        _narrow_candidates(assembly, step),
        _packing_rank(assembly, step),
    )
    # Any other would keep an expanded copy of the weights.
    if found and assembly.is_constant(step.b) and not assembly.sought:
        return found
    for search in searches(caps.stages_in_cache):
        others = ((rank(each), each.clocks) for each in found if not each.has_prologues)
        found += search(assembly, step, min(others, default=(0, math.inf))[1])
    best = min(rank(each) for each in found if not each.has_prologues)
    if step.computed:
        found = with_copies(assembly, step, found)
    if step.whole and caps.async_copy_bytes:
        found = with_whole(assembly, step, found)
    return sorted(found, key=lambda x: (best if x.has_prologues else rank(x), x.clocks))


class _Pending(NamedTuple):
    """A step, with any candidates that were `found` while there were so many `workspaces`."""

    step: Step
    found: Sequence[Candidate] = ()
    workspaces: int = 0  # a candidate's own are numbered from there


@dataclass(frozen=True)
class _Apart(Candidate):
    """It leaves each of a pair's `parts` to be a step of its own."""

    parts: Sequence[_Pending] = ()


def _apart(assembly: Assembly, step: Pair) -> Candidate:
    parts = [(x, _candidates(assembly, x) if isinstance(x, Searched) else []) for x in step.parts]
    clocks = sum(
        found[0].clocks if found else pass_clocks(assembly.caps, views_of(x)) for x, found in parts
    )
    pending = [_Pending(*x, len(assembly.workspaces)) for x in parts]
    return _Apart(_APART, (_APART,), clocks, lambda _: None, parts=pending)


def _candidates(assembly: Assembly, step: Searched) -> list[Candidate]:
    if isinstance(step, Contraction):
        return contraction_candidates(assembly, step)
    if not isinstance(step, Fused):
        found = [_apart(assembly, step)] if isinstance(step, Pair) else []
        name = _SEARCHES.get(type(step), "attention_candidates")
        for search in searches(assembly.caps.stages_in_cache, name):
            found += search(assembly, step, min((x.clocks for x in found), default=math.inf))
        return sorted(found, key=lambda candidate: candidate.clocks)
    own = fused_candidates(assembly, step)
    is_open = not (step.pins or step.subgroups or step.demands)
    if not (is_open and (contraction := as_contraction(step.draft))):
        return own
    # Their cost models are the closer ones, so the library's kernels come first.
    found = contraction_candidates(assembly, contraction)
    return [*found, *(replace(x, clocks=max(x.clocks, 2 * found[0].clocks)) for x in own)]


def _first_that_builds(
    assembly: Assembly, candidates: Sequence[Candidate]
) -> tuple[Assembly, Candidate]:
    refusals: list[Refused] = []
    for candidate in candidates:
        attempt = assembly.fork()
        try:
            candidate.build(attempt)
        except Refused as refusal:
            refusals.append(refusal)
            if sum(isinstance(each, Mistake) for each in refusals) == _ATTEMPTS:
                break
        else:
            return attempt, candidate
    raise refusals[0]


def _drop_unread_operands(assembly: Assembly, step: Contraction, before: int) -> None:
    """The kernels from `before` on have computed some, so the maps that would have are not
    needed."""
    for pointer in (view.pointer for view in step.computed):
        if not any(pointer in kernel.parameters for kernel in assembly.kernels[before:]):
            assembly.kernels = [x for x in assembly.kernels if pointer not in x.parameters]
            assembly.workspaces = [x for x in assembly.workspaces if x.pointer is not pointer]
            before -= 1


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
    assembly.twin = problem.twin
    if BACKWARDS in problem.scalars:
        assembly.reversible = frozenset(problem.arrays) - constants
    steps = deque(map(_Pending, problem.steps))
    while steps:
        (step, found, workspaces), before = steps.popleft(), len(assembly.kernels)
        if isinstance(step, Searched):
            with supposing(sizes := planned_sizes(step) if isinstance(step, Contraction) else {}):
                if sizes or not found or workspaces != len(assembly.workspaces):
                    found = _candidates(assembly, step)
                assembly, taken = _first_that_builds(assembly, shortlist([*found]))
            if isinstance(taken, _Apart):
                steps.extendleft(reversed(taken.parts))
            elif isinstance(step, Chained):
                hidden = {x.c.pointer for x in (step.first, step.side) if x}
                assembly.workspaces = [x for x in assembly.workspaces if x.pointer not in hidden]
            product = step.first if isinstance(step, Tallied) else step
            if isinstance(product, Contraction) and taken.has_prologues:
                _drop_unread_operands(assembly, product, before)
            if isinstance(step, Contraction) and step.whole and taken.is_whole:
                del assembly.kernels[before - step.whole.fills : before]
                for _ in step.whole.later:
                    steps.popleft()
        elif isinstance(step, Map):
            plain.add_map(assembly, step)
            written = {w.pointer for w in assembly.workspaces} & step.output.pointer.free
            if step.inputs and all(map(assembly.is_constant, step.inputs)):
                assembly.constants |= written
        elif isinstance(step, Rows):
            add_rows(assembly, step)
        elif isinstance(step, Bundle):
            add_bundle(assembly, step)
        else:
            plain.add_sum(assembly, with_source_in_rows(assembly, step))
    kernels, spaces = tuple(assembly.kernels), tuple(assembly.workspaces)
    return Program(problem.arrays, kernels, problem.sizes, problem.scalars, spaces)
