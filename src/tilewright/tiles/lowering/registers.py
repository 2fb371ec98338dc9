"""The values and staged tiles that a program has made so far, and terms evaluated over them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilewright.builder import fragment
from tilewright.builder.fragment import Fragment
from tilewright.builder.kernel import Builder
from tilewright.builder.ring import settle
from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.rewrite import substituter
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.place import Place
from tilewright.tiles.products import Distribution


class Held(NamedTuple):
    """`is_piece` if it was made inside `Pieces`, and so has only the current one."""

    distribution: Distribution
    fragment: Fragment
    is_piece: bool = False


class Copy(NamedTuple):
    """A staged tile, with the place at which it was staged."""

    view: View
    place: Place


def layout_at(distribution: Distribution, place: Place) -> FragmentLayout:
    layout = distribution.layout
    return layout.inner(place.piece.tile) if place.piece else layout


class Registers:
    def __init__(self, k: Builder) -> None:
        self.k = k
        self.values: dict[Var, list[Held]] = {}  # a load may have several distributions
        self.staged: dict[ir.Staged, Copy] = {}

    def cut(self, staged: ir.Staged, place: Place) -> Region:
        """What the loops since its staging have cut from a staged tile."""
        view, outer = self.staged[staged]
        start = Coord((dim, place.origin[dim] - outer.origin[dim]) for dim in staged.dims)
        cut = place.extents.only(staged.dims)
        moved = [
            dim for dim, extent in cut.items() if start[dim] != 0 or view.extents[dim] != extent
        ]
        return Region(place.extents.only(moved), start.only(moved))

    def tile(self, source: ir.Source, place: Place) -> View:
        """The group's current tile."""
        if isinstance(source, View):
            return place.tile(source)
        region = self.cut(source, place)
        return self.staged[source].view.tile(region.tile, region.origin)

    def share(self, distribution: Distribution, place: Place) -> Region:
        """The part of the current tile that this subgroup's registers cover, with its
        warpgroup's."""
        start, tile = distribution.start(self.k.consumer), Tile()
        if product := distribution.product:
            whole = product.distribution.layout.tile
            tile = Tile((dim, whole[dim]) for dim in (*product.m, *product.n))
        if piece := place.piece:
            return Region(tile | piece.tile, start + piece.origin)
        return Region(tile, start)

    def own_part(self, tile: View, distribution: Distribution, place: Place) -> View:
        region = self.share(distribution, place)
        return tile.tile(region.tile, region.origin)

    def define(self, value: Var, distribution: Distribution, made: Fragment, place: Place) -> None:
        self.values[value] = [Held(distribution, made, place.piece is not None)]

    def fragment(self, value: Var, distribution: Distribution, place: Place) -> Fragment:
        """The value's registers in a distribution, once no multiply is still writing them."""
        k, options = self.k, self.values[value]
        alike = (
            x for x in options if x.distribution == distribution.projected(x.fragment.layout.tile)
        )
        held = options[0] if len(options) == 1 else next(alike, options[0])
        if held.fragment.slots[0] in k.in_flight:
            settle(k)
        if held.is_piece:
            return fragment.reorder(k, held.fragment, layout_at(distribution, place))
        whole = fragment.reorder(k, held.fragment, distribution.layout)
        if piece := place.piece:
            return whole.part(replace(piece, origin=piece.origin.only(whole.layout.tile)))
        return whole

    def elements(self, term: Expr, distribution: Distribution, place: Place) -> dict[int, Expr]:
        """The term at each slot of the distribution."""
        k, term, layout = self.k, place.bind(term), layout_at(distribution, place)
        leaves = sorted((x for x in term.free if isinstance(x, Var)), key=lambda x: x.name)
        inputs = {x: self.fragment(x, distribution, place) for x in leaves if x in self.values}
        dims = [dim for dim in place.extents if index_of(dim) in term.free]
        corner = Coord()
        if dims:
            lane = layout.place(k.lane, k.consumer)[0]
            corner = place.origin + self.share(distribution, place).origin + lane

        def at(slot: int, coord: Coord) -> Expr:
            bindings: dict[Var, Index] = {index_of(dim): corner[dim] + coord[dim] for dim in dims}
            bindings |= {value: held.slots[slot] for value, held in inputs.items()}
            return substituter(bindings)(term)

        return {slot: at(slot, coord) for slot, coord in layout.slot_coords.items()}

    def computed(self, name: str, term: Expr, distribution: Distribution, place: Place) -> Fragment:
        """The term in new registers."""
        elements = self.elements(term, distribution, place)
        return fragment.holding(self.k, name, layout_at(distribution, place), elements)

    def assign(self, value: Var, term: Expr, place: Place) -> None:
        distribution = self.values[value][0].distribution
        target = self.fragment(value, distribution, place)
        for slot, element in self.elements(term, distribution, place).items():
            self.k.assign(target.slots[slot], element)

    def read(self, term: Expr, distribution: Distribution, place: Place) -> Fragment:
        """The term in registers that must not be written: a plain value's are its own."""
        if isinstance(term, Var) and term in self.values:
            return self.fragment(term, distribution, place)
        return self.computed("mapped", term, distribution, place)
