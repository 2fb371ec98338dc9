"""Moves each allocation to the smallest scope outside all loops that covers its uses.

It lands just before the first statement that uses it. Registers that only one branch statement
uses are allocated in each of its sides that does. Staging memory belongs to the whole group, whose
subgroups may take different sides, so it stays above every branch.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilewright.ir.expr import Buffer
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Alloc, Block, If, Stmt
from tilewright.ir.types import Space
from tilewright.ir.walk import transform
from tilewright.passes.analysis import mentioned_in


def place_buffers(kernel: Kernel) -> Kernel:
    buffers: dict[Buffer, None] = {}  # a set with an order

    def take_allocation(stmt: Stmt) -> Block:
        if isinstance(stmt, Alloc):
            buffers[stmt.buffer] = None
            return ()
        return (stmt,)

    body = transform(kernel.body, take_allocation)
    return replace(kernel, body=_place(body, list(buffers)))


def _place(block: Block, buffers: list[Buffer]) -> Block:
    users: defaultdict[object, list[int]] = defaultdict(list)
    for position, stmt in enumerate(block):
        for leaf in mentioned_in((stmt,)):
            users[leaf].append(position)

    before: defaultdict[int, list[Stmt]] = defaultdict(list)
    inside: defaultdict[int, list[Buffer]] = defaultdict(list)
    for buffer in filter(users.__contains__, buffers):
        first, *others = users[buffer]
        if not others and _can_sink(buffer, block[first]):
            inside[first].append(buffer)
        else:
            before[first].append(Alloc(buffer))

    result: list[Stmt] = []
    for position, stmt in enumerate(block):
        if isinstance(stmt, If) and (sunk := inside.get(position)):
            stmt = If(stmt.condition, _place(stmt.body, sunk), _place(stmt.otherwise, sunk))
        result += (*before.get(position, ()), stmt)
    return tuple(result)


def _can_sink(buffer: Buffer, user: Stmt) -> bool:
    is_register = buffer.space is Space.REGISTER
    return is_register and isinstance(user, If) and buffer not in user.condition.free
