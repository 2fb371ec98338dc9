"""Messages that give each lane a whole row of adjacent elements, aligned or not.

A CPU's dot product takes a 32-bit word of narrow elements from each lane. Its matrix unit takes a
tile of sixteen 64-byte rows, which is the same thing with longer rows.
"""

from __future__ import annotations

from tilewright.plan.request import AccessPlan, Message, MessageKind, Refused, Request
from tilewright.plan.run import prove_run
from tilewright.tensor.fragment import SLOT, FragmentLayout
from tilewright.tensor.tile import Tile


def row_of(layout: FragmentLayout) -> Tile:
    """What one lane holds, outermost first."""
    return Tile((d.dim, d.size) for d in reversed(layout.digits) if d.level is SLOT)


def plan_rows(request: Request, row: Tile) -> AccessPlan:
    layout, view = request.layout, request.view
    assert layout is not None
    prover = prove_run(request, row, 1, request.prover())
    if prover is None:
        raise Refused("rows", f"each {row} of {view.name} to be adjacent, under one mask")
    place, masks = layout.place(request.lane, 0)[0], request.masks(prover)
    messages = tuple(
        Message(
            start,
            view.offset_bytes(start + place),
            view.test(start + place, masks),
            tuple(layout.slot_at[start + element] for element in row.origins()),
        )
        for start in layout.slot_coords.values()
        if all(start[dim] % size == 0 for dim, size in row.items())
    )
    return AccessPlan(request, MessageKind.SCATTERED, row, layout, messages, prover.relied_on)
