"""The tiles of a product with narrow weights on a GPU, and what each would cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.builder.ring import even_registers
from tilewright.ir.arith import round_up
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Var
from tilewright.ir.types import U32
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.multiply import MultiplyPlan, plan_multiply, usable_instructions
from tilewright.problems.access import whole_view
from tilewright.problems.factors import Parameter
from tilewright.problems.operations import Contraction
from tilewright.problems.stored import Stored
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost.kernels import KernelCosts, beside
from tilewright.schedules.generic.plain import kernel as plain
from tilewright.schedules.gpu.narrow.kernel import NAME, STEP_WORDS, step_terms, tile_program
from tilewright.schedules.gpu.pipelined.kernel import Pipelined
from tilewright.schedules.rewrites.matrices import Grouping, as_matrices
from tilewright.schedules.rewrites.narrow_weights import NarrowWeights, is_grouped
from tilewright.schedules.rewrites.partial_sums import finishing_clocks, needs_total, split_counts
from tilewright.schedules.rewrites.repack import has_aligned_rows, with_contiguous_axis
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

_ROWS = (8, 16, 32, 64, 128, 256)
_COLUMNS = (64, 128, 192, 256)
_WARPS = 4  # of a warpgroup, or of a group that has none
_MOST_STAGES, _MOST_RESIDENT = 8, 4
_WORKING_REGISTERS = 56  # beside the accumulator
_GROUP_BYTES, _OUTPUT_BYTES = 3072, 8192  # of staging memory; the second is a warpgroup's most


class UnpackingCosts(NamedTuple):
    """Of the GPU kernel. A step is one of its pipeline's, and clocks are a processor's."""

    weights_per_clock: float
    step_clocks: float  # the least that a step takes, however few warps share the processor
    tile_clocks: float
    memory_passes: float
    exposed_share: float


def _packed(assembly: Assembly, weights: NarrowWeights) -> tuple[View, NarrowWeights]:
    """Adds the kernels that lay the words out, and give each group's parameters aligned rows."""
    terms = step_terms(weights)
    sizes = Tile(step=-(-weights.word_count // STEP_WORDS), n=weights.columns, k=STEP_WORDS)
    layout = Layout.dense(U32, sizes)
    words = View.of("words", assembly.workspace("packed_b", layout), layout)
    first = index_of("step") * terms + index_of("k")
    plain.add_map(assembly, weights.joining(words, first, STEP_WORDS))

    def in_rows(x: Parameter) -> Parameter:
        if not (isinstance(x, Stored) and is_grouped(x)):
            return x
        view = whole_view(x, "a", "b")
        if has_aligned_rows(view, "b") and not x.is_blocked:
            return x
        (copy := with_contiguous_axis(assembly, view, "b", x.type)).add_to(assembly)
        assert isinstance(copy.view.pointer, Var)
        return Stored.laid_out(x.name, copy.view.pointer, copy.view.indexing.layout, x.shape)

    factor = weights.factor
    factor = replace(factor, scale=in_rows(factor.scale), zero_point=in_rows(factor.zero_point))
    return words.rename({"n": "m"}), NarrowWeights(factor)


def _build(
    problem: Contraction, weights: NarrowWeights, config: Pipelined, assembly: Assembly
) -> None:
    words, weights = _packed(assembly, weights)
    with split_k(assembly, problem, config.splits) as part:
        form = as_matrices(part, Grouping(part.m, part.n, part.k, swapped=True))
        assembly.add(tile_program(form, words, weights, config))


def _plans(caps: Capabilities, problem: Contraction, columns: int) -> Iterator[MultiplyPlan]:
    """With the best family of instructions that can take its first operand from registers."""
    usable = usable_instructions(caps, problem.product_type, problem.sum_type)
    usable = [caps.chained.get(i.name, i) for i in usable if i.spelling and i.k == STEP_WORDS]
    family = [i for i in usable if i.family == usable[0].family]
    rows = typical(problem.m.elements)
    heights = [n for n in _ROWS if n < 2 * rows][-3:] or _ROWS[:1]
    for height, width in itertools.product(heights, _COLUMNS) if family else ():
        shares = width // family[0].m if family[0].asynchronous else _WARPS
        if width < 2 * max(columns, _COLUMNS[0]):
            yield plan_multiply(family, Tile(m=width, n=height, k=STEP_WORDS), Tile(m=shares, n=1))


def narrow_candidates(
    assembly: Assembly, problem: Contraction, weights: NarrowWeights
) -> Iterator[Candidate]:
    caps, terms = assembly.caps, step_terms(weights)
    is_even = not weights.has_groups or 0 in (weights.step % terms, terms % weights.step)
    if not (caps.async_copy_bytes and is_even and weights.step % STEP_WORDS == 0):
        return
    costs, rates = caps.costs[UnpackingCosts], caps.rates
    rows, length = typical(problem.m.elements), typical(problem.k.elements)
    steps, size_bytes = -(-length // terms), problem.a.touched_bytes + problem.c.touched_bytes
    memory = costs.memory_passes * (weights.size_bytes + size_bytes) / rates.memory_bytes_per_clock
    for plan in _plans(caps, problem, weights.columns):
        i, (width, height) = plan.instruction, map(plan.tile.extent, "mn")
        tiles = -(-weights.columns // width) * -(-rows // height)
        stage_bytes = 4 * STEP_WORDS * width + 2 * terms * height
        if weights.has_groups:  # each has a row of scales and one of zero points
            stage_bytes += max(2048, round_up(8 * width * -(-terms // weights.step), 1024))
        registers = plan.sum_slots * (1 + needs_total(i, problem)) + _WORKING_REGISTERS
        registers += 0 if i.asynchronous else width // _WARPS + height // 4
        warps = plan.subgroups + i.subgroups * i.asynchronous
        unpacking, fetching = (
            width * terms / costs.weights_per_clock,
            stage_bytes / rates.cache_bytes_per_clock,
        )
        multiplying = width * height * terms / (i.m * i.n * i.k) * i.clocks
        step = beside((unpacking, multiplying, fetching), costs.exposed_share)
        warpgroups = int(plan.warpgroups.elements)
        output_bytes = _OUTPUT_BYTES * warpgroups
        if not i.asynchronous:
            output_bytes = min(output_bytes, width * height * problem.sum_type.bytes)
        for resident in range(1, _MOST_RESIDENT + 1):
            room = caps.staging_bytes // resident - _GROUP_BYTES - output_bytes
            depth = min(_MOST_STAGES, room // stage_bytes)
            most = even_registers(caps, warps * resident)
            if resident == 1 and i.asynchronous and width <= _COLUMNS[1]:
                most = caps.registers - 24  # the producers lend theirs
            if depth < 2 or registers > most or warps > caps.subgroups:
                break
            for splits in split_counts(steps, length, tiles, rates.processors * resident):
                each = -(-tiles * splits // rates.processors)
                if resident > each:
                    continue
                rounds, own = -(-each // resident), -(-steps // splits)
                work = own * beside((each * step, rounds * costs.step_clocks), costs.exposed_share)
                work *= 1 + 1 / (depth - 1) ** 3
                clocks = beside((work + rounds * costs.tile_clocks, memory), costs.exposed_share)
                clocks += caps.costs[KernelCosts].launch_clocks
                clocks += finishing_clocks(caps, problem, splits) * (splits > 1)
                config = Pipelined(plan, depth, 1, splits, resident)
                label = f"{NAME} {i.family} {width}x{height}, {resident} resident, {splits} splits"
                kind = kind_of(NAME, i.family, splits=splits > 1)
                yield Candidate(label, kind, clocks, partial(_build, problem, weights, config))
