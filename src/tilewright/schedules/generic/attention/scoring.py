"""The statements that make one tile of scores, which the forward and backward programs share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.ir import values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import TRUE, Expr, Function, Var
from tilewright.ir.rounding import block_terms
from tilewright.problems.arithmetic.numbers import convert, element
from tilewright.schedules.analysis.score_views import LOG2_E, ScoreViews
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.masked_steps import is_unmasked, without_masked_tiles
from tilewright.tiles.nest import Nest
from tilewright.tiles.writer import Writer

_SHARED_BYTES = 2**24  # of keys and values, which any GPU's cache holds
_LARGEST_FUSED_SHIFT = 2.0**10
FUSING = True


class Scored(NamedTuple):
    """A score is `value * factor`. `function` gives any value of the score function's formula."""

    value: Var
    factor: Expr | float
    function: Callable[[int], Expr] | None


class Scoring:
    """Writes into `t`, for tiles of these `extents`."""

    def __init__(self, views: ScoreViews, extents: Tile, reduced_precision: bool) -> None:
        self.t, self.views, self.extents = Writer(), views, extents
        self._reduced_precision = reduced_precision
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

    def program(self, name: str, sizes: Tile, along: str) -> ir.TileProgram:
        """Under a causal mask the tiles `along` the queries or the keys differ in their work, and
        the longest go first, among as many heads as the cache can serve."""
        tiles, band = Nest.over(sizes, self.extents), self.views.scores.band
        if (band.before is None) == (band.after is None) or tiles.counts[along] == 1:
            return self.t.program(name, tiles)
        if (band.before is None) == (along == "i"):
            tiles = tiles.reversed(along)
        k, inner = self.views.scores.k, [dim for dim in sizes if dim not in self.views.key_heads]
        size_bytes = 2 * typical(k.shape[-2] * k.shape[-1]) * k.type.bytes
        for dim in reversed(list(self.views.key_heads)):
            size_bytes *= typical(sizes[dim])
            inner = [dim, *inner] if size_bytes <= _SHARED_BYTES else inner
        order = [along, *(dim for dim in inner if dim != along)]
        return self.t.program(name, tiles.ordered(order), is_longest_first=True)

    def multiply(self, accumulator: Var, a: View | Expr, b: View) -> None:
        left = a if isinstance(a, View) else values.cast(a, b.type)
        self.t.add(ir.Multiply(accumulator, left, b, reduced_precision=self._reduced_precision))

    def products(self, of_queries: View, of_keys: View) -> Var:
        """A tile of them, over the one dimension that the two have and the scores lack."""
        sums = self.t.accumulator(self._sizes, self.views.real, self.block_terms)
        with self.t.loop(Nest.over(of_queries.sizes.without(self._sizes), self.extents)):
            self.multiply(sums, of_queries, of_keys)
        return sums

    def load(self, view: View, along: str) -> Var:
        """What changes along a pipeline's dimension comes with that pipeline's operands."""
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
        for dim, size in ends.items():
            visible = visible.where("end", index_of(dim), size)
        test = values.all_of(mask.test for mask in visible.indexing.masks_over_dims)
        if test is not TRUE:
            is_one_step = any(
                self._tile[dim] >= size for dim, size in ends.items() if type(size) is int
            )
            with self.t.when(TRUE if is_one_step else ~is_unmasked(visible, self._tile)):
                for value, fill in fills.items():
                    self.t.update(value, values.select(test, value, fill))

    def exponentiate(self, scores: Var, shift: Var, factor: Expr | float) -> None:
        """`scores = exp((scores - shift) * factor)`. For 16 bits, one multiply-add will do,
        unless a row's shift is so large that its product's rounding would show."""
        t = self.t
        if self.views.type.bits != 16 or not FUSING:
            t.update(scores, self.views.exp(scores - shift, factor))
            return
        offset = t.accumulator(self.views.rows, -shift * (factor * LOG2_E))
        is_small = values.unary(Function.ABS, offset) < _LARGEST_FUSED_SHIFT
        with t.when(t.has_nan(values.select(is_small, offset, math.nan))):
            t.update(scores, scores - shift)
            t.update(offset, values.constant(0, offset.type))
        t.update(scores, values.unary(Function.EXP2, values.fma(scores, factor * LOG2_E, offset)))

    def kept(self, term: Expr, keys: Sequence[Var]) -> Expr:
        return values.select(self.views.is_kept(keys), term, 0) if keys else term

    def dropout_keys(self) -> list[Var]:
        return [*map(self.t.map, self.views.dropout_keys())] if self.views.scores.dropout else []
