"""1D messages: blocks (one address) and scattered messages (an address for each lane).

If the consumer needs a layout, its digits say which runs to try. Otherwise the view's own order
in memory does, and the layout follows from the messages.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import takewhile

from tilewright.ir import arith
from tilewright.ir.requirements import Prover
from tilewright.ir.stmt import Action
from tilewright.ir.types import Space
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.request import AccessPlan, Message, MessageKind, Refused, Request
from tilewright.plan.run import doublings, prove_run
from tilewright.tensor.algebra import largest_inner_tile, restride
from tilewright.tensor.fragment import COPIES, LANE, SLOT, FragmentLayout, Level
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile

_WORD_BYTES = 4
_ATOMICS = (Action.ATOMIC_ADD, Action.ATOMIC_FLOAT_ADD)


def _longest_run(
    request: Request, order: Layout, limit: int, prover: Prover, caps: Capabilities, block: bool
) -> tuple[Tile, Prover]:
    """The longest run of at most `limit` elements that a block, or a slot, can move."""
    rules, size = caps.linear, request.view.type.bytes
    stores = request.action is Action.STORE
    block_alignment = rules.block_store_alignment if stores else rules.block_load_alignment
    best = Tile(), prover
    runs = list(doublings(order, limit))
    # A block that is masked by lane has one length, so a shorter run is worth no proof.
    for run in runs[-1:] if block and rules.block_lane_masks else runs:
        run_bytes = int(run.elements) * size
        alignment = min(block_alignment or size, run_bytes) if block else run_bytes
        # Facts are assumed only to fill one register; a longer run must follow from those.
        if run_bytes > caps.register_bytes and request.kind is MessageKind.BLOCK:
            prover = best[1].fork(may_assume=False)
        proved = prove_run(request, run, alignment, prover, not (block and rules.block_lane_masks))
        if proved is None:
            break
        best = run, proved
    return best


def _block_run(
    request: Request, order: Layout, prover: Prover, caps: Capabilities
) -> tuple[Tile, Prover]:
    rules, size = caps.linear, request.view.type.bytes
    cap_bytes = min(rules.block_bytes, request.payload_bytes or rules.payload_bytes)
    least = caps.lanes if rules.block_lane_masks else max(caps.lanes, caps.register_bytes // size)
    limit = least if rules.block_lane_masks else cap_bytes // size
    run, prover = _longest_run(request, order, limit, prover, caps, block=True)
    if int(run.elements) < least:
        raise Refused("block", f"{least} adjacent, aligned elements under one mask, not {run}")
    return run, prover


def _slot_run(
    request: Request, order: Layout, prover: Prover, caps: Capabilities
) -> tuple[Tile, Prover]:
    size = request.view.type.bytes
    cap_bytes = min(caps.linear.slot_bytes, request.payload_bytes or caps.linear.slot_bytes)
    limit = 1 if request.action in _ATOMICS else cap_bytes // size
    run, proved = _longest_run(request, order, limit, prover, caps, block=False)
    # A pair of bytes fills no more of a register than one byte does, but it is half the stores.
    is_pair = size == 1 and run.elements == 2
    halves_stores = request.action is Action.STORE and request.view.space is Space.STAGING
    return (
        (Tile(), prover) if is_pair and not (halves_stores and caps.matrix_moves) else (run, proved)
    )


def _messages(
    request: Request, layout: FragmentLayout, run: Tile, prover: Prover, lanes_in_block: int
) -> tuple[Message, ...]:
    """One message for each run of each lane; for a block, `lanes_in_block` is not 0."""
    view, masks = request.view, request.masks(prover)
    place, active = layout.place(request.lane, request.subgroup)
    if request.action not in (Action.LOAD, Action.PREFETCH):
        active &= arith.equal(place[COPIES], 0)
    addressed = layout.place(0, request.subgroup)[0] if lanes_in_block else place
    elements = list(run.origins())[:: lanes_in_block or 1]
    return tuple(
        Message(
            coord,
            prover.simplify(view.offset_bytes(coord + addressed)),
            prover.simplify(view.test(coord + place, masks)) & active,
            tuple(layout.slot_at[coord + element] for element in elements),
        )
        for coord in layout.slot_coords.values()
        if all(coord[dim] % size == 0 for dim, size in run.items())
    )


def _leading_order(request: Request, layout: FragmentLayout, level: Level) -> list[Layout]:
    """For each dimension that starts at this level, the blocks along it that a run may take."""
    orders = []
    for dim in layout.tile:
        first, *rest = layout.digits_of(dim)
        following = math.prod(d.size for d in takewhile(lambda d: d.level is SLOT, rest))
        whole_subgroup = first.stride == 1 and first.size == request.lane.type.lanes
        if first.level is level and (level is SLOT or whole_subgroup):
            orders.append(Layout.dense(request.view.type, Tile({dim: first.size * following})))
    return orders


def _longer_orders(
    request: Request, layout: FragmentLayout, run: Tile, caps: Capabilities
) -> list[Layout]:
    """A run that takes all of its dimension may go on along another, as phases do."""
    view, length = request.view, int(run.elements)
    is_whole = bool(run) and run == layout.tile.only(run)
    if not is_whole or length * view.type.bytes >= caps.linear.slot_bytes:
        return []
    return [
        Layout.dense(view.type, order.tile | run)
        for order in _leading_order(request, layout, SLOT)
        for dim in order.tile
        if dim in view.sizes and view.indexing.stride_of(dim) == length
    ]


def _plan_for_layout(
    request: Request, layout: FragmentLayout, caps: Capabilities, block: bool
) -> AccessPlan:
    prover = request.prover()
    if block:
        orders = _leading_order(request, layout, LANE)
        if not orders:
            raise Refused("block", "all lanes along one dimension")
        run, prover = _block_run(request, orders[0], prover, caps)
    else:
        runs = [_slot_run(request, o, prover, caps) for o in _leading_order(request, layout, SLOT)]
        run, proved = max(runs, key=lambda r: int(r[0].elements), default=(Tile(), prover))
        for order in _longer_orders(request, layout, run, caps):
            longer = _slot_run(request, order, prover, caps)
            run, proved = longer if int(longer[0].elements) > int(run.elements) else (run, proved)
        prover = proved
    messages = _messages(request, layout, run, prover, caps.lanes * block)
    header = caps.linear.header_bytes_per_slot * (1 if block else caps.lanes)
    return AccessPlan(
        request,
        MessageKind.BLOCK if block else MessageKind.SCATTERED,
        run,
        layout,
        messages,
        prover.relied_on,
        payload_bytes=layout.slots * caps.lanes * request.view.type.bytes,
        header_bytes=len(messages) * arith.round_up(header, caps.register_bytes),
    )


def _deal(order: Layout, stages: list[tuple[Level, int]]) -> tuple[FragmentLayout, list[Tile]]:
    """Gives each stage the next inner tile of up to so many elements, and slots the rest."""
    layout, tiles = FragmentLayout(), []
    for level, budget in [*stages, (SLOT, int(order.tile.elements))]:
        inside, order = order.partition(largest_inner_tile(order, budget))
        for block in inside.blocks:
            layout = layout.repeated(block.dim, int(block.size), level)
        tiles.append(layout.tile)
    return layout, tiles


def _register_image(order: Layout, tile: Tile, slot: Tile, caps: Capabilities) -> Layout:
    """Slots under 4 bytes take 4, and each message starts a new register."""
    inside, outside = order.partition(tile)
    image = inside.made_dense()
    if image.blocks and int(slot.elements) * order.type.bytes < _WORD_BYTES:
        image = restride(image, 0, _WORD_BYTES // order.type.bytes)
    stride = image.size_bytes(caps.register_bytes) // order.type.bytes
    for block in outside.blocks:
        image = image.repeated(block.dim, int(block.size), stride)
        stride *= int(block.size)
    return image


def _plan_open(request: Request, caps: Capabilities, block: bool) -> AccessPlan:
    view, rules, prover = request.view, caps.linear, request.prover()
    order = view.layout().made_dense().normalised()
    if block:
        run, prover = _block_run(request, order, prover, caps)
        stages = [(LANE, caps.lanes), (SLOT, int(run.elements) // caps.lanes)]
        layout, (_, tile, _) = _deal(order, stages)
        addresses = rounds = 1
    else:
        compressed = request.kind is MessageKind.COMPRESSED_PREFETCH
        run, prover = (_line_run if compressed else _slot_run)(request, order, prover, caps)
        slot_bytes = max(1 if compressed else int(run.elements) * view.type.bytes, _WORD_BYTES)
        most = min(rules.slots, (request.payload_bytes or rules.payload_bytes) // slot_bytes)
        stages = [(SLOT, int(run.elements)), (LANE, min(most, caps.lanes))]
        layout, (_, one_round, tile, _) = _deal(order, [*stages, (SLOT, most // caps.lanes)])
        addresses = int(tile.elements) // int(run.elements)
        rounds = int(tile.elements) // int(one_round.elements)
    messages = _messages(request, layout, run, prover, caps.lanes * block)
    image = _register_image(order, tile, run, caps)
    header = arith.round_up(addresses * rules.header_bytes_per_slot, caps.register_bytes)
    prefetches = request.action is Action.PREFETCH
    return AccessPlan(
        request,
        MessageKind.BLOCK if block else MessageKind.SCATTERED,
        tile,
        layout,
        messages if block or not prefetches else tuple(replace(m, slots=(0,)) for m in messages),
        prover.relied_on,
        rounds,
        image=image,
        payload_bytes=0 if prefetches else image.size_bytes(caps.register_bytes),
        header_bytes=header * len(messages) // rounds,
    )


def _line_run(
    request: Request, order: Layout, prover: Prover, caps: Capabilities
) -> tuple[Tile, Prover]:
    """A compressed prefetch touches the first element of each cache line."""
    size = request.view.type.bytes
    line = Tile((block.dim, caps.cache_line_bytes // size) for block in order.blocks[:1])
    whole = all(request.view.extents[dim] % n == 0 for dim, n in line.items())
    proved = prove_run(request, line, size, prover) if line and whole else None
    if proved is None or request.action is not Action.PREFETCH:
        raise Refused("compressed prefetch", "a prefetch of whole cache lines under one mask")
    return line, proved


def plan_block(request: Request, caps: Capabilities) -> AccessPlan:
    if request.action in _ATOMICS:
        raise Refused("block", "a plain load, store or prefetch")
    if request.layout is None:
        return _plan_open(request, caps, block=True)
    return _plan_for_layout(request, request.layout, caps, block=True)


def plan_scattered(request: Request, caps: Capabilities) -> AccessPlan:
    if request.layout is None:
        return _plan_open(request, caps, block=False)
    return _plan_for_layout(request, request.layout, caps, block=False)
