"""Restating a narrow contraction as a wide one whose weights are mostly zeros.

A matrix instruction is so much faster than multiply-adds that it can afford those zeros:

- *Block-diagonal*: several narrow groups become one, and each keeps its own block of the weights.
- *Banded*: along one axis of a depthwise filter, a block of outputs is its inputs times a band.

A zero times an infinity is a NaN, so each restated problem keeps its true terms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index
from tilewright.problems.operations import Contraction, Map, unchanged
from tilewright.schedules.analysis.order import distance, significant
from tilewright.schedules.analysis.windows import WindowAxis, window_axes
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.rewrites.matrices import innermost
from tilewright.schedules.rewrites.merge import with_joined_groups
from tilewright.schedules.rewrites.repack import (
    RepackCosts,
    has_aligned_rows,
    in_order,
    repack_clocks,
    with_contiguous_axis,
)
from tilewright.schedules.rewrites.restating import (
    Restated,
    Search,
    restated_candidates,
    with_dense_weights,
)
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES, View

_MERGED_BYTES = (32, 64, 128)
_WIDEST_BLOCK = 64
_FEWEST_BANDED_TAPS = 25  # below this, multiply-adds keep up with memory
_BLOCK, _COLUMN, _INPUT = "block", "column", "input"


def with_tap_at(
    weights: View, sizes: Tile, window: WindowAxis, offset: Expr, **dims: Index
) -> View:
    """The weights over `sizes`: those of the window's tap that reads at `offset`, or else zero."""
    ((tap, step),) = window.steps.items()
    distance = (offset - window.start) * (1 if step > 0 else -1)
    view = weights.compose(sizes, **dims, **{tap: distance // abs(step)})
    return view.where("between taps", distance % abs(step), 1) if abs(step) > 1 else view


def _block_diagonal(problem: Contraction, group: str, members: int, assembly: Assembly) -> Restated:
    ((term, terms),), ((column, columns),) = innermost(problem.k).items(), problem.n.items()
    wide = Tile({group: arith.ceil_div(problem.batch[group], members)})
    wide |= {term: terms * members, column: columns * members}

    def by_member(view: View, dim: str = column, count: Index = columns) -> View:
        if group not in view.sizes:
            return view if dim not in view.sizes else compose(view, **{dim: index_of(dim) % count})
        moves = {group: index_of(group) * members + index_of(dim) // count}
        return compose(view, dim, **moves, **{dim: index_of(dim) % count})

    def compose(view: View, *more: str, **dims: Index) -> View:
        return view.compose(view.sizes | wide.only([*view.sizes, *more]), **dims)

    def along_channels(view: View, dim: str = column, count: Index = columns) -> View:
        """Where groups follow each other in memory, the merged channels are still one stretch."""
        return with_joined_groups(view, group, dim, members, wide) or by_member(view, dim, count)

    moves = {group: index_of(group) * members + index_of(column) // columns}
    b = compose(
        problem.b, **moves, **{column: index_of(column) % columns, term: index_of(term) % terms}
    )
    merged = replace(
        problem,
        batch=problem.batch | wide.only([group]),
        n=wide.only([column]),
        k=problem.k | wide.only([term]),
        a=along_channels(problem.a, term, terms),
        b=b.where("diagonal", index_of(term) // terms - index_of(column) // columns, 1),
        c=along_channels(problem.c),
        operands=tuple(map(along_channels, problem.operands)),
    )
    return with_dense_weights(assembly, merged)


def _block_diagonals(problem: Contraction) -> Iterator[tuple[str, Callable[[Assembly], Restated]]]:
    ((term, terms),), a = innermost(problem.k).items(), problem.a
    if len(problem.n) != 1 or not isinstance((problem.n | problem.batch).elements * terms, int):
        return
    follows = typical(terms) * distance(a, term)
    if terms == 1:
        return
    groups = [dim for dim in significant(problem.batch) if distance(a, dim) == follows]
    if a.indexing.direct_axis(term) is None or not groups or groups[0] not in problem.b.sizes:
        return
    counts = {
        min(size // (typical(terms) * a.type.bytes), problem.batch.extent(groups[0]))
        for size in _MERGED_BYTES
    }
    for members in sorted(counts):
        aligned = members * typical(terms) * a.type.bytes % SWIZZLE_PIECE_BYTES == 0
        if members > 1 and aligned and members * typical(problem.n.elements) <= 2 * _WIDEST_BLOCK:
            yield f"diagonal of {members}", partial(_block_diagonal, problem, groups[0], members)


def _through_workspace(assembly: Assembly, problem: Contraction) -> tuple[Contraction, Map]:
    """For a result that is contiguous along other dimensions than the sums are."""
    sizes = problem.batch | problem.n | problem.m
    type_ = problem.c.type if problem.epilogue is unchanged else problem.sum_type
    sums = in_order(assembly, problem.c, sizes, type_).view
    finish = Map(sizes, (sums, *problem.operands), problem.c, problem.epilogue)
    return replace(problem, c=sums, operands=(), epilogue=unchanged), finish


def _banded(problem: Contraction, window: WindowAxis, block: int, assembly: Assembly) -> Restated:
    *_, dim = problem.m
    (tap,), a, before, after, clocks = window.steps, problem.a, [], None, 0.0
    unit = SWIZZLE_PIECE_BYTES // a.type.bytes
    if not has_aligned_rows(a, window.axis):
        before.append(with_contiguous_axis(assembly, a, window.axis, a.type))
        a, clocks = before[0].view, repack_clocks(assembly, problem.a)
    if distance(problem.c, dim) != 1:
        problem, after = _through_workspace(assembly, problem)
        clocks += assembly.caps.costs[RepackCosts].result_share * repack_clocks(assembly, problem.c)
    blocks = arith.ceil_div(problem.m[dim], block)
    first, end = window.lowest // unit * unit, window.stride * (block - 1) + window.highest + 1
    if blocks == 1 and isinstance(window.size, int):  # the band ends where the padding starts
        first, end = max(first, 0), min(end, window.size)
    own_block, taps = Tile({_BLOCK: blocks}), problem.k.without([tap])
    columns, inputs = Tile({_COLUMN: block}), Tile({_INPUT: arith.round_up(end - first, unit)})
    start, read = index_of(_BLOCK) * block * (blocks != 1), first + index_of(_INPUT)

    def by_blocks(view: View) -> View:
        if dim not in view.sizes:
            return view
        sizes = view.sizes.without([dim]) | own_block | columns
        return view.compose(sizes, **{dim: start + index_of(_COLUMN)})

    axes = {**a.indexing.axes, window.axis: window.stride * start + read}
    b_sizes = problem.b.sizes.without([tap]) | columns | inputs
    banded = replace(
        problem,
        batch=problem.batch | own_block,
        m=problem.m.without([dim]),
        n=problem.n | columns,
        k=taps | inputs,
        a=a.with_axes(a.sizes.without([dim, tap]) | own_block | inputs, axes),
        b=with_tap_at(problem.b, b_sizes, window, read - window.stride * index_of(_COLUMN)),
        c=by_blocks(problem.c),
        operands=tuple(map(by_blocks, problem.operands)),
    )
    dense = with_dense_weights(assembly, banded)
    return Restated(dense.problem, [*before, *dense.before], clocks + dense.clocks, after)


def _bands(problem: Contraction) -> Iterator[tuple[str, Callable[[Assembly], Restated]]]:
    terms = problem.k.elements
    if problem.n.elements != 1 or not isinstance(terms, int) or terms < _FEWEST_BANDED_TAPS:
        return
    windows = window_axes(problem.a, problem.m, problem.k)
    if not windows or len(windows) < 2:
        return
    dim, window = [*windows.items()][-1]
    if len(window.steps) == 1 and window.rest == 0 and window.stride <= 2:
        width = problem.m[dim]
        whole = isinstance(width, int) and width <= _WIDEST_BLOCK
        for block in [int(width)] if whole else [_WIDEST_BLOCK // 2, _WIDEST_BLOCK * 3 // 4]:
            yield f"band of {block}", partial(_banded, problem, window, block)


def structured_candidates(
    assembly: Assembly, problem: Contraction, search: Search
) -> Iterator[Candidate]:
    """The `search`'s candidates for each way to restate the problem."""
    if problem.a.type is problem.b.type and problem.a.type.bits <= 16:
        for name, restate in (*_block_diagonals(problem), *_bands(problem)):
            yield from restated_candidates(assembly, restate, name, search)
