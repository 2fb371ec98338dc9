"""The staged schedule's candidates: each way round, with each instruction, and by Winograd."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from tilewright.ir.estimate import typical
from tilewright.ir.types import F32, Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan, usable_instructions
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cpu.staged.config import Config
from tilewright.schedules.cpu.staged.cost import Model
from tilewright.schedules.cpu.staged.direct import Direct
from tilewright.schedules.cpu.staged.direct_search import direct_configs
from tilewright.schedules.cpu.staged.form import Arrangement, arrangement, form_of, oriented
from tilewright.schedules.cpu.staged.kernel import Blocking, add_kernels
from tilewright.schedules.cpu.winograd.candidates import (
    FEWEST_CHANNELS,
    suitable_windows,
    winograd_configs,
)
from tilewright.schedules.cpu.winograd.kernel import MOST_TAPS, Winograd, with_short_windows
from tilewright.schedules.rewrites import padded_taps
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.tile import Tile

_KEPT = 6  # of each form
_LEAST_SLOWDOWN = 1.1  # of a direct kernel, beside the peak rate
_WINOGRAD_GAIN = 4  # the most that its fewer products can save


def _build(problem: Contraction, arranged: Arrangement, config: Config, assembly: Assembly) -> None:
    with split_k(assembly, problem, config.sharing.splits) as part:
        _add_kernels(assembly, part, arranged, config)


def _add_kernels(
    assembly: Assembly, problem: Contraction, arranged: Arrangement, config: Config
) -> None:
    sharing = config.sharing
    plan = MultiplyPlan(
        config.instruction, Tile(m=config.rows, n=config.width, k=config.unroll), Tile()
    )
    blocking, form = Blocking(plan, Tile(config.block), *sharing[1:]), form_of(problem, arranged)
    if config.windows:
        form = with_short_windows(form, config.windows, MOST_TAPS[config.channels])
        add_kernels(assembly, Winograd(form, blocking, Tile(config.tile), config.channels))
    else:
        weights = oriented(problem, arranged.swapped).b
        total = padded_taps.total_of(assembly, weights, problem.sum_type) if config.skips else None
        add_kernels(assembly, Direct(form, blocking, Tile(config.tile), config.skips, total))


def _takes(instruction_type: Type, stored: Type) -> bool:
    if not (instruction_type.is_integer and stored.is_integer):
        return instruction_type is stored
    (low, high), (least, most) = stored.limits, instruction_type.limits
    return least <= low and high <= most


def packed_instruction(
    caps: Capabilities, a: Type, b: Type, total: Type
) -> MultiplyInstruction | None:
    fitting = (
        i
        for i in caps.packed_multiplies
        if i.sum_type is total and _takes(i.a_type, a) and _takes(i.b_type, b)
    )
    return max(fitting, key=lambda i: i.m * i.k / i.clocks, default=None)


def _best(
    assembly: Assembly, problem: Contraction, arranged: Arrangement, configs: Iterator[Config]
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
        build = partial(_build, problem, arranged, config)
        yield Candidate(
            config.label(arranged.swapped), config.kind(arranged.swapped), config.clocks, build
        )


def _direct_candidates(
    assembly: Assembly, problem: Contraction, swapped: bool, fma: MultiplyInstruction | None
) -> Iterator[Candidate]:
    a, b = (problem.b, problem.a) if swapped else (problem.a, problem.b)
    packed = packed_instruction(assembly.caps, a.type, b.type, problem.sum_type)
    for instruction in filter(None, (packed, fma)):
        arranged = arrangement(problem, swapped, not assembly.is_constant(b), instruction.k)
        model = Model(assembly, form_of(problem, arranged), instruction)
        yield from _best(assembly, problem, arranged, direct_configs(model))


def _winograd_candidates(
    assembly: Assembly, problem: Contraction, fma: MultiplyInstruction
) -> Iterator[Candidate]:
    for channels, least_inner in (("k", 2), ("m", 1)):
        arranged = arrangement(problem, False, not assembly.is_constant(problem.b), least_inner)
        form = form_of(problem, arranged)
        if windows := suitable_windows(form, channels):
            model = Model(assembly, with_short_windows(form, windows, MOST_TAPS[channels]), fma)
            yield from _best(
                assembly, problem, arranged, winograd_configs(model, windows, channels)
            )
            return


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
    is_wide = columns >= FEWEST_CHANNELS and isinstance(problem.k.elements, int)
    if problem.sum_type is F32 and is_wide and has_chance:
        found += _winograd_candidates(assembly, problem, fma)
    return found
