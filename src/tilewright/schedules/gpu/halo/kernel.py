"""The halo contraction: overlapping windows are staged once, and each tap is a shifted view.

The pipelined schedule fetches a tile of positions again for every tap. Here the tile is a box of
positions, its bounding box is fetched once for each chunk of the inner sum, and a tap only moves
the multiply's descriptor. The other operand stays in staging memory if it fits. Where the terms of
the sum are not contiguous, as in a channels-first image, the halo is a patch: see `patches`.
The producers apply a prologue to the halo where it lies.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from tilewright.builder.lane_multiply import window_of
from tilewright.builder.multiply import as_operand
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import Feed, Rewrite
from tilewright.problems.operations import Prologue
from tilewright.schedules.gpu.halo.patches import FLAT, Patch
from tilewright.schedules.gpu.pipelined.kernel import Pipelined, group_program
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import (
    Nest,
)
from tilewright.tiles.passes.estimate_exponentials import quick_gelu
from tilewright.tiles.place import Place
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.staging import AsOperand, Fetching
from tilewright.tiles.writer import Writer

NAME = "halo"
RUN = 8  # a descriptor reads this many neighbouring positions together
_CACHE_SHARE = 16


@dataclass(frozen=True)
class Halo:
    """`box` lays the multiply's `rows` dimension, m or n, over the `positions`.

    The other operand comes `taps` at a time through a ring of `tap_depth`; 0 keeps it resident.
    With a `patch`, the producers turn the halo themselves, with so many `copies_in_flight` each.
    """

    base: Pipelined
    rows: str
    positions: Tile
    box: Tile
    taps: Tile
    tap_depth: int
    patch: Patch | None = None
    copies_in_flight: int = 0

    @property
    def columns(self) -> str:
        return "n" if self.rows == "m" else "m"


@dataclass(frozen=True)
class _AsHalo(Fetching):
    """Stages the tile's bounding box, and reads that as a view over the box, the taps and `k`."""

    config: Halo
    taps: Tile
    rewrite: Rewrite | None

    def feed(self, source: View, place: Place) -> Feed:
        plan, patch = self.config.base.plan, self.config.patch
        if patch:
            return as_operand(plan, patch.feed(source, place.origin, plan.tile.extent("k")))
        return as_operand(plan, Feed(window_of(place.tile(source)).box, rewrite=self.rewrite))

    def read(self, copy: View, source: View, place: Place) -> View:
        if self.config.patch:
            return self.config.patch.windows(copy, self.taps)
        return window_of(place.tile(source)).read_from(copy)


def _rewrite_of(prologue: Prologue | None) -> Rewrite | None:
    """A halo's dimensions are its tensor's axes, which the other inputs have too."""
    if not prologue:
        return None
    others = prologue.inputs[1:]
    views = (View.of(x.name, x.pointer, x.indexing.layout, x.indexing.shape) for x in others)
    return Rewrite(lambda *x: quick_gelu(prologue.function(*x)), tuple(views))


def tile_program(caps: Capabilities, form: Matrices, config: Halo) -> ir.TileProgram:
    t, base, patch, columns = Writer(), config.base, config.patch, config.columns
    tile = base.plan.tile | config.box
    product = MatrixProduct.of(base.plan, **{config.rows: config.box})
    source, weights = (form.a, form.b) if config.rows == "m" else (form.b, form.a)
    across = form.batch.without(patch.outputs if patch else config.positions)
    tiles = Nest.over(config.positions | across | form.sizes.only(columns), tile)
    crowds_cache = weights.touched_bytes * _CACHE_SHARE > caps.rates.far_cache_bytes
    if config.tap_depth and crowds_cache:  # groups finish one product before they start the next
        tiles = tiles.ordered([*config.positions, columns])
    if patch and patch.is_flat:
        form = form.with_positions(config.positions, patch.place(index_of(FLAT)))
    chunks, period = Nest.over(form.sizes.only("k"), tile), 1
    stage_weights = partial(t.stage, weights, AsOperand(product, columns))
    if not config.tap_depth:
        # A group that keeps its weights must meet the same columns in every tile.
        kept, period = stage_weights(), int(tiles.counts.without(config.positions).elements)
        tiles = replace(tiles, extents=tiles.extents | {"k": chunks.counts["k"] * tile["k"]})

    sums = t.accumulator([*config.box, columns], base.plan.instruction.sum_type, form.block_terms)
    with t.loop(chunks, base.depth):
        method = _AsHalo(config, form.outer_k, _rewrite_of(form.prologue))
        halo = t.stage(source, method, [*config.box, *form.outer_k, "k"])
        with t.loop(Nest.over(form.outer_k, config.taps), config.tap_depth):
            taps = stage_weights() if config.tap_depth else kept
            a, b = (halo, taps) if config.rows == "m" else (taps, halo)
            t.multiply(sums, a, b, product, form.true_terms)
    form.store(t, sums, ir.InPieces(base.output_buffers))

    note = f"a box of {config.box}, {'streamed' if config.tap_depth else 'resident'} weights"
    program = replace(group_program(t, NAME, tiles, base, note), period=period)
    if patch or form.prologue:  # waiting for a halo's loads must not hold up the weights
        for_tma = (config.tap_depth > 0) + bool(form.prologue)
        producers = ir.Producers(
            base.producer_warpgroups, for_tma, config.copies_in_flight, compute=True
        )
        return replace(program, producers=producers)
    return program
