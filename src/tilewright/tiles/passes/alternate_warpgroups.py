"""Has two warpgroups take turns at the tensor cores, where one product feeds the next.

    warpgroup 0:   multiply | softmax  | multiply | softmax  |
    warpgroup 1:            | multiply | softmax  | multiply | softmax

Left alone they run in step, and the tensor cores idle while both work on what lies between the
products. The bars are barriers, of which the second warpgroup passes one more before it starts.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.tiles import ir
from tilewright.tiles.passes.assign_roles import matrix_products


def _can_run_ahead(program: ir.TileProgram, loop: ir.Loop) -> bool:
    """Whether one warpgroup can reach its next turn while the other holds what it last read."""
    pipelines = [x for x in ir.find(program.body, ir.Loop) if x.feeds]
    is_only_feeding = all(loop in ir.walk([x]) and x.depth > 1 for x in pipelines)
    meets_the_other = any(x.terms for x in ir.find(program.body, ir.Stage)) or any(
        product.plan.rounds_in_staging for product in matrix_products(program)
    )
    fetches_more = any(
        len(ir.dims_of(load.source)) > 1
        for store in ir.find(program.body, ir.Store)
        for load in store.loads
    )
    return is_only_feeding and not (meets_the_other or fetches_more)


def alternate_warpgroups(program: ir.TileProgram) -> ir.TileProgram:
    products = matrix_products(program)
    if not program.takes_turns or len(products) != 2 or products[0].plan.warpgroups.elements != 2:
        return program
    first, second = ir.find(program.body, ir.Multiply)
    loops = [x for x in ir.find(program.body, ir.Loop) if first in x.body and second in x.body]
    if not (second.terms and loops and _can_run_ahead(program, loops[0])):
        return program

    def with_turns(block: ir.Block) -> ir.Block:
        if first not in block:
            return block
        start, end = block.index(first) + 1, block.index(second)
        return (*block[:start], ir.Turn(), *block[start:end], ir.Turn(), *block[end:])

    return replace(program, body=ir.rewrite(program.body, with_turns))
