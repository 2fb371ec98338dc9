"""Changing a fragment's layout: free, by shuffles, or through staging memory."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from tilewright.ir import arith
from tilewright.ir.expr import Expr, Var
from tilewright.tensor.fragment import LANE, SLOT, SUBGROUP, FragmentLayout, Level


class Route(Enum):
    FREE = "free"
    SHUFFLE = "shuffle"
    STAGED = "staged"


@dataclass(frozen=True)
class Move:
    """A target slot takes the source's `slot` of the source's `lane`; both may vary by lane."""

    slot: Expr
    lane: Expr


@dataclass(frozen=True)
class ReorderPlan:
    route: Route
    moves: dict[int, Move]


def _same_at(level: Level, source: FragmentLayout, target: FragmentLayout) -> bool:
    numbers = range(max(source.count(level), target.count(level)))
    placed = ((source.decode(level, n), target.decode(level, n)) for n in numbers)
    return all(
        not wanted or (held and have.only(source.tile) == want.only(source.tile))
        for (have, held), (want, wanted) in placed
    )


def same_lanes(source: FragmentLayout, target: FragmentLayout) -> bool:
    """Whether every lane already holds what the target gives it, in whatever slot."""
    return source == target or all(_same_at(level, source, target) for level in (LANE, SUBGROUP))


def plan_reorder(source: FragmentLayout, target: FragmentLayout, lane: Var) -> ReorderPlan:
    """Along a dimension that the source lacks, it is broadcast."""
    if same_lanes(source, target):
        moves = {
            slot: Move(arith.as_index(source.slot_at[coord.only(source.tile)]), lane)
            for slot, coord in target.slot_coords.items()
        }
        return ReorderPlan(Route.FREE, moves)
    if not _same_at(SUBGROUP, source, target):
        return ReorderPlan(Route.STAGED, {})
    place = target.place(lane, 0)[0]
    moves = {}
    for slot, coord in target.slot_coords.items():
        wanted = (coord + place).only(source.tile)
        moves[slot] = Move(*(arith.as_index(source.locate(wanted, lv)) for lv in (SLOT, LANE)))
    return ReorderPlan(Route.SHUFFLE, moves)
