"""Merging a batch of narrow products into wide ones, of which only the diagonal is kept.

Where both operands interleave the batch with their own few channels, each product alone reads
slivers of a cache line. Merged, whole lines are read, and the multiplies that are wasted were idle
anyway. No structural zero is multiplied, so nothing can spread.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import arith
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import distance, significant
from tilewright.schedules.rewrites.matrices import innermost
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View


def with_joined_groups(view: View, group: str, dim: str, members: int, wide: Tile) -> View | None:
    """`dim` runs on through `members` groups, to its size in `wide`, if they follow in memory."""
    outer, inner = (view.indexing.direct_axis(d) if d in view.sizes else None for d in (group, dim))
    joined = view.joined(outer, inner) if outer and inner else None
    if joined is None:
        return None
    sizes = view.sizes | wide.only(view.sizes)
    return joined.extended(sizes, **{group: index_of(group) * members})


def merged_batches(problem: Contraction, width: int) -> Iterator[tuple[int, Contraction]]:
    """As many products as fit in `width` rows and columns, and fewer that leave none over."""
    batch, sides = significant(problem.batch), innermost(problem.m) | innermost(problem.n)
    row, column = sides
    adjacent = distance(problem.a, row) == distance(problem.b, column) == 1
    if len(batch) != 1 or not adjacent or not isinstance((batch | sides).elements, int):
        return
    size, (narrow, wide) = int(batch.elements), sorted(map(int, sides.values()))
    counts = {min(size, width // wide)} | {
        max((n for n in divisors(size) if n * wide <= width // part), default=1)
        for part in (1, 2, 4)
    }
    for members in sorted(counts - {0, 1}) if narrow > 1 else ():
        if merged := _merged(problem, next(iter(batch)), sides, members):
            yield members, merged


def _merged(problem: Contraction, group: str, sides: Tile, members: int) -> Contraction | None:
    ((row, rows), (column, columns)), size = sides.items(), problem.batch[group]
    wide = Tile({group: arith.ceil_div(size, members), row: rows * members})
    wide |= {column: columns * members}
    a = with_joined_groups(problem.a, group, row, members, wide)
    b = with_joined_groups(problem.b, group, column, members, wide)
    if a is None or b is None:
        return None
    member = index_of(row) // rows
    moves = {
        group: index_of(group) * members + member,
        row: index_of(row) % rows,
        column: index_of(column) % columns,
    }

    def by_member(view: View) -> View:
        return view.compose(
            view.sizes | wide, **{d: x for d, x in moves.items() if d in view.sizes}
        )

    return replace(
        problem,
        batch=problem.batch | wide.only([group]),
        m=problem.m | wide.only([row]),
        n=problem.n | wide.only([column]),
        a=a,
        b=b,
        c=by_member(problem.c).where("diagonal", member - index_of(column) // columns, 1),
        operands=tuple(map(by_member, problem.operands)),
    )
