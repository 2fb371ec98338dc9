"""The sliding contraction over staged blocks, where its loads need no masks and no conversions.

A group takes a block of results and of the sum. If the sum has several blocks, each gives a
partial sum.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.expr import Index
from tilewright.problems.operations import Contraction, unchanged
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.cpu.staged.kernel import block_origin, write_out
from tilewright.schedules.cpu.staged.scratch import (
    LINE_BYTES,
    layout_like,
    overlapping,
    stage_block,
)
from tilewright.schedules.generic.sliding.kernel import NAME, Sliding, factor_type, sum_tile
from tilewright.schedules.rewrites.matrices import SPLIT, tile_origin
from tilewright.tensor.flat import flattened, moved
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

_FARTHEST_STORED = 2  # elements between lanes


def stages_c(problem: Contraction, lane_dim: str) -> bool:
    """Lanes whose results lie far apart leave them in a block, which is then transposed."""
    return distance(problem.c, lane_dim) > _FARTHEST_STORED


def all_sizes(form: Form) -> Tile:
    problem = form.problem
    return problem.batch | problem.m | problem.n | problem.k


def add_kernel(
    assembly: Assembly, form: Form, config: Sliding, block: Tile, stages_b: bool
) -> None:
    problem, lane_dim, sizes = form.problem, config.lane_dim or "", all_sizes(form)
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
    assembly.kernels.append(k.finish())
