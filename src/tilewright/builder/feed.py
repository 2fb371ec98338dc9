"""The staging memory that a pipeline's feeds go to, and the copies that take them there."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.builder import copy
from tilewright.builder.kernel import Builder
from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.ir.stmt import Action
from tilewright.plan.copy import Feed, LinearCopy
from tilewright.plan.tma import TmaPlan
from tilewright.tensor.grid import Grid
from tilewright.tensor.view import View


def offsets_in_slot(feeds: Sequence[Feed]) -> list[int]:
    """Where each feed's tile starts when they are staged one after another, and where they end."""
    offsets, end = [], 0
    for tile in (feed.staging for feed in feeds):
        offsets.append(arith.round_up(end, tile.alignment))
        end = offsets[-1] + tile.size_bytes
    return [*offsets, end]


class Slots:
    """Staging memory for `depth` steps of these feeds, or of any others that are no larger."""

    def __init__(self, k: Builder, feeds: Sequence[Feed], depth: int, alignment: int = 1) -> None:
        alignment = max(alignment, *(feed.staging.alignment for feed in feeds))
        self.slot_bytes = arith.round_up(offsets_in_slot(feeds)[-1], alignment)
        self._memory = k.staging(f"{feeds[0].view.name}_ring", self.slot_bytes * depth, alignment)

    def views(self, feeds: Sequence[Feed], slot: Index) -> list[View]:
        start = self._memory + slot * self.slot_bytes
        return [
            feed.staging.at(f"staged_{feed.view.name}", start + offset)
            for feed, offset in zip(feeds, offsets_in_slot(feeds), strict=False)
        ]


def plan_copies(
    k: Builder, feeds: Sequence[Feed], staged: Sequence[View], grid: Grid
) -> list[tuple[TmaPlan | LinearCopy, View]]:
    """Each copy, with the view that it fills. A tile that is turned takes several."""
    plans: list[tuple[TmaPlan | LinearCopy, View]] = []
    for feed, to in zip(feeds, staged, strict=True):
        view, tf32 = feed.view, feed.rounds_to_tf32
        if feed.lanes_along:
            plans += (
                (p, to) for p in copy.plan_transposed(k, view, to, grid, feed.lanes_along, tf32)
            )
        else:
            plans.append((copy.plan(k, Action.LOAD, view, to, grid, feed.loose, tf32), to))
    return plans
