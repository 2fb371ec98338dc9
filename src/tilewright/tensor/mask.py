"""Masks: which elements of a view exist."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.ir import arith
from tilewright.ir.expr import TRUE, Expr, Index
from tilewright.tensor.tile import Coord, Region, Tile


@dataclass(frozen=True)
class Mask:
    """The test `0 <= value < bound`. Its name is the tensor axis or view dimension it bounds."""

    name: str
    value: Expr
    bound: Index

    @property
    def test(self) -> Expr:
        return arith.within(self.value, self.bound)

    def mapped(self, change: Callable[[Expr], Expr]) -> Mask:
        return Mask(self.name, change(self.value), self.bound)

    def __repr__(self) -> str:
        return f"0 <= {self.value} < {self.bound}"


@dataclass(frozen=True)
class MaskTable:
    """A predicate for each point of a tile; one that is not listed is true."""

    tile: Tile
    predicates: dict[Coord, Expr]

    def __getitem__(self, point: Coord) -> Expr:
        return self.predicates.get(point, TRUE)

    def sub(self, region: Region) -> MaskTable:
        return MaskTable(region.tile, {p: self[p + region.origin] for p in region.tile.origins()})

    def flat(self) -> list[Expr]:
        return [self[point] for point in self.tile.origins()]


def coarsen(predicates: Sequence[Expr], factor: int) -> list[Expr] | None:
    """One predicate for each `factor` neighbours, if they all agree."""
    coarse = list(predicates[::factor])
    return coarse if [p for p in coarse for _ in range(factor)] == list(predicates) else None


def fold_onto_lanes(predicates: Sequence[Expr], lanes: int) -> list[Expr] | None:
    """One predicate a lane, element `i` going to lane `i % lanes`, if they all agree."""
    first = list(predicates[:lanes])
    return first if first * (len(predicates) // lanes) == list(predicates) else None
