"""Attention with a running softmax, and the kernel that joins its parts where keys are split."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Function, Var
from tilewright.problems.operations import Attention
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.generic.attention.scoring import Scoring
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import SPLIT, Nest
from tilewright.tiles.writer import Writer

NAME = "attention"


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
    inverse = t.map(values.select(values.equal(total, 0), 0, gain / total))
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


def forward(
    step: Attention, views: ScoreViews, parts: Parts | None, extents: Tile
) -> ir.TileProgram:
    writing = Scoring(views, extents, step.reduced_precision)
    t, real, results = writing.t, views.real, views.rows | {"e": step.v.shape[-1]}
    splits = int(parts.sums.sizes[SPLIT]) if parts else 1
    keys = writing.steps(Tile(j=views.keys)).split("j", splits)
    is_running = keys != Nest.over(keys.sizes, extents) or keys.counts["j"] != 1
    best = t.accumulator(views.rows, values.constant(-math.inf, real))
    total = t.accumulator(views.rows, real)
    sums = t.accumulator(results, real)
    carried: dict[Var, Var] = {}  # a long sum's total, by the accumulator of its latest block
    if is_running and arith.as_index(views.keys).high > writing.block_terms:
        carried = {total: t.accumulator(views.rows, real), sums: t.accumulator(results, real)}
    draws = writing.dropout_keys()
    with t.loop(keys):
        scores, factor, _ = writing.scores("j")
        higher: Expr = t.reduce(scores, "j", Combine.MAX)
        higher = t.map(values.maximum(best, higher)) if is_running else higher
        shift = t.map(finite(higher))
        writing.exponentiate(scores, shift, factor)
        if is_running:  # what has been summed shrinks whenever a higher score turns up
            shrinking = t.map(views.exp(best - shift, factor))
            for each in (total, sums, *carried.values()):
                t.update(each, each * shrinking)
        t.update(best, higher)
        if carried:
            period = max(1, writing.block_terms // extents.extent("j"))
            t.add(ir.Carry(tuple((whole, block) for block, whole in carried.items()), period))
        t.update(total, total + t.reduce(scores, "j", Combine.SUM))
        writing.multiply(sums, writing.kept(scores, draws), views.of_keys(step.v, "e", hiding=True))
    finished = [best, *(x + carried[x] if carried else x for x in (total, sums))]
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
    return t.program(f"{NAME}_join", Nest.over(parts.sums.sizes.without(splits), extents))
