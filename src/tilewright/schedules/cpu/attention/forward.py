"""Attention for many queries.

for each block of keys:
    stage its keys and values
    for each strip of queries:
        products = keys @ queries
        weights = exp(scores - highest so far)
        sums = sums * shrinking + values.T @ weights
"""

from __future__ import annotations

import math

from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr
from tilewright.problems.operations import Attention
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.cpu.attention.blocks import Matrix, Span, scratch
from tilewright.schedules.cpu.attention.lookahead import Lookahead, next_tile
from tilewright.schedules.cpu.attention.running import RunningSums
from tilewright.schedules.cpu.attention.scoring import higher, steps
from tilewright.schedules.cpu.attention.strips import Strips, StripScoring
from tilewright.schedules.generic.attention.forward import (
    NAME,
    Parts,
    finish_rows,
    finite,
    store_output,
)
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import step_of


class _Forward(StripScoring):
    def __init__(self, step: Attention, views: ScoreViews, config: Strips) -> None:
        super().__init__(views, config, step.reduced_precision)
        self._step, self._size = step, Span("e", step.v.shape[-1])
        self._tiles = steps(self.splits | views.rows, self.block)
        if step.scores.band.before is None and step.scores.band.after is not None:
            # Later queries see more keys. They go first, so that threads finish together.
            self._tiles = self._tiles.placing(i=self._tiles.counts["i"] - 1 - step_of("i"))
        blocks = self.key_blocks().split("j", config.splits)
        self._ahead = Lookahead(self, blocks, next_tile(self._tiles))
        most = -(-arith.as_index(views.keys).high // config.keys)
        self._is_running = most > 1 or config.splits > 1
        self._best, columns = self.of_queries("best"), Tile(i=self.columns)
        self._total = RunningSums(self, "total", columns, self.has_many_keys)
        self._sums = RunningSums(
            self, "sums", Tile(e=self.padded(self._size.end)) | columns, self.has_many_keys
        )

    def _softmax(self, products: ir.Staged, weights: ir.Staged, shrinking: ir.Staged) -> None:
        """For one vector of queries. A NaN that the maximum drops still becomes a weight."""
        t, real = self.t, self.views.real
        is_changed = bool(not self.views.scores.is_plain or self.views.scores.seen)
        highest = t.accumulator("ij", values.constant(-math.inf, real))
        with self.pieces(self.key_span):
            scores, factor, _ = self.scores("j")
            if is_changed:
                t.store(products, scores)
            t.update(highest, higher(highest, scores))
        best: Expr = t.reduce(highest, "j", Combine.MAX)
        if self._is_running:
            best = t.map(higher(earlier := self.read(self._best), best))
        shift, total = t.map(finite(best)), t.accumulator("i", real)
        draws = self.dropout_keys()
        with self.pieces(self.key_span):
            scores = self.read(products) if is_changed else self.scores("j").value
            weight = t.map(self.views.exp(scores - shift, factor))
            t.update(total, total + t.reduce(weight, "j", Combine.SUM))
            self.store_operand(weights, self.kept(weight, draws), self.word)
        self.clear_last_terms(weights)
        t.store(self._best, best)
        if self._is_running:
            ratio = t.map(self.views.exp(earlier - shift, factor))
            t.store(shrinking, ratio)
            self._total.add(ratio, total)
        else:
            t.store(self._total.staged, total)

    def _has_work(self) -> Expr:
        """Whether the strip has any. A mask of keys alone is the same for all its vectors."""
        seen, (_, end, start) = self.views.scores.seen, self.key_span
        queries = self.query_span.end if seen and "i" in self.views.of_scores(seen).sizes else 1
        pieces = self.within("j", end, self.config.piece, start)
        return self.is_any_seen(self.within("i", queries, self.lanes), pieces)

    def _strip(
        self, queries: ir.Staged, keys: ir.Staged, given: ir.Staged, masks: list[View]
    ) -> None:
        t, step, views, real = self.t, self._step, self.views, self.views.real
        q, k, ahead = views.scores.q, views.scores.k, self._ahead
        coming = [*map(ahead.keys, masks), ahead.rows(views.of_queries(q, "d"), "d")]
        coming.append(ahead.keys(views.of_keys(k, "d"), "d"))
        products = self.multiply_keys(keys, queries, Span("d", q.shape[-1]), *coming)
        weights = products if self.type is real else self.of_strip("weights", self.type, self.word)
        shrinking = scratch(t, "shrinking", Matrix(real, Tile(i=self.config.width)))
        with self.vectors():
            self._softmax(products, weights, shrinking)
        coming = [ahead.keys(views.of_keys(step.v, "e"), "e")]
        coming.append(ahead.rows(views.of_queries(step.output, "e"), "e", is_next=False))
        product = self.product(self._size, self.key_span, *coming)
        if not self._is_running:
            t.multiply(self._sums.staged, given, weights, product)
            return
        part = self.of_strip("part", real, e=self.padded(self._size.end))
        t.multiply(part, given, weights, product)
        with self.vectors():
            ratio = self.read(shrinking)
            with self.pieces(self._size):
                self._sums.add(ratio, self.read(part))

    def _finish(self, parts: Parts | None) -> None:
        t, step, views = self.t, self._step, self.views
        copy = ir.AsCopy(Tile(i=self.lanes, e=self._size.end))
        with self.vectors(in_strip=False):
            best, total = self.read(self._best), self._total.read()
            if parts:
                t.store(parts.best, best)
                t.store(parts.total, total)
                t.store(parts.sums, self._sums.read(), copy)
            else:
                inverse = finish_rows(t, step, views, best, total)
                with self.pieces(self._size):
                    t.store(self._sums.staged, self._sums.read() * inverse)
                store_output(t, step, views, self._sums.read(), copy)

    def write(self, parts: Parts | None) -> ir.TileProgram:
        t, views, scores = self.t, self.views, self.views.scores
        queries = self.stage_columns(views.of_queries(scores.q, "d"), "d")
        if self._is_running:
            with self.vectors(in_strip=False):
                t.store(self._best, values.constant(-math.inf, views.real))
                self._total.clear()
                with self.pieces(self._size):
                    self._sums.clear()
        with t.loop(self._ahead.key_blocks):
            keys = self.stage_keys(views.of_keys(scores.k, "d"), "d", "d")
            given = self.stage_keys(views.of_keys(self._step.v, "e", hiding=True), "e", "j")
            with self.strips(skipping=self._is_running):
                masks = self.stage_masks()
                with t.when(self._has_work() if self._is_running else TRUE):
                    self._strip(queries, keys, given, masks)
        self._finish(parts)
        return self.finish(NAME, self._tiles)


def forward(
    step: Attention, views: ScoreViews, config: Strips, parts: Parts | None
) -> ir.TileProgram:
    return _Forward(step, views, config).write(parts)
