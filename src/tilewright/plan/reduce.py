"""Reducing a fragment over some dimensions: first within each lane, then across lanes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from tilewright.plan.request import Refused
from tilewright.tensor.fragment import LANE, SLOT, FragmentLayout


@dataclass(frozen=True)
class ReducePlan:
    """A reduction in registers: within each lane, and then by butterfly shuffles.

    Each slot of `layout` combines the source's `slots`, and then its lane with those at each XOR of
    `butterfly`. Every lane that took part ends with a copy.
    """

    layout: FragmentLayout
    slots: dict[int, list[int]]
    butterfly: tuple[int, ...]


def plan_reduce(source: FragmentLayout, dims: Collection[str]) -> ReducePlan:
    layout = source.projected(source.tile.without(dims))
    slots: dict[int, list[int]] = {slot: [] for slot in layout.slot_coords}
    for slot, coord in source.slot_coords.items():
        slots[layout.slot_at[coord.without(dims)]].append(slot)
    butterfly: list[int] = []
    for digit in source.digits:
        if digit.dim in dims and digit.level is not SLOT:
            if digit.level is not LANE or (digit.size * digit.stride).bit_count() != 1:
                raise Refused("reduction", f"{digit.dim} in slots or a power of two of lanes")
            butterfly += [digit.stride << bit for bit in range(digit.size.bit_length() - 1)]
    return ReducePlan(layout, slots, tuple(butterfly))
