"""Finds the loops that only add to an accumulator, and says how often each must flush it.

`builder.long_sums` explains why a long float sum is taken in blocks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.builder.long_sums import block_multiplies
from tilewright.ir.expr import UNBOUNDED, Index, Var
from tilewright.tensor.tile import Tile
from tilewright.tiles import ir
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.products import MatrixProduct


def _additions(
    block: ir.Block, value: Var, extents: Tile, repeats: Index = 1
) -> Iterator[tuple[ir.Statement, Tile, Index]]:
    """Each statement that changes the value, with its tile and how often it runs."""
    for x in block:
        if isinstance(x, ir.Loop):
            count = x.nest.counts.elements
            yield from _additions(x.body, value, extents | x.nest.extents, repeats * count)
        elif isinstance(x, ir.Scope):
            yield from _additions(x.body, value, extents, repeats)
        elif value in x.written:
            yield x, extents, repeats


def block_long_sums(program: ir.TileProgram) -> ir.TileProgram:
    dimensions = Dimensions(program)

    def block_additions(start: ir.Start, x: ir.Statement, extents: Tile) -> int:
        if not isinstance(x, ir.Multiply):
            return start.block_terms
        summed = (dimensions.of(x.a) | dimensions.of(x.b)).difference(start.dims)
        terms = int(extents.only(summed).elements)
        if isinstance(x.product, MatrixProduct):
            return block_multiplies(x.product.plan.instruction, start.block_terms, terms)
        return start.block_terms // terms

    def marked(block: ir.Block, extents: Tile, open_: list[ir.Start]) -> Iterator[ir.Statement]:
        """`open_` are the accumulators for which no loop around this block has taken over."""
        for x in block:
            if isinstance(x, ir.Start) and x.block_terms != UNBOUNDED:
                open_ = [*open_, x] if not x.value.type.is_integer else open_
            if not isinstance(x, ir.Scope):
                yield x
                continue
            inside, left = extents, open_
            if isinstance(x, ir.Loop):
                inside, sums = extents | x.nest.extents, []
                for start in open_:
                    found = list(_additions(x.body, start.value, inside))
                    adding = [each[0] for each in found]
                    others = (s for s in ir.walk(x.body) if s not in adding)
                    if found and not any(ir.reads(s, start.value) for s in others):
                        most = min(block_additions(start, s, tile) for s, tile, _ in found)
                        sums.append(ir.LongSum(start.value, sum(n for *_, n in found), most))
                        left = [other for other in left if other is not start]
                x = replace(x, long_sums=tuple(sums))
            yield replace(x, body=tuple(marked(x.body, inside, left)))

    return replace(program, body=tuple(marked(program.body, program.tiles.extents, [])))
