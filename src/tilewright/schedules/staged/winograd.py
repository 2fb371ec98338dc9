"""Multiplying a staged block in Winograd's domain: 36 products for 4 x 4 outputs of 3 x 3 taps.

A dilated or strided window is a dense one in each of its phases, and a longer filter is a sum of
short ones. The transforms would spread a NaN or an infinity over a whole tile, so a block whose
results are not all finite is summed again, term by term.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilewright.builder.access import load, store
from tilewright.builder.finite import all_finite
from tilewright.builder.fragment import map_elements, zeros
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import F32
from tilewright.schedules.staged.form import Form, Window
from tilewright.schedules.staged.kernel import Blocking, Method, named
from tilewright.schedules.staged.product import Ahead, multiply_tile
from tilewright.schedules.staged.scratch import (
    LINE_BYTES,
    laid_at,
    panel_layout,
    scratch,
    spaced,
    stage_block,
    stage_panel,
)
from tilewright.schedules.staged.transforms import VECTOR, matrices, transform
from tilewright.tensor.flat import block_of, flattened, moved
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View

# By the dimension that fills the transforms' vectors. That is `k`, the channels of a convolution,
# or `m`, those of a weight gradient, whose "taps" are positions and whose outputs are the taps.
MOST_TAPS = {"k": 3, "m": 4}


def _sizes_after(view: View, new: Tile, moves: Mapping[str, Index]) -> Tile:
    used = {leaf for dim in view.sizes.only(moves) for leaf in arith.as_index(moves[dim]).free}
    return view.sizes | new.only(dim for dim in new if index_of(dim) in used)


def with_short_windows(form: Form, windows: Sequence[Window], most_taps: int) -> Form:
    """With these windows, one of whose steps must be 1, dense and of at most so many taps."""
    problem, short, runs = form.problem, [], {}
    for row, term, stride, dilation in windows:
        m, k, tap = problem.m, problem.k, term
        moves: dict[str, Index] = {term: index_of(term)}
        if dilation > 1:
            m = Tile({f"{row}_phase": dilation}) | m | {row: arith.ceil_div(m[row], dilation)}
            moves[row] = index_of(row) * dilation + index_of(f"{row}_phase")
        if (taps := -(-k.extent(term) // stride)) > most_taps or term == "k":
            count, tap = -(-taps // most_taps), f"{term}_tap"
            taps, runs[tap] = -(-taps // count), term
            k, moves[term] = k | {term: count}, index_of(term) * taps + index_of(tap)
        k = k | {tap: taps} if tap == term else Tile({tap: taps}) | k
        if stride > 1:
            k = Tile({f"{term}_phase": stride}) | k
            moves[term] = moves[term] * stride + index_of(f"{term}_phase")
        b, c, *operands = (
            flattened(view.compose(_sizes_after(view, m | k, moves), **moves))
            for view in (problem.b, problem.c, *problem.operands)
        )
        a = moved(problem.a, _sizes_after(problem.a, m | k, moves), moves)
        problem = replace(problem, m=m, k=k, a=a, b=b, c=c, operands=tuple(operands))
        short.append(Window(row, tap, 1, 1))
    return Form(problem, tuple(short), runs)


class Winograd(Method):
    """One transform gives the rows `tile`. Its points are numbered by the windows' terms."""

    name = "winograd"

    def __init__(self, form: Form, blocking: Blocking, tile: Tile, channels: str) -> None:
        super().__init__(form, blocking)
        self._tile, self._vector_dim = tile, channels
        self._matrices = {
            w.term: matrices(tile.extent(w.row), self.terms.extent(w.term)) for w in form.windows
        }
        self._lanes = self.plan.instruction.n
        self._points = Tile((term, len(each.inputs)) for term, each in self._matrices.items())
        self._channels = self.terms.without(self._points)
        tiles = int(arith.product(n // tile[dim] for dim, n in self.rows.items()))
        self._tiles = Tile(m=arith.round_up(tiles, self.plan.tile.extent("m")))
        self._panel = self._spaced_panel(self._points)
        self._sums = spaced(F32, self._points | self._tiles | {"n": self.width})
        self.panel_bytes = self._panel.size_bytes(LINE_BYTES)
        self.sums_bytes = self._sums.size_bytes(LINE_BYTES)

    def _spaced_panel(self, points: Tile) -> Layout:
        """A transform writes to all the points at once, so they must not share a cache's set."""
        one = panel_layout(F32, self._channels, self.width)
        blocks, stride = [*one.blocks], (one.size_bytes(LINE_BYTES) | LINE_BYTES) // F32.bytes
        for dim in reversed(list(points)):
            blocks.append(Block(dim, points[dim], stride))
            stride *= points.extent(dim)
        return Layout(F32, tuple(blocks))

    def _live_tiles(self, at: Coord) -> Tile:
        live = self.live(self.rows, at)
        if self._vector_dim == "m":
            live |= {"m": arith.ceil_div(live["m"], self._lanes) * self._lanes}
        return Tile((dim, arith.ceil_div(n, self._tile[dim])) for dim, n in live.items())

    @contextmanager
    def _each_tile(self, k: Builder, at: Coord, step: int = 1) -> Iterator[tuple[Coord, Index]]:
        """Each tile's first row, and its number among those that lie within the problem."""
        counts = Tile((dim, named(k, "tiles", n)) for dim, n in self._live_tiles(at).items())
        with nest(k, counts | {"m": counts["m"] // step}) as place:
            place |= {"m": place["m"] * step}
            number: Index = 0
            for dim, count in counts.items():
                number = number * count + place[dim]
            yield Coord((d, x * self._tile[d]) for d, x in place.items()), named(k, "tile", number)

    @contextmanager
    def _each_vector(self, k: Builder, sizes: Tile) -> Iterator[Coord]:
        last = list(sizes)[-1]
        with nest(k, sizes | {last: sizes[last] // k.caps.lanes}) as place:
            yield place | {last: place[last] * k.caps.lanes + index_of(VECTOR)}

    def stage_rows(self, k: Builder, at: Coord) -> View:
        box, vector = self._stage_box(k, at), Tile({VECTOR: k.caps.lanes})
        sizes, by_rows = self._points | vector, self._vector_dim == "m"
        order = self._channels | self._tiles if by_rows else self._tiles | self._channels
        rows = scratch(k, "points", spaced(F32, self._points | order))
        axes = {term: each.inputs for term, each in self._matrices.items()}
        if by_rows:
            with (
                nest(k, self._channels) as terms,
                self._each_tile(k, at, self._lanes) as (row, tile),
            ):
                source = moved(box, sizes, (row + Coord(m=index_of(VECTOR))) | terms)
                transform(
                    k, source, moved(rows, sizes, terms | {"m": tile + index_of(VECTOR)}), axes
                )
        else:
            with (
                self._each_tile(k, at) as (row, tile),
                self._each_vector(k, self._channels) as terms,
            ):
                source = moved(box, sizes, row | terms)
                transform(k, source, moved(rows, sizes, terms | {"m": tile}), axes)
            self._clear_spare_rows(k, at, rows)
        k.barrier(1)
        return rows

    def _stage_box(self, k: Builder, at: Coord) -> View:
        """The runs of a long window overlap too, so they are staged as one."""
        whole = self.terms | self.rows
        block, reads = whole.without(self.form.runs.values()), {}
        for tap, run in self.form.runs.items():
            block |= {tap: whole[run] * whole[tap]}
            reads[tap] = index_of(run) * whole[tap] + index_of(tap)
        box = stage_block(k, self.problem.a, block, at, self.form.windows, F32, self._vector_dim)
        return moved(box, whole, reads)

    def _clear_spare_rows(self, k: Builder, at: Coord, rows: View) -> None:
        """Those of the last register tile."""
        vector = Tile({VECTOR: k.caps.lanes})
        used, height = self._live_tiles(at).elements, self.plan.tile["m"]
        layout = FragmentLayout.of((VECTOR, k.caps.lanes, LANE))
        with (
            k.loop("spare", -used % height) as spare,
            self._each_vector(k, self._points | self._channels) as terms,
        ):
            store(
                k, moved(rows, vector, terms | {"m": used + spare}), zeros(k, "none", layout, F32)
            )

    def fill_panel(self, k: Builder, at: Coord, panel: Expr) -> None:
        taps = scratch(k, "taps", self._spaced_panel(self.terms.only(self._points)))
        stage_panel(k, self.problem.b, at, taps)
        points, vector = laid_at("panel", panel, self._panel), Tile({VECTOR: k.caps.lanes})
        with self._each_vector(k, self._channels | {"n": self.width}) as place:
            source = moved(taps, self.terms.only(self._points) | vector, place)
            target = moved(points, self._points | vector, place)
            transform(k, source, target, {t: each.taps for t, each in self._matrices.items()})
        k.barrier(1)

    def multiply(
        self, k: Builder, at: Coord, rows: View, panel: Expr, sums: Expr, is_first: Expr
    ) -> None:
        tile, terms = self.plan.tile, self.live(self._channels, at)
        count = arith.ceil_div(self._live_tiles(at).elements, tile["m"])
        with nest(k, self._points | {"m": count}) as place:
            here = place | {"m": place["m"] * tile["m"] + index_of("m")}
            a = moved(rows, self._channels | tile.only("m"), here)
            b = moved(laid_at("panel", panel, self._panel), self._channels | tile.only("n"), here)
            c = moved(laid_at("sums", sums, self._sums), tile.only("mn"), here)
            following = (
                b.pointer + b.offset_bytes(Coord()) + self.panel_bytes // self._points.elements
            )
            ahead = Ahead(following, self._channels, place["m"], int(self._tiles["m"] // tile["m"]))
            multiply_tile(
                k, self.plan, (a, b, c), terms, is_first, ahead if self.blocking.fetches else None
            )

    def results(self, k: Builder, at: Coord, sums: Expr) -> View:
        windows, vector = self.form.windows, Tile({VECTOR: k.caps.lanes})
        results = scratch(k, "results", panel_layout(F32, self.rows, self.width))
        total = zeros(k, "total", FragmentLayout.of((VECTOR, k.caps.lanes, LANE)), F32)
        outputs = Tile((w.term, self._tile[w.row]) for w in windows)
        with self._each_tile(k, at) as (first, tile), self._each_vector(k, Tile(n=self.width)) as n:
            source = moved(
                laid_at("sums", sums, self._sums), self._points | vector, n | {"m": tile}
            )
            inside = Coord((w.row, index_of(w.term)) for w in windows)
            target = moved(results, outputs | vector, (first + inside) | n)
            axes = {term: each.outputs for term, each in self._matrices.items()}
            transform(k, source, target, axes, total.slots[0])
        with k.when(~all_finite(total.slots[0])):
            self._sum_term_by_term(k, at, results)
        return results

    def _sum_term_by_term(self, k: Builder, at: Coord, results: View) -> None:
        problem, layout = self.problem, FragmentLayout.of(("n", k.caps.lanes, LANE))
        live, vector = self.live(self.rows, at), Tile(n=k.caps.lanes)
        a = problem.a
        for mask in problem.b.indexing.masks:  # a long filter's last run may have taps to spare
            if mask.value.free <= set(map(index_of, problem.k)):
                a = a.where(mask.name, mask.value, mask.bound)
        with k.loop("n", self.width, step=k.caps.lanes) as n:
            with nest(k, live) as row:
                store(k, results.sub(Region(vector, row | {"n": n})), zeros(k, "none", layout, F32))
            with self.each_step(k, at) as step, nest(k, self.live(self.terms, step.at)) as term:
                weights = load(k, block_of(problem.b, vector, step.at + term + Coord(n=n)), layout)
                with nest(k, live) as row:
                    x = load(k, block_of(a, Tile(), step.at + term + row), layout)
                    place = results.sub(Region(vector, row | {"n": n}))
                    store(k, place, map_elements(k, _fma, load(k, place, layout), x, weights))


def _fma(total: Expr, x: Expr, weight: Expr) -> Expr:
    return values.fma(values.cast(x, F32), values.cast(weight, F32), total)
