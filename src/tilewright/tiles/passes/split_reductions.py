"""Finishes reductions over dimensions that are cut among tiles, in a second kernel.

    for tile in m, n:                      for tile in m, n:  partial[tile of m, n] = sum(x over m)
        y[n] = sqrt(sum(x over m))   ->    for tile in n:     y[n] = sqrt(sum(partial over tiles))

The parts are combined in a fixed order, so the result repeats its bits.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from tilewright.ir import arith
from tilewright.ir.expr import UNBOUNDED, Expr, Var, variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.rounding import block_terms
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.nest import Nest, origin_of

_PART = "part_of_reduction"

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
        and dimensions.of(x.target).isdisjoint(cut)
        for x in users
    )


def _finishing(
    program: ir.TileProgram, store: ir.Store, partial: dict[ir.Reduce, View], parts: Tile
) -> Finishing:
    sizes, line = program.tiles.sizes.only(ir.dims_of(store.target)), store.line
    loads = [x for x in program.body if isinstance(x, ir.Load) and ir.reads(store, x.value)]
    own = {x: view for x, view in partial.items() if ir.reads(store, x.value)}
    starts, steps, ends = [], list[ir.Statement](), []
    totals: dict[Var, Expr] = {}
    for x, view in own.items():
        type_, name = x.value.type, x.value.name
        part, total, totals[x.value] = (
            variable(f"{name}_{n}", type_) for n in ("part", "total", "all")
        )
        terms = block_terms(type_, type_) if x.combine is Combine.SUM else UNBOUNDED
        starts.append(ir.Start(total, x.combine.neutral(type_), (*sizes, _PART), terms))
        filled = replace(view, fill=x.combine.neutral(type_))
        steps += ir.Load(part, filled), ir.Update(total, x.combine(total, part))
        ends.append(ir.Reduce(variable(f"{name}_all", type_), total, (_PART,), x.combine))
    last = replace(store, term=substitute(store.term, totals), method=None)

    def make(extents: Tile) -> ir.TileProgram:
        body = (*starts, ir.Loop(tuple(steps), Nest.over(parts, extents)), *ends, *loads, last)
        return ir.TileProgram(f"{program.name}_total", Nest.over(sizes, extents), body, line=line)

    return make


def split_reductions(
    program: ir.TileProgram, cut: Collection[str], workspace: Callable[[Layout], Expr]
) -> tuple[ir.TileProgram, list[Finishing]]:
    """The program that stores each tile's part, and one more for each store of a total."""
    reduces, dimensions = _crossing(program, cut), Dimensions(program)
    counts, tile = program.tiles.counts.only(cut), program.tiles.extents
    place = Coord((dim, origin_of(dim) // tile[dim]) for dim in counts)
    parts, partial, stores = Tile({_PART: counts.elements}), {}, {}
    for x in reduces:
        sizes = program.tiles.sizes.without(cut).only(sorted(dimensions.of(x.value)))
        layout = Layout.dense(x.value.type, parts | program.tiles.sizes.only(sizes))
        partial[x] = view = View.of("partial", workspace(layout), layout, parts | sizes)
        number = arith.as_index(Layout.dense(x.value.type, counts).offset(place))
        own = view.compose(sizes, **{_PART: number})
        stores[x] = ir.Store(own, x.value, ir.Directly(), line=x.line)
    users = [x for x in _users(program, reduces) if isinstance(x, ir.Store)]
    kept = [y for x in program.body if x not in users for y in (x, stores.get(x)) if y]  # type: ignore[call-overload]
    finishing = [_finishing(program, store, partial, parts) for store in users]
    return replace(program, body=tuple(kept)), finishing
