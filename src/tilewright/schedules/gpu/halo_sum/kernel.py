"""The halo contraction for windows that slide along the sum, as a weight gradient's do.

Here the taps are rows of the result. A step stages one box of positions with its halo, and every
tap multiplies its own shifted view of that by the same box of the other operand. Few channels
still fill the instruction, because neighbouring taps share its rows.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.builder.lane_multiply import window_of
from tilewright.builder.multiply import as_operand
from tilewright.ir import arith
from tilewright.plan.copy import Feed, stage_tile
from tilewright.schedules.gpu.halo.kernel import NAME
from tilewright.schedules.gpu.pipelined.kernel import Pipelined, group_program
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import (
    SPLIT,
    Nest,
)
from tilewright.tiles.place import Place
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.staging import Fetching
from tilewright.tiles.writer import Writer


@dataclass(frozen=True)
class HaloSum:
    """The multiply's m counts through `rows`, and its k through a `box` that tiles the positions.

    A box may not overhang: the zeros of one operand would meet real, perhaps infinite, elements
    of the other. Where no run of 8 goes into the width, the run is of 8 images.
    """

    base: Pipelined
    rows: Tile
    box: Tile


@dataclass(frozen=True)
class _AsHalo(Fetching):
    config: HaloSum

    def feed(self, source: View, place: Place) -> Feed:
        """The box's last dimension counts through neighbouring rows, however the tensor lies."""
        window, config = window_of(place.tile(source)), self.config
        inner = [
            axis
            for *_, dim in (config.box, config.rows)
            for axis, x in window.axes.items()
            if index_of(dim) in arith.as_index(x).free
        ]
        extents = window.box.extents.without(inner) | window.box.extents.only(inner)
        staged = stage_tile(extents, source.type, inner[-1])
        return as_operand(config.base.plan, Feed(window.box, staged))

    def read(self, copy: View, source: View, place: Place) -> View:
        return window_of(place.tile(source)).read_from(copy)


@dataclass(frozen=True)
class _AsBox(Fetching):
    config: HaloSum

    def feed(self, source: View, place: Place) -> Feed:
        tile, plan = place.tile(source), self.config.base.plan
        extents = tile.extents.only([*self.config.box, "n"])
        return as_operand(plan, Feed(tile, stage_tile(extents, tile.type, "n", plan.instruction.n)))


def tile_program(form: Matrices, config: HaloSum) -> ir.TileProgram:
    t, base = Writer(), config.base
    tile = config.rows | config.box | base.plan.tile.only("n")
    tiles = Nest.over(Tile({SPLIT: base.splits}) | form.batch | form.sizes.only("n"), tile)
    boxes = Nest.over(form.outer_k, tile).flattened("box").split("box", base.splits)
    sums = t.accumulator([*config.rows, "n"], base.plan.instruction.sum_type, form.block_terms)
    with t.loop(boxes, base.depth):
        a, b = t.stage(form.a, _AsHalo(config)), t.stage(form.b, _AsBox(config))
        product = MatrixProduct.of(base.plan, m=config.rows, k=config.box)
        t.multiply(sums, a, b, product, form.true_terms)
    form.store(t, sums, ir.InPieces(base.output_buffers))
    note = f"rows of {config.rows}, summed over boxes of {config.box}"
    return group_program(t, NAME, tiles, base, note)
