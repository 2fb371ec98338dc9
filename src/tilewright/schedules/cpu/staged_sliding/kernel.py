"""The sliding contraction over staged blocks, where its loads need no masks and no conversions.

A group takes a block of results and of the sum. If the sum has several blocks, each gives a
partial sum.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.builder.block_staging import (
    LINE_BYTES,
    layout_like,
    overlapping,
)
from tilewright.ir import arith, values
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.generic.sliding.kernel import (
    NAME,
    Sliding,
    factor_type,
    home,
    split_number,
    sum_tile,
)
from tilewright.tensor.flat import moved
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import (
    LANE_NUMBER,
    SPLIT,
    Nest,
    origin_of,
)
from tilewright.tiles.staging import AsBlock, Given
from tilewright.tiles.writer import Writer

_FARTHEST_STORED = 2  # elements between lanes


def stages_c(problem: Contraction, lane_dim: str) -> bool:
    """Lanes whose results lie far apart leave them in a block, which is then transposed."""
    return distance(problem.c, lane_dim) > _FARTHEST_STORED


def all_sizes(form: Form) -> Tile:
    problem = form.problem
    return problem.batch | problem.m | problem.n | problem.k


def tile_program(
    caps: Capabilities, form: Form, config: Sliding, block: Tile, stages_b: bool
) -> ir.TileProgram:
    t, problem, lane_dim, sizes = Writer(), form.problem, config.lane_dim or "", all_sizes(form)
    far = problem.a if stages_b else problem.c
    order = sorted(sizes, key=lambda dim: -(distance(far, dim) or distance(problem.a, dim)))
    tiles = replace(Nest.over(sizes.only(order), block), names_positions=True)
    tiles = tiles.placing(**{SPLIT: split_number(tiles.counts.only(problem.k))})
    sources: list[ir.Source] = [problem.a, problem.b]
    for side, windows in enumerate((overlapping(form.windows, block), [])[: 1 + stages_b]):
        method = AsBlock(block, windows, factor_type(problem), lane_dim)
        sources[side] = t.stage(sources[side], method)
    results, sums = block.without(problem.k), None
    if stages_c(problem, lane_dim):
        layout = layout_like(moved(problem.c, results, {}), problem.sum_type, lane_dim, caps.lanes)
        memory = t.buffer("sums", layout.size_bytes(LINE_BYTES))
        sums = t.stage(View.of("sums", memory, layout), Given())

    live = Tile((dim, values.minimum(block[dim], sizes[dim] - origin_of(dim))) for dim in order)
    outputs = Nest.over(live.without(problem.k), config.tile)
    vectors = arith.ceil_div(live[lane_dim], caps.lanes)
    outputs = outputs.within(lane_dim, LANE_NUMBER, vectors, caps.lanes)
    with t.loop(outputs):
        steps = Nest.over(live.only(problem.k), config.tile)
        busy = Mask("surplus", origin_of(lane_dim), sizes[lane_dim])
        sum_tile(t, problem, config, steps, busy, sources, sums)
    if sums:
        staged = t.load_staged(sums, problem.sum_type)
        term = problem.epilogue(staged, *map(t.load, problem.operands))
        t.store(problem.c, term, ir.AsCopy(results))
    note = f"each lane has {config.tile}, in staged blocks of {block}"
    return t.program(NAME, tiles, home=home(caps, problem, config), notes=(note,))
