"""The tiles of a gated pair. Each costs what a single product with twice the columns would."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.problems.operations import Chained, Link
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cost.group_shapes import Shape, shapes, slot_bytes, staging_budget
from tilewright.schedules.gpu.gated.kernel import NAME, tile_program
from tilewright.schedules.gpu.pipelined.candidates import instruction_families, shaped_candidates
from tilewright.schedules.gpu.pipelined.kernel import Pipelined
from tilewright.schedules.rewrites.matrices import Grouping, as_matrices
from tilewright.schedules.rewrites.operand_forms import Fetch, operand_forms
from tilewright.schedules.rewrites.partial_sums import needs_total
from tilewright.tensor.tile import Tile


def _build(step: Chained, grouping: Grouping, config: Pipelined, assembly: Assembly) -> None:
    first, second = (as_matrices(x, grouping) for x in (step.first, step.second))
    first = replace(first, b=second.b) if grouping.swapped else replace(first, a=second.a)
    assembly.add(tile_program(first, second, config))


def _doubled(shape: Shape, is_swapped: bool) -> Shape:
    if is_swapped:
        return replace(shape, warpgroup_m=2 * shape.warpgroup_m)
    return replace(shape, warpgroup_n=2 * shape.warpgroup_n)


def chained_candidates(assembly: Assembly, step: Chained, to_beat: float) -> Iterator[Candidate]:
    """Only for asynchronous multiplies, of operands that need no repacking."""
    caps, first, second = assembly.caps, step.first, step.second
    if step.link is not Link.OPERAND:
        return
    family = instruction_families(caps, second)[0]
    if not family[0].asynchronous or needs_total(family[0], second):
        return
    forms = [operand_forms(assembly, x, family[-1])[0] for x in (first, second)]
    if forms[0] != forms[1] or any(x.fetch is not Fetch.TILE for x in forms[0].supplies):
        return
    others = (x for x in second.operands if x.pointer is not first.c.pointer)
    problem, tile_k = replace(second, operands=(*first.operands, *others)), forms[0].tile_k
    for shape, is_swapped in itertools.product(shapes(family), (False, True)):
        grouping, whole = (
            replace(forms[0].grouping, swapped=is_swapped),
            _doubled(shape, is_swapped),
        )
        form = replace(forms[0], grouping=replace(grouping, n=Tile(pair=2) | grouping.n))
        if not (whole.fits_registers and shape.suits(form.in_multiply_order)):
            continue
        rows = shape.m, shape.n, shape.m if is_swapped else shape.n
        stage_bytes = slot_bytes(*(n * tile_k * second.a.type.bytes for n in rows))
        depth, buffers, _ = staging_budget(caps, whole, stage_bytes)
        build = partial(_build, step, grouping, Pipelined(shape.plan(tile_k), depth, buffers))
        for x in shaped_candidates(assembly, problem, form, [whole], also_read=first.b):
            if "splits" not in x.kind:
                yield replace(x, label=f"{NAME} {shape}, {form}", kind=(NAME,), build=build)
