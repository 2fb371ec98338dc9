"""Sums or statistics of a product's result, which each warpgroup takes of what it has just stored.

They go along the instruction's columns, where a lane needs only a few shuffles. Each result has a
fixed number of chunks, which a later kernel adds up. A warpgroup's share of a tile fills one, and
also empties those that no share would reach.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.builder.output import is_large
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Var, variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F32
from tilewright.plan.request import Refused
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine, Statistic
from tilewright.tiles.nest import share_of
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.writer import Writer


@dataclass(frozen=True)
class Total:
    """A statistic of a term, whose chunks lie side by side from each element of `target` on."""

    statistic: Statistic
    term: Expr
    target: Var


@dataclass(frozen=True)
class Tally:
    """The terms read what is stored through `output` as `stored`, and other `inputs` by pointer.

    Those and the targets are among the product's operands. Each total has so many `results`, and
    each result so many `terms`.
    """

    output: Var
    stored: Var
    inputs: tuple[tuple[Var, Var], ...]
    totals: tuple[Total, ...]
    results: int
    terms: int
    chunks: int

    @property
    def targets(self) -> list[Var]:
        return [total.target for total in self.totals]


def _summed_runs(output: View, target: View) -> Tile:
    """Along each dimension, how many neighbours go to one result."""
    moving, runs = target.indexing.offset_over_parts.free, {}
    for dim in output.sizes:
        parts = (target if dim in target.sizes else output).indexing.parts_of(dim)
        last = max((n for n, part in enumerate(parts) if index_of(part) in moving), default=-1)
        runs[dim] = parts.only([*parts][last + 1 :]).elements
    return Tile((dim, run) for dim, run in runs.items() if run != 1)


class _Tallying:
    def __init__(
        self, t: Writer, tally: Tally, product: MatrixProduct, output: View, target: View
    ) -> None:
        self._t, self._tally, self._output = t, tally, output
        self._runs = runs = _summed_runs(output, target)
        self._share = share = Tile((d, product.distribution.layout.tile[d]) for d in runs)
        self._counts = Tile((dim, arith.ceil_div(run, share[dim])) for dim, run in runs.items())
        self._dims = [dim for dim in runs if share[dim] != 1]
        if not (
            all(dim in product.n for dim in self._dims)
            and all(n == output.sizes[dim] or n % share[dim] == 0 for dim, n in runs.items())
            and output.sizes.elements == tally.results * runs.elements
            and int(self._counts.elements) <= tally.chunks
        ):
            raise Refused("tally", "a chunk of its own for each run of the instruction's columns")
        self._corner = Coord((dim, share_of(dim)[0]) for dim in runs)

    def _at_corner(self, view: View) -> View:
        return view.compose(view.sizes.without(self._corner), **self._corner.only(view.sizes))

    def loaded(self, view: View) -> Var:
        """One that is the same for all of a result's terms is read only once."""
        is_even = all(_summed_runs(self._output, view)[d] % n == 0 for d, n in self._runs.items())
        return self._t.load(self._at_corner(view) if is_even else view)

    def _sum(self, term: Expr, inside: Expr) -> Expr:
        return self._t.reduce(values.select(inside, term, 0), self._dims, Combine.SUM)

    def _count(self, inside: Expr) -> Expr:
        cut = [dim for dim in self._dims if index_of(dim) in inside.free]
        others = values.constant(int(self._share.without(cut).elements), F32)
        each = values.select(inside, others, 0)
        return self._t.reduce(each, cut, Combine.SUM) if cut else each

    def _statistics(self, terms: Sequence[Expr], inside: Expr) -> Iterator[Expr]:
        count = mean = None
        for total, term in zip(self._tally.totals, terms, strict=True):
            if total.statistic is Statistic.SUM:
                yield self._sum(term, inside)
                continue
            if count is None or mean is None:
                count = self._count(inside)
                mean = self._t.map(self._sum(term, inside) / values.maximum(count, 1))
            if total.statistic is Statistic.SQUARES:
                yield self._sum((term - mean) * (term - mean), inside)
            else:
                yield count if total.statistic is Statistic.COUNT else mean

    def _store(self, target: View, term: Expr) -> None:
        corner, chunks, used = self._corner, self._tally.chunks, int(self._counts.elements)
        own, number = self._at_corner(target), arith.as_index(0)
        for dim, count in self._counts.items():
            own = own.where(dim, arith.as_index(corner[dim]), self._output.sizes[dim])
            number = number * count + corner[dim] % self._runs[dim] // self._share[dim]
        for first in range(0, chunks, used):
            chunk = replace(own, pointer=own.pointer + (number + first) * own.type.bytes)
            chunk = chunk.where("chunk", number + first, chunks)
            self._t.store(chunk, values.constant(0, F32) if first else term, ir.AsShares())

    def add(self, terms: Sequence[Expr], targets: Sequence[View]) -> None:
        """A share that overhangs its tensor takes a version with masks."""
        sizes, share = self._output.sizes, self._share
        ragged = sizes.only(dim for dim in self._dims if sizes[dim] % share[dim] != 0)
        inside = values.all_of(mask.test for mask in self._output.indexing.masks_over_dims)
        is_whole = values.all_of(
            arith.less(self._corner[d] + share[d] - 1, n) for d, n in ragged.items()
        )
        versions = [(is_whole, inside), (~is_whole, inside & ir.before_ends(ragged))]
        for condition, mask in versions[: 1 + (is_whole is not TRUE)]:
            with self._t.when(condition):
                for target, x in zip(targets, self._statistics(terms, mask), strict=True):
                    self._store(target, x)


def _writes(store: ir.Store, pointer: Var) -> bool:
    return isinstance(store.target, View) and pointer in store.target.pointer.free


def add_tally(program: ir.TileProgram, tally: Tally) -> ir.TileProgram:
    """To the program that stores the output. Any other is left as it is."""
    if not (stores := [x for x in ir.find(program.body, ir.Store) if _writes(x, tally.output)]):
        return program
    product = next((x.product for x in ir.find(program.body, ir.Multiply)), None)
    if stores != [program.body[-1]] or not isinstance(product, MatrixProduct):
        raise Refused("tally", "a matrix product that ends with one store")
    (store,), loads = stores, ir.find(program.body, ir.Load)
    views = {x.source.pointer: x.source for x in loads if isinstance(x.source, View)}
    loaded = {x.source.pointer: x.value for x in loads if isinstance(x.source, View)}
    output = store.target
    assert isinstance(output, View)
    targets = [views[pointer] for pointer in tally.targets]
    t = Writer("tally_")
    # What is large is read as the store goes, and stays in the registers that the sums leave.
    large = {tally.stored: values.cast(store.term, output.type)}
    large |= {x: loaded[at] for x, at in tally.inputs if is_large(views[at], output)}
    known = {x: variable(f"%kept_{number}", x.type) for number, x in enumerate(large)}
    kept = tuple((known[x], term) for x, term in large.items())
    t.add(replace(store, term=known[tally.stored], kept=kept))
    tallying = _Tallying(t, tally, product, output, targets[0])
    known |= {x: tallying.loaded(views[at]) for x, at in tally.inputs if x not in large}
    tallying.add([substitute(total.term, known) for total in tally.totals], targets)
    return replace(program, body=(*program.body[:-1], *t.statements))
