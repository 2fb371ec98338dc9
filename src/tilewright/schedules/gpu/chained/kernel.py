"""A tile has some rows and all the second product's columns. It makes the hidden result a few
columns at a time, and multiplies each piece at once, as attention does its scores."""

from __future__ import annotations

from tilewright.ir.expr import Expr
from tilewright.problems.operations import Chained, Contraction
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest
from tilewright.tiles.passes.estimate_exponentials import quick_gelu
from tilewright.tiles.writer import Writer

NAME = "chained"


def _views(x: Contraction, **names: str) -> list[View]:
    views = x.a, x.b, x.c, *x.operands
    return [view.compose(view.sizes.without(x.batch)).rename(names) for view in views]


def _piece(
    t: Writer, x: Contraction, terms: str, extents: Tile, side: Contraction | None = None
) -> Expr:
    """Of a hidden result, whose sum goes along the dimension `terms`."""
    made = {side.c.pointer: _piece(t, side, "s", extents)} if side else {}
    a, b, _, *operands = _views(x, n="h", k=terms)
    sums = t.accumulator("mh", x.sum_type, x.block_terms)
    with t.loop(Nest.over(Tile({terms: x.k["k"]}), extents)):
        t.multiply(sums, a, b)
    loaded = (
        made[y.pointer] if y.pointer in made else t.load(y, ahead="h" in y.sizes) for y in operands
    )
    return x.epilogue(sums, *loaded)


def tile_program(step: Chained, extents: Tile) -> ir.TileProgram:
    t, first, second = Writer(), step.first, step.second
    hidden, made = Tile(h=first.n["n"]), _views(first, n="h")[2]
    _, c, target, *others = _views(second, k="h")
    sums = t.accumulator("mn", second.sum_type, second.block_terms)
    with t.loop(Nest.over(hidden, extents)):
        ends = hidden if hidden["h"] % extents["h"] != 0 else Tile()
        term = ir.padded_like(made, quick_gelu(_piece(t, first, "k", extents, step.side)), ends)
        if step.keeps_hidden:
            t.store(made, term := t.map(term))
        t.multiply(sums, term, c)
    t.store(target, second.epilogue(sums, *map(t.load, others)))
    return t.program(NAME, Nest.over(second.m | second.n, extents))
