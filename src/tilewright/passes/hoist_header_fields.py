"""Sets the unchanging fields of a 2D header once, where the header is allocated.

A field moves only if every message gives it the same value, and that value reads no register and
is in scope at the allocation. The address always stays by its message.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial

from tilewright.ir.expr import Expr, Slot
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Alloc, Block, For, Let, Send2D, Set, Stmt
from tilewright.ir.walk import map_blocks, statements_of
from tilewright.passes.analysis import Leaf, inputs_of


def hoist_header_fields(kernel: Kernel) -> Kernel:
    statements = statements_of(kernel.body)
    headers = [s.header for s in statements if isinstance(s, Send2D) and s.header is not None]
    if not headers:
        return kernel
    fields = {slot for h in headers for slot in (h.width, h.height, h.pitch, h.x, h.y, h.shape)}
    stored: defaultdict[Slot, set[Expr]] = defaultdict(set)
    for stmt in statements:
        if isinstance(stmt, Set) and stmt.slot in fields:
            stored[stmt.slot].add(stmt.value)
    steady = {slot: choices.pop() for slot, choices in stored.items() if len(choices) == 1}

    def visit(block: Block, in_scope: frozenset[Leaf], hoisted: frozenset[Slot]) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Set) and stmt.slot in hoisted:
                continue
            inner = in_scope | {stmt.index} if isinstance(stmt, For) else in_scope
            result.append(map_blocks(stmt, partial(visit, in_scope=inner, hoisted=hoisted)))
            if isinstance(stmt, Let):
                in_scope |= {stmt.var}
            elif isinstance(stmt, Alloc):
                moved = [s for s in stmt.buffer.slots if s in steady and steady[s].free <= in_scope]
                result += [Set(slot, steady[slot]) for slot in moved]
                hoisted = hoisted.union(moved)
        return tuple(result)

    return replace(kernel, body=visit(kernel.body, frozenset(inputs_of(kernel)), frozenset()))
