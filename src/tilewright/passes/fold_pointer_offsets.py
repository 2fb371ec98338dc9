"""Puts all of a message's address arithmetic into its offset.

`p + 64` with lanes (0, 4, 8, 12) becomes `p` with (64, 68, 72, 76).
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.expr import Advance
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Block, Stmt
from tilewright.ir.walk import transform
from tilewright.passes.analysis import Message


def fold_pointer_offsets(kernel: Kernel) -> Kernel:
    return replace(kernel, body=transform(kernel.body, _fold))


def _fold(stmt: Stmt) -> Block:
    if isinstance(stmt, Message) and isinstance(moved := stmt.pointer, Advance):
        stmt = replace(stmt, pointer=moved.pointer, offset=stmt.offset + moved.offset_bytes)
    return (stmt,)
