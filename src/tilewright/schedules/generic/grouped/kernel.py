"""A grouped product as two kernels, so that the host never reads how many rows a group has.

The first cuts each group's rows into tiles, and lists them in a table. With tiles of 4 rows, 9 rows
in all, and `ends` of 5, 5 and 7, that is

    group  0  0  2  3       The rows after the last end count as one more group, which gets zeros.
    start  0  4  5  7
    rows   4  1  2  2

The second is a plain product over the table's tiles. The table has room for the worst case, and a
tile with no rows is skipped.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index, Op
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import S32
from tilewright.problems.access import Access, whole_view
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.factors import sum_type
from tilewright.problems.operations import Grouped
from tilewright.tensor.loaded import clamped, index_in
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import BAND, Nest, origin_of, step_of
from tilewright.tiles.writer import Writer

NAME = "grouped"
_BAND = 8  # of tiles, which then share their weights in the cache
_ENDS = 16  # are read together, so that a step waits for memory once


class Table(NamedTuple):
    """Each is over `slot`."""

    group: View
    start: View
    rows: View


def slot_count(step: Grouped, height: int) -> Index:
    rows, groups = step.a.shape[0], step.b.shape[0]
    most = values.minimum(rows // height + groups + 1, rows)
    return arith.plain(arith.ceil_div(most, _BAND) * _BAND)


def _narrow(x: Index) -> Expr:
    return values.cast(arith.as_index(x), S32)


def table_program(step: Grouped, table: Table, height: int, extents: Tile) -> ir.TileProgram:
    """An end that decreases or overruns is taken as the nearest that does not."""
    t, groups = Writer(), step.b.shape[0]
    slot, all_rows = _narrow(index_of("slot")), _narrow(step.a.shape[0])
    begin, before = t.accumulator((), S32), t.accumulator((), S32)
    entry = [t.accumulator(["slot"], S32) for _ in table]

    def end_of(group: Expr) -> Expr:
        given = substitute(index_in(whole_view(step.ends, "g")), {index_of("g"): group})
        return t.map(
            values.select(group < groups, _narrow(clamped(given, 0, step.a.shape[0])), all_rows)
        )

    with t.loop(Nest.over(Tile(g=groups // _ENDS + 1))):
        some = [origin_of("g") * _ENDS + number for number in range(_ENDS)]
        for group, end in [(group, end_of(group)) for group in some]:
            start = t.map(begin + (slot - before) * height)
            own = _narrow(group), start, values.maximum(values.minimum(end - start, height), 0)
            for value, term in zip(entry, own, strict=True):
                t.update(value, values.select(slot >= before, term, value))
            length = t.map(values.maximum(end - begin, 0))
            t.update(before, before + values.binary(Op.QUOTIENT, length + (height - 1), height))
            t.update(begin, begin + length)
    for view, value in zip(table, entry, strict=True):
        t.store(view, value)
    return t.program(f"{NAME}_table", Nest.over(table.rows.sizes, extents))


def tile_program(
    step: Grouped, table: Table, height: int, by_dots: bool, extents: Tile
) -> ir.TileProgram:
    """`m` counts the rows of the table's tiles, and a tile must have `height` of them.

    With `by_dots`, lanes lie along the sum, so a CPU reads matrices as linear layers store them.
    """
    t, (all_rows, terms), (groups, _, columns) = Writer(), step.a.shape, step.b.shape
    sizes, k = Tile(m=table.rows.sizes["slot"] * height, n=columns), Tile(k=terms)

    def entry(view: View, most: Index, step_number: Expr | None = None) -> Expr:
        slot = origin_of("m") // height if step_number is None else step_number
        return clamped(substitute(index_in(view), {index_of("slot"): slot}), 0, most)

    within, group = index_of("m") % height, entry(table.group, groups)
    row = entry(table.start, all_rows - 1) + within
    a = whole_view(step.a, "row", "k").compose(sizes.only("m") | k, row=row)
    b = whole_view(step.b, "g", "k", "n").compose(
        k | sizes.only("n"), g=values.minimum(group, groups - 1)
    )
    total = sum_type(step.a.type)
    sums = t.accumulator("mnk" if by_dots else "mn", total, step.block_terms)
    with t.loop(Nest.over(k, extents)):
        if by_dots:
            t.update(sums, values.fma(convert(t.load(a), total), convert(t.load(b), total), sums))
        else:
            t.add(ir.Multiply(sums, a, b, reduced_precision=step.reduced_precision))
    sums = t.reduce(sums, "k", Combine.SUM) if by_dots else sums
    results = Access("c", ("row", "n"), sizes, {"row": row})
    operands = (t.load(results.broadcast_view(x)) for x in step.operands)
    term = step.epilogue(values.select(group < groups, sums, 0), *operands)
    t.store(results.view(step.output).where("rows", within, entry(table.rows, height)), term)
    tiles = Nest.over(sizes, extents)
    tiles = replace(tiles, guard=entry(table.rows, height, step_of("m")) > 0)
    return t.program(NAME, tiles.banded("m", _BAND).ordered([BAND, "n", "m"]) if by_dots else tiles)
