"""The blocks that the staged sliding kernel could take, and what each would cost."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.builder.block_staging import (
    overlapping,
    spans,
)
from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities
from tilewright.schedules.assembly import extents_in
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.staged.cost import Copying, Extents, even_extents, pieces, volume
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.cpu.staged_sliding.kernel import all_sizes, stages_c
from tilewright.schedules.generic.sliding.kernel import Sliding
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM


class StagedSlidingCosts(NamedTuple):
    """What staging adds to the sliding schedule's work."""

    slowdown: float
    group_clocks: float
    partial_bytes: float  # moved for each further partial sum of a result
    overflow_bytes_per_clock: float  # for a block that the nearest cache cannot hold
    exposed_traffic: float


class Cut(NamedTuple):
    clocks: float
    block: Extents
    splits: int


def best_cuts(
    caps: Capabilities,
    form: Form,
    config: Sliding,
    stages_b: bool,
    all_clocks: float,
    sought: list[str],
) -> list[Cut]:
    """Cuts the dimension that costs least to cut, again and again. `all_clocks` is the work.

    Gives the best cut, and those that have the `sought` blocks.
    """
    problem, lane_dim, cores = form.problem, config.lane_dim or "", caps.rates.processors
    sizes = {dim: typical(size) for dim, size in all_sizes(form).items()}
    grain = {dim: config.tile.extent(dim) for dim in sizes} | {lane_dim: caps.lanes}
    options = {dim: even_extents(size, grain[dim], 2 * size) for dim, size in sizes.items()}
    costs = caps.costs[StagedSlidingCosts]
    terms = {dim: sizes[dim] for dim in problem.k}
    views = (problem.a, problem.b)[: 1 + stages_b]
    rate = traffic.activation_rate(caps, problem)
    copies = [
        Copying(caps, v, {d: n for d, n in sizes.items() if d in v.sizes}, rate) for v in views
    ]
    outputs = {dim: size for dim, size in sizes.items() if dim not in terms}
    writing = Copying(caps, problem.c, outputs, rate) if stages_c(problem, lane_dim) else None
    each_product = all_clocks * costs.slowdown / pieces(sizes, grain)
    results = volume(sizes) // volume(terms)

    def staging(block: Extents) -> tuple[float, int]:
        clocks, elements = 0.0, 0
        for copy, windows in zip(copies, (form.windows, ()), strict=False):
            shared = overlapping(windows, block)
            staged = spans({dim: block[dim] for dim in copy.steps}, shared)
            clocks += copy.staging(staged, lane_dim if lane_dim in staged else "", shared)
            elements += volume(staged)
        if writing:
            sums = {dim: block[dim] for dim in writing.steps}
            clocks, elements = clocks + writing.staging(sums, lane_dim, ()), elements + volume(sums)
        return clocks + costs.group_clocks, elements * problem.sum_type.bytes

    def adding(block: Extents) -> float:
        moved_bytes = (pieces(terms, block) - 1) * results * costs.partial_bytes
        return moved_bytes / cores / traffic.fresh_rate(caps)

    def waste(block: Extents) -> float:
        return pieces(sizes, block) * staging(block)[0] / cores + adding(block)

    def is_short(block: Extents) -> bool:
        return math.prod(block[dim] for dim in terms) <= LONGEST_SUM

    def if_it_fits(block: Extents) -> list[Cut]:
        clocks, size_bytes = staging(block)
        room_bytes = min(caps.rates.far_cache_bytes, caps.staging_bytes // 4) // 2
        if size_bytes > room_bytes or not is_short(block):
            return []
        group = clocks + pieces(block, grain) * each_product
        group += (
            (size_bytes > caps.rates.near_cache_bytes) * size_bytes / costs.overflow_bytes_per_clock
        )
        waves, splits = -(-pieces(sizes, block) // cores), pieces(terms, block)
        clocks = waves * group + adding(block) + (splits > 1) * traffic.launch_clocks(caps)
        return [Cut(clocks, block, splits)]

    block, cuts = {dim: extents[0] for dim, extents in options.items()}, list[Cut]()
    while pieces(sizes, block) <= 4 * cores or len(cuts) < 3:
        cuts += if_it_fits(block)
        smaller = [
            block | {dim: extent}
            for dim in (sizes if is_short(block) else terms)
            for extent in [n for n in options[dim] if 1.6 * n <= block[dim]][:1]
        ]
        if not smaller:
            break
        block = min(smaller, key=waste)
    kept = sorted(cuts, key=lambda cut: cut.clocks)[:1]
    for block in (extents_in(text, sizes) for text in sought):
        if all(n in options[dim] for dim, n in block.items()):
            kept += [cut for cut in if_it_fits(block) if cut not in kept]
    return kept
