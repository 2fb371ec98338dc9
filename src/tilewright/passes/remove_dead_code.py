"""Keeps what has an effect, and what that depends on.

Marking starts from the effects, so a counter that only feeds itself is never reached.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import count

from tilewright.ir.expr import Address, Expr, Slot
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Alloc, Block, Let, MoveMatrices, Send, Send2D, Set, Stmt
from tilewright.ir.walk import blocks_of, expressions_of, map_blocks

_REGISTER_WRITERS = (Set, Send, Send2D, MoveMatrices)


def remove_dead_code(kernel: Kernel) -> Kernel:
    return replace(kernel, body=prune(kernel.body))


def results_of(stmt: Stmt) -> tuple[Expr, ...]:
    """What the statement defines, if that is all it does."""
    if isinstance(stmt, _REGISTER_WRITERS):
        return stmt.written
    return (stmt.var,) if isinstance(stmt, Let) else ()


def prune(body: Block) -> Block:
    """The block without its dead statements, supposing that nothing after it reads registers."""
    listed: list[tuple[Stmt, int | None]] = []  # each with the number of the one around it
    writers: defaultdict[Expr, list[int]] = defaultdict(list)
    needed: list[int] = []

    def survey(block: Block, parent: int | None) -> None:
        for stmt in block:
            number = len(listed)
            listed.append((stmt, parent))
            if results := results_of(stmt):
                for result in results:
                    writers[result].append(number)
            elif blocks := blocks_of(stmt):
                for inner in blocks:
                    survey(inner, number)
            elif not isinstance(stmt, Alloc):
                needed.append(number)

    survey(body, None)
    live: set[int] = set()
    read: set[Expr] = set()
    while needed:
        if (number := needed.pop()) in live:
            continue
        live.add(number)
        stmt, parent = listed[number]
        if parent is not None:
            needed.append(parent)
        nodes = expressions_of(stmt)
        while nodes:
            if (node := nodes.pop()) not in read:
                read.add(node)
                nodes += node.operands
                needed += writers.get(node, ())

    buffers = {node.buffer for node in read if isinstance(node, (Slot, Address))}
    numbers = count()

    def sweep(block: Block) -> Block:
        kept = []
        for stmt in block:
            is_live = next(numbers) in live or (isinstance(stmt, Alloc) and stmt.buffer in buffers)
            stmt = map_blocks(stmt, sweep)
            if is_live:
                kept.append(stmt)
        return tuple(kept)

    return sweep(body)
