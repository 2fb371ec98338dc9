"""Multiplying a staged block in Winograd's domain: 36 products for 4 x 4 outputs of 3 x 3 taps.

A dilated or strided window is a dense one in each of its phases, and a longer filter is a sum of
short ones. The transforms spread a large input's rounding error, or a NaN, over a whole tile. So
each tile is tested (see `accuracy`), and one that fails is multiplied again directly.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tilewright.builder.access import load, store
from tilewright.builder.block_multiply import Ahead, fetch_lines, multiply_tile
from tilewright.builder.block_staging import (
    LINE_BYTES,
    laid_at,
    panel_layout,
    scratch,
    spaced,
    stage_block,
    stage_panel,
)
from tilewright.builder.fragment import zeros
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index
from tilewright.ir.rounding import FLOAT32_BLOCK
from tilewright.ir.types import F32, U8
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.cpu.staged.form import Form, with_rows
from tilewright.schedules.cpu.staged.kernel import IS_FIRST, Blocking, Method, pack
from tilewright.schedules.cpu.winograd.accuracy import Accuracy, has_no_outlier
from tilewright.schedules.cpu.winograd.redo import Marks, multiply_directly
from tilewright.schedules.cpu.winograd.transforms import VECTOR, matrices, transform
from tilewright.schedules.rewrites.matrices import tile_origin
from tilewright.tensor.flat import flattened, moved
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide
from tilewright.tiles.nest import tile_counts
from tilewright.tiles.place import Place
from tilewright.tiles.staging import Copying

# By the dimension that fills the transforms' vectors. That is `k`, the channels of a convolution,
# or `m`, those of a weight gradient, whose "taps" are positions and whose outputs are the taps.
MOST_TAPS = {"k": 3, "m": 4}
TILES = "tiles"
_POINT = "point"


def _sizes_after(view: View, new: Tile, moves: Mapping[str, Index]) -> Tile:
    used = {leaf for dim in view.sizes.only(moves) for leaf in arith.as_index(moves[dim]).free}
    return view.sizes | new.only(dim for dim in new if index_of(dim) in used)


def with_short_windows(form: Form, windows: Sequence[Slide], most_taps: int) -> Form:
    """With these windows, one of whose steps must be 1, dense and of at most so many taps."""
    problem, short, runs = form.problem, [], {}
    for row, term, stride, dilation in windows:
        m, k, tap = problem.m, problem.k, term
        moves: dict[str, Index] = {term: index_of(term)}
        if dilation > 1:
            m = Tile({f"{row}_phase": dilation}) | m | {row: arith.ceil_div(m[row], dilation)}
            moves[row] = index_of(row) * dilation + index_of(f"{row}_phase")
        taps = arith.plain(arith.ceil_div(k[term], stride))
        if not isinstance(taps, int) or taps > most_taps or term == "k":
            count, tap = arith.ceil_div(taps, most_taps), f"{term}_tap"
            taps = arith.ceil_div(taps, count) if isinstance(taps, int) else most_taps
            runs[tap] = term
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
        short.append(Slide(row, tap, 1, 1))
    return Form(problem, tuple(short), runs)


def with_flat_tiles(form: Form, tile: Tile) -> Form:
    """With one dimension that counts the tiles of all the images. Any run of those makes a block,
    so an image of any size fills its blocks; but neighbours no longer share their borders."""
    counts = tile_counts(form.problem.m, tile)
    first = tile_origin(counts.unravel(index_of(TILES)), tile)
    moves = first + Coord((dim, index_of(dim)) for dim in tile)
    rows = Tile({TILES: counts.elements}) | tile
    return with_rows(form, rows if "m" in tile else rows | {"m": 1}, moves)


@dataclass(frozen=True)
class _AsTaps(Copying):
    layout: Layout
    pointer: Expr

    def copy(self, k: Builder, source: View, place: Place) -> View:
        taps = laid_at("taps", place.bind(self.pointer), self.layout)
        stage_panel(k, source, place.origin, taps)
        return taps


class Winograd(Method):
    """One transform gives the rows `tile`. Its points are numbered by the windows' terms, and lie
    along `_POINT` in staging memory, where the accuracy test's floor follows them."""

    name = "winograd"

    def __init__(self, form: Form, blocking: Blocking, tile: Tile, channels: str) -> None:
        super().__init__(form, blocking)
        self._tile, self._vector_dim = tile, channels
        self._matrices = {
            w.term: matrices(tile.extent(w.row), self.terms.extent(w.term)) for w in form.windows
        }
        self._accuracy = Accuracy(self._matrices, self.problem.block_terms > FLOAT32_BLOCK)
        self._lanes = self.plan.instruction.n
        self._vector = FragmentLayout.of((VECTOR, self._lanes, LANE))
        self._points = Tile((term, len(each.inputs)) for term, each in self._matrices.items())
        self._products = Tile({_POINT: self._points.elements + 1})
        self._channels = self.terms.without(self._points)
        tiles = int(arith.product(n // tile[dim] for dim, n in self.rows.items()))
        self._tiles = Tile(m=arith.round_up(tiles, self.plan.tile.extent("m")))
        self._panel = self._spaced_panel(self._products)
        self._sums = spaced(F32, self._products | self._tiles | {"n": self.width})
        self.panel_bytes = self._panel.size_bytes(LINE_BYTES)
        self.sums_bytes = self._sums.size_bytes(LINE_BYTES)
        self.summing = self.summing_of(self._channels, self.sums_bytes)
        # The last that were staged, as they were before their transforms.
        self._box: View
        self._taps: View
        self._floors: View | None = None  # of each tile, added over the channels
        self._packed_taps: _AsTaps | None = None

    def packed_panel(self, assembly: Assembly) -> Expr | None:
        """Constant filters that each group transforms are packed as they are, in reading order."""
        if not self.blocking.packs and assembly.is_constant(self.problem.b):
            sizes = self._channels | self.terms.only(self._points) | {"n": self.width}
            layout = Layout.dense(F32, sizes)
            start = pack(assembly, self, layout.size_bytes(LINE_BYTES), partial(_AsTaps, layout))
            self._packed_taps = _AsTaps(layout, start)
        return super().packed_panel(assembly)

    def _spaced_panel(self, points: Tile) -> Layout:
        """A transform writes to all the points at once, so they must not share a cache's set."""
        one = panel_layout(F32, self._channels, self.width)
        blocks, stride = [*one.blocks], (one.size_bytes(LINE_BYTES) | LINE_BYTES) // F32.bytes
        for dim in reversed(list(points)):
            blocks.append(Block(dim, points[dim], stride))
            stride *= points.extent(dim)
        return Layout(F32, tuple(blocks))

    def _points_and_floor(self, staged: View, place: Coord) -> tuple[View, View]:
        """The vectors of a staged array at one place."""
        vector = Tile({VECTOR: self._lanes})
        number = Layout.dense(F32, self._points).offset(
            Coord((d, index_of(d)) for d in self._points)
        )
        return (
            moved(staged, self._points | vector, place | {_POINT: number}),
            moved(staged, vector, place | {_POINT: self._points.elements}),
        )

    def _live_tiles(self, at: Coord) -> Tile:
        live = self.live(self.rows, at)
        if self._vector_dim == "m":
            live |= {"m": arith.ceil_div(live["m"], self._lanes) * self._lanes}
        return Tile((dim, arith.ceil_div(n, self._tile[dim])) for dim, n in live.items())

    @contextmanager
    def _each_tile(self, k: Builder, at: Coord, step: int = 1) -> Iterator[tuple[Coord, Index]]:
        """Each tile's first row, and its number among those that lie within the problem."""
        counts = Tile((dim, k.named("tiles", n)) for dim, n in self._live_tiles(at).items())
        with nest(k, counts | {"m": counts["m"] // step}) as place:
            place |= {"m": place["m"] * step}
            number: Index = 0
            for dim, count in counts.items():
                number = number * count + place[dim]
            yield Coord((d, x * self._tile[d]) for d, x in place.items()), k.named("tile", number)

    @contextmanager
    def _each_vector(self, k: Builder, sizes: Tile) -> Iterator[Coord]:
        last = list(sizes)[-1]
        with nest(k, sizes | {last: sizes[last] // k.caps.lanes}) as place:
            yield place | {last: place[last] * k.caps.lanes + index_of(VECTOR)}

    def _needed_channels(self, at: Coord) -> Tile:
        return self._channels | self.needed(self._channels, at, self.plan.tile.only("k"))

    def _has_output(self, first: Coord, term: str, offset: int) -> Expr:
        """Whether the result has the row so far after `first`, along the window of this term."""
        (row,) = (w.row for w in self.form.windows if w.term == term)
        problem, at = self.problem, first + Coord({row: offset})
        varying = {index_of(dim) for dim in (*problem.n, *self._tile, self._vector_dim)}
        masks = [m for m in problem.c.indexing.masks if m.value.free & varying == {index_of(row)}]
        return arith.less(at[row], problem.m[row]) & problem.c.test(at, masks)

    def stage_rows(self, k: Builder, step: Place) -> View:
        at, is_first = step.origin, step.bind(IS_FIRST)
        self._box, by_rows = self._stage_box(k, at), self._vector_dim == "m"
        order = self._channels | self._tiles if by_rows else self._tiles | self._channels
        rows = scratch(k, "points", spaced(F32, self._products | order))

        def transform_one(row: Coord, lanes: Coord, place: Coord) -> Expr:
            source = moved(self._box, self._points | {VECTOR: self._lanes}, row + lanes)
            points, floor = self._points_and_floor(rows, place)
            transform(k, source, points, {t: each.inputs for t, each in self._matrices.items()})
            exists = partial(self._has_output, at + row)
            return self._accuracy.store_input_floor(k, source, points, floor, exists)

        if by_rows:
            with (
                nest(k, self._needed_channels(at)) as terms,
                self._each_tile(k, at, self._lanes) as (row, tile),
            ):
                lanes = terms | {"m": index_of(VECTOR)}
                transform_one(row, lanes, lanes + Coord(m=tile))
        else:
            self._floors = scratch(k, "floors", Layout.dense(F32, self._tiles | self._vector.tile))
            with self._each_tile(k, at) as (row, tile):
                own, total = (
                    self._floors.tile({}, {"m": tile}),
                    zeros(k, "floors", self._vector, F32),
                )
                with k.when(~is_first):
                    k.assign(total.slots[0], load(k, own, self._vector).slots[0])
                with self._each_vector(k, self._channels) as terms:
                    floor = transform_one(row, terms, terms | {"m": tile})
                    k.assign(total.slots[0], total.slots[0] + floor)
                store(k, own, total)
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
        needed = self.needed(self.rows | self._channels, at, self._tile).without([self._vector_dim])
        for tap, run in self.form.runs.items():
            needed |= {tap: needed[run] * whole[tap]} if run in needed else {}
        form = self.form.windows, F32, self._vector_dim, "", needed.only(block)
        box = stage_block(k, self.problem.a, block, at, *form)
        return moved(box, whole, reads)

    def _clear_spare_rows(self, k: Builder, at: Coord, rows: View) -> None:
        """Those of the last register tile."""
        vector = Tile({VECTOR: k.caps.lanes})
        used, height = self._live_tiles(at).elements, self.plan.tile["m"]
        with (
            k.loop("spare", -used % height) as spare,
            self._each_vector(k, self._products | self._channels) as terms,
        ):
            store(
                k,
                moved(rows, vector, terms | {"m": used + spare}),
                zeros(k, "none", self._vector, F32),
            )

    def _stage_taps(self, k: Builder, step: Place) -> View:
        if packed := self._packed_taps:
            return laid_at("taps", step.bind(packed.pointer), packed.layout)
        taps = scratch(k, "taps", self._spaced_panel(self.terms.only(self._points)))
        stage_panel(k, self.problem.b, step.origin, taps, needed=self._needed_channels(step.origin))
        return taps

    def fill_panel(self, k: Builder, step: Place, panel: Expr) -> None:
        at = step.origin
        self._taps, vector = self._stage_taps(k, step), Tile({VECTOR: k.caps.lanes})
        with self._each_vector(k, self._needed_channels(at) | {"n": self.width}) as place:
            source = moved(self._taps, self.terms.only(self._points) | vector, place)
            points, floor = self._points_and_floor(laid_at("panel", panel, self._panel), place)
            transform(k, source, points, {t: each.taps for t, each in self._matrices.items()})
            self._accuracy.store_filter_floor(k, source, floor)
        k.barrier(1)

    def _fetch_taps(self, k: Builder, step: Place, number: Index, tiles: int) -> None:
        """One register tile's share of the filters that will be transformed next."""
        assert self._packed_taps
        size_bytes = self._packed_taps.layout.size_bytes(LINE_BYTES)
        count = -(-size_bytes // (LINE_BYTES * tiles * int(self._products.elements)))
        start = self._packed_taps.pointer + self.panels_to_next * size_bytes
        lines = Layout(U8, (Block("line", count, LINE_BYTES),))
        fetch_lines(k, laid_at("ahead", step.bind(start) + number * count * LINE_BYTES, lines))

    def multiply(self, k: Builder, step: Place, rows: View, panel: Expr, sums: Expr) -> None:
        at, is_first = step.origin, step.bind(IS_FIRST)
        tile, terms = self.plan.tile, self.live(self._channels, at)
        live = self._live_tiles(at).elements
        with nest(k, self._products | {"m": arith.ceil_div(live, tile["m"])}) as place:
            here = place | {"m": place["m"] * tile["m"] + index_of("m")}
            a = moved(rows, self._channels | tile.only("m"), here)
            b = moved(laid_at("panel", panel, self._panel), self._channels | tile.only("n"), here)
            c = moved(laid_at("sums", sums, self._sums), tile.only("mn"), here)
            following = replace(b, pointer=b.pointer + self.panel_bytes // self._products.elements)
            tiles = int(self._tiles["m"] // tile["m"])
            if TILES in self.rows:
                tiles = min(tiles, -(-typical(self.problem.m[TILES]) // tile.extent("m")))
            ahead = Ahead(following, self.width, self._channels, place["m"], tiles)
            fetched = [ahead] * self.blocking.fetches
            if self._packed_taps:
                self._fetch_taps(k, step, place[_POINT] * tiles + place["m"], tiles)

            def multiply(plan: MultiplyPlan) -> None:
                multiply_tile(k, plan, (a, b, c), terms, is_first, self.summing, fetched)

            self.multiply_rows(k, live - place["m"] * tile["m"], multiply)

    def results(self, k: Builder, step: Place, sums: Expr) -> View:
        at = step.origin
        windows, vector = self.form.windows, Tile({VECTOR: k.caps.lanes})
        layout = panel_layout(F32, self.rows, self.width)
        size_bytes = layout.size_bytes(LINE_BYTES)
        summing = self.summing_of(self.terms, size_bytes)
        memory = k.staging("results", size_bytes + summing.carry_bytes, LINE_BYTES)
        results, marks = laid_at("results", memory, layout), Marks(k, self._tiles)
        outputs = Tile((w.term, self._tile[w.row]) for w in windows)
        with self._each_tile(k, at) as (first, tile), marks.judging(tile) as require:
            if self._floors:
                require(
                    has_no_outlier(k, load(k, self._floors.tile({}, {"m": tile}), self._vector))
                )
            with self._each_vector(k, Tile(n=self.width)) as n:
                staged = laid_at("sums", sums, self._sums)
                points, floor = self._points_and_floor(staged, n | {"m": tile})
                inside = Coord((w.row, index_of(w.term)) for w in windows)
                target = moved(results, outputs | vector, (first + inside) | n)
                transform(
                    k, points, target, {t: each.outputs for t, each in self._matrices.items()}
                )
                require(self._accuracy.is_accurate(k, points, floor))
        k.barrier(1)
        terms = self.terms
        if self._vector_dim == "m":  # the box has each term in its own line, which taps can share
            terms = self._channels | terms.only(self._points)
        with k.when(marks.is_needed), k.unnoted(), self.steps_again(k, step) as again:
            is_staged = self.steps_per_split == 1
            box = self._box if is_staged else self._stage_box(k, again.origin)
            has_taps = is_staged and not self.blocking.packs
            taps = self._taps if has_taps else self._stage_taps(k, again)
            with self._each_tile(k, at) as (first, tile), k.when(marks.has(tile)):
                views = box, taps, results
                multiply_directly(k, self, Region(self._tile, first), terms, again, views, summing)
            k.barrier(1)
        return results
