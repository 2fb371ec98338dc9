"""Attention for a few queries, which would leave most lanes of a strip empty.

Keys and values are read once, where they lie, with the lanes along their rows. Only the softmax
has its lanes along the keys, so a block's products and weights pass through the thread's cache.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Var
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.operations import Attention
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.cpu.attention.blocks import Later, Matrix, Span, scratch, stage
from tilewright.schedules.cpu.attention.running import RunningSums
from tilewright.schedules.cpu.attention.scoring import BlockScoring, higher, steps
from tilewright.schedules.generic.attention.forward import (
    NAME,
    Parts,
    finish_rows,
    finite,
    store_output,
)
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.products import Distribution

_AHEAD_BYTES = 4096  # of keys or values, that are on their way
_MOST_VECTORS = 8  # of one query's sums, which are enough to hide a multiply-add's latency


@dataclass(frozen=True)
class Decoding:
    """A group takes so many `queries`, and the keys in blocks of `keys`."""

    queries: int
    keys: int
    splits: int = 1

    def __str__(self) -> str:
        return (
            f"decoding, blocks of {self.queries} queries and {self.keys} keys, {self.splits} splits"
        )


class _Decoding(BlockScoring):
    def __init__(
        self, caps: Capabilities, step: Attention, views: ScoreViews, config: Decoding
    ) -> None:
        block, lanes = Tile(i=config.queries, j=config.keys), caps.lanes
        super().__init__(views, block, block | {"j": lanes}, config.splits, step.reduced_precision)
        self._step, self._lanes, self._rows = step, lanes, block.only("i")
        # Half of the registers are accumulators.
        room = max(1, caps.registers * 2 // views.real.bytes // config.queries)
        most = min(_MOST_VECTORS, lanes, 1 << room.bit_length() - 1)
        vectors = -(-int(step.v.shape[-1]) // lanes)
        self._keys = max(2, most)  # with one, the products would get the lanes of the softmax
        self._width = lanes * -(-vectors // -(-vectors // most))

    def _along(self, dim: str, **extents: int) -> Distribution:
        layout = FragmentLayout.of((dim, self._lanes, LANE))
        return Distribution(layout.covering(self._rows | extents))

    def _fetch(self, view: View, dim: str, length: int) -> None:
        keys = -(-_AHEAD_BYTES // (int(view.sizes[dim]) * view.type.bytes))
        self.t.stage(view, Later(Tile({dim: length}), keys))

    def _multiply_keys(self, queries: ir.Staged, keys: Span) -> None:
        t, real, given = self.t, self.views.real, self.views.of_keys(self.views.scores.k, "d")
        self._products_over["d"] = products = scratch(t, "products", Matrix(real, self.block))
        with t.loop(self.within("j", keys.end, self._lanes, keys.end - 1)):  # it may overhang
            t.store(products, values.constant(0, real))
        with t.loop(self.within("j", keys.end, self._keys, keys.start)):
            self._fetch(given, "d", int(given.sizes["d"]))
            sums = t.accumulator("ijd", real)
            with t.loop(steps(given.sizes.only("d"), Tile(d=self._lanes))):
                t.update(sums, values.fma(self.read(queries), convert(t.load(given), real), sums))
            own = self._along("d", j=self._keys).projected("ij")
            t.add(ir.Store(products, t.reduce(sums, "d", Combine.SUM), distribution=own))

    def _softmax(self, keys: Span, best: Var, total: RunningSums) -> Var:
        """Turns the products into weights, and gives how much the earlier ones shrink."""
        t, views, products = self.t, self.views, self._products_over["d"]
        pieces, highest = (
            self.within("j", keys.end, self._lanes, keys.start),
            t.accumulator("ij", best),
        )
        with t.loop(pieces):
            scores, factor, _ = self.scores("j")
            t.store(products, scores)
            t.update(highest, higher(highest, scores))
        new = t.reduce(highest, "j", Combine.MAX)
        shift, weights, draws = (
            t.map(finite(new)),
            t.accumulator("ij", views.real),
            self.dropout_keys(),
        )
        with t.loop(pieces):
            weight = t.map(views.exp(self.read(products) - shift, factor))
            t.update(weights, weights + weight)
            t.store(products, self.kept(weight, draws))
        shrinking = t.map(views.exp(best - shift, factor))
        t.update(best, new)
        total.add(shrinking, t.reduce(weights, "j", Combine.SUM))
        return shrinking

    def _multiply_values(self, keys: Span) -> Expr:
        """For the current part of their rows."""
        t, real, given = self.t, self.views.real, self.views.of_keys(self._step.v, "e")
        part = t.accumulator("ie", real)
        with t.loop(self.within("j", keys.end, 1, keys.start)):
            self._fetch(given, "e", min(self._width, int(given.sizes["e"])))
            value = t.load(self.views.of_keys(self._step.v, "e", hiding=True))
            t.update(
                part, values.fma(self.read(self._products_over["d"]), convert(value, real), part)
            )
        return part

    def write(self, parts: Parts | None) -> ir.TileProgram:
        t, step, views, real = self.t, self._step, self.views, self.views.real
        size, value_size = int(views.scores.q.shape[-1]), int(step.v.shape[-1])
        row = Matrix(real, self._rows | {"d": arith.round_up(size, self._lanes)})
        queries = stage(t, views.of_queries(views.scores.q, "d"), row, Tile())
        best = t.accumulator("i", values.constant(-math.inf, real))
        total = RunningSums(self, "total", self._rows, self.has_many_keys)
        results = self._rows | {"e": arith.round_up(value_size, self._width)}
        sums = RunningSums(self, "sums", results, self.has_many_keys)
        columns = steps(Tile(e=value_size), Tile(e=self._width))
        total.clear()
        with t.loop(columns):
            sums.clear()
        with t.loop(self.key_blocks().split("j", int(self.splits.elements))):
            keys, _ = self.seen_keys(self.block.extent("i"), self._lanes)
            with t.when(self.is_any_seen(self.within("j", keys.end, self._lanes, keys.start))):
                self._multiply_keys(queries, keys)
                shrinking = self._softmax(keys, best, total)
                with t.loop(columns):
                    sums.add(shrinking, self._multiply_values(keys))
        if parts:
            t.store(parts.best, best)
            t.store(parts.total, total.read())
            with t.loop(columns):
                t.store(parts.sums, sums.read())
        else:
            inverse = finish_rows(t, step, views, best, total.read())
            with t.loop(columns):
                store_output(t, step, views, sums.read() * inverse)
        others = self._along("d", j=self._keys), self._along("e", e=self._width)
        tiles = steps(self.splits | views.rows, self.block)
        return t.program(NAME, tiles, home=self._along("j"), other_homes=others)


def decoding(
    caps: Capabilities, step: Attention, views: ScoreViews, config: Decoding, parts: Parts | None
) -> ir.TileProgram:
    return _Decoding(caps, step, views, config).write(parts)
