"""The tiles of a joint pair. Each costs what one product would, with twice the columns if the two
share their input, and else with both their sums."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tilewright.builder.output import is_large
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.problems.operations import Chained, Contraction, Link
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cost.group_shapes import Shape, shapes, slot_bytes, staging_budget
from tilewright.schedules.gpu.joint.kernel import NAME, tile_program
from tilewright.schedules.gpu.pipelined.candidates import instruction_families, shaped_candidates
from tilewright.schedules.gpu.pipelined.kernel import Pipelined
from tilewright.schedules.rewrites.matrices import Grouping, as_matrices, loop_counts
from tilewright.schedules.rewrites.operand_forms import Fetch, Form, operand_forms
from tilewright.schedules.rewrites.partial_sums import needs_total
from tilewright.tensor.tile import Tile


def _build(
    step: Chained, groupings: Sequence[Grouping], config: Pipelined, assembly: Assembly
) -> None:
    first, second = map(as_matrices, (step.first, step.second), groupings)
    if step.first.a.pointer is step.second.a.pointer:
        first = replace(first, b=second.b) if groupings[0].swapped else replace(first, a=second.a)
    assembly.add(tile_program(first, second, config))


def _doubled(shape: Shape, is_swapped: bool) -> Shape:
    if is_swapped:
        return replace(shape, warpgroup_m=2 * shape.warpgroup_m)
    return replace(shape, warpgroup_n=2 * shape.warpgroup_n)


def _form(assembly: Assembly, x: Contraction, instruction: MultiplyInstruction) -> Form | None:
    """If it is one matrix product, of operands that boxes fetch as they lie."""
    form = operand_forms(assembly, x, instruction)[0]
    is_boxed = all(supply.fetch in (Fetch.TILE, Fetch.IM2COL) for supply in form.supplies)
    is_plain = loop_counts(x, form.grouping) == (1, 1) and not needs_total(instruction, x)
    return form if is_boxed and is_plain else None


def chained_candidates(assembly: Assembly, step: Chained, to_beat: float) -> Iterator[Candidate]:
    caps, first, second = assembly.caps, step.first, step.second
    if step.link is not Link.OPERAND or first.product_type is not second.product_type:
        return
    family = instruction_families(caps, second)[0]
    if not family[0].asynchronous:
        return
    before, after = (_form(assembly, x, family[-1]) for x in (first, second))
    if not (before and after):
        return
    ours, theirs = before.grouping, after.grouping
    if [[*x.items()] for x in (ours.m, ours.n)] != [[*x.items()] for x in (theirs.m, theirs.n)]:
        return
    others = (x for x in second.operands if x.pointer is not first.c.pointer)
    problem, tile_k = replace(second, operands=(*first.operands, *others)), after.tile_k
    if any(is_large(x, second.c) and x.type.bits > 16 for x in problem.operands):
        return  # measured to be slower than apart
    shares = first.a.pointer is second.a.pointer
    for shape, is_swapped in itertools.product(shapes(family), (False, True)):
        groupings = [replace(x, swapped=is_swapped) for x in (ours, theirs)]
        pairs = zip((before, after), groupings, strict=True)
        forms, whole = [replace(x, grouping=y) for x, y in pairs], _doubled(shape, is_swapped)
        if not (whole.fits_registers and all(shape.suits(x.in_multiply_order) for x in forms)):
            continue
        rows = [shape.m, shape.n] * 2
        if shares:
            del rows[is_swapped]
        stage_bytes = slot_bytes(*(n * tile_k * second.a.type.bytes for n in rows))
        depth, buffers, _ = staging_budget(caps, whole, stage_bytes)
        build = partial(_build, step, groupings, Pipelined(shape.plan(tile_k), depth, buffers))
        grouping = replace(groupings[1], k=Tile(k=ours.k.elements + theirs.k.elements))
        grouping = replace(groupings[1], n=Tile(pair=2) | theirs.n) if shares else grouping
        form, read = replace(forms[1], grouping=grouping), (first.b, first.a)[: 2 - shares]
        costed = replace(problem, k=grouping.k)
        for x in shaped_candidates(
            assembly, costed, form, [whole if shares else shape], None, read
        ):
            if depth > 1 and "splits" not in x.kind:
                yield replace(x, label=f"{NAME} {shape}, {form}", kind=(NAME,), build=build)
