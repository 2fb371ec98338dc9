"""The gradient of a mask or of a score function's operand, where it has both queries and keys.

A group owns one block of it, and adds up the sequences and heads that share that block.
"""

from __future__ import annotations

from tilewright.ir import arith
from tilewright.problems.operations import AttentionBackward, ScoreGradient
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.cpu.attention.backward import StripGradients
from tilewright.schedules.cpu.attention.blocks import Span
from tilewright.schedules.cpu.attention.running import RunningSums
from tilewright.schedules.cpu.attention.scoring import steps
from tilewright.schedules.cpu.attention.strips import Strips
from tilewright.schedules.generic.attention.backward import Rows
from tilewright.schedules.generic.attention.forward import NAME
from tilewright.tensor.tile import Tile
from tilewright.tiles import ir


class _ScoreGradient(StripGradients):
    def _add_head(self, sums: RunningSums, rows: Rows, slope: int | None) -> None:
        views = self.views
        operands = {
            dim: (self._stage_keys(dim, dim), self.stage_columns(views.of_queries(x, dim), dim))
            for dim, (x, _) in self._given.items()
        }
        with self.strips():
            self.stage_masks()
            for dim, pair in operands.items():
                self.multiply_keys(*pair, Span(dim, self._sizes_of[dim]))
            with self.vectors():
                own = [self.t.load(view) for view in rows if view]
                with self.pieces(self.key_span):
                    self.weights("ij", own)
                    sums.add(1.0, self.of_scores(slope))

    def write(self, rows: Rows, wanted: ScoreGradient) -> ir.TileProgram:
        t, target = self.t, self.views.of_scores(wanted.target)
        own = self._sizes.only(dim for dim in self._sizes if dim in target.sizes)
        summed = self._sizes.without(own)
        is_long = arith.as_index(summed.elements).high > self.block_terms
        sums = RunningSums(self, "sums", Tile(j=self.config.keys, i=self.columns), is_long)
        with self.vectors(in_strip=False), self.pieces(Span("j", self.config.keys)):
            sums.clear()
        with t.loop(steps(summed, Tile())):
            self._add_head(sums, rows, wanted.slope)
        t.store(target, sums.read(), ir.AsCopy(self.block))
        return self.finish(f"{NAME}_grad_scores", steps(own, self.block))


def score_gradient(
    step: AttentionBackward, views: ScoreViews, config: Strips, rows: Rows, wanted: ScoreGradient
) -> ir.TileProgram:
    return _ScoreGradient(step, views, config).write(rows, wanted)
