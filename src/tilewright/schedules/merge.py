"""Merging a batch of narrow products into wide ones, of which only the diagonal is kept.

Where both operands interleave the batch with their own few channels, each product alone reads
slivers of a cache line. Merged, whole lines are read, and the multiplies that are wasted were idle
anyway. No structural zero is multiplied, so nothing can spread.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import arith
from tilewright.problems.operations import Contraction
from tilewright.schedules.order import contiguous_run, significant
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

_ROW, _COLUMN = "row_member", "column_member"


def with_merged_batch(problem: Contraction, width: int) -> Contraction | None:
    """Products of up to `width` rows and columns, if two or more of the batch fit in that."""
    batch = significant(problem.batch)
    runs = [
        contiguous_run(problem.a, batch | problem.m),
        contiguous_run(problem.b, batch | problem.n),
    ]
    if len(batch) != 1 or any(len(run) < 2 or list(run)[-2] not in batch for run in runs):
        return None
    ((dim, size),) = batch.items()
    channels = [run[list(run)[-1]] for run in runs]
    if not all(isinstance(n, int) for n in (size, *channels)):
        return None
    members = min(int(size), width // max(map(int, channels)))
    if members < 2:
        return None
    merged = Tile({dim: arith.ceil_div(size, members)})

    def member_of(view: View, member: str) -> View:
        if dim not in view.sizes:
            return view
        position = index_of(dim) * members + index_of(member)
        return view.compose(view.sizes | merged | {member: members}, **{dim: position})

    c = member_of(problem.c, _ROW)
    c = c.compose(c.sizes | {_COLUMN: members})
    return replace(
        problem,
        batch=problem.batch | merged,
        m=Tile({_ROW: members}) | problem.m,
        n=Tile({_COLUMN: members}) | problem.n,
        a=member_of(problem.a, _ROW),
        b=member_of(problem.b, _COLUMN),
        c=c.where("diagonal", index_of(_ROW) - index_of(_COLUMN), 1),
        operands=tuple(member_of(view, _ROW) for view in problem.operands),
    )
