"""2D block messages: a tile of a surface, clipped by the hardware, to or from registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.errors import KernelError
from tilewright.ir import arith, values
from tilewright.ir.expr import Index
from tilewright.ir.requirements import Prover
from tilewright.ir.stmt import Action, BlockShape, Transform
from tilewright.ir.types import Space, Type
from tilewright.plan.capabilities import Block2DRules, Capabilities
from tilewright.plan.reorder import same_lanes
from tilewright.plan.request import AccessPlan, Message, MessageKind, Plane, Refused, Request
from tilewright.plan.surface import Axis, find_surface
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Tile

_PLAN = "2D block"
_WORD_BITS = 32
_REDUCTION_BITS = 256


def _power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def payload_layout(
    shape: BlockShape, type_: Type, x: str, y: str, caps: Capabilities
) -> tuple[Layout, int]:
    """A message's register image, and how many elements of it go to a lane at a time."""
    if shape.transform is Transform.VNNI:
        unit = _WORD_BITS // type_.bits
        line = _power_of_two_above(shape.width) * unit
        blocks = [
            Block(y, unit, 1),
            Block(x, shape.width, unit),
            Block(y, shape.height // unit, line),
        ]
    elif shape.transform is Transform.TRANSPOSE:
        word = shape.bits // type_.bits
        line = _power_of_two_above(shape.height) * word
        unit = max(word, line // caps.lanes)
        blocks = [Block(x, word, 1), Block(y, shape.height, word), Block(x, shape.width, line)]
    else:
        line = _power_of_two_above(shape.width)
        unit = max(1, line // caps.lanes)
        blocks = [Block(x, shape.width, 1), Block(y, shape.height, line)]
    one = Layout(type_, tuple(blocks))
    return one.repeated(x, shape.count, one.size_bytes(caps.register_bytes) // type_.bytes), unit


def _shapes(request: Request, rules: Block2DRules, x: str, y: str) -> Iterator[BlockShape]:
    """The shapes that divide the tile: the fitting transform first, then the largest."""
    view = request.view
    packs_rows = request.reduction == y and view.type.bits < _WORD_BITS
    transforms = [Transform.VNNI] * packs_rows + [Transform.PLAIN]
    # A transpose moves words, and would part the halves of a wider element.
    transposes = request.layout is not None and view.type.bits <= _WORD_BITS
    transforms += [Transform.TRANSPOSE] * transposes
    # A packed block that ended inside a multiply's operand would split its registers.
    reduction_block = math.gcd(view.extents.extent(y), _REDUCTION_BITS // view.type.bits)
    for transform in transforms:
        bits = _WORD_BITS if transform is Transform.TRANSPOSE else view.type.bits
        fitting = [
            shape
            for action, shape in rules.shapes
            if (action, shape.transform, shape.bits) == (request.action, transform, bits)
            and view.extents.extent(x) * view.type.bits % (shape.count * shape.width * bits) == 0
            and view.extents.extent(y) % shape.height == 0
            and (transform is not Transform.VNNI or shape.height % reduction_block == 0)
        ]
        yield from sorted(fitting, key=lambda s: (s.width, s.height, s.count), reverse=True)


def _check_surface(
    request: Request, rules: Block2DRules, prover: Prover, x: Axis, y: Axis, offset_bytes: Index
) -> None:
    size = request.view.type.bytes
    width, pitch = x.size * size, y.stride * y.step * size
    aligned = request.view.pointer.multiple % rules.base_alignment == 0
    multiples = [
        (offset_bytes if aligned else 1, rules.base_alignment, "the base"),
        (width, rules.width_alignment, "the width"),
        (x.start * size, rules.width_alignment, "the first column"),
        (pitch, rules.pitch_alignment, "the pitch"),
        (y.start, y.step, "the first row"),
        (y.size, y.step, "the height"),
    ]
    for value, divisor, what in multiples:
        if not prover.requires_multiple(value, divisor):
            raise Refused(_PLAN, f"{what} to be a multiple of {divisor}")
    bounds = [
        (rules.min_width_bytes, width, f"rows of {rules.min_width_bytes} bytes or more"),
        (width, pitch, "rows that do not overlap"),
        (pitch, rules.max_extent - 1, f"a pitch below {rules.max_extent} bytes"),
        (y.size // y.step, rules.max_extent, f"at most {rules.max_extent} rows"),
    ]
    for smaller, larger, need in bounds:
        if not prover.requires(arith.less(smaller, larger + 1)):
            raise Refused(_PLAN, need)


def _from_first_row(rows: Axis) -> tuple[Axis, Index]:
    """The same rows with a start and a size that their step divides, and the elements skipped.

    Every second row from -1, of 7, is every second from -2 of the 6 that follow row 0.
    """
    skipped = rows.start % rows.step
    size = arith.ceil_div(rows.size - skipped, rows.step) * rows.step
    return replace(
        rows, start=rows.start // rows.step * rows.step, size=size
    ), skipped * rows.stride


def plan_block_2d(request: Request, caps: Capabilities) -> AccessPlan:
    view, rules, prover = request.view, caps.block_2d, request.prover()
    if rules is None or view.space is not Space.GLOBAL:
        raise Refused(_PLAN, "global memory on a target that has such messages")
    surface = find_surface(request, prover, _PLAN)
    order = sorted(surface.moving, key=lambda dim: surface.moving[dim].stride != 1)
    if len(order) != 2 or surface.moving[order[0]].stride * surface.moving[order[0]].step != 1:
        raise Refused(_PLAN, "a tile of two dimensions, one of them contiguous")
    x, y = order
    columns, rows, size = surface.moving[x], surface.moving[y], view.type.bytes
    base = surface.offset
    if y in request.loose and arith.as_index(rows.size).low >= rows.step > 1:
        rows, skipped = _from_first_row(rows)
        base += skipped
    offset = arith.as_index(sum((a.start * a.stride for a in surface.fixed), base) * size)
    _check_surface(request, rules, prover, columns, rows, offset)
    mask = values.all_of(arith.within(a.start, a.size) for a in surface.fixed if a.can_fail)

    for shape in _shapes(request, rules, x, y):
        image, unit = payload_layout(shape, view.type, x, y, caps)
        tile, payload = image.tile, image.size_bytes(caps.register_bytes)
        across, down = (view.extents.extent(d) // tile.extent(d) for d in (x, y))
        image = image.repeated(x, across, payload // size).repeated(
            y, down, payload // size * across
        )
        try:
            layout = FragmentLayout.from_image(image, caps.lanes, unit)
        except KernelError:
            continue
        delivers = request.layout is None or same_lanes(layout, request.layout)
        if not delivers or payload > (request.payload_bytes or rules.payload_bytes):
            continue
        slots = payload // size // caps.lanes
        messages = tuple(
            Message(
                at,
                offset,
                mask,
                tuple(range(number * slots, (number + 1) * slots)),
                (columns.start + at[x]) * view.type.bits // shape.bits,
                rows.start // rows.step + at[y],
            )
            for number, at in enumerate(
                Tile({y: view.extents[y], x: view.extents[x]}).origins(tile)
            )
        )
        extents = (columns.size * size, rows.size // rows.step, rows.stride * rows.step * size)
        return AccessPlan(
            request,
            MessageKind.BLOCK_2D,
            tile,
            layout,
            messages,
            prover.relied_on,
            plane=Plane(shape, unit, *map(arith.as_index, extents)),
            image=image,
            payload_bytes=0 if request.action is Action.PREFETCH else payload * len(messages),
            header_bytes=caps.register_bytes * len(messages),
        )
    raise Refused(_PLAN, f"a block shape that divides {view.extents} and gives the layout wanted")
