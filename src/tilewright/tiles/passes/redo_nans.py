"""Takes a sum again, term by term, where the zeros that padded it may have made a NaN.

sums += a @ b  (true terms: x, w)      sums += a @ b
                                  ->   if sums has a NaN:
                                           sums = sum of x * w, where w exists
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import values
from tilewright.ir.expr import Var, variable
from tilewright.ir.types import BF16, BOOL
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest
from tilewright.tiles.products import MatrixProduct


def _redo(sums: Var, terms: ir.TrueTerms, product: MatrixProduct) -> Iterator[ir.Statement]:
    a, b, has_nan = (
        variable(f"{sums.name}_{name}", type_)
        for name, type_ in (("a", terms.a.type), ("b", terms.b.type), ("has_nan", BOOL))
    )
    exists = values.all_of(mask.test for mask in terms.b.indexing.masks_over_dims)
    more = values.fma(values.cast(a, sums.type), values.cast(b, sums.type), sums)
    add = ir.Update(sums, values.select(exists, more, sums))
    loop = ir.Loop((ir.Load(a, terms.a), ir.Load(b, terms.b), add), Nest.over(terms.k))
    again = ir.Update(sums, values.constant(0, sums.type)), loop
    yield ir.HasNan(has_nan, sums)
    pieces = ir.Pieces(again, product.distribution.layout.tile, product.piece(BF16))
    yield ir.When((pieces,), has_nan)


def _with_redos(block: ir.Block) -> Iterator[ir.Statement]:
    started = {x.value for x in block if isinstance(x, ir.Start) and not x.value.type.is_integer}
    for statement in block:
        yield statement
        for x in ir.find([statement], ir.Multiply):
            if x.true_terms and x.accumulator in started and isinstance(x.product, MatrixProduct):
                yield from _redo(x.written[0], x.true_terms, x.product)


def redo_nans(program: ir.TileProgram) -> ir.TileProgram:
    return replace(program, body=ir.rewrite(program.body, _with_redos))
