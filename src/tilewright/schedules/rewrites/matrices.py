"""A contraction as a batch of matrix products, which is all that a multiplying schedule sees."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr
from tilewright.problems.operations import Contraction, Elementwise, Prologue, Terms
from tilewright.schedules.analysis.order import in_memory_order, significant
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.ir import Directly, InPieces
from tilewright.tiles.writer import Writer


@dataclass(frozen=True)
class Grouping:
    """The dimensions to fuse as rows, columns and the inner sum. The others become loops."""

    m: Tile
    n: Tile
    k: Tile
    swapped: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """The typical m, n and k of the matrices."""
        m, n, k = (typical(parts.elements) for parts in (self.m, self.n, self.k))
        return (n, m, k) if self.swapped else (m, n, k)

    def batch_of(self, problem: Contraction) -> Tile:
        """The dimensions of the result that are not fused, and so count the matrix products."""
        return problem.batch | problem.m.without(self.m) | problem.n.without(self.n)


@dataclass(frozen=True)
class Matrices:
    """`c[m, n] = epilogue(sum over outer_k and k of a[m, k] * b[k, n])` for each of `batch`."""

    batch: Tile
    outer_k: Tile
    sizes: Tile
    a: View
    b: View
    c: View
    operands: tuple[View, ...]
    epilogue: Elementwise
    block_terms: int
    true_terms: Terms | None = None
    prologue: Prologue | None = None  # what `a` stands for

    def with_positions(self, sizes: Tile, positions: Coord) -> Matrices:
        """With these positions of the result given as expressions of new dimensions."""

        def change(view: View) -> View:
            own = positions.only(view.sizes)
            return view.compose(view.sizes.without(own) | sizes, **own) if own else view

        return self._with_results(change)

    def _with_results(self, change: Callable[[View], View]) -> Matrices:
        terms = self.true_terms and self.true_terms.mapped(change)
        operands = tuple(map(change, self.operands))
        return replace(self, c=change(self.c), operands=operands, true_terms=terms)

    @property
    def sum_sizes(self) -> Tile:
        return self.outer_k | self.sizes.only("k")

    def store(self, t: Writer, sums: Expr, method: Directly | InPieces) -> None:
        t.store(self.c, self.epilogue(sums, *map(t.load, self.operands)), method)


def part_name(dim: str) -> str:
    """A problem's own m, n and k make way for the fused ones."""
    return f"{dim}_part" if dim in ("m", "n", "k") else dim


def _as_parts(sizes: Tile) -> Tile:
    return Tile((part_name(dim), size) for dim, size in sizes.items())


def fuse_groups(view: View, groups: Mapping[str, Tile]) -> View:
    view = view.rename({dim: part_name(dim) for dim in view.sizes})
    for name, parts in groups.items():
        view = view.fuse(name, _as_parts(parts))
    return view


def as_matrices(
    problem: Contraction, grouping: Grouping, prologue: Prologue | None = None
) -> Matrices:
    """The problem's `a` is the first input of a `prologue`."""
    rows, columns = ("n", "m") if grouping.swapped else ("m", "n")
    groups = {rows: grouping.m, columns: grouping.n, "k": grouping.k}

    def fused(view: View, must_have: Tile | None = None) -> View:
        if must_have and any(dim not in view.sizes for dim in must_have):
            view = view.compose(view.sizes | must_have)
        return fuse_groups(view, groups)

    a, b = fused(problem.a, grouping.m | grouping.k), fused(problem.b, grouping.n | grouping.k)
    return Matrices(
        _as_parts(grouping.batch_of(problem)),
        _as_parts(problem.k.without(grouping.k)),
        Tile((name, parts.elements) for name, parts in groups.items()),
        *((b, a) if grouping.swapped else (a, b)),
        fused(problem.c),
        tuple(map(fused, problem.operands)),
        problem.epilogue,
        problem.block_terms,
        problem.true_terms and problem.true_terms.mapped(fused),
        prologue and replace(prologue, inputs=(a, *map(fused, prologue.inputs[1:]))),
    )


def with_widest_columns(problem: Contraction) -> Contraction:
    """A batch dimension along which `a` does not move is only more columns for it to meet."""
    indexing = problem.a.indexing
    used = [*indexing.axes.values(), *(mask.value for mask in indexing.masks)]
    idle = [d for d in significant(problem.batch) if all(index_of(d) not in x.free for x in used)]
    if not idle:
        return problem
    a = problem.a.compose(problem.a.sizes.without(idle))
    n = problem.batch.only(idle) | problem.n
    n = n.without(order := in_memory_order(problem.c, n)) | order
    return replace(problem, batch=problem.batch.without(idle), n=n, a=a)


def loop_counts(problem: Contraction, grouping: Grouping) -> tuple[int, int]:
    """How many matrix products there are, and how many outer steps each sum has."""
    products, outer_k = grouping.batch_of(problem), problem.k.without(grouping.k)
    return typical(products.elements), typical(outer_k.elements)


def innermost(parts: Tile) -> Tile:
    """The last part that is not of size 1."""
    return parts.only(list(significant(parts) or parts)[-1:])


def tile_origin(place: Coord, tile: Tile) -> Coord:
    return Coord((dim, position * tile[dim]) for dim, position in place.items())
