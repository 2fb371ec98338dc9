"""What it takes to load a small tile of a view, in plain numbers: the cost model asks it often."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.schedules.analysis.order import significant
from tilewright.schedules.assembly import SECTOR_BYTES
from tilewright.tensor.motion import motion
from tilewright.tensor.view import View

_BANK_BYTES = 4


class Reach(NamedTuple):
    """Words at the same place in different lines share a bank, and are read in turn."""

    addresses: int
    sectors: int
    lines: int
    bank_passes: int


@lru_cache(maxsize=512)
def _reached(moves: tuple[tuple[int, int], ...]) -> frozenset[int]:
    """The positions that these `(step, count)` moves reach together."""
    reached = {0}
    for step, count in moves:
        reached = {position + step * i for position in reached for i in range(count)}
    return frozenset(reached)


@lru_cache(maxsize=4096)
def _reach(moves: tuple[tuple[int, int], ...], word_bytes: int, line_bytes: int) -> Reach:
    offsets = _reached(moves)
    words, sectors, lines = (
        {offset - offset % size for offset in offsets}
        for size in (word_bytes, SECTOR_BYTES, line_bytes)
    )
    passes = max(Counter(word % line_bytes for word in words).values())
    return Reach(len(offsets), len(sectors), len(lines), passes)


def _span(steps: Mapping[str, int], tile: Mapping[str, int]) -> int:
    return 1 + sum(abs(step) * (tile[dim] - 1) for dim, step in steps.items())


class Footprint:
    """`is_even` is false if some dimension does not move the tensor by constant steps."""

    def __init__(self, view: View) -> None:
        indexing = view.indexing
        self.element_bytes, self.is_masked, self.is_even = (
            view.type.bytes,
            bool(indexing.masks),
            True,
        )
        self.strides = {dim: typical(indexing.stride_of(dim)) for dim in view.sizes}
        self._steps: dict[str, dict[str, int]] = {}
        for axis, position in indexing.axes.items():
            along = motion(position, significant(view.sizes))
            self._steps[axis], self.is_even = along.steps, self.is_even and along.is_even
        blocks = indexing.layout.normalised().blocks
        inner = next((block for block in blocks if block.stride == 1), None)
        self.axis = inner.dim if inner else next(iter(indexing.axes), "")
        lengths = [b.size if b is inner else b.known_stride for b in blocks]
        alignment = view.pointer.multiple // self.element_bytes if inner else 1
        self._alignment = math.gcd(alignment, *(arith.as_index(n).multiple for n in lengths))
        self._start = arith.terms_of(indexing.axes.get(self.axis, 0))[1]

    def elements(self, tile: Mapping[str, int]) -> int:
        return math.prod(self._along(axis, tile) for axis in self._steps)

    def box_elements(self, tile: Mapping[str, int]) -> int:
        """With those that strides and dilations step over."""
        return math.prod(_span(steps, tile) for steps in self._steps.values())

    def _along(self, axis: str, tile: Mapping[str, int]) -> int:
        moves = [(step, tile[dim]) for dim, step in self._steps[axis].items() if tile[dim] > 1]
        return len(_reached(tuple(moves))) if len(moves) > 1 else moves[0][1] if moves else 1

    def loads(
        self, tile: Mapping[str, int], counts: Mapping[str, int], most: int
    ) -> tuple[int, int]:
        """How many loads of at most `most` elements the tile takes, and their width."""
        steps = self._steps.get(self.axis, {})
        span = _span(steps, tile)
        first = self._start + sum(min(0, step * (tile[dim] - 1)) for dim, step in steps.items())
        jumps = (step * tile[dim] for dim, step in steps.items() if counts[dim] > 1)
        width = math.gcd(self._alignment, most, *jumps)
        while width > span:
            width //= 2
        along = self._along(self.axis, tile) if steps else 1
        vectors = min(along, -(-(span + first % width) // width))
        return self.elements(tile) // along * vectors, width

    def reach(self, lanes: Sequence[tuple[str, int, int]], width: int, line_bytes: int) -> Reach:
        """What one load of `width` elements for each lane meets.

        `lanes` has, innermost first, a dimension, the step between lanes along it, and their count.
        """
        size = self.element_bytes
        jumps = ((self.strides.get(dim, 0) * step * size, count) for dim, step, count in lanes)
        moves = tuple((jump, count) for jump, count in jumps if jump and count > 1)
        return _reach(moves, max(_BANK_BYTES, width * size), line_bytes)
