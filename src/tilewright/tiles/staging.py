"""How a tile lies in staging memory, and how it gets there.

A `Fetching` method describes a copy, so that a pipeline can start it some steps ahead. A `Copying`
one makes its copy on the spot.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.builder.block_staging import stage_block
from tilewright.builder.kernel import Builder
from tilewright.builder.multiply import operand_feed
from tilewright.ir.expr import Expr
from tilewright.ir.types import Type
from tilewright.plan.copy import Feed
from tilewright.tensor.flat import flattened
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide
from tilewright.tiles.place import Place
from tilewright.tiles.products import BlockProduct, MatrixProduct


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


@dataclass(frozen=True)
class AsOperand(Fetching):
    """In the form that a multiply instruction reads. `side` is m for `a`, and n for `b`."""

    product: MatrixProduct
    side: str

    def feed(self, source: View, place: Place) -> Feed:
        tile = self.product.as_matrix(place.tile(source))
        return operand_feed(self.product.plan, tile, self.side)

    def read(self, copy: View, source: View, place: Place) -> View:
        return self.product.from_matrix(copy)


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
