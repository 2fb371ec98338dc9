"""How a tile lies in staging memory, and how it gets there.

A `Fetching` method describes a copy, so that a pipeline can start it some steps ahead. A `Copying`
one makes its copy on the spot.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.builder.block_staging import stage_block
from tilewright.builder.kernel import Builder
from tilewright.builder.multiply import operand_feed
from tilewright.ir import arith
from tilewright.ir.expr import Expr
from tilewright.ir.types import Type
from tilewright.plan.copy import Feed, contiguous_dim
from tilewright.tensor.flat import flattened
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide
from tilewright.tiles.place import Place
from tilewright.tiles.products import BlockProduct, MatrixProduct

_ROW_GRAIN = 32  # 16-bit elements
_PLACING = ("layout", "shape", "axes", "masks", "sizes", "parts")


class Fetching(ABC):
    @abstractmethod
    def feed(self, source: View, place: Place) -> Feed: ...

    def read(self, copy: View, source: View, place: Place) -> View:
        """The current tile of the source, given the feed's copy."""
        return copy


class Copying(ABC):
    @abstractmethod
    def copy(self, k: Builder, source: View, place: Place) -> View:
        """The current tile of the source, in staging memory."""


def whole_row(view: View, extents: Tile) -> str | None:
    """The contiguous dimension of a 16-bit view, if one tile has all of it."""
    dim = contiguous_dim(view)
    size = view.sizes[dim] if dim else None
    is_whole = dim and isinstance(size, int) and size <= extents.extent(dim)
    return dim if is_whole and view.type.bits == 16 else None


def staged_extents(view: View, extents: Tile) -> Tile:
    """A whole row is padded, since narrow swizzles would cut its copy into many short ones."""
    own = Tile((dim, extents[dim]) for dim in view.sizes)
    if (dim := whole_row(view, extents)) and own.extent(dim) > _ROW_GRAIN:
        return own | {dim: arith.round_up(own.extent(dim), _ROW_GRAIN)}
    return own


def is_same_tile(view: View, other: View, extents: Tile) -> dict[str, str] | None:
    """If the other's tile is this one's but for the name of its whole rows, the change of names."""
    if view is other:
        return {}
    new, old = whole_row(view, extents), whole_row(other, extents)
    if not (new and old and view.pointer is other.pointer and extents[new] == extents[old]):
        return None
    ours, theirs = view.indexing, other.rename({old: new}).indexing
    is_same = all(getattr(ours, x) == getattr(theirs, x) for x in _PLACING)
    return {old: new} if is_same else None


@dataclass(frozen=True)
class AsOperand(Fetching):
    """In the form that a multiply instruction reads. `side` is m for `a`, and n for `b`.

    With `whole_rows`, it has the `staged_extents`.
    """

    product: MatrixProduct
    side: str
    whole_rows: bool = False

    def feed(self, source: View, place: Place) -> Feed:
        if self.whole_rows:
            place = replace(place, extents=staged_extents(source, place.extents))
        tile = self.product.as_matrix(place.tile(source))
        return operand_feed(self.product.plan, tile, self.side, self.whole_rows)

    def read(self, copy: View, source: View, place: Place) -> View:
        return self.product.from_matrix(copy)


@dataclass(frozen=True)
class Renamed(Copying):
    """A tile that is staged already, under other names."""

    names: Mapping[str, str]

    def copy(self, k: Builder, source: View, place: Place) -> View:
        return source.rename(self.names)


@dataclass(frozen=True)
class AsItIs(Fetching):
    """For lanes to load. Along the `loose` dimensions, what lies past the end is never used."""

    loose: frozenset[str] = frozenset()

    def feed(self, source: View, place: Place) -> Feed:
        return Feed(place.tile(source), loose=self.loose)


class Given(Copying):
    """The source is already where it is wanted, and its origin is the current tile's."""

    def copy(self, k: Builder, source: View, place: Place) -> View:
        return place.whole(source)


@dataclass(frozen=True)
class AsBlock(Copying):
    """With its padding written out and its type converted, and each window's span held once."""

    block: Tile
    windows: Sequence[Slide]
    type: Type
    innermost: str

    def copy(self, k: Builder, source: View, place: Place) -> View:
        form = self.windows, self.type, self.innermost
        return stage_block(k, flattened(source), self.block, place.origin, *form)


@dataclass(frozen=True)
class AsRows(Copying):
    product: BlockProduct

    def copy(self, k: Builder, source: View, place: Place) -> View:
        return self.product.stage_rows(k, place)


@dataclass(frozen=True)
class AsPanel(Copying):
    """To `memory`, which may be a workspace that another kernel reads."""

    product: BlockProduct
    memory: Expr

    def copy(self, k: Builder, source: View, place: Place) -> View:
        self.product.fill_panel(k, place, panel := place.bind(self.memory))
        return replace(source, pointer=panel)


@dataclass(frozen=True)
class AsResults(Copying):
    """Of a product's accumulator."""

    product: BlockProduct

    def copy(self, k: Builder, source: View, place: Place) -> View:
        return self.product.results(k, place, source.pointer)
