"""Scores of a block of queries and keys, whose products are in a thread's cache."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import replace

from tilewright.builder.long_sums import MOST_PLAIN_BLOCKS
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Index, Var
from tilewright.problems.arithmetic.numbers import element
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.cpu.attention.blocks import (
    Span,
)
from tilewright.schedules.generic.attention.scoring import Scoring
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.masked_steps import unmasked_range, without_masked_tiles
from tilewright.tiles.nest import SPLIT, Nest, origin_of


def higher(a: Expr, b: Expr) -> Expr:
    """One instruction, which may drop a NaN."""
    return values.select(a > b, a, b)


def steps(sizes: Tile, extents: Tile) -> Nest:
    """Its positions are named, and it keeps its loop even if that has one step."""
    return replace(Nest.over(sizes, extents), names_positions=True)


class BlockScoring(Scoring):
    """Its own tiles are `piece`s of a `block`, which registers hold."""

    def __init__(
        self, views: ScoreViews, block: Tile, piece: Tile, splits: int, reduced_precision: bool
    ) -> None:
        Scoring.__init__(self, views, piece, reduced_precision)
        self.block, self.splits = block, Tile({SPLIT: splits} if splits > 1 else {})
        longest = max(self.block_terms, MOST_PLAIN_BLOCKS * block.extent("j"))
        self.has_many_keys = arith.as_index(views.keys).high > longest
        self._products_over: dict[str, ir.Staged] = {}  # by the dimension that was summed

    def key_blocks(self) -> Nest:
        """Those that the current block of queries can see."""
        nest = steps(Tile(j=self.views.keys), self.block)
        if arith.as_index(nest.counts["j"]).high == 1:
            return nest
        return without_masked_tiles(nest, self.views.visible, self.block, "j")

    def live(self, dim: str, extent: int) -> Index:
        """How much of the current tile lies before the end."""
        size = self._sizes[dim]
        if isinstance(size, int) and size <= extent:
            return size
        return extent if size % extent == 0 else values.minimum(size - origin_of(dim), extent)

    def within(self, dim: str, end: Index, extent: int, first: Index = 0) -> Nest:
        start = first // extent
        nest = steps(Tile({dim: end}), Tile({dim: extent}))
        return nest.within(dim, start, nest.counts[dim] - start) if start != 0 else nest

    def seen_keys(self, queries: int, grain: int) -> tuple[Span, Expr]:
        """The block's keys that so many queries may see, or one key; and whether they see any."""
        extent, at = self.block.extent("j"), origin_of("j")
        end = self.live("j", extent)
        rows = Region(Tile(i=queries), Coord(i=origin_of("i")))
        if not (seen := unmasked_range(self.views.visible, rows, "j").get("j")):
            return Span("j", end), TRUE
        start = values.minimum(values.maximum(seen[0] - at, 0), end - 1)
        end = values.minimum(values.maximum(seen[1] - at, start + 1), end)
        is_seen = (seen[0] < at + extent) & (at < seen[1])
        return Span("j", end, start // grain * grain), is_seen

    def products(self, of_queries: View, of_keys: View) -> Var:
        (summed,) = of_queries.sizes.without(self._sizes)
        loaded = self.read(self._products_over[summed])
        return self.t.accumulator("ij", loaded)

    def read(self, staged: ir.Staged) -> Var:
        return self.t.load_staged(staged, self.views.real)

    def is_any_seen(self, *pieces: Nest) -> Expr:
        """Whether the boolean mask leaves any score in these loops' pieces."""
        t, seen = self.t, self.views.scores.seen
        if seen is None:
            return TRUE
        found = t.accumulator("ij", self.views.real)
        with ExitStack() as loops:
            for nest in pieces:
                loops.enter_context(t.loop(nest))
            is_seen = element(self.load(self.views.of_scores(seen), "j"), True).parts[0]
            t.update(found, values.select(is_seen, math.nan, found))
        return t.has_nan(found)
