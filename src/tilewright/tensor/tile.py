"""Named dimensions, and tiles and coordinates over them. A dimension is just its name."""

from __future__ import annotations

import itertools
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Self

from tilewright.ir import arith
from tilewright.ir.expr import Const, Index, Var, variable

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
        self._items = own = dict(items, **named)
        for dim, x in own.items():
            if type(x) is Const:
                own[dim] = int(x)

    @classmethod
    def _of(cls, items: dict[str, Index]) -> Self:
        """Takes over a dictionary that has no `Const`, as the planner makes very many of these."""
        new = object.__new__(cls)
        new._items = items
        return new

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

    def keys(self) -> KeysView[str]:
        return self._items.keys()

    def values(self) -> ValuesView[Index]:
        return self._items.values()

    def _significant(self) -> frozenset[tuple[str, Index]]:
        return frozenset(item for item in self._items.items() if item[1] != self.absent)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._significant() == other._significant()

    def __hash__(self) -> int:
        return hash(self._significant())

    def __or__(self, other: Mapping[str, Index]) -> Self:
        more = other if isinstance(other, _Named) else _Named(other)
        return self._of(self._items | more._items)

    def only(self, dims: Iterable[str]) -> Self:
        items = self._items
        return self._of({dim: items[dim] for dim in dims if dim in items})

    def without(self, dims: Iterable[str]) -> Self:
        dropped = set(dims)
        return self._of({dim: x for dim, x in self._items.items() if dim not in dropped})


class Coord(_Named):
    """A point; absent dimensions are 0."""

    absent = 0

    def __add__(self, other: Coord) -> Coord:
        total = self._items | other._items
        for dim, x in self._items.items():
            if x != 0 and dim in other._items:
                total[dim] = x if (y := other._items[dim]) == 0 else arith.plain(x + y)
        return Coord._of(total)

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
        return int(self._items.get(dim, 1))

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
