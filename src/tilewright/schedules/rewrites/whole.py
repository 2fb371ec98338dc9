"""A strided transposed convolution as one GPU kernel, against one kernel for each kind of phase.

The one kernel multiplies some zeros. But it reads the input once, and writes whole lines even where
the phases interleave element by element.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.estimate import typical
from tilewright.problems.operations import Contraction, Terms, Whole
from tilewright.schedules.analysis.order import distance, in_memory_order, significant
from tilewright.schedules.assembly import LAUNCH_CLOCKS, Assembly, Candidate, tensor_bytes
from tilewright.schedules.generic.sliding import candidates as sliding_model
from tilewright.schedules.gpu.pipelined import candidates as pipelined_model

_FIXED_SHARE = 0.45  # of a phase's time, which does not shrink with its taps
_PART_WRITTEN_PASSES = 2.5  # a line that a kernel only partly writes is read, merged and written


def _other_clocks(assembly: Assembly, first: Contraction, whole: Whole, clocks: float) -> float:
    """All that the phases take, beside the `clocks` of the first."""

    def products(step: Contraction) -> int:
        return typical((step.batch | step.k).elements)

    shares = (products(step) / products(first) for step in whole.later)
    total = sum(
        max(LAUNCH_CLOCKS, clocks * (_FIXED_SHARE + (1 - _FIXED_SHARE) * s)) for s in shares
    )
    result = whole.contraction
    one_pass = tensor_bytes(result.c) / assembly.caps.rates.memory_bytes_per_clock
    if any(distance(result.c, dim) == 1 for dim in significant(result.n.without(first.n))):
        total += one_pass * (_PART_WRITTEN_PASSES * (len(whole.later) + whole.fills) + 1)
    return total + (LAUNCH_CLOCKS + one_pass) * whole.fills


def with_whole(assembly: Assembly, first: Contraction, offers: list[Candidate]) -> list[Candidate]:
    """The offers for the first phases, charged for the others too, and those for all at once."""
    assert first.whole is not None
    problem, least = first.whole.contraction, min(offer.clocks for offer in offers)
    others = _other_clocks(assembly, first, first.whole, least)
    order = in_memory_order(problem.c, problem.n)
    problem = replace(problem, n=problem.n.without(order) | order, true_terms=Terms.of(problem))
    whole = [*sliding_model.choices(assembly, problem, least + others)]
    if problem.k[[*problem.k][-1]] != 1:
        whole += pipelined_model.padded_choices(assembly, problem)
    return [
        *(replace(offer, clocks=offer.clocks + others) for offer in offers),
        *(replace(offer, is_whole=True).with_feature("phases", "all phases") for offer in whole),
    ]
