"""One way to run a contraction by the staged schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.schedules.staged.costs import Extents, Sharing
from tilewright.schedules.staged.form import Window
from tilewright.tensor.tile import Tile


@dataclass(frozen=True)
class Offer:
    """`tile` is the method's. Winograd takes `windows`, with its vectors along `channels`."""

    sharing: Sharing
    instruction: MultiplyInstruction
    rows: int
    width: int
    unroll: int
    tile: Extents
    block: Extents
    windows: Sequence[Window] = ()
    channels: str = ""
    skips: bool = False

    @property
    def clocks(self) -> float:
        return self.sharing.clocks

    def label(self, swapped: bool) -> str:
        sharing = self.sharing
        kind = "winograd" if self.windows else f"staged/{self.instruction.family}"
        tile = Tile(self.tile) if self.tile else "lines"
        label = f"{kind} {self.rows}x{self.width} {tile}, blocks {Tile(self.block)}"
        label += f", {sharing.panels} panels, {sharing.splits} splits"
        flags = {"swapped": swapped, "packed": sharing.packs, "prefetched": sharing.fetches}
        flags["skipping"] = self.skips
        return label + "".join(f", {word}" for word, holds in flags.items() if holds)
