"""Multiplying a staged block as it is, by multiply-adds, dot products or a matrix unit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tilewright.builder.block_copy import copy_block, step_along
from tilewright.builder.block_multiply import Ahead, RowsAhead, multiply_tile, word_of
from tilewright.builder.block_staging import (
    LINE_BYTES,
    laid_at,
    overlapping,
    panel_layout,
    stage_block,
    stage_panel,
    strips_layout,
)
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import U8
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.cpu.staged.kernel import IS_FIRST, Blocking, Method
from tilewright.schedules.rewrites import padded_taps
from tilewright.schedules.rewrites.matrices import tile_origin
from tilewright.tensor.flat import moved, pruned
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide
from tilewright.tiles.masked_steps import unmasked_range
from tilewright.tiles.place import Place

_FAR_OPERAND_BYTES = 2**22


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
        self._panel = self._panel_layout()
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

    def _panel_layout(self) -> Layout:
        instruction = self.plan.instruction
        return panel_layout(instruction.b_type, self.terms, self.width, word_of(instruction))

    def _columns(self, step: Place, panel: Expr) -> View:
        """The current panel, as it is multiplied."""
        return moved(laid_at("panel", panel, self._panel), self.terms | {"n": self.width}, {})

    def _following(self, step: Place, panel: Expr) -> tuple[View, int]:
        """The next panel, and the width of its strips."""
        return self._columns(step, panel + self.panel_bytes), self.width

    def _needed(self, extents: Tile, at: Coord) -> Tile:
        return self.needed(extents, at, self._tile | self.plan.tile.only("k"))

    def stage_rows(self, k: Builder, step: Place) -> View:
        at, instruction, block = step.origin, self.plan.instruction, self.terms | self._staged_rows
        type_, innermost = instruction.a_type, "k" if instruction.k > 1 else ""
        needed = self._needed(self.terms | self.rows if self._tile else self.terms, at)
        form = self._windows, type_, innermost, self._outer, needed
        return stage_block(k, self.problem.a, block, at, *form)

    def fill_panel(self, k: Builder, step: Place, panel: Expr) -> None:
        target = laid_at("panel", panel, self._panel)
        word, needed = word_of(self.plan.instruction), self._needed(self.terms, step.origin)
        stage_panel(k, self.problem.b, step.origin, target, word, needed)

    def _tile_counts(self, rows: Tile) -> Tile:
        tile = self._tile
        if not tile:
            whole = (rows[self._outer] - 1) * self._pitch + rows["m"]
            tile, rows = self.plan.tile.only("m"), rows | {self._outer: 1, "m": whole}
        return Tile((dim, arith.ceil_div(n, tile[dim])) for dim, n in rows.items())

    def _next_blocks(self, at: Coord, tile: Index, tiles: int) -> Iterator[RowsAhead]:
        """A tile's share of them, where a long sum runs down large operands, as a weight
        gradient's does. Their copies would otherwise wait for memory."""
        problem, length = self.problem, self.terms.extent("k")
        if list(problem.k) != ["k"] or typical(problem.k["k"]) <= length or self._windows:
            return
        if problem.a.touched_bytes + problem.b.touched_bytes < _FAR_OPERAND_BYTES:
            return
        rows, steps = -(-length // tiles), length // self.plan.tile.extent("k")
        sides = [(problem.a, "m", self.rows.extent("m"))]
        sides += [(problem.b, "n", self.width)] * (not self.blocking.packs)
        for view, dim, width in sides:
            if step_along(view, dim) == 1 and rows <= steps:
                first = at + Coord(k=length + tile * rows)
                yield RowsAhead(view, first.only(view.sizes), rows, width, steps)

    def multiply(self, k: Builder, step: Place, rows: View, panel: Expr, sums: Expr) -> None:
        at, is_first = step.origin, step.bind(IS_FIRST)
        height = self.plan.tile["m"]
        tile, counts = self._tile or Tile(m=height), self._tile_counts(self.rows)
        inside = tile.unravel(index_of("m"))
        may_skip = padded_taps.may_skip(k, self._total_of_b)
        live = self.live(self.rows, at)
        with nest(k, self._tile_counts(live)) as place:
            here = {dim: place[dim] * tile[dim] + inside[dim] for dim in self.rows}
            a = moved(rows, self.terms | {"m": height}, here)
            b = self._columns(step, panel)
            c = moved(self.results(k, step, sums), self.plan.tile.only("mn"), here)
            number = Layout.dense(U8, counts).offset(place)
            ahead = Ahead(*self._following(step, panel), self.terms, number, int(counts.elements))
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
            fetched: list[Ahead | RowsAhead] = [ahead] if self.blocking.fetches else []
            fetched += self._next_blocks(at, number, int(counts.elements))

            def multiply(plan: MultiplyPlan) -> None:
                own = fetched if plan.tile == self.plan.tile else []
                multiply_tile(k, plan, (a, b, c), terms, is_first, self.summing, own, starts)

            if list(self._tile) == ["m"] and not self._windows:
                self.multiply_rows(k, live["m"] - place["m"] * height, multiply)
            else:
                multiply(self.plan)

    def results(self, k: Builder, step: Place, sums: Expr) -> View:
        return laid_at("sums", sums, self._sums)


class DirectFromStrips(Direct):
    """For a `b` that is packed already: see `rewrites.packed_weights`. If its type is narrower than
    the instruction's, each group widens its panels."""

    @property
    def _widens(self) -> bool:
        """Into a panel. Integers that only one tile of rows reads are widened in registers."""
        type_, is_read_once = self.problem.b.type, self.rows.elements == self.plan.tile["m"]
        return type_ is not self.plan.instruction.b_type and not (
            is_read_once and type_.is_integer and self.plan.instruction.spelling
        )

    def _panel_layout(self) -> Layout:
        i = self.plan.instruction
        return strips_layout(i.b_type, self.terms, self.width, i.n, word_of(i))

    def _strips(self, at: Coord) -> View:
        """The panel that starts there. Past the last strip, it repeats that one."""
        lanes, count = self.plan.instruction.n, self.problem.n.extent("n")
        column = at["n"] + index_of("n")
        if arith.round_up(count, self.width) > arith.round_up(count, lanes):
            strip = values.minimum(at["n"] // lanes + index_of("n") // lanes, (count - 1) // lanes)
            column = strip * lanes + index_of("n") % lanes
        moves = at + Coord((dim, index_of(dim)) for dim in self.terms) | {"n": column}
        return moved(self.problem.b, self.terms | {"n": self.width}, moves)

    def packed_panel(self, assembly: Assembly) -> Expr | None:
        return None if self._widens else self.problem.b.pointer

    def fill_panel(self, k: Builder, step: Place, panel: Expr) -> None:
        instruction, live = self.plan.instruction, self.live(self.terms, step.origin)
        lanes, length = instruction.n, instruction.n * self.terms.extent("k")
        bound = lanes * instruction.k * arith.ceil_div(live["k"], instruction.k)
        views = self._strips(step.origin), super()._columns(step, panel)
        with nest(k, Tile(n=self.width // lanes) | live.without("k")) as at:
            starts = (v.pointer + v.offset_bytes(at | {"n": at["n"] * lanes}) for v in views)
            source, target = (
                laid_at(view.name, start, Layout.dense(view.type, Tile(run=length)))
                for view, start in zip(views, starts, strict=True)
            )
            copy_block(k, pruned(source.where("run", index_of("run"), bound)), target)
        k.barrier(1)

    def _columns(self, step: Place, panel: Expr) -> View:
        return super()._columns(step, panel) if self._widens else self._strips(step.origin)

    def _following(self, step: Place, panel: Expr) -> tuple[View, int]:
        return self._strips(step.origin + Coord(n=self.width)), self.plan.instruction.n
