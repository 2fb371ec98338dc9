"""How deep a tiling's pipelines can be, and how long it would take."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from tilewright.plan.capabilities import Capabilities
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.generic.fused.counting import Counts, tile_count
from tilewright.schedules.generic.fused.kernel import Tiling
from tilewright.tensor.tile import Tile
from tilewright.tiles import ir

_OUTPUT_BUFFER_BYTES = 8192
_MBARRIER_BYTES = 2048  # with what alignment loses
_MOST_STAGES, _MOST_SYNCHRONOUS_STAGES = 6, 3
_OUTER_STAGES = 2
_SCHEDULERS = 4
_MOST_UNROLLED = 2048  # of a GPU lane's own multiply-adds; more can take minutes to compile
_UNFIT = 100  # times slower, so that a tiling which cannot be staged is tried last


class FusedCosts(NamedTuple):
    """Of a tile program that was written with no tiling."""

    step_clocks: float
    tile_clocks: float
    exposed_fetching: float  # the share that the multiplies do not hide
    exposed_reading: float
    staging_bytes_per_clock: float
    chained_element_clocks: float  # for an element that goes from one product to the next
    chained_row_clocks: float  # for each row there, to reduce it and to rescale its results
    term_clocks: float  # the least for each term of a step, which waits for the one before


def estimated(
    counts: Counts,
    extents: Tile,
    plans: tuple[MultiplyPlan, ...],
    caps: Capabilities,
    cut: tuple[str, ...],
) -> tuple[Tiling, float]:
    """The tiling and its clocks. Each loop's work is counted by its own steps; None is the tile."""
    costs, first, draft, products = caps.costs[FusedCosts], plans[0], counts.draft, counts.products
    fed, work, reads = (Counter[ir.Loop | None]() for _ in range(3))
    steps: dict[ir.Loop | None, float] = {None: 1}
    computed_bytes, seen, outer = 0, set(), set()
    for product, plan in zip(products, plans, strict=True):
        i, (m, n, k) = plan.instruction, (extents.extent(product.roles[role]) for role in "mnk")
        loops = counts.stepping(product.loops, extents)
        outer.update(loops[:-1])
        for depth, each in enumerate(loops, 1):
            steps[each] = math.prod(counts.steps(x, extents) for x in loops[:depth])
        for view, side in product.sources.items():
            moving = next((x for x in reversed(loops) if x.nest.sizes.only(view.sizes)), None)
            size = max(view.type.bytes, i.a_type.bytes)
            fed[moving] += (m if side == "m" else n) * k * size * ((view, moving) not in seen)
            seen.add((view, moving))
        staged = [
            side
            for side in product.computed
            if side == "n" or not product.is_chained or not i.spelling
        ]
        own_bytes = sum((m if side == "m" else n) * k * i.a_type.bytes for side in staged)
        computed_bytes, inner = computed_bytes + own_bytes, loops[-1] if loops else None
        clocks = max(m * n * k / (i.m * i.n * i.k) * i.clocks, costs.term_clocks * k)
        between = k * costs.chained_element_clocks + costs.chained_row_clocks
        work[inner] += round(clocks + product.is_chained * m * between)
        if caps.stages_in_cache:
            read_bytes = k * (m + n / i.n) * caps.register_bytes
        else:
            # An operand in registers is read once by each warpgroup, and one in staging at each
            # use.
            rows, columns = (i.m, i.n) if i.asynchronous else map(int, plan.warpgroup_tile.values())
            read_bytes = m * n / (rows * columns) * (rows + columns) * k * i.a_type.bytes
        reads[inner] += round(read_bytes + 2 * own_bytes)

    for view, around in counts.fetched_loads:
        moving = next(
            (x for x in counts.stepping(around, extents)[::-1] if x.nest.sizes.only(view.sizes)),
            None,
        )
        fed[moving] += int(extents.only(view.sizes).elements) * view.type.bytes
    stores = len(ir.find(draft.body, ir.Store))
    output_bytes = int(first.warpgroups.elements) * _OUTPUT_BUFFER_BYTES * stores
    room = caps.staging_bytes - _MBARRIER_BYTES - computed_bytes - output_bytes - fed[None]
    room -= sum(fed[loop] * (loop.depth or _OUTER_STAGES) for loop in outer)
    innermost = [loop for loop in fed if loop and loop not in outer]
    stage_bytes = sum(fed[loop] for loop in innermost)
    # With the next tile's operands there already, warpgroups need not wait for each other.
    is_roomy = first.instruction.asynchronous and 0 < fed[None] <= room - 2 * stage_bytes
    tile_stages, room = 1 + is_roomy, room - is_roomy * fed[None]
    fitting = room // max(1, stage_bytes) if caps.async_copy_bytes else _MOST_STAGES
    most = _MOST_STAGES if first.instruction.asynchronous else _MOST_SYNCHRONOUS_STAGES
    most = min(most, _MOST_SYNCHRONOUS_STAGES) if fed[None] else most
    stages = max((loop.depth for loop in innermost), default=0) or max(2, min(fitting, most))
    room -= stages * stage_bytes
    buffers = 1 + (first.instruction.asynchronous and room >= output_bytes)

    clocks = costs.tile_clocks + int(plans[-1].tile.only("mn").elements) / caps.lanes
    for loop, count in steps.items():
        read_bytes_per_clock = costs.staging_bytes_per_clock * (
            caps.register_bytes if caps.stages_in_cache else 1
        )
        fetching, reading = (
            fed[loop] / caps.rates.cache_bytes_per_clock,
            reads[loop] / read_bytes_per_clock,
        )
        step = max(work[loop], reading, fetching) + costs.step_clocks * bool(loop)
        step += costs.exposed_fetching * fetching + costs.exposed_reading * reading
        if not caps.stages_in_cache:  # with few stages or few subgroups, nothing hides a wait
            slack = stages - 1 + 2 * any(product.is_chained for product in products)
            step *= (1 + 1 / slack**3) * (1 + 1 / first.subgroups)
        clocks += count * step
    side_by_side = 1
    if (
        caps.async_copy_bytes and len(plans) > 1
    ):  # a group of few subgroups uses part of a processor
        side_by_side = max(1, _SCHEDULERS // first.subgroups)
        clocks *= side_by_side
        side_by_side = max(1, min(side_by_side, caps.staging_bytes // (caps.staging_bytes - room)))
    clocks *= -(-tile_count(draft.tiles.sizes, extents) // (caps.rates.processors * side_by_side))
    if not caps.stages_in_cache:
        plain = sum(int(x.tile.elements) for x in plans if not x.instruction.spelling)
        clocks *= max(1, plain / (first.subgroups * caps.lanes * _MOST_UNROLLED))
    clocks *= _UNFIT * -room if caps.async_copy_bytes and room < 0 else 1
    tiling = Tiling(
        extents,
        first.subgroups,
        plans,
        stages=stages,
        tile_stages=tile_stages,
        output_buffers=buffers,
        cut=cut,
    )
    return tiling, clocks
