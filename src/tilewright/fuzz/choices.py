"""The random choices that all kinds of trial share: sizes, and places in memory."""

from __future__ import annotations

from dataclasses import replace
from random import Random
from typing import TypeVar

from tilewright.fuzz.trial import Stored, Trial

Item = TypeVar("Item")

WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
# A vector, a row of 16 or 64 bytes, a matrix instruction, a tile, or the longest TMA tile.
_UNITS = (4, 8, 8, 16, 16, 32, 32, 64, 64, 128, 256)


class Chooser:
    """`on_edges` takes sizes from the edges where a plan changes."""

    def __init__(self, chance: Random, on_edges: bool) -> None:
        self._chance, self._on_edges = chance, on_edges
        self._scale = 1
        self._is_aligned = self.odds(0.35 if on_edges else 0.8)

    def odds(self, share: float) -> bool:
        return self._chance.random() < share

    def one(self, *items: Item) -> Item:
        return self._chance.choice(items)

    def size(self, most: int) -> int:
        """Up to about `most`, or a multiple of that on a faster target."""
        most *= self._scale
        if not (self._on_edges or (self._is_aligned and self.odds(0.92))):
            return self._chance.randint(1, self.one(4, most, most))
        unit = self.one(*(unit for unit in _UNITS if unit <= max(2 * most, 4)))
        size = unit * self._chance.randint(1, max(1, most // unit))
        if not self._on_edges:
            return max(size, 8)
        if self._is_aligned:
            return max(size + self.one(-8, 0, 0, 8), 8)
        return self.one(size - 1, size - 1, size, size + 1, size + 1, self.one(1, 2, 3))

    def untidy(self, stored: Stored, is_input: bool, trial: Trial) -> Stored:
        """With one departure from a dense, aligned array."""
        on_device = trial.target.startswith("cuda") and not trial.interpreted
        changes = [
            replace(stored, gap=self.one(8, 16, self._chance.randint(1, 9))),
            replace(stored, offset=self.one(1, 2, 4, 8), at_end=False),
            replace(stored, order=str(self._chance.randrange(100))),
            replace(stored, step=self.one(2, 3, *[-1, -2] * (not on_device))),
            replace(stored, repeats=is_input),
        ]
        if not (stored.packed_axis or stored.group_size):
            changes.append(replace(stored, block=self.one(4, 8, 16)))
        return self.one(*changes)
