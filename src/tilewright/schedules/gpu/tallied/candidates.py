"""Those tiles of a product that may be able to take a tally, and what each would then cost."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.problems.operations import Tallied
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.gpu.pipelined.candidates import (
    PipelinedCosts,
    all_forms,
    instruction_families,
    rewriting_candidates,
)
from tilewright.schedules.rewrites.matrices import with_widest_columns
from tilewright.schedules.rewrites.repack import with_copies
from tilewright.schedules.rewrites.skipping import without_idle_taps

_MOST_TRIED = 8  # whether a tile can take it shows only when that is built


def _build(step: Tallied, candidate: Candidate, assembly: Assembly) -> None:
    assembly.tally = step.tally
    candidate.build(assembly)
    assembly.tally = None


def tallied_candidates(assembly: Assembly, step: Tallied, to_beat: float) -> list[Candidate]:
    """Only where the multiplies are asynchronous, as elsewhere no cost has been measured."""
    caps, problem, tally = assembly.caps, step.extended, step.tally
    if not instruction_families(caps, problem)[0][0].asynchronous:
        return []
    each = caps.costs[PipelinedCosts].tally_clocks * tally.results * tally.terms
    trial, plain = replace(assembly, tally=tally), replace(problem, prologues=(None, None))
    found = [*all_forms(trial, with_widest_columns(without_idle_taps(plain)), 1)]
    found = with_copies(assembly, problem, [*found, *rewriting_candidates(trial, problem)])
    return [
        replace(
            x.with_feature("tally"),
            clocks=x.clocks + each / caps.rates.processors,
            build=partial(_build, step, x),
        )
        for x in sorted(found, key=lambda x: x.clocks)
        if "splits" not in x.kind
    ][:_MOST_TRIED]
