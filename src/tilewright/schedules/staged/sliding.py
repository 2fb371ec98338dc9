"""The sliding contraction over staged blocks, where its loads need no masks and no conversions.

A group takes a block of results and of the sum. If the sum has several blocks, each gives a
partial sum.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Index
from tilewright.ir.kernel import Kernel
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction, unchanged
from tilewright.schedules import traffic
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.matrices import SPLIT, tile_origin
from tilewright.schedules.order import distance
from tilewright.schedules.sliding import NAME, Sliding, factor_type, sum_tile
from tilewright.schedules.split import LONGEST_SUM
from tilewright.schedules.staged.costs import Copying, Extents, even_extents, pieces, volume
from tilewright.schedules.staged.form import Form
from tilewright.schedules.staged.kernel import block_origin, write_out
from tilewright.schedules.staged.scratch import (
    LINE_BYTES,
    layout_like,
    overlapping,
    spans,
    stage_block,
)
from tilewright.tensor.flat import flattened, moved
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

_GROUP_CLOCKS = 150
_FARTHEST_STORED = 2  # elements between lanes


class Cut(NamedTuple):
    clocks: float
    block: Extents
    splits: int


def best_cut(
    caps: Capabilities, form: Form, config: Sliding, stages_b: bool, all_clocks: float
) -> Cut | None:
    """Cuts the dimension that costs least to cut, again and again. `all_clocks` is the work."""
    problem, lane_dim, cores = form.problem, config.lane_dim or "", caps.rates.processors
    sizes = {dim: typical(size) for dim, size in _sizes(form).items()}
    grain = {dim: config.tile.extent(dim) for dim in sizes} | {lane_dim: caps.lanes}
    options = {dim: even_extents(size, grain[dim], 2 * size) for dim, size in sizes.items()}
    terms = {dim: sizes[dim] for dim in problem.k}
    views = (problem.a, problem.b)[: 1 + stages_b]
    rate = traffic.activation_rate(caps, problem)
    copies = [
        Copying(caps, v, {d: n for d, n in sizes.items() if d in v.sizes}, rate) for v in views
    ]
    outputs = {dim: size for dim, size in sizes.items() if dim not in terms}
    writing = Copying(caps, problem.c, outputs, rate) if stages_c(problem, lane_dim) else None
    each_product = all_clocks / pieces(sizes, grain)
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
        return clocks + _GROUP_CLOCKS, elements * problem.sum_type.bytes

    def adding(block: Extents) -> float:
        return (pieces(terms, block) - 1) * results * 6 / cores / traffic.fresh_rate(caps)

    def waste(block: Extents) -> float:
        return pieces(sizes, block) * staging(block)[0] / cores + adding(block)

    block, cuts = {dim: extents[0] for dim, extents in options.items()}, list[Cut]()
    while pieces(sizes, block) <= 4 * cores or len(cuts) < 3:
        clocks, size_bytes = staging(block)
        is_short = math.prod(block[dim] for dim in terms) <= LONGEST_SUM
        if is_short and size_bytes <= min(caps.rates.far_cache_bytes, caps.staging_bytes // 4) // 2:
            spills = size_bytes > caps.rates.near_cache_bytes
            group = clocks + pieces(block, grain) * each_product + spills * size_bytes / 10
            waves, splits = -(-pieces(sizes, block) // cores), pieces(terms, block)
            clocks = waves * group + adding(block) + (splits > 1) * traffic.launch_clocks(caps)
            cuts.append(Cut(clocks, block, splits))
        smaller = [
            block | {dim: extent}
            for dim in (sizes if is_short else terms)
            for extent in [n for n in options[dim] if 1.6 * n <= block[dim]][:1]
        ]
        if not smaller:
            break
        block = min(smaller, key=waste)
    return min(cuts, key=lambda cut: cut.clocks, default=None)


def stages_c(problem: Contraction, lane_dim: str) -> bool:
    """Lanes whose results lie far apart leave them in a block, which is then transposed."""
    return distance(problem.c, lane_dim) > _FARTHEST_STORED


def _sizes(form: Form) -> Tile:
    problem = form.problem
    return problem.batch | problem.m | problem.n | problem.k


def build_kernel(
    assembly: Assembly, form: Form, config: Sliding, block: Tile, stages_b: bool
) -> Kernel:
    problem, lane_dim, sizes = form.problem, config.lane_dim or "", _sizes(form)
    far = problem.a if stages_b else problem.c
    order = sorted(sizes, key=lambda dim: -(distance(far, dim) or distance(problem.a, dim)))
    counts = Tile((dim, arith.ceil_div(sizes[dim], block[dim])) for dim in order)
    k = Builder(NAME, assembly.caps, counts.elements, known=assembly.known)
    k.note(f"each lane has {config.tile}, in staged blocks of {block}")
    origin = block_origin(k, counts, k.group, block)
    views = [problem.a, problem.b]
    for side, windows in enumerate((overlapping(form.windows, block), [])[: 1 + stages_b]):
        source = flattened(views[side])
        staged = stage_block(k, source, block, origin, windows, factor_type(problem), lane_dim)
        back = Coord((dim, -origin[dim]) for dim in staged.sizes)
        views[side] = replace(staged, origin=back)
    whole, problem = problem, replace(problem, a=views[0], b=views[1])
    results = block.without(problem.k)
    if stages_c(problem, lane_dim):
        like = moved(problem.c, results, {})
        layout = layout_like(like, problem.sum_type, lane_dim, k.caps.lanes)
        sums = View.of("sums", k.staging("sums", layout.size_bytes(LINE_BYTES), LINE_BYTES), layout)
        back = Coord((dim, -origin[dim]) for dim in sums.sizes)
        problem = replace(problem, c=replace(sums, origin=back), operands=(), epilogue=unchanged)

    split: Index = 0
    for dim in problem.k:
        split = split * counts[dim] + origin[dim] // block[dim]
    tile = config.tile | {lane_dim: k.caps.lanes}
    live = (values.minimum(block[dim], sizes[dim] - origin[dim]) for dim in order)
    loops = Tile((dim, arith.ceil_div(n, tile[dim])) for dim, n in zip(order, live, strict=True))
    with nest(k, loops.without(problem.k)) as place:
        at = origin + tile_origin(place, tile) + Coord({lane_dim: k.lane, SPLIT: split})
        busy = Mask("surplus", arith.as_index(at[lane_dim]), sizes[lane_dim])
        sum_tile(k, problem, config, at, loops.only(problem.k), busy)
    if problem.c is not whole.c:
        write_out(k, whole, flattened(sums), results, origin | {SPLIT: split})
    return k.finish()
