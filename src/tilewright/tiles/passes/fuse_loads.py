"""Moves a load into the next store, if nothing else uses it.

It is then read piece by piece as the store goes, and never fills the registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.tiles import ir


def fuse_loads(program: ir.TileProgram) -> ir.TileProgram:
    """A load that nothing uses is dropped later, unless it is the source of a copy."""

    def fused(block: ir.Block) -> Iterator[ir.Statement]:
        moved: dict[ir.Statement, list[ir.Load]] = {}
        for position, load in enumerate(block):
            if isinstance(load, ir.Load) and not load.transposes:
                after = block[position + 1 :]
                store = next((x for x in after if isinstance(x, ir.Store | ir.Scope)), None)
                # A value outlives the loop of one step that fetches a tile's operands.
                others = (x for x in ir.walk(program.body) if x is not store)
                if (
                    isinstance(store, ir.Store)
                    and not any(ir.reads(x, load.value) for x in others)
                    and (ir.reads(store, load.value) or isinstance(store.method, ir.AsCopy))
                ):
                    moved.setdefault(store, []).append(load)
        gone = {load for loads in moved.values() for load in loads}
        for x in block:
            if isinstance(x, ir.Store):
                yield replace(x, loads=(*x.loads, *moved.get(x, ())))
            elif x not in gone:
                yield x

    return replace(program, body=ir.rewrite(program.body, fused))
