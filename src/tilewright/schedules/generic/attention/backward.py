"""The gradients of attention. Each kernel makes the weights again from `lse`, and owns what it
sums, so no order depends on timing.

    weights = exp(scores - lse)               grad_v = weights.T @ grad
    grad_scores = weights * (grad @ v.T - mean), where a row's mean is sum(grad * result)
    grad_q = scale * grad_scores @ k          grad_k = scale * grad_scores.T @ q

In the gradients, `c` stands for `d` and `f` for `e`, since a tile sums over all of those.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tilewright.ir import values
from tilewright.ir.expr import Expr, Var
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.operations import AttentionBackward, ScoreGradient
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.generic.attention.forward import JOIN_NAME, NAME, finite
from tilewright.schedules.generic.attention.scoring import Copies, Scoring
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import SPLIT, Nest
from tilewright.tiles.writer import Writer


class Rows(NamedTuple):
    """For each query: its `lse` if that is finite, and its mean.

    Beside a huge bias, `lse` has lost the logarithm of the weights' sum. So the kernel of `grad_q`,
    which passes over whole rows, finds that sum's `inverse` for the others.
    """

    shift: View
    mean: View
    inverse: View | None


class Pass(NamedTuple):
    """What all the kernels of one backward pass share."""

    step: AttentionBackward
    views: ScoreViews
    copies: Copies
    rows: Rows


def row_means(given: Pass, extents: Tile) -> ir.TileProgram:
    step, views, _, rows = given
    t, sizes = Writer(), Tile(e=step.v.shape[-1])
    mean = t.accumulator(views.rows, views.real)
    with t.loop(Nest.over(sizes, extents)):
        grad, result = (t.load(views.of_queries(x, "e")) for x in (step.grad, step.result))
        term = convert(grad, views.real) * convert(result, views.real)
        t.update(mean, mean + t.reduce(term, sizes, Combine.SUM))
    t.store(rows.mean, mean)
    t.store(rows.shift, finite(convert(t.load(views.of_queries(step.lse)), views.real)))
    return t.program(f"{NAME}_means", Nest.over(views.rows, extents))


class Gradients(Scoring):
    def __init__(self, given: Pass, extents: Tile) -> None:
        super().__init__(given.views, extents, given.step.reduced_precision, given.copies)
        self._step = given.step

    def weights(self, along: str, rows: Rows | list[Var], with_products: bool = True) -> Var:
        """`rows` may have been loaded already."""
        t, views, step, products = self.t, self.views, self._step, list[Var]()

        def multiply() -> list[Var]:
            if with_products:
                pair = views.of_queries(step.grad, "e"), views.of_keys(step.v, "e")
                products.append(self.products(*pair))
            return products

        self._weights, factor, self._function = self.scores(along, multiply)
        self._products, self._draws = products, self.dropout_keys()
        loaded = rows if isinstance(rows, list) else [self.load(x, along) for x in rows if x]
        shift, self._mean, *inverse = loaded
        scores = self._weights * factor if isinstance(factor, Expr) else self._weights
        weights = views.exp(scores - shift)
        t.update(self._weights, weights * inverse[0] if inverse else weights)
        return self._weights

    def dropped(self, term: Expr) -> Expr:
        return self.kept(term * self.views.kept_gain, self._draws) if self._draws else term

    def of_scores(self, slope: int | None) -> Expr:
        """After `weights`: the scores' gradient, times a derivative of the score function."""
        term = self._weights * (self.dropped(self._products[0]) - self._mean)
        if self._function is None or slope is None:
            return term
        return values.select(values.equal(self._weights, 0), 0, term * self._function(slope))

    @property
    def of_products(self) -> Expr:
        function = self.views.scores.function
        return self.of_scores(function.trace.slope if function else None)


def query_gradient(given: Pass, extents: Tile) -> ir.TileProgram:
    (step, views, _, rows), writing = given, Gradients(given, extents)
    t, results = writing.t, views.rows | {"c": step.scores.q.shape[-1]}
    sums = t.accumulator(results, views.real, writing.block_terms)
    total, own = t.accumulator(views.rows, views.real), [t.load(rows.shift), t.load(rows.mean)]
    with writing.loop(writing.steps(Tile(j=views.keys)), "i"):
        weights = writing.weights("j", own)
        if rows.inverse:
            t.update(total, total + t.sum_in_lanes(weights, "j"))
        writing.multiply(sums, writing.of_products, views.of_keys(step.scores.k, "c", hiding=True))
    gain = views.scale
    if rows.inverse:
        total = t.sum_of_shares(total)
        inverse = t.map(values.select(values.equal(total, 0), 0, 1 / total))
        t.store(rows.inverse, inverse)
        gain = t.map(gain * inverse)
    t.store(views.of_queries(step.grad_q, "c"), sums * gain)
    return writing.program(f"{NAME}_grad_q", results, "i")


def key_targets(given: Pass) -> dict[str, View]:
    """`grad_v` and `grad_k`, by their last dimensions."""
    step, views, *_ = given
    return {"f": views.of_keys(step.grad_v, "f"), "c": views.of_keys(step.grad_k, "c")}


def key_gradients(given: Pass, targets: Mapping[str, View], extents: Tile) -> ir.TileProgram:
    """One or both of `key_targets`, or their parts if the targets have a `SPLIT` of the queries."""
    (step, views, _, rows), writing = given, Gradients(given, extents)
    t, keys = writing.t, views.key_heads | {"j": views.keys}
    sizes = Tile((dim, target.sizes[dim]) for dim, target in targets.items())
    split = next(iter(targets.values())).sizes.only([SPLIT])
    sums = {dim: t.accumulator([*keys, dim], views.real, writing.block_terms) for dim in sizes}
    steps, splits = writing.steps(views.rows.without(keys)), int(split.elements)
    with writing.loop(steps.split("g" if steps.counts["g"] % splits == 0 else "i", splits), "j"):
        weights = writing.weights("i", rows, "c" in sizes)
        if "f" in sizes:
            writing.multiply(sums["f"], writing.dropped(weights), views.of_queries(step.grad, "f"))
        if "c" in sizes:
            writing.multiply(sums["c"], writing.of_products, views.of_queries(step.scores.q, "c"))
    for dim, target in targets.items():
        t.store(target, sums[dim] * views.scale if dim == "c" else sums[dim])
    name = "_".join([NAME, "grad", *({"c": "k", "f": "v"}[dim] for dim in sizes)])
    return writing.program(name, split | keys | sizes, "j")


def total_of_splits(parts: View, target: View, extents: Tile) -> ir.TileProgram:
    t, splits = Writer(), parts.sizes.only([SPLIT])
    sums = t.accumulator(target.sizes, parts.type)
    with t.loop(Nest.over(splits, extents)):
        t.update(sums, sums + t.reduce(t.load(parts), splits, Combine.SUM))
    t.store(target, sums)
    return t.program(JOIN_NAME, Nest.over(target.sizes, extents))


def score_gradient(given: Pass, wanted: ScoreGradient, extents: Tile) -> ir.TileProgram:
    """Summed along the dimensions that its target lacks."""
    (_, views, _, rows), writing = given, Gradients(given, extents)
    t, target, sizes = writing.t, views.of_scores(wanted.target), views.rows | {"j": views.keys}
    own = sizes.only(dim for dim in sizes if dim in target.sizes)
    sums = t.accumulator(own, views.real, writing.block_terms)
    summed = sizes.without(own)
    with t.loop(Nest.over(summed, extents)):
        writing.weights("ij", rows)
        term, across = writing.of_scores(wanted.slope), summed.only("ij")
        t.update(sums, sums + (t.reduce(term, across, Combine.SUM) if across else term))
    t.store(target, sums)
    return t.program(f"{NAME}_grad_scores", Nest.over(own, extents))
