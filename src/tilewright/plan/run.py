"""Runs: elements that are adjacent in memory, aligned, and all in or all out of bounds.

The test is the same for every view. Put a variable for "which element of the run" into the
address and the masks, and see whether the simplifier leaves it only as a dense offset.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir import arith
from tilewright.ir.expr import variable
from tilewright.ir.requirements import Prover
from tilewright.plan.request import Request
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile


def prove_run(
    request: Request, run: Tile, alignment: int, prover: Prover, one_mask: bool = True
) -> Prover | None:
    """The prover after showing that each `run` of the view is one; None if it cannot."""
    view, prover = request.view, prover.fork()
    start = view.any_point(run)
    inside = Coord((d, variable(f"in_{d}", low=0, high=run.extent(d) - 1)) for d in run)
    first = view.offset_bytes(start)
    dense = Layout.dense(view.type, run).offset_bytes(inside)
    if prover.simplify(view.offset_bytes(start + inside) - first - dense) != 0:
        return None
    for mask in request.masks(prover) if one_mask else ():
        test = view.test(start + inside, [mask])
        for dim, element in inside.items():
            if element in prover.simplify(test).free:
                prover.requires(arith.equal(mask.bound % run[dim], 0))
            if element in prover.simplify(test).free:
                return None
    aligned = view.pointer.multiple % alignment == 0 and prover.requires_multiple(first, alignment)
    return prover if aligned else None


def doublings(order: Layout, limit: int) -> Iterator[Tile]:
    """Inner tiles of 2, 4, ... up to `limit` elements, each block used up before the next."""
    run = Tile()
    for block in order.blocks:
        left = int(block.size)
        while left % 2 == 0 and int(run.elements) < limit:
            left //= 2
            run = Tile({block.dim: 1, **run}) | {block.dim: run[block.dim] * 2}
            yield run
        if left != 1:
            return
