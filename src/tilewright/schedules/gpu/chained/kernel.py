"""A tile has some rows and all the second product's columns. It makes the hidden result a few
columns at a time, and multiplies each piece at once, as attention does its scores."""

from __future__ import annotations

from tilewright.problems.operations import Chained
from tilewright.tensor.tile import Tile
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest
from tilewright.tiles.passes.estimate_exponentials import quick_gelu
from tilewright.tiles.writer import Writer

NAME = "chained"


def tile_program(step: Chained, extents: Tile) -> ir.TileProgram:
    t, first, second = Writer(), step.first, step.second
    hidden = Tile(h=first.n["n"])
    a, b, made, *operands = (
        x.compose(x.sizes.without(first.batch)).rename({"n": "h"})
        for x in (first.a, first.b, first.c, *first.operands)
    )
    c, target, *others = (
        x.compose(x.sizes.without(second.batch)).rename({"k": "h"})
        for x in (second.b, second.c, *second.operands)
    )
    sums = t.accumulator("mn", second.sum_type, second.block_terms)
    with t.loop(Nest.over(hidden, extents)):
        inner = t.accumulator("mh", first.sum_type, first.block_terms)
        with t.loop(Nest.over(first.k, extents)):
            t.multiply(inner, a, b)
        term = first.epilogue(inner, *(t.load(x, ahead="h" in x.sizes) for x in operands))
        ends = hidden if hidden["h"] % extents["h"] != 0 else Tile()
        term = ir.padded_like(made, quick_gelu(term), ends)
        if step.keeps_hidden:
            t.store(made, term := t.map(term))
        t.multiply(sums, term, c)
    t.store(target, second.epilogue(sums, *map(t.load, others)))
    return t.program(NAME, Nest.over(second.m | second.n, extents))
