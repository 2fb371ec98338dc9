"""The tiles that the pipelined schedule could take, and what each would cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import usable_instructions
from tilewright.problems.operations import Contraction
from tilewright.schedules import halo_model, halo_sum_model, lanewise
from tilewright.schedules.assembly import Assembly, Choice, memory_clocks, overlapped
from tilewright.schedules.group_shapes import (
    MEMORY_LATENCY_CLOCKS,
    Shape,
    fetch_clocks,
    operand_clocks,
    shapes,
    staging_budget,
    step_clocks,
    store_clocks,
)
from tilewright.schedules.matrices import as_matrices, loop_counts, with_widest_columns
from tilewright.schedules.merge import with_merged_batch
from tilewright.schedules.operand_forms import Fetch, Form, add_repacks, operand_forms
from tilewright.schedules.order import distance, significant
from tilewright.schedules.pipelined import Pipelined, build_kernel
from tilewright.schedules.split import finishing_clocks, split_counts, with_partial_sums

_SLOW_CLOCKS_PER_ELEMENT = 0.15
_MOST_SUMS_BESIDE_COPIES = 128 * 192


def _build(
    problem: Contraction,
    form: Form,
    shape: Shape,
    budget: tuple[int, int, int],
    splits: int,
    finished: bool,
    assembly: Assembly,
) -> None:
    problem = add_repacks(assembly, problem, form, shape.instruction)
    finish = None
    if finished:
        outside = form.grouping.batch_of(problem)
        problem, finish = with_partial_sums(assembly, problem, splits, outside)
    config = Pipelined(shape.plan(form.tile_k), budget[0], budget[1], splits, budget[2])
    assembly.kernels.append(build_kernel(assembly, as_matrices(problem, form.grouping), config))
    if finish:
        lanewise.add_sum(assembly, finish)


def _choices(
    caps: Capabilities, problem: Contraction, form: Form, options: list[Shape]
) -> Iterator[Choice]:
    rates, tile_k = caps.rates, form.tile_k
    m, n, length = form.grouping.shape
    products, outer_steps = loop_counts(problem, form.grouping)
    supplies = form.in_multiply_order
    slow_m, slow_n = (supply.fetch is Fetch.ELEMENTS for supply in supplies)
    by_runs = any(supply.fetch is Fetch.RUNS for supply in supplies)
    # Sums go through a workspace, split or not, if the tile's stores would be scattered.
    tiled = form.grouping.m | form.grouping.n
    scattered = min((distance(problem.c, dim) for dim in significant(tiled)), default=1) > 2
    steps = -(-length // tile_k)
    per_sum = operand_clocks(problem, problem.m if form.grouping.swapped else problem.n)
    memory, all_terms = memory_clocks(caps, problem), typical(problem.k.elements)
    for shape in options:
        i = shape.instruction
        slow_elements = (slow_m * shape.m + slow_n * shape.n) * tile_k
        stage_bytes = (shape.m + shape.n) * tile_k * i.a_type.bytes
        depth, _, resident = budget = staging_budget(caps, shape, stage_bytes, slow_elements)
        # Loaders that copy by runs need their own registers, and have none to hand over.
        crowded = by_runs and shape.teams > 1 and shape.m * shape.n > _MOST_SUMS_BESIDE_COPIES
        if depth < 2 or crowded:
            continue
        tiles = products * -(-m // shape.m) * -(-n // shape.n)
        slow = slow_elements * _SLOW_CLOCKS_PER_ELEMENT
        sides = (i.m, i.n) if i.asynchronous else (shape.m, shape.n)
        fetching = sum(
            fetch_clocks(caps, supply, rows * tile_k, side, tile_k, i.a_type)
            for supply, rows, side in zip(supplies, (shape.m, shape.n), sides, strict=True)
        )
        counts = split_counts(steps, all_terms, tiles, rates.processors * resident)
        for splits in counts if isinstance(form.grouping.k.elements, int) else [1]:
            finished = splits > 1 or scattered
            waves = -(-tiles * splits // rates.processors)
            # Groups that share a processor hide each other's waits.
            together = min(waves, resident)
            latency = MEMORY_LATENCY_CLOCKS / (together * (1 if slow else depth - 1))
            step = step_clocks(shape, tile_k, stage_bytes, fetching, latency - slow) + slow
            # A copy through registers is waited for at once; only other groups work meanwhile.
            step += (latency + slow * (together == 1)) / 2 * bool(slow)
            store = store_clocks(shape, problem.sum_type if finished else problem.c.type)
            store += shape.m * shape.n * per_sum * (not finished)
            # Too few subgroups cannot issue back to back.
            step *= 1 if i.asynchronous else 1 + 1 / (together * shape.teams)
            clocks = waves * (outer_steps * -(-steps // splits) * step + store / together)
            clocks = overlapped(clocks, memory) + form.repack_clocks
            if finished:
                clocks += finishing_clocks(caps, problem, splits)
            build = partial(_build, problem, form, shape, budget, splits, finished)
            yield Choice(f"{shape}, {splits} splits, {form}", clocks, build)


def instruction_families(
    caps: Capabilities, problem: Contraction
) -> list[list[MultiplyInstruction]]:
    """The matrix instructions that fit, or else the plain multiply-add."""
    usable = usable_instructions(
        caps, problem.product_type, problem.sum_type, problem.reduced_precision
    )
    usable = [i for i in usable if i.spelling] or usable
    return [list(group) for _, group in itertools.groupby(usable, lambda i: i.family)]


def choices(assembly: Assembly, problem: Contraction) -> Iterator[Choice]:
    yield from _all_forms(assembly, with_widest_columns(problem))
    if merged := with_merged_batch(problem, assembly.caps.cache_line_bytes // problem.a.type.bytes):
        yield from (replace(c, label=f"{c.label}, merged") for c in _all_forms(assembly, merged))


def _all_forms(assembly: Assembly, problem: Contraction) -> Iterator[Choice]:
    caps = assembly.caps
    for family in instruction_families(caps, problem):
        every_shape = list(shapes(family))
        forms = operand_forms(assembly, problem, family[-1])
        # A few loaders cannot keep up element by element; there every subgroup must help.
        usable = [form for form in forms if not (family[0].asynchronous and any(form.slow))]
        for form, swapped in itertools.product(usable, (False, True)):
            turned = replace(form, grouping=replace(form.grouping, swapped=swapped))
            options = [shape for shape in every_shape if shape.suits(turned.in_multiply_order)]
            yield from _choices(caps, problem, turned, options)
            if family[0].asynchronous:
                yield from halo_model.choices(assembly, problem, turned, options)
            if family[0].asynchronous and not swapped:
                yield from halo_sum_model.choices(assembly, problem, turned, family)
        if usable and usable[0] is forms[0] and family[0].asynchronous:
            return
