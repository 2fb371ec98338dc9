"""Multiplying a staged block as it is, by multiply-adds, dot products or a matrix unit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.builder.block_multiply import Ahead, multiply_tile
from tilewright.builder.block_staging import (
    LINE_BYTES,
    laid_at,
    overlapping,
    panel_layout,
    stage_block,
    stage_panel,
)
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import U8
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.cpu.staged.kernel import IS_FIRST, Blocking, Method
from tilewright.schedules.rewrites import padded_taps
from tilewright.schedules.rewrites.matrices import tile_origin
from tilewright.tensor.flat import moved
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide
from tilewright.tiles.masked_steps import unmasked_range
from tilewright.tiles.place import Place


def word_of(instruction: MultiplyInstruction) -> int:
    """How many terms of `b` a lane takes together."""
    return 4 // instruction.b_type.bytes if instruction.spelling else 1


def shared_windows(
    form: Form, instruction: MultiplyInstruction, block: Mapping[str, Index]
) -> list[Slide]:
    """A word's padding must be zeros on both sides, and not the next window's terms."""
    return overlapping([w for w in form.windows if instruction.k == 1 or w.term != "k"], block)


def staged_pitch(windows: Sequence[Slide], block: Mapping[str, Index]) -> int:
    """How many positions along `m` a staged row has."""
    spans = (w.span(int(block["m"]), int(block[w.term])) for w in windows if w.row == "m")
    return next(spans, int(block["m"]))


class Direct(Method):
    """A register tile has the rows `tile`. If that is empty, it takes the last two dimensions of
    the staged block as one long row, and what it sums for the padding between rows is dropped."""

    def __init__(
        self, form: Form, blocking: Blocking, tile: Tile, skips: bool, total_of_b: View | None
    ) -> None:
        super().__init__(form, blocking)
        self._skips, self._total_of_b = skips, total_of_b
        instruction = self.plan.instruction
        self.name, self._tile = f"staged/{instruction.family}", tile
        self._windows = shared_windows(form, instruction, blocking.block)
        self._panel = panel_layout(instruction.b_type, self.terms, self.width, word_of(instruction))
        self._staged_rows = self._summed_rows = self.rows
        self._outer = "" if tile else list(self.rows)[-2]
        self._pitch = staged_pitch(self._windows, blocking.block)
        if not tile:
            whole = (self.rows.extent(self._outer) - 1) * self._pitch + self.rows.extent("m")
            reached = arith.round_up(whole, self.plan.tile.extent("m"))
            lines = 1 + arith.ceil_div(reached - self.rows["m"], self._pitch)
            self._staged_rows = self.rows | {self._outer: lines}
            self._summed_rows = self._staged_rows | {"m": self._pitch}
        self._sums = panel_layout(instruction.sum_type, self._summed_rows, self.width)
        self.panel_bytes = self._panel.size_bytes(LINE_BYTES)
        self.sums_bytes = self._sums.size_bytes(LINE_BYTES)
        self.summing = self.summing_of(self.terms, self.sums_bytes)

    def stage_rows(self, k: Builder, step: Place) -> View:
        at, instruction, block = step.origin, self.plan.instruction, self.terms | self._staged_rows
        type_, innermost = instruction.a_type, "k" if instruction.k > 1 else ""
        return stage_block(
            k, self.problem.a, block, at, self._windows, type_, innermost, self._outer
        )

    def fill_panel(self, k: Builder, step: Place, panel: Expr) -> None:
        target = laid_at("panel", panel, self._panel)
        stage_panel(k, self.problem.b, step.origin, target, word_of(self.plan.instruction))

    def _tile_counts(self, rows: Tile) -> Tile:
        tile = self._tile
        if not tile:
            whole = (rows[self._outer] - 1) * self._pitch + rows["m"]
            tile, rows = self.plan.tile.only("m"), rows | {self._outer: 1, "m": whole}
        return Tile((dim, arith.ceil_div(n, tile[dim])) for dim, n in rows.items())

    def multiply(self, k: Builder, step: Place, rows: View, panel: Expr, sums: Expr) -> None:
        at, is_first = step.origin, step.bind(IS_FIRST)
        height = self.plan.tile["m"]
        tile, counts = self._tile or Tile(m=height), self._tile_counts(self.rows)
        inside = tile.unravel(index_of("m"))
        may_skip = padded_taps.may_skip(k, self._total_of_b)
        with nest(k, self._tile_counts(self.live(self.rows, at))) as place:
            here = {dim: place[dim] * tile[dim] + inside[dim] for dim in self.rows}
            a = moved(rows, self.terms | {"m": height}, here)
            b = moved(laid_at("panel", panel, self._panel), self.terms | {"n": self.width}, {})
            c = moved(self.results(k, step, sums), self.plan.tile.only("mn"), here)
            number = Layout.dense(U8, counts).offset(place)
            ahead = Ahead(panel + self.panel_bytes, self.terms, number, int(counts.elements))
            terms, starts = self.live(self.terms, at), Coord()
            if self._skips:
                region = Region(
                    step.extents | dict.fromkeys(self.rows, 1) | tile, at + tile_origin(place, tile)
                )
                useful = unmasked_range(self.problem.a, region, terms.without("k"))
                for tap, (start, end) in useful.items():
                    start = values.maximum(start - at[tap], 0)
                    end = values.minimum(end - at[tap], terms[tap])
                    starts |= {tap: k.named("start", values.select(may_skip, start, 0))}
                    terms |= {tap: k.named("end", values.select(may_skip, end, terms[tap]))}
            fetched = ahead if self.blocking.fetches else None
            multiply_tile(k, self.plan, (a, b, c), terms, is_first, self.summing, fetched, starts)

    def results(self, k: Builder, step: Place, sums: Expr) -> View:
        return laid_at("sums", sums, self._sums)
