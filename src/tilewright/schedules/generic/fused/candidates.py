"""The candidates for a tile program that leaves its tiling open."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial

from tilewright.errors import KernelError
from tilewright.problems.operations import Fused
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.generic.fused.kernel import Tiling, add_kernels
from tilewright.schedules.generic.fused.lanes import lane_tilings
from tilewright.schedules.generic.fused.products import find_products
from tilewright.schedules.generic.fused.search import Search
from tilewright.tensor.tile import Tile
from tilewright.tiles import ir
from tilewright.tiles.lines import blaming
from tilewright.tiles.passes.split_reductions import can_finish_later


def _whole_dims(step: Fused, cut: tuple[str, ...]) -> dict[str, int]:
    """A tile holds all of any of its own dimensions that is reduced and is not `cut`."""
    whole = {}
    for x in ir.find(step.draft.body, ir.Reduce):
        for dim, size in step.draft.tiles.sizes.only(x.dims).without(cut).items():
            if not isinstance(size, int) or step.pins.get(dim, size) < size:
                with blaming(x.line):
                    raise KernelError(
                        f"one tile does not hold all of {dim}, so this reduction can only be "
                        "stored: to use it here, step through it with lang.pipeline"
                    )
            whole[dim] = size
    return whole


def _tilings(
    step: Fused, assembly: Assembly, held: Tile, cut: tuple[str, ...]
) -> list[tuple[Tiling, float]]:
    caps, whole = assembly.caps, _whole_dims(step, cut) | {d: int(n) for d, n in held.items()}
    if products := find_products(step.draft, step.pins, caps):
        return list(Search(step, step.draft, products, caps, whole).tilings(cut, assembly.sought))
    return list(lane_tilings(step, step.draft, caps, whole, cut))


def _first_tilings(step: Fused, assembly: Assembly, held: Tile) -> list[tuple[Tiling, float]]:
    """In one kernel if a tile can hold all that is reduced, and else with a second to finish."""
    draft = step.draft
    try:
        return _tilings(step, assembly, held, ())
    except KernelError:
        reduced = draft.tiles.sizes.only(d for x in ir.find(draft.body, ir.Reduce) for d in x.dims)
        for count in range(len(reduced), 0, -1):
            for cut in itertools.combinations(reduced, count):
                if can_finish_later(draft, cut):
                    return _tilings(step, assembly, held, cut)
        raise


def _build(step: Fused, tiling: Tiling, assembly: Assembly) -> None:
    for finishing in add_kernels(assembly, step, tiling):
        add_best(finishing, assembly)


def add_best(step: Fused, assembly: Assembly) -> None:
    """For a small kernel beside the main one."""
    fused_candidates(assembly, step)[0].build(assembly)


def fused_candidates(assembly: Assembly, step: Fused, whole: Iterable[str] = ()) -> list[Candidate]:
    """Cheapest first. One tile holds all of the `whole` dimensions, whose sizes must be fixed."""
    with blaming(step.draft.line):
        tilings = _first_tilings(step, assembly, step.draft.tiles.sizes.only(whole))
    return [
        Candidate(str(tiling), tiling.kind, clocks, partial(_build, step, tiling))
        for tiling, clocks in sorted(tilings, key=lambda pair: pair[1])
    ]
