"""Finishes reductions over dimensions that are cut among tiles, in a second kernel.

    for tile in m, n:                      for tile in m, n:  partial[tile of m, n] = sum(x over m)
        y[n] = sqrt(sum(x over m))   ->    for tile in n:     y[n] = sqrt(sum(partial over tiles))

The parts are combined in a fixed order, so the result repeats its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from tilewright.ir import arith
from tilewright.ir.expr import UNBOUNDED, Expr, Var
from tilewright.ir.rewrite import substitute
from tilewright.ir.rounding import block_terms
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.nest import Nest, origin_of
from tilewright.tiles.writer import Writer

Finishing = Callable[[Tile], ir.TileProgram]  # from the extents of its own tiles


def _crossing(program: ir.TileProgram, cut: Collection[str]) -> list[ir.Reduce]:
    return [x for x in ir.find(program.body, ir.Reduce) if any(dim in cut for dim in x.dims)]


def _users(program: ir.TileProgram, reduces: list[ir.Reduce]) -> list[ir.Statement]:
    return [x for x in ir.walk(program.body) if any(ir.reads(x, r.value) for r in reduces)]


def can_finish_later(program: ir.TileProgram, cut: Collection[str]) -> bool:
    """Whether the reductions over these dimensions are only stored, with nothing but loads."""
    reduces, dimensions = _crossing(program, cut), Dimensions(program)
    users, loads = _users(program, reduces), [x for x in program.body if isinstance(x, ir.Load)]
    known = {x.value for x in (*reduces, *loads)}
    return all(x in program.body for x in (*reduces, *users)) and all(
        isinstance(x, ir.Store)
        and known.issuperset(dimensions.values_in(x.term))
        and all(dimensions.of(x.target).isdisjoint(r.dims) for r in reduces if ir.reads(x, r.value))
        for x in users
    )


def _finishing(
    program: ir.TileProgram, stores: list[ir.Store], partial: dict[ir.Reduce, View]
) -> Finishing:
    """For stores with the same dimensions. One may overwrite what another has loaded."""

    def is_used(value: Var) -> bool:
        return any(ir.reads(store, value) for store in stores)

    sizes, line = program.tiles.sizes.only(ir.dims_of(stores[0].target)), stores[0].line
    loads = [x for x in program.body if isinstance(x, ir.Load) and is_used(x.value)]
    own = {x: view for x, view in partial.items() if is_used(x.value)}

    def make(extents: Tile) -> ir.TileProgram:
        t = Writer()
        t.line = line
        totals: dict[Var, Expr] = {}
        for x, view in own.items():
            type_, parts = x.value.type, view.sizes.without(sizes)
            terms = block_terms(type_, type_) if x.combine is Combine.SUM else UNBOUNDED
            total = t.accumulator((*sizes, *parts), x.combine.neutral(type_), terms)
            with t.loop(Nest.over(parts, extents)):
                part = t.load(replace(view, fill=x.combine.neutral(type_)))
                t.update(total, x.combine(total, part))
            totals[x.value] = t.reduce(total, parts, x.combine)
        for load in loads:
            assert isinstance(load.source, View)
            totals[load.value] = t.load(load.source)
        for store in stores:
            t.store(store.target, substitute(store.term, totals))
        return t.program(f"{program.name}_total", Nest.over(sizes, extents))

    return make


def split_reductions(
    program: ir.TileProgram, cut: Collection[str], workspace: Callable[[Layout], Expr]
) -> tuple[ir.TileProgram, list[Finishing]]:
    """The program that stores each tile's part, and one more for each shape of total."""
    reduces, dimensions, tiles = _crossing(program, cut), Dimensions(program), program.tiles
    partial, stores = {}, dict[ir.Statement, ir.Store]()
    for x in reduces:
        sizes = Tile((dim, n) for dim, n in tiles.sizes.items() if dim in dimensions.of(x.value))
        counts = tiles.counts.only(x.dims)
        place = Coord((dim, origin_of(dim) // tiles.extents[dim]) for dim in counts)
        part = "_".join(("parts_along", *counts))
        layout = Layout.dense(x.value.type, whole := Tile({part: counts.elements}) | sizes)
        partial[x] = View.of("partial", workspace(layout), layout, whole)
        number = arith.as_index(Layout.dense(x.value.type, counts).offset(place))
        own = partial[x].compose(sizes, **{part: number})
        # Where the value is the same in several tiles, the first stores it.
        for dim in tiles.counts.without((*sizes, *counts)):
            own = own.where(dim, origin_of(dim), 1)
        stores[x] = ir.Store(own, x.value, ir.Directly(), line=x.line)
    users = [x for x in _users(program, reduces) if isinstance(x, ir.Store)]
    kept = [y for x in program.body if x not in users for y in (x, stores.get(x)) if y]
    # The larger results come first, since they may read what the smaller ones overwrite.
    shapes = sorted(dict.fromkeys(dimensions.of(x.target) for x in users), key=len, reverse=True)
    groups = ([x for x in users if dimensions.of(x.target) == dims] for dims in shapes)
    return replace(program, body=tuple(kept)), [_finishing(program, x, partial) for x in groups]
