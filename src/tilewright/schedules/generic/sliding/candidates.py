"""The sliding schedule's candidates: by each dimension for the lanes, packed or not, and staged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir import values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr
from tilewright.ir.types import F32, S32
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.footprint import Footprint
from tilewright.schedules.analysis.order import distance, in_memory_order, significant
from tilewright.schedules.assembly import (
    Assembly,
    Candidate,
    Packing,
    kind_of,
)
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.staged.form import Form, with_windows
from tilewright.schedules.cpu.staged_sliding import kernel as staged_sliding
from tilewright.schedules.cpu.staged_sliding.candidates import Cut, StagedSlidingCosts, best_cuts
from tilewright.schedules.generic.sliding.cpu_cost import (
    LONGEST_FLOAT_STEP,
    CpuSearch,
    CpuSlidingCosts,
)
from tilewright.schedules.generic.sliding.gpu_cost import ISSUES_PER_CLOCK, GpuSearch
from tilewright.schedules.generic.sliding.kernel import NAME, Sliding, factor_type, tile_program
from tilewright.schedules.generic.sliding.search import step_lengths
from tilewright.schedules.rewrites.repack import Repack, in_order, into_panels, repack_clocks
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.flat import flattened
from tilewright.tensor.tile import Tile
from tilewright.tiles.nest import tile_counts

_SMALL_BYTES = 2**21
_KEPT = 12
_DENSE_SIDE = 16
_LEAST_SLOWDOWN = 1.2  # beside the peak rate
_EXACT_IN_FLOAT32 = 2**24
_WORTH_CONVERTING = 8  # terms in a step
_STAGED_KEPT = 2
_PACKINGS = {False: Packing.NONE, True: Packing.OWN}
_WORTH_TRANSPOSING = 16  # terms


def _packed_b(assembly: Assembly, problem: Contraction, lane_dim: str | None) -> Repack:
    """Ready to multiply, and in the order of the results, as neighbouring lanes will want it."""
    if lane_dim is not None and lane_dim in problem.b.sizes:
        lanes, type_ = assembly.caps.lanes, factor_type(problem)
        return into_panels(assembly, problem.b, lane_dim, lanes, problem.k, type_)
    results = in_memory_order(problem.c, problem.batch | problem.n)
    order = problem.b.sizes.without(results) | problem.b.sizes.only(results)
    if lane_dim is not None:  # all lanes take the same weight, and a core one group's at a time
        order = order.only(problem.batch) | order.without(problem.batch)
    return in_order(assembly, problem.b, order, factor_type(problem))


def _build(problem: Contraction, packs: bool, config: Sliding, assembly: Assembly) -> None:
    if packs:
        packed = _packed_b(assembly, problem, config.lane_dim)
        packed.add_to(assembly)
        problem = replace(problem, b=packed.view)
    spread = config.spread.only(problem.k)
    with split_k(assembly, problem, spread.elements, always=bool(spread)) as part:
        assembly.add(tile_program(assembly.caps, part, config))


def _build_staged(form: Form, packs: bool, config: Sliding, cut: Cut, assembly: Assembly) -> None:
    problem = form.problem
    if packs:
        packed = _packed_b(assembly, problem, config.lane_dim)
        packed.add_to(assembly)
        problem = replace(problem, b=packed.view)
    with split_k(assembly, problem, tile_counts(problem.k, cut.block).elements) as part:
        assembly.add(
            staged_sliding.tile_program(
                assembly.caps, replace(form, problem=part), config, Tile(cut.block), not packs
            )
        )


def _staged_candidates(
    assembly: Assembly, problem: Contraction, small: bool
) -> Iterator[Candidate]:
    """Staging can put any dimension in the lanes; a long sum pays for transposing its results."""
    caps, results = assembly.caps, problem.batch | problem.m | problem.n
    lane_dims = _lane_dims(assembly, problem)
    if significant(results) and typical(problem.k.elements) >= _WORTH_TRANSPOSING:
        lane_dims.append(max(list(significant(results))[::-1], key=lambda d: typical(results[d])))
        lane_dims += list(significant(problem.m))[-1:] + list(significant(problem.batch))[:1]
    form = with_windows(replace(problem, a=flattened(problem.a, may_overrun=True)))
    far = traffic.activation_clocks(caps, problem) * caps.costs[StagedSlidingCosts].exposed_traffic
    for lane_dim in dict.fromkeys(lane_dims):
        is_own = lane_dim in problem.m or distance(problem.c, lane_dim or "") == 1
        packs = small and is_own and assembly.is_constant(problem.b)
        seen = (
            replace(problem, b=_packed_b(assembly.fork(), problem, lane_dim).view)
            if packs
            else problem
        )
        search = CpuSearch(assembly, seen, lane_dim, staged=True)
        sought = assembly.seeks(f" by {lane_dim}, staged ")
        blocks = [label.partition(", staged ")[2].partition(",")[0] for label in sought]
        for extents in dict.fromkeys(search.cheapest(_STAGED_KEPT) + search.named(sought)):
            config, work = search.config(extents), search.cost(extents) * caps.rates.processors
            for cut in best_cuts(caps, form, config, not packs, work, blocks):
                clocks = cut.clocks * _crowding(caps, problem) + far
                label = f"{NAME} {significant(config.tile)} by {lane_dim}, staged "
                label += f"{significant(Tile(cut.block))}{', packed' * packs}"
                kind = kind_of(NAME, "staged", packed=packs, splits=cut.splits > 1)
                build = partial(_build_staged, form, packs, config, cut)
                yield Candidate(label, kind, clocks, build, packing=_PACKINGS[packs])


def _crowding(caps: Capabilities, problem: Contraction) -> float:
    """Tiles are one vector wide, so a dense product reads its operands again and again."""
    rows, columns, terms = (typical(dims.elements) for dims in (problem.m, problem.n, problem.k))
    is_dense = min(rows, columns, terms // 4) >= _DENSE_SIDE
    return caps.costs[CpuSlidingCosts].dense_slowdown if is_dense else 1


def _lane_dims(assembly: Assembly, problem: Contraction) -> list[str | None]:
    if not assembly.caps.stages_in_cache:
        return [None]
    results = significant(problem.batch | problem.m | problem.n)
    return [dim for dim in results if 1 in (distance(problem.c, dim), distance(problem.a, dim))]


def _in_floats(problem: Contraction) -> Contraction:
    """A CPU multiplies floats faster than integers, and a short sum of small ones is as exact.
    A longer sum is of integers, to which each step adds a short one."""
    if not (problem.sum_type is S32 and isinstance(terms := problem.k.elements, int)):
        return problem
    a, b = (max(map(abs, view.type.limits)) for view in (problem.a, problem.b))
    if a * b * terms > _EXACT_IN_FLOAT32:
        step = math.prod(max(step_lengths(int(size))) for size in problem.k.values())
        pays = step >= _WORTH_CONVERTING and a * b * LONGEST_FLOAT_STEP <= _EXACT_IN_FLOAT32
        return replace(problem, product_type=F32) if pays else problem

    def epilogue(total: Expr, *operands: Expr) -> Expr:
        return problem.epilogue(values.cast(total, S32), *operands)

    return replace(problem, product_type=F32, sum_type=F32, epilogue=epilogue)


SEARCH_ORDER = 2


def candidates(assembly: Assembly, problem: Contraction, to_beat: float) -> Iterator[Candidate]:
    caps = assembly.caps
    products = typical((problem.batch | problem.m | problem.n | problem.k).elements)
    on_gpu = not caps.stages_in_cache
    problem = problem if on_gpu else _in_floats(problem)
    rate = caps.rates.processors * caps.lanes * (ISSUES_PER_CLOCK if on_gpu else 2)
    least = products / rate * _LEAST_SLOWDOWN * (1 if on_gpu else _crowding(caps, problem))
    sought = assembly.seeks(NAME)
    if least > to_beat and not sought:
        return
    if not all(Footprint(view).is_even for view in (problem.a, problem.b, problem.c)):
        return
    small = problem.b.touched_bytes < min(_SMALL_BYTES, problem.c.touched_bytes)
    packings = (False, True)[: 1 + small]
    if not on_gpu and assembly.is_constant(problem.b) and len(significant(problem.k)) > 1:
        packings = packings[-1:]
    for lane_dim, packs in itertools.product(_lane_dims(assembly, problem), packings):
        seen = (
            replace(problem, b=_packed_b(assembly.fork(), problem, lane_dim).view)
            if packs
            else problem
        )
        search = (GpuSearch if on_gpu else CpuSearch)(assembly, seen, lane_dim)
        for extents in dict.fromkeys(search.cheapest(_KEPT) + search.named(sought)):
            config, clocks = search.config(extents), search.cost(extents)
            if not on_gpu:
                far = traffic.activation_clocks(caps, problem) + traffic.weight_clocks(
                    caps, problem
                )
                clocks = traffic.beside(caps, clocks, far) * _crowding(caps, problem)
                clocks += (packs and not assembly.is_constant(problem.b)) * traffic.launch_clocks(
                    caps
                )
            clocks += packs * repack_clocks(assembly, problem.b)
            label = f"{NAME} {significant(config.tile)}{', packed' * packs}"
            label += "".join(f", spread {dim}" for dim in config.spread.only(problem.k))
            kind = kind_of(NAME, packed=packs, spread=config.spread.only(problem.k))
            build = partial(_build, problem, packs, config)
            yield Candidate(label, kind, clocks, build, packing=_PACKINGS[packs])
    if not on_gpu:
        yield from _staged_candidates(assembly, problem, small)
