"""The tilings of a product with prologues, where each element is computed only once or twice."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Var
from tilewright.problems.operations import Contraction, Fused
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.generic.fused.candidates import fused_candidates
from tilewright.schedules.generic.prologue.kernel import NAME, tile_program
from tilewright.tensor.view import View

_MOST_USES = {True: 8, False: 128}  # of each computed element, by whether lone threads multiply
_KEPT = 8


def _is_linear(view: View) -> bool:
    return all(
        isinstance(atom, Var) for x in view.indexing.axes.values() for atom in arith.terms_of(x)[0]
    )


def candidates(assembly: Assembly, step: Contraction, to_beat: float) -> list[Candidate]:
    """What is constant is computed only once instead, and `pipelined` takes what is in kind."""
    views, uses = (step.a, step.b), (typical(step.n.elements), typical(step.m.elements))
    prologues = tuple(
        None if assembly.is_constant(view) or (prologue and prologue.is_in_kind) else prologue
        for view, prologue in zip(views, step.prologues, strict=True)
    )
    most = _MOST_USES[assembly.caps.stages_in_cache]
    is_cheap = all(count <= most for count, x in zip(uses, prologues, strict=True) if x)
    if not assembly.caps.stages_in_cache:
        # Groups of scales and packed bytes would be staged element by element, up to 4 times
        # slower.
        is_cheap &= all(_is_linear(view) for x in prologues if x for view in x.inputs)
    if not (any(prologues) and is_cheap and all(view.type is step.product_type for view in views)):
        return []
    try:
        found = fused_candidates(assembly, Fused(partial(tile_program, step, prologues)))
    except KernelError:  # an operand is broadcast along its rows, or no tile fits
        return []
    return [
        replace(x, label=f"{NAME} {x.label}", kind=(NAME, *x.kind), has_prologues=True)
        for x in found[:_KEPT]
    ]
