"""The pipelined kernel with two accumulators, as for a gate or a projected shortcut."""

from __future__ import annotations

from tilewright.schedules.gpu.pipelined.kernel import Pipelined, group_program, tiles_of
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.writer import Writer

NAME = "joint"


def tile_program(first: Matrices, second: Matrices, config: Pipelined) -> ir.TileProgram:
    """If they have a view in common, one loop stages it for both."""
    t, plan = Writer(), config.plan
    product, sum_type = MatrixProduct.of(plan), plan.instruction.sum_type
    both = [(x, t.accumulator("mn", sum_type, x.block_terms)) for x in (first, second)]
    for own in [both] if first.a is second.a or first.b is second.b else [both[:1], both[1:]]:
        with t.loop(Nest.over(own[0][0].sum_sizes, plan.tile), config.depth):
            for form, sums in own:
                t.multiply(sums, form.a, form.b, product)
    inner = first.epilogue(both[0][1], *map(t.load, first.operands))
    operands = [inner if x.pointer is first.c.pointer else t.load(x) for x in second.operands]
    t.store(second.c, second.epilogue(both[1][1], *operands), ir.InPieces(config.output_buffers))
    return group_program(t, NAME, tiles_of(second, plan.tile, 1), config)
