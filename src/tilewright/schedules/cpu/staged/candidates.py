"""The staged schedule's candidates: each way round, with each instruction, and by Winograd."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter

from tilewright.builder.block_multiply import packed_instruction
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Var
from tilewright.ir.types import F32, U8
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan, usable_instructions
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly, Candidate, Packing
from tilewright.schedules.cpu.staged.config import Config
from tilewright.schedules.cpu.staged.cost import Model
from tilewright.schedules.cpu.staged.direct import Direct, DirectFromStrips
from tilewright.schedules.cpu.staged.direct_search import direct_configs
from tilewright.schedules.cpu.staged.form import (
    Arrangement,
    Form,
    along_strips,
    arrangement,
    form_of,
    oriented,
)
from tilewright.schedules.cpu.staged.kernel import Blocking, add_kernels
from tilewright.schedules.cpu.staged.unpacking import Unpacking
from tilewright.schedules.cpu.winograd.candidates import (
    FEWEST_CHANNELS,
    fails_most_tiles,
    suitable_windows,
    winograd_configs,
)
from tilewright.schedules.cpu.winograd.kernel import (
    MOST_TAPS,
    TILES,
    Winograd,
    with_flat_tiles,
    with_short_windows,
)
from tilewright.schedules.rewrites import padded_taps
from tilewright.schedules.rewrites.narrow_weights import NarrowWeights
from tilewright.schedules.rewrites.packed_weights import PackedWeights, packed_weights
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.tile import Tile

_KEPT = 6  # of each form
_LEAST_SLOWDOWN = 1.1  # of a direct kernel, beside the peak rate
_WINOGRAD_GAIN = 4  # the most that its fewer products can save


def _build(
    problem: Contraction,
    weights: PackedWeights | NarrowWeights | None,
    arranged: Arrangement,
    config: Config,
    assembly: Assembly,
) -> None:
    sharing, columns = config.sharing, oriented(problem, arranged.swapped).b
    if isinstance(weights, NarrowWeights):
        weights = weights.packed(assembly)
    elif weights:
        problem = weights.in_problem(assembly, problem, fills=True)
    total = padded_taps.total_of(assembly, columns, problem.sum_type) if config.skips else None
    plan = MultiplyPlan(
        config.instruction, Tile(m=config.rows, n=config.width, k=config.unroll), Tile()
    )
    blocking, tile = Blocking(plan, Tile(config.block), *sharing[1:]), Tile(config.tile)

    def restated(part: Contraction) -> Form:
        form = form_of(part, arranged)
        if config.windows:
            form = with_short_windows(form, config.windows, MOST_TAPS[config.channels])
        return with_flat_tiles(form, tile) if TILES in config.block else form

    form = restated(problem)
    with split_k(assembly, problem, blocking.split(form.problem).count) as part:
        grain = config.rows if config.instruction.m > 1 else 1
        form = form if part is problem else restated(part)
        form, blocking = blocking.balanced(assembly.caps, form, grain)
        if config.windows:
            add_kernels(assembly, Winograd(form, blocking, tile, config.channels))
        elif isinstance(weights, NarrowWeights):
            add_kernels(assembly, Unpacking(form, replace(blocking, fetches=False), tile, weights))
        else:
            method = DirectFromStrips if weights else Direct
            add_kernels(assembly, method(form, blocking, tile, config.skips, total))


def _best(
    assembly: Assembly,
    problem: Contraction,
    arranged: Arrangement,
    configs: Iterator[Config],
    weights: PackedWeights | NarrowWeights | None = None,
) -> Iterator[Candidate]:
    kinds: dict[tuple[int, ...], list[Config]] = {}
    for config in configs:
        kinds.setdefault((config.width, *config.tile.values()), []).append(config)
    clocks = attrgetter("clocks")
    leading = (config for kind in kinds.values() for config in heapq.nsmallest(2, kind, key=clocks))
    kept = heapq.nsmallest(_KEPT, leading, key=clocks)
    for config in itertools.chain(*kinds.values()) if assembly.sought else ():
        if config.label(arranged.swapped) in assembly.sought and config not in kept:
            kept.append(config)
    for config in kept:
        label, kind = config.label(arranged.swapped), config.kind(arranged.swapped)
        shared = weights if config.sharing.packs else None
        is_own = config.sharing.packs and not arranged.swapped
        packing = Packing.SHARED if shared else Packing.OWN if is_own else Packing.NONE
        build = partial(_build, problem, shared, arranged, config)
        yield Candidate(label, kind, config.clocks, build, packing=packing)


def _direct_candidates(
    assembly: Assembly, problem: Contraction, swapped: bool, fma: MultiplyInstruction | None
) -> Iterator[Candidate]:
    a, b = (problem.b, problem.a) if swapped else (problem.a, problem.b)
    largest = None if swapped else problem.largest_b
    packed = packed_instruction(assembly.caps, a.type, b.type, problem.sum_type, largest)
    weights = None if swapped else packed_weights(assembly, problem)
    for instruction in filter(None, (packed, fma)):
        arranged = arrangement(problem, swapped, not assembly.is_constant(b), instruction.k)
        shared = weights if weights and weights.suits(instruction) else None
        trial, seen = assembly.fork(), problem
        if shared:
            seen = shared.in_problem(trial, problem, fills=False)
            arranged = along_strips(seen, instruction.k)
        model = Model(trial, form_of(seen, arranged), instruction, is_packed=bool(shared))
        yield from _best(assembly, problem, arranged, direct_configs(model), shared)


def _winograd_candidates(
    assembly: Assembly, problem: Contraction, fma: MultiplyInstruction
) -> Iterator[Candidate]:
    for channels, least_inner in (("k", 2), ("m", 1)):
        arranged = arrangement(problem, False, not assembly.is_constant(problem.b), least_inner)
        form = form_of(problem, arranged)
        if windows := suitable_windows(form, channels):
            short = with_short_windows(form, windows, MOST_TAPS[channels])
            if channels == "k" and fails_most_tiles(windows, form, short) and not assembly.sought:
                return
            model = Model(assembly, short, fma)
            yield from _best(
                assembly, problem, arranged, winograd_configs(model, windows, channels)
            )
            return


def narrow_candidates(
    assembly: Assembly, problem: Contraction, weights: NarrowWeights
) -> Iterator[Candidate]:
    caps, b, type_ = assembly.caps, problem.b, problem.product_type
    # The model takes the panels for packed bytes, which each group widens.
    seen = replace(problem, b=b.stored_as(b.name, b.pointer, b.indexing.layout.with_type(U8)))
    assert isinstance(b.pointer, Var)
    fixed = replace(assembly, constants=assembly.constants | {b.pointer})
    packed = packed_instruction(caps, type_, type_, F32)
    for instruction in filter(None, (packed, *usable_instructions(caps, type_, F32))):
        arranged = along_strips(seen, instruction.k)
        model = Model(fixed, form_of(seen, arranged), instruction, is_packed=True)
        configs = (
            x
            for x in direct_configs(model)
            if x.sharing.packs
            and (x.block["k"] % weights.word_terms == 0 or x.block["k"] >= model.k["k"])
        )
        for candidate in _best(assembly, problem, arranged, configs, weights):
            yield candidate.with_feature("unpacking")


SEARCH_ORDER = 1


def candidates(assembly: Assembly, problem: Contraction, to_beat: float) -> list[Candidate]:
    """Searching takes time, so what has no chance against `to_beat` is left out."""
    caps, found = assembly.caps, list[Candidate]()
    (fma,) = usable_instructions(caps, problem.product_type, problem.sum_type)
    rows, columns, terms = (typical(dims.elements) for dims in (problem.m, problem.n, problem.k))
    products = typical(problem.batch.elements) * rows * columns * terms
    least = products * fma.clocks / caps.lanes / caps.rates.processors
    direct = fma if _LEAST_SLOWDOWN * least < to_beat or assembly.sought else None
    if columns > 1:
        found += _direct_candidates(assembly, problem, False, direct)
    # Weights that are packed once are better columns than rows, if they fill a vector.
    if min(rows, columns) > 1 and not (assembly.is_constant(problem.b) and columns >= caps.lanes):
        found += _direct_candidates(assembly, problem, True, direct)
    has_chance = assembly.sought or all(least < _WINOGRAD_GAIN * each.clocks for each in found)
    may_transform = problem.sum_type is F32 and not problem.is_literal
    if may_transform and columns >= FEWEST_CHANNELS and has_chance:
        found += _winograd_candidates(assembly, problem, fma)
    return found
