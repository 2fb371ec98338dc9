"""Attention with a running softmax, and the kernel that joins its parts where keys are split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Function, Var
from tilewright.problems.operations import Attention
from tilewright.schedules.analysis.score_views import LOG2_E, ScoreViews
from tilewright.schedules.generic.attention.scoring import Copies, Scored, Scoring
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import SPLIT, Nest
from tilewright.tiles.writer import Writer

NAME, JOIN_NAME = "attention", "attention_join"
_LARGEST_TOTAL = 2.0**15  # of a lane's weights in one row of a tile, which float16 must hold
_LARGEST_ADDEND = 2.0**10


class Parts(NamedTuple):
    """For each split of the keys: a row's highest score, its weights' sum, and its values' sum."""

    best: View
    total: View
    sums: View


def finite(best: Expr) -> Expr:
    """What to subtract from a row's scores. If all are hidden, any number will do."""
    return values.select(values.equal(best, -math.inf), 0, best)


def finish_rows(t: Writer, step: Attention, views: ScoreViews, best: Expr, total: Expr) -> Var:
    """Stores `lse`, and gives what the sums of values must be multiplied by."""
    factor = views.scale if step.scores.is_plain else 1.0
    gain = views.kept_gain if step.scores.dropout else 1.0
    of_hidden = 0 if step.scores.hides_rows else math.nan
    inverse = t.map(values.select(values.equal(total, 0), of_hidden, gain / total))
    if step.lse:
        t.store(views.of_queries(step.lse), best * factor + values.unary(Function.LOG, total))
    return inverse


def store_output(
    t: Writer, step: Attention, views: ScoreViews, mean: Expr, method: ir.AsCopy | None = None
) -> None:
    operands = [t.load(views.of_results(x, step.v.shape[-1])) for x in step.operands]
    t.store(views.of_queries(step.output, "e"), step.epilogue(mean, *operands), method)


def store_results(
    t: Writer, step: Attention, views: ScoreViews, best: Expr, total: Expr, sums: Expr
) -> None:
    store_output(t, step, views, sums * finish_rows(t, step, views, best, total))


def _is_small(addend: Expr) -> Expr:
    """Whether its own rounding cannot show in a weight."""
    return values.unary(Function.ABS, addend) < _LARGEST_ADDEND


class _Softmax:
    """A row's `sums` and `total` are in units of `exp(best)`. That is the highest score of some
    earlier tile, and is raised only when a weight would overflow, so most tiles need no maximum.
    Each lane keeps its own share of the total."""

    def __init__(self, writing: Scoring, results: Tile, is_long: bool) -> None:
        self._writing, t, views = writing, writing.t, writing.views
        self.best = t.accumulator(views.rows, values.constant(-math.inf, views.real))
        self.total, self.sums = (t.accumulator(x, views.real) for x in (views.rows, results))
        self.carried: dict[Var, Var] = {}  # a long sum's total, by its latest block
        if is_long:
            pairs = (self.total, views.rows), (self.sums, results)
            self.carried = {block: t.accumulator(dims, views.real) for block, dims in pairs}

    def _highest(self, scored: Scored) -> Var:
        return self._writing.t.reduce(scored.value, "j", Combine.MAX)

    def _raise_best(self, scored: Scored) -> None:
        t, views = self._writing.t, self._writing.views
        higher = t.map(values.maximum(self.best, self._highest(scored)))
        shrinking = t.map(views.exp(self.best - finite(higher), scored.factor))
        for each in (self.total, self.sums, *self.carried.values()):
            t.update(each, each * shrinking)
        t.update(self.best, higher)

    def _exact(self, scored: Scored) -> Var:
        t, views = self._writing.t, self._writing.views
        return t.map(views.exp(scored.value - t.map(finite(self.best)), scored.factor))

    def _quick(self, scored: Scored, addend: Var) -> Var:
        """By one multiply-add, where the weights are to be rounded to 16 bits."""
        if self._writing.views.type.bits != 16:
            return self._exact(scored)
        power = values.fma(scored.value, scored.factor * LOG2_E, addend)
        return self._writing.t.map(values.unary(Function.EXP2, power))

    def _addend(self, scored: Scored) -> Var:
        term = -self.best * (scored.factor * LOG2_E)
        return self._writing.t.accumulator(self._writing.views.rows, term)

    def only_weights(self, scored: Scored, draws: Sequence[Var]) -> Expr:
        """Those of a tile that has all the keys."""
        t = self._writing.t
        t.update(self.best, self._highest(scored))
        addend = self._addend(scored)
        if self._writing.views.type.bits == 16:
            with t.when(t.any(~_is_small(addend))):
                t.update(scored.value, scored.value - finite(self.best))
                t.update(addend, values.constant(0, addend.type))
        weights = self._quick(scored, addend)
        t.update(self.total, t.sum_in_lanes(weights, "j"))
        return self._writing.kept(weights, draws)

    def weights(self, scored: Scored, draws: Sequence[Var]) -> Expr:
        """Those of the current tile, which are added to the total."""
        writing, t, views = self._writing, self._writing.t, self._writing.views

        def rounded(x: Var) -> tuple[Expr, Expr]:
            return values.cast(writing.kept(x, draws), views.type), t.sum_in_lanes(x, "j")

        addend = self._addend(scored)
        with t.when(t.any(~_is_small(addend))):
            # A row that has seen no key has nothing to shrink. A NaN asks for the exact weights.
            is_new = values.equal(self.best, -math.inf)
            t.update(self.best, values.select(is_new, self._highest(scored), self.best))
            t.update(addend, -finite(self.best) * (scored.factor * LOG2_E))
            t.update(addend, values.select(_is_small(addend), addend, math.nan))
        first, first_total = rounded(self._quick(scored, addend))
        weights, total = (
            t.accumulator([*views.rows, "j"], first),
            t.accumulator(views.rows, first_total),
        )
        with t.when(t.any(~(total <= _LARGEST_TOTAL))):
            self._raise_best(scored)
            for each, term in zip((weights, total), rounded(self._exact(scored)), strict=True):
                t.update(each, term)
        if self.carried:
            period = max(1, writing.block_terms // writing.extents.extent("j") // writing.parts)
            t.add(ir.Carry(tuple((x, block) for block, x in self.carried.items()), period))
        t.update(self.total, self.total + total)
        return weights


def forward(
    step: Attention, views: ScoreViews, copies: Copies, parts: Parts | None, extents: Tile
) -> ir.TileProgram:
    writing = Scoring(views, extents, step.reduced_precision, copies)
    t, results = writing.t, views.rows | {"e": step.v.shape[-1]}
    splits = int(parts.sums.sizes[SPLIT]) if parts else 1
    keys = writing.steps(Tile(j=views.keys)).split("j", splits)
    is_only_tile = keys == Nest.over(keys.sizes, extents) and keys.counts["j"] == 1
    is_long = not is_only_tile and arith.as_index(views.keys).high > writing.block_terms
    softmax, draws = _Softmax(writing, results, is_long), writing.dropout_keys()
    with writing.loop(keys, "i"):
        weigh = softmax.only_weights if is_only_tile else softmax.weights
        weights = weigh(writing.scores("j"), draws)
        writing.multiply(softmax.sums, weights, views.of_keys(step.v, "e", hiding=True))
    best, total, sums, carried = softmax.best, softmax.total, softmax.sums, softmax.carried
    shares, summed = (x + carried[x] if carried else x for x in (total, sums))
    finished = [best, t.sum_of_shares(shares), summed]
    if parts is None:
        store_results(t, step, views, *finished)
        return writing.program(NAME, results, "i")
    for target, term in zip(parts, finished, strict=True):
        t.store(target, term)
    return t.program(NAME, Nest.over(Tile({SPLIT: splits}) | results, extents))


def join(step: Attention, views: ScoreViews, parts: Parts, extents: Tile) -> ir.TileProgram:
    """One tile has all the splits."""
    t, splits = Writer(), parts.sums.sizes.only([SPLIT])
    with t.loop(Nest.over(splits, extents)):
        best, total, sums = map(t.load, parts)
        best = t.map(values.select(ir.before_ends(splits), best, -math.inf))
        highest = t.reduce(best, splits, Combine.MAX)
        factor = views.scale if step.scores.is_plain else 1.0
        weight = t.map(views.exp(best - finite(highest), factor))
        joined = [t.reduce(x * weight, splits, Combine.SUM) for x in (total, sums)]
        store_results(t, step, views, highest, *joined)
    return t.program(JOIN_NAME, Nest.over(parts.sums.sizes.without(splits), extents))
