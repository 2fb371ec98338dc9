"""2D messages. The payload is worked out here afresh, so that it checks the planner's layout."""

from __future__ import annotations

import numpy as np

from tilewright.ir.arith import round_up
from tilewright.ir.stmt import Action, BlockShape, Send2D, Transform
from tilewright.ir.types import Space
from tilewright.plan.capabilities import Block2DRules
from tilewright.targets.interpreter.context import Context, require_space
from tilewright.targets.interpreter.fault import require
from tilewright.targets.interpreter.state import Step, Subgroup
from tilewright.targets.interpreter.values import Array, bytes_at, require_aligned

_PADDING = -1


def _block_image(shape: BlockShape, block: int) -> Array:
    """One block in register order, as lines of the numbers `row * all_columns + column`."""
    rows, columns = np.ogrid[: shape.height, : shape.width]
    numbers = (rows * shape.count + block) * shape.width + columns
    if shape.transform is Transform.TRANSPOSE:
        numbers = numbers.T
    packed = 32 // shape.bits if shape.transform is Transform.VNNI else 1
    lines, length = numbers.shape
    image = np.full((round_up(lines, packed), 1 << (length - 1).bit_length()), _PADDING)
    image[:lines, :length] = numbers
    return image.reshape(-1, packed, image.shape[1]).transpose(0, 2, 1)


def _payload(send: Send2D, lanes: int, register_bytes: int) -> Array:
    """For each lane's bytes, their numbers among the bytes of the blocks' rows."""
    element, slot_bytes = send.shape.bits // 8, send.slots[0].type.bytes
    blocks = []
    for block in range(send.shape.count):
        numbers = _block_image(send.shape, block)
        image = bytes_at(numbers.ravel() * element, element).ravel()
        blocks.append(np.pad(image, (0, -len(image) % register_bytes), constant_values=_PADDING))
    # A line that is longer than the subgroup gives each lane neighbouring elements.
    _, length, packed = numbers.shape
    unit_bytes = max(length // lanes, 1) * packed * element
    stated = send.unit * slot_bytes
    require(stated == unit_bytes, f"deals {stated} bytes to a lane at a time, not {unit_bytes}")
    dealt = np.concatenate(blocks).reshape(-1, lanes, unit_bytes).transpose(1, 0, 2)
    payload = dealt.reshape(lanes, -1)
    held = len(send.slots) * slot_bytes
    fits = held <= payload.shape[1] and (payload[:, held:] < 0).all()
    require(fits, f"has {len(send.slots)} slots, not {payload.shape[1] // slot_bytes}")
    return payload[:, :held]


def _check_surface(
    rules: Block2DRules, base: int, width: int, height: int, pitch: int, x_bytes: int
) -> None:
    require_aligned(base, rules.base_alignment, "the surface's base")
    require_aligned(width, rules.width_alignment, "the surface's width")
    require_aligned(pitch, rules.pitch_alignment, "the surface's pitch")
    require_aligned(x_bytes, rules.width_alignment, "x")
    least, most = rules.min_width_bytes, rules.max_extent
    require(least <= width <= most, f"the surface's width {width} is outside {least} .. {most}")
    require(1 <= height <= most, f"the surface's height {height} is outside 1 .. {most}")
    require(width <= pitch < most, f"the surface's pitch {pitch} is outside {width} .. {most - 1}")


def compile_send_2d(send: Send2D, context: Context) -> Step:
    rules, shape, header = context.capabilities.block_2d, send.shape, send.header
    supported = rules is not None and (send.action, shape) in rules.shapes
    context.require_supported(supported, f"a 2D {send.action.value} of {shape}")
    assert rules is not None
    require_space(send.pointer, Space.GLOBAL)
    element = shape.bits // 8
    row_bytes = shape.count * shape.width * element
    size = row_bytes * shape.height
    context.require_supported(size <= rules.payload_bytes, f"a 2D payload of {size} bytes")
    if header is None:
        sizes = send.width_bytes, send.height, send.pitch_bytes
        fields = [send.pointer + send.offset, *sizes, send.x, send.y]
    else:
        fields = [header.address, header.width, header.height, header.pitch, header.x, header.y]
    surface, mask = [context.uniform(field) for field in fields], context.uniform(send.mask)
    if send.action is not Action.PREFETCH:
        payload = _payload(send, context.lanes, context.capabilities.register_bytes)
        rows, columns = np.divmod(payload, row_bytes)

    def run(subgroup: Subgroup) -> None:
        group, registers = subgroup.group, subgroup.registers
        if not mask(subgroup):
            if send.action is Action.LOAD:
                registers.write_bytes(send.slots, np.zeros(payload.shape, np.uint8))
            return
        base, width, height, pitch, x, y = (field(subgroup) for field in surface)
        if header is not None:
            width, height, pitch = width + 1, height + 1, pitch + 1
            held = int(registers.read(header.shape))
            require(held == shape.packed, f"the header's shape is {held:#x}, not {shape.packed:#x}")
        _check_surface(rules, base, width, height, pitch, x * element)
        if send.action is Action.PREFETCH:
            return
        row, column = rows + y, columns + x * element
        inside = (payload >= 0) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        at = (base + row * pitch + column)[inside]
        if send.action is Action.LOAD:
            data = np.zeros(payload.shape, np.uint8)
            data[inside] = group.memory.read(at)
            registers.write_bytes(send.slots, data)
        else:
            group.memory.write(at, registers.read_bytes(send.slots)[inside], group.number)

    return run
