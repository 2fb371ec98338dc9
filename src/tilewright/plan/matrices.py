"""Moving 8 x 8 matrices of 16-bit elements between staging memory and tensor-core fragments.

Such a fragment has, along one dimension, 2 slots then 4 lanes, and along another 8 lanes. Each
lane gives the address of one 16-byte row, and either dimension may be the contiguous one.
"""

from __future__ import annotations

from tilewright.ir.types import Space
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.request import AccessPlan, Message, MessageKind, Refused, Request
from tilewright.plan.run import prove_run
from tilewright.tensor.fragment import LANE, SLOT, FragmentLayout
from tilewright.tensor.tile import Coord, Tile

_SIDE = 8
_ROW_BYTES = 16


def _matrix_dims(layout: FragmentLayout) -> tuple[str, str]:
    """The dimensions of a matrix's columns and rows."""
    columns = rows = None
    for dim in layout.tile:
        digits = [
            (d.size, d.level, d.stride if d.level is LANE else 0) for d in layout.digits_of(dim)
        ]
        if digits[:2] == [(2, SLOT, 0), (4, LANE, 1)]:
            columns = dim
        elif digits[0] == (_SIDE, LANE, 4):
            rows = dim
    if columns is None or rows is None:
        raise Refused("matrix move", "a tensor-core fragment")
    return columns, rows


def plan_matrices(request: Request, caps: Capabilities) -> AccessPlan:
    view, layout, prover = request.view, request.layout, request.prover()
    if layout is None or view.space is not Space.STAGING or view.type.bits != 16:
        raise Refused("matrix move", "a fragment of 16-bit elements and staging memory")
    columns, rows = _matrix_dims(layout)
    contiguous = [
        d for d in (columns, rows) if prove_run(request, Tile({d: _SIDE}), _ROW_BYTES, prover)
    ]
    if not contiguous or request.masks(prover):
        raise Refused("matrix move", "aligned rows of 16 bytes and no mask")
    transposed = contiguous[0] == rows
    corners = [c for c in layout.slot_coords.values() if c[columns] % 2 == 0]
    count = next(n for n in (4, 2, 1) if _group_evenly(corners, n))
    place = layout.place(0, request.subgroup)[0]
    row = Coord({columns if transposed else rows: request.lane % _SIDE})
    which = request.lane // _SIDE
    messages = []
    for start in range(0, len(corners), count):
        group = corners[start : start + count]
        first = corner = group[0]
        for bit in (1, 2)[: count // 2]:
            corner += Coord((d, which // bit % 2 * (group[bit][d] - first[d])) for d in layout.tile)
        slots = [layout.slot_at[c + Coord({columns: i})] for c in group for i in (0, 1)]
        offset = view.offset_bytes(place + corner + row)
        messages.append(Message(first, offset, view.test(first, []), tuple(slots)))
    tile = Tile({rows: _SIDE, columns: _SIDE})
    return AccessPlan(
        request,
        MessageKind.MATRICES,
        tile,
        layout,
        tuple(messages),
        prover.relied_on,
        transposed=transposed,
        payload_bytes=layout.slots * caps.lanes * view.type.bytes,
    )


def _group_evenly(corners: list[Coord], count: int) -> bool:
    """Four matrices share a message only if two bits of the lane can add up to each corner."""
    groups = [corners[i : i + count] for i in range(0, len(corners), count)]
    return len(corners) % count == 0 and all(
        count < 4 or g[0] + g[3] == g[1] + g[2] for g in groups
    )
