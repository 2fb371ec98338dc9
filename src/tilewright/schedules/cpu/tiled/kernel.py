"""The CPU contraction: a tile of sums stays in registers for the whole of its sum.

Each step broadcasts one element from each of a few rows of `a`, and multiplies it by a few
vectors of `b`. Padding costs nothing in the inner loop, because a pass points a masked row at
zeros once, outside it. A tap that is padding for all of a tile's rows can be skipped.

Where the number of rows varies, the last tile takes one of a few shorter versions of the code.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.builder.block_multiply import Ahead, fetch_row, shorter_tiles
from tilewright.builder.kernel import Builder
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import TRUE, Expr, Index
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.schedules.rewrites.partial_sums import Split
from tilewright.tensor.flat import flattened, moved
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.masked_steps import skip_masked_steps
from tilewright.tiles.nest import BAND, SPLIT, Nest, origin_of, step_of
from tilewright.tiles.place import Place
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.staging import Copying
from tilewright.tiles.writer import Writer

_MOST_FETCHING_TILES = 8  # where their number varies


@dataclass(frozen=True)
class Tiled:
    """Up to `band` tiles of rows meet each panel of columns before the next rows begin. Unless
    `fetched_strip` is 0, they prefetch the next panel, which is packed in strips of that width.
    If it `fetches_results`, each tile prefetches the next one's, and its epilogue's operands."""

    plan: MultiplyPlan
    band: int
    splits: int = 1
    skips: bool = False
    inner_batch: tuple[str, ...] = ()
    fetched_strip: int = 0
    fetches_results: bool = False

    def split(self, terms: Index) -> Split:
        return Split.of(terms // self.plan.tile["k"], self.splits)

    def sweeps(self, form: Matrices) -> tuple[int, int]:
        """The kernel's `weight_sweeps`."""
        rows, panels = (-(-typical(form.sizes[x]) // self.plan.tile.extent(x)) for x in "mn")
        return -(-rows // self.band), panels


@dataclass(frozen=True)
class _NextPanel(Copying):
    """Copies nothing, but prefetches one step's share of the panel."""

    plan: MultiplyPlan
    strip: int
    terms: Tile
    tiles: int

    def copy(self, k: Builder, source: View, place: Place) -> View:
        at, tile, dims = place.origin, self.plan.tile, self.terms | self.plan.tile.only("n")
        moves = (
            at | {dim: index_of(dim) for dim in dims} | {"n": at["n"] + tile["n"] + index_of("n")}
        )
        panel, number = moved(flattened(source), dims, moves), place.bind(step_of("m"))
        step = at.only(self.terms) | {"k": at["k"] // tile["k"]}
        Ahead(panel, self.strip, self.terms, number, self.tiles).fetch(k, self.plan, step)
        return source


@dataclass(frozen=True)
class _NextTile(Copying):
    """Copies nothing, but prefetches one of the `steps`' share of the next tile of rows. All at
    once, the prefetches would stall as loads do."""

    tile: Tile
    steps: int

    def copy(self, k: Builder, source: View, place: Place) -> View:
        view, (rows, width) = flattened(place.whole(source)), map(self.tile.extent, "mn")
        first = rows + place.origin["k"] // self.tile["k"] * rows // self.steps
        for row in range(-(-rows // self.steps)):
            fetch_row(k, view, place.origin + Coord(m=first + row), width)
        return source


def _tiles(form: Matrices, config: Tiled) -> Nest:
    splits = config.split(form.sizes["k"]).count
    tiles = Nest.over(form.batch | {SPLIT: splits} | form.sizes.only("mn"), config.plan.tile)
    count, band = tiles.counts["m"], config.band
    if isinstance(count, int):
        tiles = tiles.banded("m", band)
    else:  # even bands, so that few groups are idle
        even = arith.ceil_div(count, arith.ceil_div(count, band))
        tiles = tiles.banded("m", values.minimum(values.maximum(even, 1), band))
    return tiles.ordered([SPLIT, BAND, *config.inner_batch, "n", "m"])


def _with_terms(view: View, count: Index) -> View:
    sizes = view.sizes | {"k": count}
    return replace(view, indexing=replace(view.indexing, sizes=sizes), extents=sizes)


def _sum_tile(t: Writer, form: Matrices, config: Tiled, tiles: Nest, allowed: Expr) -> None:
    plan, terms = config.plan, form.sizes["k"]
    whole = terms // plan.tile["k"] * plan.tile["k"]
    a, b = (view if whole == terms else _with_terms(view, whole) for view in (form.a, form.b))
    steps = Nest.over(form.sum_sizes | {"k": whole}, plan.tile)
    steps = config.split(terms).own_steps(steps, "k")
    if config.skips:
        steps = skip_masked_steps(steps, form.a, tiles.extents, form.outer_k, allowed)
    sums = t.accumulator("mn", plan.instruction.sum_type, form.block_terms)
    with t.loop(steps):
        t.multiply(sums, a, b, MatrixProduct.of(plan))
        for view in (form.c, *form.operands) if config.fetches_results else ():
            if "m" in view.sizes:
                count = max(1, typical(terms) // plan.tile.extent("k"))
                t.stage(view, _NextTile(plan.tile, count))
        if config.fetched_strip:
            band = tiles.counts["m"]
            count = band if isinstance(band, int) else min(typical(band), _MOST_FETCHING_TILES)
            t.stage(b, _NextPanel(plan, config.fetched_strip, form.sum_sizes, count))
    if whole != terms:
        left = values.select(arith.less(origin_of(SPLIT), 1), terms % plan.tile["k"], 0)
        left = left if config.splits > 1 else arith.as_index(terms % plan.tile["k"])
        with t.loop(Nest.over(form.sum_sizes).within("k", whole, left)):
            single = replace(plan, tile=plan.tile | {"k": 1})
            t.multiply(sums, form.a, form.b, MatrixProduct.of(single))
    # Masked stores are slow on some cores, so only the last panel has them.
    term = form.epilogue(sums, *map(t.load, form.operands))
    held = MatrixProduct.of(plan).distribution
    t.add(ir.Store(form.c, term, ir.Directly(ragged="n"), distribution=held))


def tile_program(form: Matrices, config: Tiled, total_of_b: View | None = None) -> ir.TileProgram:
    t, plan, tiles = Writer(), config.plan, _tiles(form, config)
    allowed: Expr = TRUE
    if total_of_b:
        total = t.load(total_of_b)
        allowed = ~t.has_nan(total - total)
    if isinstance(form.sizes["m"], int):
        _sum_tile(t, form, config, tiles, allowed)
    else:
        for own, fits in shorter_tiles(plan, form.sizes["m"] - origin_of("m")):
            rows = Nest(form.sizes.only("m"), own.tile.only("m"), Tile(), Coord())
            with t.when(fits), t.loop(rows):
                strip = config.fetched_strip * (own.tile == plan.tile)
                _sum_tile(t, form, replace(config, plan=own, fetched_strip=strip), tiles, allowed)
    note = f"bands of {config.band} tiles, split-K in {config.splits}"
    return t.program(f"tiled/{plan.instruction.family}", tiles, notes=(note,))
