"""The candidates for a tile program that leaves its tiling open."""

from __future__ import annotations

from functools import partial

from tilewright.errors import KernelError
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Fused
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.generic.fused.kernel import Tiling, add_kernels
from tilewright.schedules.generic.fused.lanes import lane_tilings
from tilewright.schedules.generic.fused.products import find_products
from tilewright.schedules.generic.fused.search import Search
from tilewright.tiles import ir
from tilewright.tiles.lines import blaming
from tilewright.tiles.passes.split_reductions import can_finish_later


def _whole_dims(step: Fused, reduces: list[ir.Reduce]) -> dict[str, int]:
    """A tile holds all of any of its own dimensions that is reduced."""
    whole = {}
    for x in reduces:
        for dim, size in step.draft.tiles.sizes.only(x.dims).items():
            if not isinstance(size, int) or step.pins.get(dim, size) < size:
                with blaming(x.line):
                    raise KernelError(
                        f"one tile does not hold all of {dim}, so this reduction can only be "
                        "stored: to use it here, step through it with lang.pipeline"
                    )
            whole[dim] = size
    return whole


def _tilings(
    step: Fused, caps: Capabilities, whole: dict[str, int], cut: tuple[str, ...] = ()
) -> list[tuple[Tiling, float]]:
    if products := find_products(step.draft, step.pins, caps):
        return list(Search(step, step.draft, products, caps, whole).tilings(cut))
    return list(lane_tilings(step, step.draft, caps, whole, cut))


def _build(step: Fused, tiling: Tiling, assembly: Assembly) -> None:
    for finishing in add_kernels(assembly, step, tiling):
        fused_candidates(assembly, finishing)[0].build(assembly)


def fused_candidates(assembly: Assembly, step: Fused) -> list[Candidate]:
    """Cheapest first."""
    draft = step.draft
    reduces = ir.find(draft.body, ir.Reduce)
    with blaming(draft.line):
        try:
            tilings = _tilings(step, assembly.caps, _whole_dims(step, reduces))
        except KernelError:
            cut = tuple(draft.tiles.sizes.only(dim for x in reduces for dim in x.dims))
            if not (cut and can_finish_later(draft, cut)):
                raise
            tilings = _tilings(step, assembly.caps, {}, cut)
    return [
        Candidate(str(tiling), (str(tiling).split()[0],), clocks, partial(_build, step, tiling))
        for tiling, clocks in sorted(tilings, key=lambda pair: pair[1])
    ]
