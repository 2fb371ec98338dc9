"""The tiles that the pipelined schedule could take, and what each would cost."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.builder.long_sums import block_terms_of
from tilewright.builder.output import is_large
from tilewright.builder.ring import most_consumer_registers
from tilewright.ir.estimate import typical
from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import usable_instructions
from tilewright.problems.operations import Contraction, Prologue
from tilewright.schedules.analysis.order import contiguous_run, distance, significant
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost.group_shapes import (
    PIECE_BYTES,
    Shape,
    StepCosts,
    fetch_clocks,
    operand_clocks,
    shapes,
    slot_bytes,
    staging_budget,
    step_clocks,
    store_clocks,
)
from tilewright.schedules.cost.kernels import (
    memory_clocks,
    overlapped,
    sliver_clocks,
)
from tilewright.schedules.gpu.halo.candidates import halo_candidates
from tilewright.schedules.gpu.halo_sum.candidates import halo_sum_candidates
from tilewright.schedules.gpu.pipelined.kernel import Pipelined, tile_program
from tilewright.schedules.gpu.pipelined.prefetched import prefetched_candidates
from tilewright.schedules.gpu.thin.candidates import thin_candidates
from tilewright.schedules.rewrites import restating, structured
from tilewright.schedules.rewrites.matrices import (
    as_matrices,
    innermost,
    loop_counts,
    with_widest_columns,
)
from tilewright.schedules.rewrites.merge import merged_batches
from tilewright.schedules.rewrites.operand_forms import (
    Fetch,
    Form,
    Supply,
    add_repacks,
    operand_forms,
    transposing_form,
)
from tilewright.schedules.rewrites.partial_sums import (
    finishing_clocks,
    needs_total,
    split_counts,
)
from tilewright.schedules.rewrites.repack import has_aligned_rows
from tilewright.schedules.rewrites.skipping import skip_for, without_idle_taps
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES, View
from tilewright.tiles.tallies import Tally

_MOST_SUMS_BESIDE_COPIES = 128 * 192
_WIDEST_TRANSPOSED_STEP = 4
_MOST_REGISTERS_WITH_OPERAND = {1: 160, 2: 160, 3: 112}  # of sums and `a`, by the warpgroups
_ADDRESSES, _SPILLING = 24, 2  # registers beside an epilogue's, and the slowdown with too many
_WARPGROUP_LANES, _EXPOSED_COMPUTING, _OPERAND_WAIT_CLOCKS = 128, 0.5, 60


class PipelinedCosts(NamedTuple):
    """What the pipelined schedule adds to its steps and stores."""

    slowdown: float
    element_clocks: float  # of copying one element through a register
    exposed_copy_share: float  # of such a copy's wait
    strided_store_slowdown: float
    issue_gap: float  # the share of a step that a lone subgroup idles
    byte_slowdown: float  # of copying elements, if they are single bytes
    total_slowdown: float  # of a step, if the accumulator is added to a total in blocks
    ragged_store_slowdown: float  # where the result's rows start anywhere
    transposed_store_slowdown: float  # where the result is contiguous along the instruction's rows
    tally_clocks: float  # of a processor, for each element of a result that it also sums


def _build(
    problem: Contraction,
    form: Form,
    shape: Shape,
    budget: tuple[int, int, int],
    splits: int,
    finished: bool,
    prologue: Prologue | None,
    assembly: Assembly,
) -> None:
    problem = add_repacks(assembly, problem, form, shape.instruction)
    if prologue:
        shape = replace(shape, instruction=assembly.caps.chained[shape.instruction.name])
    config = Pipelined(shape.plan(form.tile_k), budget[0], budget[1], splits, budget[2])
    grouping = form.grouping
    if skip := skip_for(problem, grouping.m, grouping.k):
        config = replace(config, skip=("n" if grouping.swapped else "m", skip))
    parts = config.split(grouping.k.elements).count
    with split_k(assembly, problem, parts, grouping.batch_of(problem), always=finished) as part:
        assembly.add(tile_program(as_matrices(part, grouping, prologue), config))


def _store_slowdown(costs: PipelinedCosts, problem: Contraction, form: Form, gap: int) -> float:
    """For a tile that goes straight to the result, whose nearest elements lie `gap` apart."""
    c, grouping = problem.c, form.grouping
    if gap == 2:  # they go out one by one, and along a lane's columns they meet more sectors
        return costs.strided_store_slowdown if grouping.swapped else 1
    columns = significant(grouping.m if grouping.swapped else grouping.n)
    is_along = any(distance(c, dim) == 1 for dim in columns)
    run = typical(contiguous_run(c, problem.m | problem.n).elements)
    is_ragged = run * c.type.bytes % SWIZZLE_PIECE_BYTES
    slowdown = costs.ragged_store_slowdown if is_ragged else 1
    return slowdown * (1 if is_along else costs.transposed_store_slowdown)


def _computing_clocks(instructions: int, shape: Shape, tile_k: int) -> float:
    """What a step gains. Each warpgroup computes its own rows, and then waits for its multiply."""
    each = shape.warpgroup_m * tile_k * instructions / _WARPGROUP_LANES
    return each * (1 + (shape.warpgroups - 1) * _EXPOSED_COMPUTING) + _OPERAND_WAIT_CLOCKS


def _tallying(tally: Tally, problem: Contraction, form: Form, options: list[Shape]) -> list[Shape]:
    """Those whose columns are summed, and are enough for a chunk."""
    target = next(x for x in problem.operands if x.pointer in tally.targets)
    if target.sizes.only(innermost(form.grouping.m if form.grouping.swapped else form.grouping.n)):
        return []
    return [x for x in options if x.warpgroup_n * tally.chunks >= tally.terms]


def shaped_candidates(
    assembly: Assembly,
    problem: Contraction,
    form: Form,
    options: list[Shape],
    prologue: Prologue | None = None,
    also_read: Sequence[View] = (),
) -> Iterator[Candidate]:
    """`problem.a` is the first input of a `prologue`."""
    caps = assembly.caps
    # Split counts follow from an estimate of the resident groups, which a release may change.
    sought = [int(n) for x in assembly.sought for n in re.findall(r"\b([0-9]{1,6}) splits", x)]
    rates, costs, tile_k = caps.rates, caps.costs[PipelinedCosts], form.tile_k
    memory_latency = caps.costs[StepCosts].memory_latency_clocks
    m, n, length = form.grouping.shape
    products, outer_steps = loop_counts(problem, form.grouping)
    supplies = form.in_multiply_order
    slow_m, slow_n = (supply.fetch is Fetch.ELEMENTS for supply in supplies)
    by_runs = any(supply.fetch is Fetch.RUNS for supply in supplies)
    # Sums go through a workspace, split or not, if the tile's stores would be scattered.
    tiled = form.grouping.m | form.grouping.n
    gap = min((distance(problem.c, dim) for dim in significant(tiled)), default=1)
    scattered = gap > 2
    steps = -(-length // tile_k)
    columns = problem.m if form.grouping.swapped else problem.n
    per_sum = [operand_clocks(caps, problem, columns, staged) for staged in (False, True)]
    memory = memory_clocks(caps, problem, also_read) + sliver_clocks(caps, problem)
    all_terms, has_bytes = typical(problem.k.elements), problem.a.type.bytes == 1
    direct_slowdown = _store_slowdown(costs, problem, form, gap)
    large = [view.type.bytes for view in problem.operands if is_large(view, problem.c)]
    piece_bytes = PIECE_BYTES * max([2, *large]) // 2
    # For a piece of the result, a lane has 32 elements of a large operand, and 16 of a small one.
    written = assembly.tally.targets if assembly.tally else ()
    wide = [x for x in problem.operands if x.sizes.only(columns) and x.pointer not in written]
    held = sum(large) * 4 + sum(view.type.bytes for view in wide) * 4
    instructions = prologue.instructions if prologue else 0
    for shape in options:
        i = shape.instruction
        slow_elements = (slow_m * shape.m + slow_n * shape.n) * tile_k
        stage_bytes = slot_bytes(*(rows * tile_k * i.a_type.bytes for rows in (shape.m, shape.n)))
        stage_bytes += slot_bytes(*[tile_k] * len(prologue.inputs[1:])) if prologue else 0
        has_total = needs_total(i, problem)
        budget = staging_budget(caps, shape, stage_bytes, slow_elements, has_total)
        depth, _, resident = budget
        # Producers that copy by runs need their own registers, and have none to hand over.
        crowded = by_runs and shape.warpgroups > 1 and shape.m * shape.n > _MOST_SUMS_BESIDE_COPIES
        if depth < 2 or crowded:
            continue
        tiles = products * -(-m // shape.m) * -(-n // shape.n)
        slow = slow_elements * costs.element_clocks * (costs.byte_slowdown if has_bytes else 1)
        sides = (i.m, i.n) if i.asynchronous else (shape.m, shape.n)
        fetching = sum(
            fetch_clocks(caps, supply, rows * tile_k, side, tile_k, i.a_type)
            for supply, rows, side in zip(supplies, (shape.m, shape.n), sides, strict=True)
        )
        counts = split_counts(steps, all_terms, tiles, rates.processors * resident, sought)
        if needs_total(i, problem, is_split=False) != has_total:  # it may be far longer
            counts = sorted({max(2, count) for count in counts})
        for splits in [1] if problem.true_terms else counts:
            finished = splits > 1 or scattered
            waves = -(-tiles * splits // rates.processors)
            # Groups that share a processor hide each other's waits.
            together = min(waves, resident)
            latency = memory_latency / (together * (1 if slow else depth - 1))
            step = step_clocks(caps, shape, tile_k, stage_bytes, fetching, latency - slow) + slow
            # A copy through registers is waited for at once; only other groups work meanwhile.
            step += (latency + slow * (together == 1)) * costs.exposed_copy_share * bool(slow)
            step += _computing_clocks(instructions, shape, tile_k) if prologue else 0
            store = store_clocks(caps, shape, problem.sum_type if finished else problem.c.type)
            store *= 1 if finished else direct_slowdown
            staged = (
                i.asynchronous and not by_runs and stage_bytes >= shape.warpgroups * piece_bytes
            )
            store += shape.m * shape.n * per_sum[staged] * (not finished)
            step *= costs.total_slowdown if has_total else 1
            # Too few subgroups cannot issue back to back.
            step *= 1 if i.asynchronous else 1 + costs.issue_gap / (together * shape.warpgroups)
            clocks = waves * (outer_steps * -(-steps // splits) * step + store / together)
            clocks = overlapped(caps, clocks * costs.slowdown, memory) + form.repack_clocks
            if i.asynchronous and not finished and len(wide) > 3:
                most = most_consumer_registers(
                    caps, shape.warpgroups * i.subgroups, i.subgroups, False
                )
                clocks *= _SPILLING if shape.sum_registers + held + _ADDRESSES > most else 1
            if finished:
                clocks += finishing_clocks(caps, problem, splits)
            build = partial(_build, problem, form, shape, budget, splits, finished, prologue)
            kind = kind_of(i.family, *form.features, splits=splits > 1)
            label = f"{shape}, {splits} splits, {form}"
            yield Candidate(label, kind, clocks, build, packing=form.packing)


def _taking(caps: Capabilities, a: Type, b: Type, sum_type: Type) -> list[MultiplyInstruction]:
    return [i for i in caps.multiplies if (i.a_type, i.b_type, i.sum_type) == (a, b, sum_type)]


def _with_short_sums(instruction: MultiplyInstruction, problem: Contraction) -> MultiplyInstruction:
    """Tensor cores truncate as they add, so to float32's bound they can take only short sums.
    An asynchronous one hands those over within a step, which in a halo is longer than a block."""
    if (
        instruction.asynchronous
        and not instruction.longest_sum
        and needs_total(instruction, problem)
    ):
        return replace(instruction, longest_sum=block_terms_of(instruction, problem.block_terms))
    return instruction


def instruction_families(
    caps: Capabilities, problem: Contraction
) -> list[list[MultiplyInstruction]]:
    """The matrix instructions that fit, or else the plain multiply-add.

    Those that take two 8-bit types as they are come before those for which they must be widened.
    """
    usable = usable_instructions(
        caps, problem.product_type, problem.sum_type, problem.reduced_precision
    )
    a, b = problem.a.type, problem.b.type
    if a.bits == b.bits == 8 != problem.product_type.bits:
        usable = _taking(caps, a, b, problem.sum_type) + usable
    usable = [_with_short_sums(i, problem) for i in usable if i.spelling] or usable
    return [list(own) for _, own in itertools.groupby(usable, lambda i: (i.family, i.a_type))]


def _apart_and_merged(assembly: Assembly, problem: Contraction) -> Iterator[Candidate]:
    yield from all_forms(assembly, with_widest_columns(problem))
    width = assembly.caps.cache_line_bytes // problem.a.type.bytes
    for members, merged in merged_batches(problem, width):
        candidates = all_forms(assembly, merged)
        yield from (
            candidate.with_feature("merged", f"{members} merged") for candidate in candidates
        )


def _with_prologue(assembly: Assembly, problem: Contraction) -> Iterator[Candidate]:
    """Those that apply it between staging memory and an asynchronous multiply."""
    caps, prologue = assembly.caps, problem.prologues[0]
    if not (prologue and prologue.is_in_kind):
        return
    family = instruction_families(caps, problem)[0]
    if not family[0].asynchronous:
        return
    problem = replace(problem, a=prologue.inputs[0], prologues=(None, None))
    options = [
        x
        for x in shapes([i for i in family if i.name in caps.chained and not i.longest_sum])
        if x.sum_registers + x.warpgroup_m // 4 <= _MOST_REGISTERS_WITH_OPERAND[x.warpgroups]
    ]
    for form in operand_forms(assembly, problem, family[-1]):
        is_boxed = form.supplies[0] == Supply(Fetch.TILE, False) and not any(form.slow)
        if is_boxed and 0 not in dict(form.repacked):
            usable = [x for x in options if x.suits(form.supplies)]
            for each in shaped_candidates(assembly, problem, form, usable, prologue):
                yield replace(each.with_feature("prologue"), has_prologues=True)


def rewriting_candidates(assembly: Assembly, problem: Contraction) -> Iterator[Candidate]:
    """Those that apply the prologue to a halo in staging memory."""
    prologue, family = problem.prologues[0], instruction_families(assembly.caps, problem)[0]
    if not (prologue and prologue.is_in_kind and family[0].asynchronous):
        return
    problem = replace(problem, a=prologue.inputs[0])
    forms = operand_forms(assembly, problem, family[-1])
    boxed = (
        x for x in forms if not (x.slow[1] or x.supplies[0].transposed or 0 in dict(x.repacked))
    )
    for form, options in _in_both_orders(assembly, problem, boxed, family):
        for each in halo_candidates(assembly, problem, form, options):
            yield replace(each.with_feature("prologue"), has_prologues=True)


def pipelined_candidates(assembly: Assembly, problem: Contraction) -> Iterator[Candidate]:
    yield from _with_prologue(assembly, problem)
    yield from rewriting_candidates(assembly, problem)
    problem = without_idle_taps(replace(problem, prologues=(None, None)))
    yield from _apart_and_merged(assembly, problem)
    families = instruction_families(assembly.caps, problem)
    if families[0][0].asynchronous:
        yield from structured.structured_candidates(
            assembly, problem, partial(all_forms, most_families=1)
        )
        yield from restating.copied_candidates(assembly, problem, _apart_and_merged)
    yield from thin_candidates(assembly, with_widest_columns(problem), families[-1])


def padded_candidates(assembly: Assembly, problem: Contraction) -> Iterator[Candidate]:
    """For a problem that has `true_terms`, because its weights are masked."""
    if instruction_families(assembly.caps, problem)[0][0].spelling:
        yield from restating.dense_candidates(assembly, problem, all_forms)


def _both_ways(caps: Capabilities, family: list[MultiplyInstruction]) -> list[list[Shape]]:
    """The shapes for the operands in their order, and swapped."""
    i, straight = family[0], list(shapes(family))
    if i.a_type is i.b_type:
        return [straight, straight]
    mirrored = _taking(caps, i.b_type, i.a_type, i.sum_type)
    return [straight, list(shapes([other for other in mirrored if other.family == i.family]))]


def _in_both_orders(
    assembly: Assembly,
    problem: Contraction,
    forms: Iterable[Form],
    family: list[MultiplyInstruction],
) -> Iterator[tuple[Form, list[Shape]]]:
    """Each form, straight and swapped, with the shapes that suit it."""
    every_shape = _both_ways(assembly.caps, family)
    for form, swapped in itertools.product(forms, (False, True)):
        ordered = replace(form, grouping=replace(form.grouping, swapped=swapped))
        options = [s for s in every_shape[swapped] if s.suits(ordered.in_multiply_order)]
        if assembly.tally:
            options = _tallying(assembly.tally, problem, ordered, options)
        yield ordered, options


def all_forms(
    assembly: Assembly, problem: Contraction, most_families: int | None = None
) -> Iterator[Candidate]:
    caps = assembly.caps
    for family in instruction_families(caps, problem)[:most_families]:
        asynchronous = family[0].asynchronous
        forms = operand_forms(assembly, problem, family[-1])
        # A few producers cannot keep up element by element; there every subgroup must help.
        usable = [form for form in forms if not (asynchronous and any(form.slow))]
        as_it_is = bool(usable) and usable[0] is forms[0]
        if asynchronous and forms[0].slow == (True, False) and _has_whole_rows(problem):
            usable.append(forms[0])  # a halo is one TMA tile, even where a tile of windows is none
        if asynchronous and _may_transpose(problem, forms[0], family[0]):
            usable += filter(None, [transposing_form(assembly, problem, family[-1])])
        for form, options in _in_both_orders(assembly, problem, usable, family):
            only_halo = form.supplies[0].fetch is Fetch.TRANSPOSED or (
                asynchronous and form.slow[0]
            )
            if not only_halo:
                yield from shaped_candidates(assembly, problem, form, options)
            if asynchronous:
                yield from halo_candidates(assembly, problem, form, options)
            if asynchronous and not form.grouping.swapped and not only_halo:
                yield from halo_sum_candidates(assembly, problem, form, family)
        if as_it_is and asynchronous:
            return


def _has_whole_rows(problem: Contraction) -> bool:
    (term,), a = innermost(problem.k), problem.a
    axis = a.indexing.direct_axis(term)
    if problem.true_terms and distance(a, term) == 1:  # each block of a band starts somewhere else
        axis = a.indexing.layout.normalised().blocks[0].dim
    return axis is not None and has_aligned_rows(a, axis) and a.type is problem.product_type


def _may_transpose(problem: Contraction, form: Form, instruction: MultiplyInstruction) -> bool:
    """Whether `a` is slow to fetch as it is, and its neighbours are positions."""
    ((term, terms),), a = innermost(problem.k).items(), problem.a
    near = any(0 < distance(a, dim) <= _WIDEST_TRANSPOSED_STEP for dim in innermost(problem.m))
    wide = typical(terms) * 2 >= instruction.k and distance(a, term) != 1
    return form.slow[0] and near and wide and a.type is instruction.a_type


def candidates(assembly: Assembly, step: Contraction, to_beat: float) -> Iterator[Candidate]:
    """With those of the kernels that share its forms of operands: the halos and `thin`."""
    search = prefetched_candidates if assembly.caps.prefetches else pipelined_candidates
    return search(assembly, step)
