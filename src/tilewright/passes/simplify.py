"""Removes the control flow and the messages that constants have decided.

Expressions need no pass: they are simplified as they are built.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import values
from tilewright.ir.expr import FALSE, TRUE, Const
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import substituter
from tilewright.ir.stmt import Block, For, If, Let, Send, Send2D, Set, Stmt
from tilewright.ir.walk import blocks_of, map_all_expressions, map_blocks
from tilewright.passes.analysis import reads_registers


def simplify(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_simplify_block(kernel.body))


def _simplify_block(block: Block) -> Block:
    return tuple([new for stmt in block for new in _simplify(stmt)])


def _simplify(stmt: Stmt) -> Block:
    if isinstance(stmt, (Send, Send2D)) and stmt.mask is FALSE:
        fill = stmt.fill if isinstance(stmt, Send) else None
        return tuple(
            Set(slot, values.constant(0, slot.type) if fill is None else fill)
            for slot in stmt.written
        )
    if not blocks_of(stmt):
        return (stmt,)
    match stmt:
        case If(Const() as condition, body, otherwise):
            return _simplify_block(body if condition else otherwise)
        case For(_, start, stop) if (start < stop) is FALSE:
            return ()
        case For(index, start, stop, step, body) if (
            (start < stop) & (stop <= start + step)
        ) is TRUE:
            if reads_registers(start):  # the body may overwrite them
                return (Let(index, start), *_simplify_block(body))
            return _simplify_block(map_all_expressions(body, substituter({index: start})))
    stmt = map_blocks(stmt, _simplify_block)
    return (stmt,) if any(blocks_of(stmt)) else ()
