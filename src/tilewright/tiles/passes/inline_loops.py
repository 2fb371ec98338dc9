"""Takes out loops of one step, whose tile is then simply part of the tile around them.

A product over a short dimension has no pipeline of its own afterwards, so its operands are
fetched by the loops further out: attention stages its queries once, and not with each block of
keys.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.expr import Var
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest


def _with_first_multiplies(block: ir.Block) -> Iterator[ir.Statement]:
    zeros: set[Var] = set()
    for x in block:
        is_first = isinstance(x, ir.Multiply) and x.accumulator in zeros
        yield replace(x, starts_from_zero=True) if isinstance(x, ir.Multiply) and is_first else x
        zeros -= {value for inner in ir.walk([x]) for value in inner.written}
        if isinstance(x, ir.Start) and x.term == 0:
            zeros.add(x.value)


def inline_loops(program: ir.TileProgram) -> ir.TileProgram:
    """Only where there are several products. A lone one needs its loop as a pipeline."""
    if len(ir.find(program.body, ir.Multiply)) < 2:
        return program
    extents = program.tiles.extents

    def inlined(block: ir.Block) -> Iterator[ir.Statement]:
        nonlocal extents
        for x in block:
            is_plain = isinstance(x, ir.Loop) and x.nest == Nest.over(x.nest.sizes, x.nest.extents)
            if isinstance(x, ir.Loop) and is_plain and x.nest.counts.elements == 1 and not x.feeds:
                extents |= x.nest.extents
                yield from (inner for inner in x.body if not isinstance(inner, ir.Carry))
            else:
                yield x

    body = ir.rewrite(ir.rewrite(program.body, inlined), _with_first_multiplies)
    return replace(program, body=body, tiles=replace(program.tiles, extents=extents))
