"""The tilings of a chain of two matmuls, which are searched as any `fused` program's are."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.builder.output import is_large
from tilewright.errors import KernelError
from tilewright.problems.operations import Chained, Fused, Link
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.generic.fused.candidates import fused_candidates
from tilewright.schedules.gpu.chained.kernel import NAME, tile_program

_SLOWDOWN = 1.1  # measured, over an estimate whose constants are fitted to attention


def chained_candidates(assembly: Assembly, step: Chained, to_beat: float) -> list[Candidate]:
    """Only where the multiplies are asynchronous, as elsewhere no cost has been measured."""
    if step.link is not Link.FACTOR or not any(i.asynchronous for i in assembly.caps.multiplies):
        return []
    # The hidden result may be stored over a residual, which no other tile must then have to read.
    stored = (
        x for x in step.first.operands if not step.side or x.pointer is not step.side.c.pointer
    )
    has_residual = any(is_large(x, step.first.c) for x in stored)
    whole = ("n",) if step.keeps_hidden and has_residual else ()
    try:
        found = fused_candidates(assembly, Fused(partial(tile_program, step)), whole)
    except KernelError:
        return []
    return [
        replace(x, label=f"{NAME} {x.label}", kind=(NAME, *x.kind), clocks=x.clocks * _SLOWDOWN)
        for x in found
    ]
