"""The statements that make one tile of scores, which the forward and backward programs share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias

from tilewright.ir import values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import TRUE, Expr, Var
from tilewright.ir.rounding import block_terms
from tilewright.problems.arithmetic.numbers import convert, element
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.generic.attention.splitting import pairs, parts_of
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.masked_steps import is_unmasked, may_be_unmasked, without_masked_tiles
from tilewright.tiles.nest import Nest, tile_counts
from tilewright.tiles.writer import Writer

# Enough for a few tiles on each processor. Shorter runs of work would come round in step with them.
_SECTION_ROWS = 2**16
# By a tensor's pointer, what products read in its place: one copy, or its bfloat16 parts.
Copies: TypeAlias = Mapping[Expr, Sequence[View]]


class Scored(NamedTuple):
    """A score is `value * factor`. `function` gives any value of the score function's formula."""

    value: Var
    factor: Expr | float
    function: Callable[[int], Expr] | None


class Scoring:
    """Writes into `t`, for tiles of these `extents`."""

    def __init__(
        self,
        views: ScoreViews,
        extents: Tile,
        reduced_precision: bool,
        copies: Copies | None = None,
    ) -> None:
        self.t, self.views, self.extents = Writer(), views, extents
        self._reduced_precision, self._copies = reduced_precision, copies or {}
        self.parts = max(map(len, self._copies.values()), default=1)
        self.block_terms = block_terms(views.real, views.type, reduced_precision)
        self._sizes = views.rows | {"j": views.keys}
        self._tile = Tile((dim, extents[dim]) for dim in "ij")

    def steps(self, sizes: Tile) -> Nest:
        """A loop over the queries or the keys, and any others, which skips hidden tiles."""
        nest = Nest.over(sizes, self.extents)
        for dim in sizes.only("ij"):
            if nest.counts[dim] != 1:
                nest = without_masked_tiles(nest, self.views.visible, self._tile, dim)
        return nest

    def loop(self, steps: Nest, across: str) -> AbstractContextManager[None]:
        """A warpgroup skips the steps at which all of its own part `across` them is hidden."""
        return self.t.loop(steps, needed=may_be_unmasked(self.views.visible, self._tile, across))

    def program(self, name: str, sizes: Tile, along: str) -> ir.TileProgram:
        """Under a causal mask the tiles `along` the queries or the keys differ in their work, so
        they go in order of it, in sections of a few heads that share the cache. The shortest are
        last."""
        tiles, band = Nest.over(sizes, self.extents), self.views.scores.band
        counts = tile_counts(self._sizes.only("ij"), self._tile)
        if (band.before is None) == (band.after is None) or 1 in counts.values():
            return self.t.program(name, tiles)
        inner = [dim for dim in sizes if dim not in self.views.key_heads and dim != along]
        rows = typical(sizes.only([along, "g"]).elements)
        for dim in reversed(list(self.views.key_heads)):
            if rows < _SECTION_ROWS:
                inner, count = [dim, *inner], sizes[dim]
                widths = divisors(count) if isinstance(count, int) else []
                if width := next((n for n in widths if n * rows >= _SECTION_ROWS), None):
                    tiles = tiles.banded(dim, width)
                rows *= typical(count)
        order = [along, *inner]
        tiles = tiles.ordered(order).to_and_fro(along, (band.before is None) == (along == "i"))
        return self.t.program(name, tiles, is_uneven=True)

    def _parts(self, view: View) -> list[View]:
        copies = self._copies.get(view.pointer, ())
        return [view.stored_as(x.name, x.pointer, x.indexing.layout) for x in copies] or [view]

    def multiply(self, accumulator: Var, a: View | Expr, b: View) -> None:
        right, reduced = self._parts(b), self._reduced_precision
        left: Sequence[View | Expr]
        if isinstance(a, View):
            left = self._parts(a)
        else:
            left = parts_of(a, len(right)) if right[1:] else [values.cast(a, b.type)]
        for m, n in pairs(len(right)):
            self.t.add(ir.Multiply(accumulator, left[m], right[n], reduced_precision=reduced))

    def products(self, of_queries: View, of_keys: View) -> Var:
        """A tile of them, over the one dimension that the two have and the scores lack."""
        sums = self.t.accumulator(self._sizes, self.views.real, self.block_terms)
        with self.t.loop(Nest.over(of_queries.sizes.without(self._sizes), self.extents)):
            self.multiply(sums, of_queries, of_keys)
        return sums

    def load(self, view: View, along: str) -> Var:
        """What changes along a pipeline's dimension comes with that pipeline's operands."""
        view = self._parts(view)[0]
        return self.t.load(view, ahead=along in view.sizes and not view.indexing.masks)

    def scores(self, along: str, others: Callable[[], Sequence[Var]] = tuple) -> Scored:
        """The current tile, in a loop `along` the queries or the keys. `others` writes further
        products, which are set to zero wherever a position hides the score."""
        t, views, scores, function = self.t, self.views, self.views.scores, None
        value = self.products(views.of_queries(scores.q, "d"), views.of_keys(scores.k, "d"))
        zeroed, term = others(), value if scores.is_plain else value * views.scale
        if scores.function:
            loaded = {n: t.load(view) for n, view in views.lookups().items()}
            function = views.function_of(t.map(term), loaded.__getitem__)
            term = function(scores.function.trace.value)
        if scores.bias:
            bias = convert(self.load(views.of_scores(scores.bias), along), views.real)
            term = term + bias if function else values.fma(value, views.scale, bias)
        if scores.seen:
            is_seen = element(self.load(views.of_scores(scores.seen), along), True).parts[0]
            term = values.select(is_seen, term, -math.inf)
        if term is not value:
            t.update(value, term)
        self._hide({value: -math.inf} | dict.fromkeys(zeroed, 0.0), along)
        return Scored(value, views.scale if scores.is_plain else 1.0, function)

    def _hide(self, fills: Mapping[Var, float], along: str) -> None:
        """Only the tiles on an edge test their elements. A row past the end is never stored."""
        visible, ends = self.views.visible, self._sizes.only(along)
        ends = ends.only(dim for dim, size in ends.items() if size % self._tile[dim] != 0)
        across = {"i": "j", "j": "i"}.get(along, "")
        for dim, size in ends.items():
            visible = visible.where("end", index_of(dim), size)
        test = values.all_of(mask.test for mask in visible.indexing.masks_over_dims)
        if test is not TRUE:
            is_one_step = any(
                self._tile[dim] >= size for dim, size in ends.items() if type(size) is int
            )
            with self.t.when(TRUE if is_one_step else ~is_unmasked(visible, self._tile, across)):
                for value, fill in fills.items():
                    self.t.update(value, values.select(test, value, fill))

    def kept(self, term: Expr, keys: Sequence[Var]) -> Expr:
        return values.select(self.views.is_kept(keys), term, 0) if keys else term

    def dropout_keys(self) -> list[Var]:
        return [*map(self.t.map, self.views.dropout_keys())] if self.views.scores.dropout else []
