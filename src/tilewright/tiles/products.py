"""How a multiply is done, and how a tile of values is spread over a group's registers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from tilewright.builder.kernel import Builder
from tilewright.builder.output import choose_piece
from tilewright.ir.expr import TRUE, Expr
from tilewright.ir.types import Type
from tilewright.plan.multiply import MultiplyPlan
from tilewright.tensor.fragment import OWN, FragmentLayout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View
from tilewright.tiles.place import Place


@dataclass(frozen=True)
class Distribution:
    """Which lane holds which element of the current tile.

    With a `product`, the layout covers only the part that one of that product's warpgroups has.
    """

    layout: FragmentLayout
    product: MatrixProduct | None = None

    def projected(self, dims: Collection[str]) -> Distribution:
        return replace(self, layout=self.layout.projected([*dims, OWN]))

    def start(self, consumer: Expr) -> Coord:
        """Where a subgroup's part lies in the tile."""
        if self.product is None:
            return Coord()
        return self.product.start_of(consumer // self.product.plan.instruction.subgroups)

    def __str__(self) -> str:
        return str(self.layout)


@dataclass(frozen=True)
class MatrixProduct:
    """By a multiply instruction. The plan's m, n and k each count through some of the program's
    dimensions, outermost first: the rows of a halo's tile are a box of positions.

    A `renumbered` layout has the accumulator's registers with their rows and columns in another
    order, in which the operands must then be given.
    """

    plan: MultiplyPlan
    m: Tile
    n: Tile
    k: Tile
    renumbered: FragmentLayout | None = None

    @staticmethod
    def of(plan: MultiplyPlan, **roles: Tile) -> MatrixProduct:
        """A role that is not given is the dimension of its own name."""
        m, n, k = (roles.get(role, plan.tile.only(role)) for role in "mnk")
        return MatrixProduct(plan, m, n, k)

    @property
    def roles(self) -> dict[str, Tile]:
        return {"m": self.m, "n": self.n, "k": self.k}

    @cached_property
    def names(self) -> dict[str, str]:
        """The role of each dimension that has one to itself, and new names for any in the way."""
        own = {next(iter(dims)): role for role, dims in self.roles.items() if len(dims) == 1}
        return {role: f"{role}_" for dim, role in own.items() if dim != role} | own

    def _boxed(self, tile: Tile) -> Tile:
        """Extents along m and n, as extents along the dimensions that those count through."""
        boxed = Tile()
        for role in sorted(tile, key=lambda role: len(self.roles[role]) > 1):
            box, left = self.roles[role], tile.extent(role)
            for dim in reversed(list(box)):
                box |= {dim: min(box.extent(dim), left)}
                left //= box.extent(dim)
            boxed |= box
        return boxed

    @cached_property
    def distribution(self) -> Distribution:
        """Of the accumulator."""
        layout = self.renumbered or self.plan.accumulator
        layout = layout.renamed({role: dim for dim, role in self.names.items()})
        for role in "mn":
            if len(self.roles[role]) > 1:
                layout = layout.unfused(role, self._boxed(self.plan.warpgroup_tile.only(role)))
        return Distribution(layout, self)

    def start_of(self, warpgroup: Expr) -> Coord:
        at = self.plan.warpgroup_region(warpgroup).origin
        return self.m.unravel(at["m"]) + self.n.unravel(at["n"])

    def piece(self, type_: Type) -> Tile:
        """How much of a warpgroup's results to finish at a time."""
        if self.renumbered:
            return self.plan.warpgroup_tile
        return self._boxed(choose_piece(self.plan.accumulator, type_))

    def as_matrix(self, view: View) -> View:
        """Over m, n and k. Only a whole view can have several dimensions in one role."""
        if names := {old: new for old, new in self.names.items() if old != new}:
            view = view.rename(names)
        for role, dims in self.roles.items():
            if len(dims) > 1 and any(dim in view.sizes for dim in dims):
                view = view.fuse(role, dims)
        return view

    def from_matrix(self, view: View) -> View:
        names = {new: old for old, new in self.names.items() if old != new}
        return view.rename(names) if names else view

    def __str__(self) -> str:
        return self.plan.instruction.name


@dataclass(frozen=True)
class LaneProduct:
    """Each lane multiplies a tile of its own over `dims`, and loads overlapping windows only once.

    `vectors` gives, for each operand, an axis and how many of its elements one load should take.
    Products are made in `type`. A term is left out where `exists`, of `index_of` variables, fails.
    """

    dims: tuple[str, ...]
    vectors: tuple[tuple[str, int], ...]
    type: Type
    exists: Expr = TRUE

    def __str__(self) -> str:
        return "each lane"


class BlockProduct(ABC):
    """A method of multiplying blocks that are too large for registers, in a thread's cache.

    It decides how its operands and its accumulator lie there, so it stages them too.
    """

    name: str

    @abstractmethod
    def stage_rows(self, k: Builder, step: Place) -> View: ...

    @abstractmethod
    def fill_panel(self, k: Builder, step: Place, panel: Expr) -> None: ...

    @abstractmethod
    def multiply(self, k: Builder, step: Place, rows: View, panel: Expr, sums: Expr) -> None: ...

    @abstractmethod
    def results(self, k: Builder, step: Place, sums: Expr) -> View:
        """The finished sums, over the block's rows and columns."""

    def __str__(self) -> str:
        return self.name


class CacheProduct(ABC):
    """A method of multiplying tiles that the program has laid out in a thread's cache itself."""

    @abstractmethod
    def multiply(self, k: Builder, step: Place, a: View, b: View, sums: View) -> None: ...


Product: TypeAlias = MatrixProduct | LaneProduct | BlockProduct | CacheProduct
