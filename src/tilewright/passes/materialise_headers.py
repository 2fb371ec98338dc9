"""Gives each message that takes its address from a header a fresh one, filled just before it.

The fields that the header now holds are cleared in the message, so that nothing computes them.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import arith, values
from tilewright.ir.expr import ZERO, Advance, Buffer, Expr, Slot
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Alloc, Block, Header2D, Send, Send2D, Set, Stmt
from tilewright.ir.types import INDEX
from tilewright.ir.walk import statements_of, transform
from tilewright.passes.analysis import Names
from tilewright.plan.capabilities import Capabilities


def materialise_headers(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    has_1d_headers = capabilities.linear.header_bytes_per_slot > 0
    if not has_1d_headers and not any(isinstance(s, Send2D) for s in statements_of(kernel.body)):
        return kernel
    names = Names.of(kernel)

    def new_header(slots: int, lanes: int) -> Buffer:
        name = names.fresh("header")
        return Buffer(name, INDEX.with_lanes(lanes), slots, alignment=capabilities.register_bytes)

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, Send2D) and stmt.header is None:
            return _with_2d_header(stmt, new_header(7, 1))
        if isinstance(stmt, Send) and stmt.header is None and has_1d_headers:
            is_uniform = stmt.is_block or any(slot.type.lanes == 1 for slot in stmt.written)
            return _with_1d_header(stmt, new_header(1, 1 if is_uniform else kernel.lanes))
        return (stmt,)

    return replace(kernel, body=transform(kernel.body, visit))


def _address(message: Send | Send2D) -> Expr:
    return values.cast(message.pointer, INDEX) + message.offset


def _base(pointer: Expr) -> Expr:
    return pointer.pointer if isinstance(pointer, Advance) else pointer


def _with_1d_header(message: Send, buffer: Buffer) -> Block:
    address = _address(message)
    # These bounds give a staging address its 32 bits.
    buffer = replace(buffer, low=address.low, high=address.high, multiple=address.multiple)
    header = Slot(buffer, 0)
    sent = replace(message, pointer=_base(message.pointer), offset=ZERO, header=header)
    return Alloc(buffer), Set(header, address), sent


def _with_2d_header(message: Send2D, buffer: Buffer) -> Block:
    sizes = [size - 1 for size in (message.width_bytes, message.height, message.pitch_bytes)]
    fields = (_address(message), *sizes, message.x, message.y, arith.as_index(message.shape.packed))
    sent = replace(
        message,
        pointer=_base(message.pointer),
        offset=ZERO,
        width_bytes=ZERO,
        height=ZERO,
        pitch_bytes=ZERO,
        x=ZERO,
        y=ZERO,
        header=Header2D(*buffer.slots),
    )
    return Alloc(buffer), *map(Set, buffer.slots, fields), sent
