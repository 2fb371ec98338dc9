"""A contraction as the staged schedule sees it: flat views, with its windows found.

The innermost dimension of the rows is called `m`, of the columns `n`, and of the sum `k`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import (
    contiguous_run,
    continues,
    in_memory_order,
    is_masked,
    significant,
)
from tilewright.schedules.analysis.windows import slides
from tilewright.schedules.rewrites.matrices import (
    fuse_groups,
    innermost,
    part_name,
    with_widest_columns,
)
from tilewright.tensor.flat import flattened, moved
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide


@dataclass(frozen=True)
class Arrangement:
    """`terms` orders the sum, of which `inner` is fused. `swapped` takes `b` for the rows."""

    swapped: bool
    terms: Tile
    inner: Tile


@dataclass(frozen=True)
class Form:
    """Where a window's term counts within a run of taps, `runs` names the dimension of the runs."""

    problem: Contraction
    windows: tuple[Slide, ...]
    runs: Mapping[str, str] = field(default_factory=dict)


def oriented(problem: Contraction, swapped: bool) -> Contraction:
    if swapped:
        return replace(problem, m=problem.n, n=problem.m, a=problem.b, b=problem.a)
    return with_widest_columns(problem)


def _even_end(dims: Tile, views: list[View], through_masks: bool) -> Tile:
    """The last dimensions, as far as they step evenly through every view."""
    names = list(significant(dims))
    run = names[-1:]
    for outer in reversed(names[:-1]):
        masked = any(is_masked(view, dim) for view in views for dim in (outer, run[0]))
        having = [view for view in views if outer in view.sizes or run[0] in view.sizes]
        if (masked and not through_masks) or not all(outer in v.sizes for v in having):
            break
        if not all(run[0] in v.sizes for v in having) or not continues(having, run[0], outer, dims):
            break
        run.insert(0, outer)
    return dims.only(run) or innermost(dims)


def arrangement(
    problem: Contraction, swapped: bool, follows_b: bool, least_inner: int
) -> Arrangement:
    """With a `least_inner` above 1, the inner sum is the one to fill vectors or words along."""
    seen = oriented(problem, swapped)
    terms = in_memory_order(seen.b if follows_b else seen.a, seen.k) or innermost(seen.k)
    if least_inner == 1:
        return Arrangement(swapped, terms, _even_end(terms, [seen.a, seen.b], False))
    channels = terms.only(dim for dim in terms if seen.a.indexing.direct_axis(dim)) or terms
    options = (
        _even_end(in_memory_order(seen.a, channels) or channels, [seen.a, seen.b], False),
        channels.only([max(channels, key=lambda dim: typical(terms[dim]))]),
        contiguous_run(seen.a, terms, through_masks=True),
        terms.only([max(terms, key=lambda dim: typical(terms[dim]))]),
    )
    filling = (o for part in (2, 4) for o in options if part * typical(o.elements) > least_inner)
    inner = next(filling, terms)
    return Arrangement(swapped, terms.without(inner) | inner, inner)


def along_strips(problem: Contraction, least_inner: int) -> Arrangement:
    """For packed weights, whose words lie along the problem's last term."""
    inner = innermost(problem.k)
    terms = significant(problem.k).without(inner) | inner
    if least_inner == 1:
        inner = _even_end(terms, [problem.a, problem.b], False)
    return Arrangement(False, terms, inner)


def with_windows(problem: Contraction) -> Form:
    """For a problem whose `a` is flat. A transposed convolution's taps are turned forwards."""
    windows = dict.fromkeys(slides(problem.a, problem.m, problem.k))
    flips = {w.term: problem.k[w.term] - 1 - index_of(w.term) for w in windows if w.term_step < 0}
    if flips:
        a, b = moved(problem.a, problem.a.sizes, flips), problem.b.compose(problem.b.sizes, **flips)
        problem = replace(problem, a=a, b=b)
    return Form(problem, tuple(w._replace(term_step=abs(w.term_step)) for w in windows))


def with_rows(form: Form, rows: Tile, moves: Coord) -> Form:
    """Over other dimensions of rows, of which `moves` gives some of the old ones as expressions."""
    problem, sliding = form.problem, [window.row for window in form.windows]

    def change(view: View, unbounded: Sequence[str] = ()) -> View:
        own = moves.only(view.sizes)
        for dim in own.without(unbounded):
            view = view.where(dim, index_of(dim), problem.m[dim])
        used = {leaf for x in own.values() for leaf in arith.as_index(x).free}
        new = rows.only(dim for dim in rows if index_of(dim) in used)
        return moved(view, new | view.sizes.without(own), own)

    c, *operands = map(change, (problem.c, *problem.operands))
    a = change(problem.a, sliding)
    return replace(form, problem=replace(problem, m=rows, a=a, c=c, operands=tuple(operands)))


def form_of(problem: Contraction, arranged: Arrangement) -> Form:
    seen = oriented(problem, arranged.swapped)
    results = [seen.c, *seen.operands]
    rows = seen.m if not arranged.swapped else in_memory_order(seen.a, seen.m) or seen.m
    columns = seen.n
    if not arranged.swapped:  # a few phases make poor vectors
        longest = max(columns, key=lambda dim: typical(columns[dim]))
        columns = columns.without([longest]) | columns.only([longest])
    groups = {
        "m": _even_end(rows, [seen.a, seen.c], False),
        "n": _even_end(columns, [seen.b, seen.c], True),
        "k": arranged.inner,
    }

    def sizes(dims: Tile, name: str = "") -> Tile:
        outer = significant(dims.without(groups.get(name, ())))
        last = {name: groups[name].elements} if name else {}
        return Tile((part_name(dim), size) for dim, size in outer.items()) | last

    def fused(view: View, *needs: str) -> View:
        missing = {d: n for name in needs for d, n in groups[name].items() if d not in view.sizes}
        view = view.compose(view.sizes | missing) if missing else view
        return flattened(fuse_groups(view, groups), may_overrun="m" in needs)

    a, b = fused(seen.a, "m", "k"), fused(seen.b, "n", "k")
    m, k = sizes(rows, "m"), sizes(arranged.terms, "k")
    c, *operands = map(fused, results)
    flat = replace(seen, batch=sizes(seen.batch), m=m, n=sizes(columns, "n"), k=k)
    return with_windows(replace(flat, a=a, b=b, c=c, operands=tuple(operands)))
