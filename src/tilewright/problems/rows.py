"""Maps and reductions in one kernel, as plain data: each row is swept once or several times.

A layer norm sweeps a row for its mean, again for its variance, and again to store the result. A
map has one sweep with no dimensions. Offsets, bounds and terms are expressions of `index_of(dim)`,
and a term also reads the loads and the sums of earlier sweeps by their variables.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.types import Type
from tilewright.tensor.flat import addressed
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.combine import Combine


class Elements(NamedTuple):
    """Those at an offset from a pointer. Where a `(value, bound)` fails, they read as zero."""

    pointer: Var
    type: Type
    offset: Expr
    bounds: tuple[tuple[Expr, Index], ...] = ()

    def view(self, sizes: Tile) -> View:
        """Over those of the dimensions that it has."""
        free = self.offset.free.union(*(value.free for value, _ in self.bounds))
        own = sizes.only(dim for dim in sizes if index_of(dim) in free)
        masks = (Mask(f"bound{n}", *pair) for n, pair in enumerate(self.bounds))
        name = self.pointer.name.removesuffix("_ptr")
        return addressed(name, self.pointer, self.type, self.offset, masks, own)


class Sweep(NamedTuple):
    """Loops over `dims`, within a row."""

    dims: tuple[str, ...]
    sums: tuple[tuple[Var, Expr, Combine], ...] = ()
    stores: tuple[tuple[Elements, Expr], ...] = ()

    @property
    def terms(self) -> tuple[Expr, ...]:
        return *(x[1] for x in self.sums), *(x[1] for x in self.stores)


@dataclass(frozen=True)
class Rows:
    """`dims` has every dimension's size, outermost first. Those of no sweep count the rows.

    If it `is_ordered`, a row's turns may store to one place, so they are taken one at a time.
    """

    dims: tuple[tuple[str, Index], ...]
    loads: tuple[tuple[Var, Elements], ...]
    sweeps: tuple[Sweep, ...]
    is_ordered: bool = False

    @cached_property
    def sizes(self) -> Tile:
        return Tile(self.dims)

    @cached_property
    def outer(self) -> Tile:
        return self.sizes.without(dim for sweep in self.sweeps for dim in sweep.dims)

    @property
    def stores(self) -> list[tuple[Elements, Expr]]:
        return [store for sweep in self.sweeps for store in sweep.stores]

    @property
    def views(self) -> tuple[View, ...]:
        """What it reads, and then what it writes."""
        both = (*(x for _, x in self.loads), *(x for x, _ in self.stores))
        return tuple(x.view(self.sizes) for x in both)


@dataclass(frozen=True)
class Bundle:
    """Maps of one dimension at most that have nothing to do with each other, in one kernel."""

    parts: tuple[Rows, ...]

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(view for part in self.parts for view in part.views)
