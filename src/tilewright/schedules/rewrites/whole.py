"""A strided transposed convolution as one GPU kernel, against one kernel for each kind of phase.

The one kernel multiplies some zeros. But it reads the input once, and writes whole lines even where
the phases interleave element by element.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilewright.ir.estimate import typical
from tilewright.problems.operations import Contraction, Terms, Whole
from tilewright.schedules.analysis.order import distance, in_memory_order, significant
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cost.kernels import (
    KernelCosts,
)
from tilewright.schedules.generic.sliding.candidates import candidates as sliding_candidates
from tilewright.schedules.gpu.pipelined.candidates import padded_candidates


class PhaseCosts(NamedTuple):
    """Of running the phases as kernels of their own."""

    fixed_share: float  # of a phase's time, which does not shrink with its taps
    part_written_passes: float  # a line that is only partly written is read, merged and written


def _other_clocks(assembly: Assembly, first: Contraction, whole: Whole, clocks: float) -> float:
    """All that the phases take, beside the `clocks` of the first."""

    def products(step: Contraction) -> int:
        return typical((step.batch | step.k).elements)

    costs, launch = assembly.caps.costs[PhaseCosts], assembly.caps.costs[KernelCosts].launch_clocks
    fixed = costs.fixed_share
    shares = (products(step) / products(first) for step in whole.later)
    total = sum(max(launch, clocks * (fixed + (1 - fixed) * s)) for s in shares)
    result = whole.contraction
    one_pass = result.c.touched_bytes / assembly.caps.rates.memory_bytes_per_clock
    if any(distance(result.c, dim) == 1 for dim in significant(result.n.without(first.n))):
        total += one_pass * (costs.part_written_passes * (len(whole.later) + whole.fills) + 1)
    return total + (launch + one_pass) * whole.fills


def with_whole(
    assembly: Assembly, first: Contraction, candidates: list[Candidate]
) -> list[Candidate]:
    """The first phases' candidates, charged for the other phases, and those for all at once."""
    assert first.whole is not None
    problem, least = first.whole.contraction, min(each.clocks for each in candidates)
    others = _other_clocks(assembly, first, first.whole, least)
    order = in_memory_order(problem.c, problem.n)
    problem = replace(problem, n=problem.n.without(order) | order, true_terms=Terms.of(problem))
    whole = [*sliding_candidates(assembly, problem, least + others)]
    if problem.k[[*problem.k][-1]] != 1:
        whole += padded_candidates(assembly, problem)
    return [
        *(
            replace(each, clocks=each.clocks + others, charged_steps=len(first.whole.later))
            for each in candidates
        ),
        *(replace(each, is_whole=True).with_feature("phases", "all phases") for each in whole),
    ]
