"""Messages in which each lane has its addresses: `Send`, `MoveMatrices` and `CopyAsync`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.ir.expr import Expr
from tilewright.ir.stmt import Action, CopyAsync, MoveMatrices, Send
from tilewright.ir.types import Kind, Space
from tilewright.targets.interpreter.clocks import Work
from tilewright.targets.interpreter.context import Context, require_space
from tilewright.targets.interpreter.fault import require
from tilewright.targets.interpreter.staging import EVERY_LANE
from tilewright.targets.interpreter.state import Step, Subgroup
from tilewright.targets.interpreter.values import (
    Array,
    Value,
    bytes_at,
    dtype_of,
    per_lane,
    require_aligned,
)

_MATRIX_SIDE, _MATRIX_ROW_BYTES = 8, 16


class _Port:
    """Ordinary reads and writes of the memory that a pointer is in. A row of `at` is a lane's."""

    def __init__(self, context: Context, pointer: Expr) -> None:
        self.is_staged = pointer.type.space is Space.STAGING
        self._reach = context.placement.reach(pointer)

    def read(self, subgroup: Subgroup, at: Array, lanes: Value) -> Array:
        if not self.is_staged:
            return subgroup.group.memory.read(at)
        staging = subgroup.group.staging
        staging.note_read(subgroup.knowledge, Work.READ, at, self._reach, lanes)
        return staging.data.take(at)

    def write(
        self, subgroup: Subgroup, at: Array, lanes: Value, data: Array, atomic: bool = False
    ) -> None:
        group, who = subgroup.group, subgroup.knowledge
        if not self.is_staged:
            group.memory.write(at, data, group.number, atomic)
            return
        stamp = who.agent(Work.WRITE), who.issue(Work.WRITE)
        group.staging.note_write(who, stamp, at, self._reach, lanes)
        group.staging.data[at] = data


def _address(context: Context, pointer: Expr, offset: Expr) -> Callable[[Subgroup], Array]:
    base, move, lanes = context.value(pointer), context.value(offset), context.lanes
    return lambda subgroup: per_lane(base(subgroup) + move(subgroup), lanes)


def _check_supported(send: Send, context: Context, uniform_address: bool) -> int:
    """Returns the alignment that the message needs."""
    rules, supported = context.capabilities.linear, context.require_supported
    element, size = send.type.bytes, send.type.bytes * send.count
    is_atomic = send.action in (Action.ATOMIC_ADD, Action.ATOMIC_FLOAT_ADD)
    payload = size * (1 if uniform_address and not send.is_block else context.lanes)
    if not (send.is_block or is_atomic) and element < size <= rules.row_bytes:
        return element
    supported(payload <= rules.payload_bytes, f"a payload of {payload} bytes")
    if is_atomic:
        supported(not send.is_block and send.count == 1, "atomics of several elements a lane")
        is_float = send.action is Action.ATOMIC_FLOAT_ADD
        supported((send.type.kind is Kind.FLOAT) == is_float, f"{send.action.value} of {send.type}")
    if send.is_block:
        supported(payload <= rules.block_bytes, f"a block of {payload} bytes")
        supported(send.mask.type.lanes == 1 or rules.block_lane_masks, "blocks masked lane by lane")
        require(uniform_address, "a block's address must be uniform")
        stores = send.action is Action.STORE
        return max(rules.block_store_alignment if stores else rules.block_load_alignment, element)
    fits = size <= max(rules.slot_bytes, element) and size & (size - 1) == 0
    supported(fits, f"a scattered slot of {size} bytes")
    supported(uniform_address or context.lanes <= rules.slots, f"{context.lanes} scattered slots")
    return size


def _check_slots(send: Send, lanes: int, uniform_address: bool) -> None:
    wanted = 0 if send.action is Action.PREFETCH else send.count
    require(len(send.slots) == wanted, f"has {len(send.slots)} slots, not {wanted}")
    same_in_all_lanes = uniform_address and not send.is_block and send.mask.type.lanes == 1
    for slot in send.slots:
        require(slot.type.bits == send.type.bits, f"{slot} is {slot.type}, not {send.type}")
        fits = slot.type.lanes == lanes or same_in_all_lanes or send.action is not Action.LOAD
        require(fits, f"loads a value for each lane into {slot}, which is uniform")


def compile_send(send: Send, context: Context) -> Step:
    parts = (send.pointer, send.offset) if send.header is None else (send.header,)
    uniform_address = all(part.type.lanes == 1 for part in parts)
    alignment = _check_supported(send, context, uniform_address)
    _check_slots(send, context.lanes, uniform_address)
    address = _address(context, *parts) if send.header is None else context.vector(send.header)
    mask, port = context.vector(send.mask), _Port(context, send.pointer)
    fill = None if send.fill is None else context.vector(send.fill)
    dtype, lanes, size = dtype_of(send.type), np.arange(context.lanes), send.type.bytes
    lane, number = np.indices((len(lanes), send.count))
    elements = number * len(lanes) + lane if send.is_block else number
    pattern = bytes_at(elements * size, size).reshape(len(lanes), -1)

    def locate(subgroup: Subgroup) -> tuple[Array, Array]:
        """The lanes whose mask holds, and their bytes."""
        starts = address(subgroup).astype(np.int64, copy=False)
        active = mask(subgroup).nonzero()[0]
        require_aligned(starts[active], alignment, "the address")
        return active, (starts[:, None] + pattern)[active]

    def load(subgroup: Subgroup) -> None:
        active, at = locate(subgroup)
        data = port.read(subgroup, at, active[:, None])
        if len(active) < len(lanes):
            filled = np.zeros((len(lanes), send.count), dtype)
            if fill:
                filled[:] = fill(subgroup)[:, None]
            filled.view(np.uint8)[active] = data
            data = filled.view(np.uint8)
        subgroup.registers.write_bytes(send.slots, data)

    def store(subgroup: Subgroup) -> None:
        active, at = locate(subgroup)
        if len(active):
            together = len(active) == len(lanes) and (at == at[0]).all()
            data = subgroup.registers.read_bytes(send.slots)[active]
            port.write(subgroup, at, EVERY_LANE if together else active[:, None], data)

    def add(subgroup: Subgroup) -> None:
        active, at = locate(subgroup)
        _, first, target = np.unique(at[:, 0], return_index=True, return_inverse=True)
        sums = port.read(subgroup, at[first], active[first, None]).view(dtype)
        np.add.at(sums, target, subgroup.registers.read_bytes(send.slots)[active].view(dtype))
        port.write(subgroup, at[first], active[first, None], sums.view(np.uint8), atomic=True)

    def prefetch(subgroup: Subgroup) -> None:
        """It cannot fault, so it may point anywhere; but what it reads must have been written."""
        address(subgroup)
        mask(subgroup)

    return {Action.LOAD: load, Action.STORE: store, Action.PREFETCH: prefetch}.get(send.action, add)


def compile_move_matrices(move: MoveMatrices, context: Context) -> Step:
    supported = move.action in context.capabilities.matrix_moves
    context.require_supported(supported, f"a matrix {move.action.value}")
    require_space(move.pointer, Space.STAGING)
    require(len(move.slots) in (2, 4, 8), "moves 1, 2 or 4 matrices, of two slots each")
    require(all(slot.type.bits == 16 for slot in move.slots), "moves only 16-bit elements")
    address, port = _address(context, move.pointer, move.offset), _Port(context, move.pointer)
    lanes, slots = np.ogrid[: context.lanes, : len(move.slots)]
    row, column = lanes // 4, 2 * (lanes % 4) + slots % 2
    if move.transposed:
        row, column = column, row
    addressing_lane = slots // 2 * _MATRIX_SIDE + row

    def run(subgroup: Subgroup) -> None:
        rows = address(subgroup)[addressing_lane]
        require_aligned(rows, _MATRIX_ROW_BYTES, "a matrix row")
        at = bytes_at(rows + 2 * column, 2).reshape(context.lanes, -1)
        if move.action is Action.LOAD:
            subgroup.registers.write_bytes(move.slots, port.read(subgroup, at, lanes))
        else:
            port.write(subgroup, at, lanes, subgroup.registers.read_bytes(move.slots))

    return run


def compile_copy_async(copy: CopyAsync, context: Context) -> Step:
    size = copy.size_bytes
    supported = size in context.capabilities.async_copy_bytes
    context.require_supported(supported, f"an asynchronous copy of {size} bytes")
    require_space(copy.destination, Space.STAGING)
    require_space(copy.pointer, Space.GLOBAL)
    source, mask = _address(context, copy.pointer, copy.offset), context.vector(copy.mask)
    destination, takes_part = context.vector(copy.destination), context.vector(copy.active)
    reach, lanes = context.placement.reach(copy.destination), np.arange(context.lanes)[:, None]

    def run(subgroup: Subgroup) -> None:
        group, who = subgroup.group, subgroup.knowledge
        active = takes_part(subgroup)
        reads = mask(subgroup)[active]
        starts, targets = source(subgroup)[active][reads], destination(subgroup)[active]
        require_aligned(starts, size, "the source")
        require_aligned(targets, size, "the destination")
        read, written = bytes_at(starts, size), bytes_at(targets, size)
        group.memory.check(read)
        stamp = who.agent(Work.COPY), who.issue(Work.COPY)
        group.staging.note_write(who, stamp, written, reach, lanes[active])

        def land() -> None:
            group.staging.data[written] = 0
            group.staging.data[written[reads]] = group.memory.read(read)

        subgroup.defer(Work.COPY, land)

    return run
