"""The gradients of attention in one pass, with five products.

    for each block of queries that shares the group's key head:
        for each block of keys:
            for each strip of queries:
                weights = exp(keys @ queries - lse)
                grad_scores = weights * (values @ grad - mean)
                grad_q += keys.T @ grad_scores
            grad_v += weights @ grad
            grad_k += grad_scores @ queries

A group owns the sums of all its head's keys, so their order is fixed. Where heads are few, the
blocks of queries are dealt out to several groups, and a second kernel adds up their sums.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilewright.builder.block_multiply import Summing
from tilewright.builder.long_sums import MOST_PLAIN_BLOCKS
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import FALSE, Expr, Function, Index, Var
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.operations import AttentionBackward, Reduction
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.cpu.attention.blocks import (
    Coming,
    Matrix,
    RegisterTiles,
    Span,
    endless,
    scratch,
    stage,
)
from tilewright.schedules.cpu.attention.lookahead import Lookahead, next_tile
from tilewright.schedules.cpu.attention.scoring import higher, steps
from tilewright.schedules.cpu.attention.strips import Strips, StripScoring
from tilewright.schedules.generic.attention.backward import Gradients, Rows
from tilewright.schedules.generic.attention.forward import NAME, finite
from tilewright.schedules.generic.plain.kernel import add_sum
from tilewright.tensor.flat import flattened, moved
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.masked_steps import is_unmasked
from tilewright.tiles.nest import SPLIT, TILE_NUMBER, origin_of, step_of
from tilewright.tiles.products import Distribution
from tilewright.tiles.staging import Given

_TURN = "turn"  # counts a group's blocks of queries
_GROUPS_PER_THREAD = 4
_LARGEST_EXACT_LSE = 64.0  # a larger one has lost too much of the weights' sum


class _KeySums(NamedTuple):
    """The gradient of keys or values while it is summed, and where it goes afterwards."""

    staged: ir.Staged
    dim: str
    summing: Summing
    target: View
    gain: Expr | float
    coming: tuple[Coming, ...]


class StripGradients(StripScoring, Gradients):
    """Both products that make the scores' gradient: those over `d` and over `e`."""

    def __init__(self, step: AttentionBackward, views: ScoreViews, config: Strips) -> None:
        super().__init__(views, config, step.reduced_precision)
        self._step, self._sizes_of = step, Tile(d=step.scores.q.shape[-1], e=step.v.shape[-1])
        self._given = {"d": (step.scores.q, step.scores.k), "e": (step.grad, step.v)}

    def _stage_keys(self, dim: str, summed: str) -> ir.Staged:
        view = self.views.of_keys(self._given[dim][1], dim, hiding=True)
        return self.stage_keys(view, dim, summed)


class _Backward(StripGradients):
    def __init__(
        self,
        assembly: Assembly,
        step: AttentionBackward,
        views: ScoreViews,
        config: Strips,
        rows: Rows | None,
    ) -> None:
        super().__init__(step, views, config)
        self._assembly, self._rows = assembly, rows
        self._tiles = steps(views.key_heads | self.splits, Tile())
        caps, self._groups = assembly.caps, self._tiles.counts.elements
        sums = arith.as_index(views.keys).high * arith.round_up(
            sum(map(int, self._sizes_of.values())), 2 * self.lanes
        )
        self._stays_in_cache = (
            not self.splits and sums * views.real.bytes <= caps.staging_bytes // 8
        )
        is_persistent = not (self._stays_in_cache or self.splits)
        if is_persistent:  # a group's heads then take turns in one workspace
            self._groups = values.minimum(self._groups, _GROUPS_PER_THREAD * caps.rates.processors)
        blocks = steps(views.rows.without(views.key_heads), self.block)
        # Dealt in turn, so that a causal mask leaves the groups about equal shares.
        first = origin_of(SPLIT) if self.splits else 0
        count = arith.ceil_div(blocks.counts.elements - first, config.splits)
        self._turns = blocks.flattened(_TURN).within(_TURN, first, count, config.splits)
        self._most_turns = arith.ceil_div(blocks.counts.elements, config.splits)
        there = next_tile(self._tiles, self._groups if is_persistent else 1)
        is_last = step_of(_TURN) + 2 > count
        number = values.select(is_last, there[SPLIT], first + (step_of(_TURN) + 1) * config.splits)
        there = Coord((x, values.select(is_last, there[x], origin_of(x))) for x in views.key_heads)
        there |= {x: n * self.block[x] for x, n in blocks.counts.unravel(number).items()}
        self._ahead = Lookahead(self, self.key_blocks(), there)
        self._later: list[Reduction] = []

    def _has_carry(self, additions: Index, terms: int) -> bool:
        """Whether a sum of so many blocks must keep what it rounds away."""
        most = arith.as_index(additions).high
        longest = self.block_terms * self.config.instruction.k
        return most * terms > longest and most * -(-terms // longest) > MOST_PLAIN_BLOCKS

    def _key_sums(self, dim: str, target: View, gain: Expr | float) -> _KeySums:
        """All zero."""
        t, views, config, real = self.t, self.views, self.config, self.views.real
        row = arith.round_up(self._sizes_of.extent(dim), self.lanes)
        carry = row * self._has_carry(self._most_turns, config.queries)
        sizes = Tile(
            {"j": arith.ceil_div(views.keys, config.height) * config.height, dim: row + carry}
        )
        if self._stays_in_cache:
            view = Matrix(real, sizes | {"j": arith.as_index(sizes["j"]).high}).new(t, "key_sums")
        else:
            owners = self._tiles.sizes if self.splits else Tile(group=self._groups)
            layout = Layout.dense(real, owners | sizes)
            pointer = self._assembly.workspace(f"{target.name}_sums", layout)
            shape = owners | {"j": views.keys, dim: self._sizes_of[dim]}
            whole = View.of("key_sums", pointer, layout, shape)
            owner = {x: origin_of(x) for x in owners} | {"group": TILE_NUMBER % self._groups}
            view = moved(flattened(whole), sizes, owner)
            if self.splits:
                own = shape.without(self.splits), self.splits, whole, target, Combine.SUM, real
                self._later.append(Reduction(*own, epilogue=lambda x: x * gain))
        columns = Tile(j=sizes["j"], i=sizes[dim])
        cleared = t.stage(endless(moved(view, columns, {dim: index_of("i")})), Given())
        with t.loop(steps(columns, self.extents)):
            t.store(cleared, values.constant(0, real))
        summing = Summing(self.block_terms, carry * real.bytes)
        is_far = (
            4 * typical(sizes.elements) * real.bytes > self._assembly.caps.rates.far_cache_bytes
        )
        coming = (self._ahead.own_keys(view, dim),) if is_far else ()
        return _KeySums(t.stage(endless(view), Given()), dim, summing, target, gain, coming)

    def _stage_means(self) -> ir.Staged:
        """Each query's `sum(grad * result)`, for which the lanes lie along its row."""
        t, views, step, means = self.t, self.views, self._step, self.of_queries("means")
        with self.vectors(in_strip=False):
            t.store(means, values.constant(0, views.real))
        row = Tile(e=arith.round_up(self._sizes_of.extent("e"), self.lanes))
        along = Distribution(FragmentLayout.of(("e", self.lanes, LANE)).covering(row))
        rows = Tile(i=self.live("i", self.config.queries)) | row
        with t.loop(steps(rows, row)):
            grad, result = (
                t.load(views.of_queries(x, "e"), along) for x in (step.grad, step.result)
            )
            term = convert(grad, views.real) * convert(result, views.real)
            mean = t.reduce(term, "e", Combine.SUM, along)
            t.add(ir.Store(means, mean, distribution=along.projected("i")))
        return means

    def _shift(self) -> Var:
        lse = self.t.load(self.views.of_queries(self._step.lse))
        return self.t.map(finite(convert(lse, self.views.real)))

    def _stage_totals(self, queries: ir.Staged) -> ir.Staged:
        """Each query's sum of weights. That is 1, unless a huge bias has spoilt its `lse`."""
        t, real, totals = self.t, self.views.real, self.of_queries("totals")
        largest = t.accumulator("i", real)
        with self.vectors(in_strip=False):
            t.update(largest, higher(largest, values.unary(Function.ABS, self._shift())))
            t.store(totals, values.constant(1, real))
        with t.when(t.any(~(largest < _LARGEST_EXACT_LSE))):
            with self.vectors(in_strip=False):
                t.store(totals, values.constant(0, real))
            with t.loop(self.key_blocks()):
                keys = self._stage_keys("d", "d")
                with self.strips():
                    self.stage_masks()
                    self.multiply_keys(keys, queries, Span("d", self._sizes_of["d"]))
                    with self.vectors():
                        shift, total = self._shift(), t.accumulator("i", real)
                        with self.pieces(self.key_span):
                            weights = self.weights("j", [shift, shift], with_products=False)
                            t.update(total, total + t.reduce(weights, "j", Combine.SUM))
                        t.store(totals, self.read(totals) + total)
        return totals

    def _statistics(self, means: ir.Staged, totals: ir.Staged | None) -> list[Var]:
        """Those of `Rows`, for one vector of queries."""
        own = [self._shift(), self.read(means)]
        if totals:
            total = self.read(totals)
            own.append(self.t.map(values.select(values.equal(total, 0), 0, 1 / total)))
        return own

    def _stage_rows(self, dim: str) -> ir.Staged:
        """The block's queries or their gradient, as the right side of a product over them."""
        rows = arith.round_up(self.config.queries, self.config.instruction.k)
        sizes = Tile({"i": rows, dim: arith.round_up(self._sizes_of.extent(dim), self.lanes)})
        view = self.views.of_queries(self._given[dim][0], dim)
        return stage(self.t, view, Matrix(self.type, sizes, self.word), self.word_along("i"))

    def _of_block(self) -> list[ir.Staged]:
        """Room for a block's weights and their gradient, which is zero where no strip will be."""
        config, grain = self.config, max(self.lanes, self.config.instruction.k)
        sizes = Tile(j=config.keys, i=arith.round_up(self.columns, grain))
        both = [
            scratch(self.t, name, Matrix(self.type, sizes)) for name in ("weights", "grad_scores")
        ]
        has_gaps = ~is_unmasked(self.views.visible, self.block)
        if config.instruction.m > 1:  # its tiles reach further than the pieces do
            ends = (self.live(dim, self.block.extent(dim)) % grain for dim in "ij")
            has_gaps |= arith.less(0, sum(ends))
        if has_gaps is not FALSE:
            with self.t.when(has_gaps), self.t.loop(steps(sizes, self.extents)):
                for each in both:
                    self.t.store(each, values.constant(0, self.type))
        return both

    def _add_to_keys(self, sums: _KeySums, left: ir.Staged, rows: ir.Staged) -> None:
        config, size = self.config, arith.round_up(self._sizes_of.extent(sums.dim), self.lanes)
        widths = [n * self.lanes for n in ((2,) if config.instruction.m > 1 else (3, 2))]
        width = min(size, next((n for n in widths if size % n == 0), widths[0]))
        plan = MultiplyPlan(
            config.instruction, Tile(m=config.height, n=width, k=config.instruction.k), Tile()
        )
        spans = (
            self.seen_keys(config.queries, config.height)[0],
            Span(sums.dim, size),
            Span("i", self.live("i", config.queries)),
        )
        product = RegisterTiles(plan, size % width, *spans, sums.summing, adds=True)
        self.t.multiply(sums.staged, left, rows, product)

    def _block(self, of_keys: _KeySums, of_values: _KeySums) -> None:
        """Of queries."""
        t, views, step, config, ahead = self.t, self.views, self._step, self.config, self._ahead
        means, size = self._stage_means(), Span("d", self._sizes_of["d"])
        given = {dim: views.of_queries(x, dim) for dim, (x, _) in self._given.items()}
        columns = {dim: self.stage_columns(view, dim) for dim, view in given.items()}
        rows = {dim: self._stage_rows(dim) for dim in given}
        totals = None if views.scores.is_plain else self._stage_totals(columns["d"])
        if self._rows:
            with self.vectors(in_strip=False):
                for view, value in zip(
                    filter(None, self._rows), self._statistics(means, totals), strict=True
                ):
                    t.store(view, value)
        height = self.padded(size.end)
        carry = height * self._has_carry(arith.ceil_div(views.keys, config.keys), config.keys)
        sums = self.of_queries("sums", d=height + carry)
        pitch = Matrix(views.real, Tile(d=1, i=self.columns)).pitch
        summing = Summing(self.block_terms, carry * pitch * views.real.bytes)
        with self.vectors(in_strip=False), self.pieces(Span("d", height + carry)):
            t.store(sums, values.constant(0, views.real))
        with t.loop(ahead.key_blocks):
            keys = {dim: self._stage_keys(dim, dim) for dim in given}
            turned = self._stage_keys("d", "j") if self.word > 1 else keys["d"]
            weights, grad_scores = self._of_block()
            with self.strips():
                masks = [*map(ahead.keys, self.stage_masks())]
                for dim, (_, tensor) in self._given.items():
                    coming = (
                        ahead.keys(views.of_keys(tensor, dim), dim),
                        ahead.rows(given[dim], dim),
                    )
                    self.multiply_keys(
                        keys[dim], columns[dim], Span(dim, self._sizes_of[dim]), *coming
                    )
                in_words = self.of_strip("words", self.type, self.word) if self.word > 1 else None
                with self.vectors():
                    own = self._statistics(means, totals)
                    with self.pieces(self.key_span):
                        made = self.weights("j" if views.scores.is_plain else "ij", own)
                        self.store_operand(weights, self.dropped(made), 1)
                        self.store_operand(grad_scores, term := t.map(self.of_products), 1)
                        if in_words:
                            self.store_operand(in_words, term, self.word)
                    if in_words:
                        self.clear_last_terms(in_words)
                result = ahead.rows(views.of_queries(step.result, "e"), "e")
                target = ahead.rows(views.of_queries(step.grad_q, "d"), "d", is_next=False)
                product = self.product(
                    size, self.key_span, result, target, *masks, *of_keys.coming, *of_values.coming
                )
                t.multiply(
                    sums,
                    turned,
                    in_words or grad_scores,
                    replace(product, summing=summing, adds=True),
                )
            self._add_to_keys(of_values, weights, rows["e"])
            self._add_to_keys(of_keys, grad_scores, rows["d"])
        with self.vectors(in_strip=False):
            copy = ir.AsCopy(Tile(i=self.lanes, d=size.end))
            t.store(views.of_queries(step.grad_q, "d"), self.read(sums) * views.scale, copy)

    def add_kernels(self) -> None:
        t, views, step = self.t, self.views, self._step
        of_keys = self._key_sums("d", views.of_keys(step.grad_k, "d"), views.scale)
        of_values = self._key_sums("e", views.of_keys(step.grad_v, "e"), 1.0)
        with t.loop(self._turns):
            self._block(of_keys, of_values)
        for sums in () if self.splits else (of_keys, of_values):
            with t.loop(steps(Tile(j=views.keys), self.extents)):
                copy = ir.AsCopy(Tile({"j": self.config.piece, sums.dim: self._sizes_of[sums.dim]}))
                t.store(sums.target, self.read(sums.staged) * sums.gain, copy)
        self._assembly.add(replace(self.finish(f"{NAME}_grad", self._tiles), groups=self._groups))
        for reduction in self._later:
            add_sum(self._assembly, reduction)


def add_backward(
    assembly: Assembly,
    step: AttentionBackward,
    views: ScoreViews,
    config: Strips,
    rows: Rows | None,
) -> None:
    """It fills in the `rows`, for later kernels."""
    _Backward(assembly, step, views, config, rows).add_kernels()
