"""Named dimensions, and tiles and coordinates over them. A dimension is just its name."""

from __future__ import annotations

import itertools
from collections.abc import ItemsView, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Self

from tilewright.ir import arith
from tilewright.ir.expr import Index, Var, variable

_INDEX_RANGE = 2**48


@cache
def index_of(dim: str) -> Var:
    """The variable that stands for a dimension in a view. It never reaches a kernel."""
    return variable(f"{dim}_idx", low=-_INDEX_RANGE, high=_INDEX_RANGE)


class _Named(Mapping[str, Index]):
    """An immutable, ordered mapping from dimensions that has a value for absent ones too."""

    absent: ClassVar[int]

    def __init__(
        self, items: Mapping[str, Index] | Iterable[tuple[str, Index]] = (), /, **named: Index
    ) -> None:
        self._items = {dim: arith.plain(x) for dim, x in dict(items, **named).items()}

    def __getitem__(self, dim: str) -> Index:
        return self._items.get(dim, self.absent)

    def __contains__(self, dim: object) -> bool:
        return dim in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def items(self) -> ItemsView[str, Index]:
        return self._items.items()

    def _significant(self) -> frozenset[tuple[str, Index]]:
        return frozenset(item for item in self._items.items() if item[1] != self.absent)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._significant() == other._significant()

    def __hash__(self) -> int:
        return hash(self._significant())

    def __or__(self, other: Mapping[str, Index]) -> Self:
        return type(self)(self._items | dict(other.items()))

    def only(self, dims: Iterable[str]) -> Self:
        return type(self)((dim, self._items[dim]) for dim in dims if dim in self._items)

    def without(self, dims: Iterable[str]) -> Self:
        dropped = set(dims)
        return self.only(dim for dim in self if dim not in dropped)


class Coord(_Named):
    """A point; absent dimensions are 0."""

    absent = 0

    def __add__(self, other: Coord) -> Coord:
        return Coord((dim, self[dim] + other[dim]) for dim in {**self._items, **other._items})

    @property
    def is_zero(self) -> bool:
        return not self._significant()

    def __repr__(self) -> str:
        return f"({', '.join(f'{dim}={x}' for dim, x in self.items())})"


class Tile(_Named):
    """Extents, outermost first; absent dimensions are 1."""

    absent = 1

    @property
    def elements(self) -> Index:
        return arith.product(self.values())

    def extent(self, dim: str) -> int:
        """An extent that must be constant."""
        return int(self[dim])

    def origins(self, sub_tile: Tile | None = None) -> Iterator[Coord]:
        """The origin of each sub-tile, or each point, with the last dimension fastest."""
        steps = sub_tile or Tile()
        ranges = [range(0, self.extent(dim), steps.extent(dim)) for dim in self]
        return (Coord(zip(self, point, strict=True)) for point in itertools.product(*ranges))

    def unravel(self, position: Index) -> Coord:
        """The point at this position of `origins()`. The outermost dimension does not wrap."""
        point: dict[str, Index] = dict.fromkeys(self, 0)
        dims = [dim for dim in self if self[dim] != 1]
        for dim in reversed(dims):
            point[dim] = position if dim == dims[0] else position % self[dim]
            position = position // self[dim]
        return Coord(point)

    def __repr__(self) -> str:
        sized = (f"{d}{x}" if isinstance(x, int) else f"{d}({x})" for d, x in self.items())
        return " ".join(sized) or "one element"


@dataclass(frozen=True)
class Region:
    """A tile at an origin. A split that fails gives None: no region."""

    tile: Tile
    origin: Coord

    def __repr__(self) -> str:
        return f"{self.tile}" if self.origin.is_zero else f"{self.tile} at {self.origin}"


def nest(outer: Region | None, inner: Region | None) -> Region | None:
    """`inner`, which is relative to `outer`, in the coordinates that `outer` is in."""
    if outer is None or inner is None:
        return None
    return Region(inner.tile, outer.origin + inner.origin)
