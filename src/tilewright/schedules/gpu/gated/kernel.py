"""The pipelined kernel with two accumulators. Each tile of the input is staged once for both."""

from __future__ import annotations

from tilewright.schedules.gpu.pipelined.kernel import Pipelined, group_program, tiles_of
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.writer import Writer

NAME = "gated"


def tile_program(first: Matrices, second: Matrices, config: Pipelined) -> ir.TileProgram:
    t, plan = Writer(), config.plan
    product, sum_type = MatrixProduct.of(plan), plan.instruction.sum_type
    gates, sums = (t.accumulator("mn", sum_type, x.block_terms) for x in (first, second))
    with t.loop(Nest.over(second.sum_sizes, plan.tile), config.depth):
        t.multiply(gates, first.a, first.b, product)
        t.multiply(sums, second.a, second.b, product)
    gate = first.epilogue(gates, *map(t.load, first.operands))
    operands = [gate if x.pointer is first.c.pointer else t.load(x) for x in second.operands]
    t.store(second.c, second.epilogue(sums, *operands), ir.InPieces(config.output_buffers))
    return group_program(t, NAME, tiles_of(second, plan.tile, 1), config)
