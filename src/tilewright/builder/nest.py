"""Loop nests, as nested loops or as an odometer that any flat loop can advance."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tilewright.builder.kernel import Builder
from tilewright.ir import arith
from tilewright.tensor.tile import Coord, Tile


@contextmanager
def nest(k: Builder, counts: Tile, starts: Coord | None = None) -> Iterator[Coord]:
    """A loop for each dimension, outermost first."""
    with ExitStack() as loops:
        ranges = ((dim, end, (starts or Coord())[dim]) for dim, end in counts.items())
        yield Coord((dim, loops.enter_context(k.loop(dim, *ends))) for dim, *ends in ranges)


class Odometer:
    """Its own position in a nest, from any start. Two of them are two independent streams."""

    def __init__(self, k: Builder, counts: Tile, start: Coord | None = None) -> None:
        self._k, self._counts = k, counts
        self._wheels = {
            dim: k.mutable(dim, (start or Coord())[dim], 0, arith.as_index(count).high - 1)
            for dim, count in counts.items()
            if count != 1
        }
        self.position = Coord(dict.fromkeys(counts, 0)) | self._wheels

    def advance(self) -> None:
        """After the last position comes the first."""
        self._carry(list(self._wheels))

    def _carry(self, dims: list[str]) -> None:
        if dims:
            k, wheel = self._k, self._wheels[dims[-1]]
            with k.when(wheel + 1 < self._counts[dims[-1]]):
                k.assign(wheel, wheel + 1)
            with k.otherwise():
                k.assign(wheel, 0)
                self._carry(dims[:-1])
