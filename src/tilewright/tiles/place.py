"""The current tile, while a program is lowered: where it is, and what each stand-in now means."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tilewright.builder.kernel import Builder
from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.rewrite import substituter
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View
from tilewright.tiles.nest import Nest, origin_of, share_of, step_of


@dataclass(frozen=True)
class Place:
    """A `piece` narrows registers and views further, to a part of each warpgroup's share."""

    extents: Tile = field(default_factory=Tile)
    origin: Coord = field(default_factory=Coord)
    bindings: Mapping[Var, Index] = field(default_factory=dict)
    piece: Region | None = None

    @cached_property
    def _substitute(self) -> Callable[[Expr], Expr]:
        return substituter(self.bindings)

    def bind(self, value: Index) -> Expr:
        return self._substitute(value if isinstance(value, Expr) else arith.as_index(value))

    def binding(self, more: Mapping[Var, Index]) -> Place:
        return replace(self, bindings={**self.bindings, **more})

    def counts(self, nest: Nest) -> Tile:
        return Tile((counter, self.bind(count)) for counter, count in nest.counts.items())

    def enter(self, k: Builder, nest: Nest, step: Coord) -> tuple[Place, Expr]:
        """The place at one step of a nest, and the nest's guard there."""
        stepped = self.binding({step_of(counter): step[counter] for counter in nest.counts})
        positions: dict[str, Index] = {dim: stepped.bind(x) for dim, x in nest.positions.items()}
        if nest.names_positions:
            positions = {dim: k.named(dim, x) for dim, x in positions.items()}
        origin = self.origin + Coord((d, x * nest.extents[d]) for d, x in positions.items())
        inside = replace(stepped, extents=self.extents | nest.extents, origin=origin)
        origins = {origin_of(dim): origin[dim] for dim in inside.extents}
        for dim, extent in nest.extents.items():
            origins |= zip(share_of(dim), (origin[dim], extent), strict=True)
        return inside.binding(origins), stepped.bind(nest.guard)

    def whole(self, view: View) -> View:
        """The view, for one whose pointer or positions depend on where the tile is."""
        old = view.indexing
        bounds = (mask.bound for mask in old.masks if isinstance(mask.bound, Expr))
        written = (*old.axes.values(), *(mask.value for mask in old.masks), *bounds)
        if any(self.bind(x) is not x for x in written):
            axes = {axis: self.bind(x) for axis, x in old.axes.items()}
            masks = tuple(
                Mask(m.name, self.bind(m.value), arith.plain(self.bind(m.bound))) for m in old.masks
            )
            view = replace(view, indexing=replace(old, axes=axes, masks=masks))
        return replace(view, pointer=self.bind(view.pointer))

    def tile(self, view: View) -> View:
        """The current tile of a view. A dimension that no loop has cut stays whole."""
        return self.whole(view).tile(self.extents, self.origin)
