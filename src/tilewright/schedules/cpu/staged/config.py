"""One way to run a contraction by the staged schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.schedules.assembly import Kind, kind_of
from tilewright.schedules.cpu.staged.cost import Extents, Sharing
from tilewright.tensor.tile import Tile
from tilewright.tensor.window import Slide


def tile_text(rows: int, width: int, tile: Extents) -> str:
    return f" {rows}x{width} {Tile(tile) if tile else 'lines'},"


def block_text(block: Extents) -> str:
    return f" blocks {Tile(block)}"


@dataclass(frozen=True)
class Config:
    """`tile` is the method's. Winograd takes `windows`, with its vectors along `channels`."""

    sharing: Sharing
    instruction: MultiplyInstruction
    rows: int
    width: int
    unroll: int
    tile: Extents
    block: Extents
    windows: Sequence[Slide] = ()
    channels: str = ""
    skips: bool = False

    @property
    def clocks(self) -> float:
        return self.sharing.clocks

    def label(self, swapped: bool) -> str:
        sharing = self.sharing
        name = "winograd" if self.windows else f"staged/{self.instruction.family}"
        label = f"{name}{tile_text(self.rows, self.width, self.tile)}{block_text(self.block)}"
        label += f", {sharing.panels} panels, {sharing.splits} splits"
        return ", ".join((label, *self._features(swapped)))

    def kind(self, swapped: bool) -> Kind:
        name = ("winograd",) if self.windows else ("staged", self.instruction.family)
        return kind_of(
            *name, *self._features(swapped), lines=not self.tile, splits=self.sharing.splits > 1
        )

    def _features(self, swapped: bool) -> Kind:
        packs, fetches = self.sharing.packs, self.sharing.fetches
        return kind_of(swapped=swapped, packed=packs, prefetched=fetches, skipping=self.skips)
