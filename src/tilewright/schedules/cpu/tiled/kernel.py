"""The CPU contraction: a tile of sums stays in registers for the whole of its sum.

Each step broadcasts one element from each of a few rows of `a`, and multiplies it by a few
vectors of `b`. Padding costs nothing in the inner loop, because a pass points a masked row at
zeros once, outside it. A tap that is padding for all of a tile's rows can be skipped.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.expr import TRUE, Expr
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.masked_steps import skip_masked_steps
from tilewright.tiles.nest import (
    BAND,
    SPLIT,
    Nest,
)
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.writer import Writer


@dataclass(frozen=True)
class Tiled:
    """`band` tiles of rows meet each panel of columns before the next rows begin."""

    plan: MultiplyPlan
    band: int
    splits: int = 1
    skips: bool = False
    inner_batch: tuple[str, ...] = ()


def tile_program(form: Matrices, config: Tiled, total_of_b: View | None = None) -> ir.TileProgram:
    t, plan = Writer(), config.plan
    tiles = Nest.over(form.batch | {SPLIT: config.splits} | form.sizes.only("mn"), plan.tile)
    tiles = tiles.banded("m", config.band).ordered([SPLIT, BAND, *config.inner_batch, "n", "m"])
    steps = Nest.over(form.sum_sizes, plan.tile).split("k", config.splits)
    if config.skips:
        allowed: Expr = TRUE
        if total_of_b:
            total = t.load(total_of_b)
            allowed = ~t.has_nan(total - total)
        steps = skip_masked_steps(steps, form.a, tiles.extents, form.outer_k, allowed)
    sums = t.accumulator("mn", plan.instruction.sum_type, form.block_terms)
    with t.loop(steps):
        t.multiply(sums, form.a, form.b, MatrixProduct.of(plan))
    # Masked stores are slow on some cores, so only the last panel has them.
    form.store(t, sums, ir.Directly(ragged="n"))
    note = f"bands of {config.band} tiles, split-K in {config.splits}"
    return t.program(f"tiled/{plan.instruction.family}", tiles, notes=(note,))
