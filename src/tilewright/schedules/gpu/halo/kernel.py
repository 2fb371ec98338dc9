"""The halo contraction: overlapping windows are staged once, and each tap is a shifted view.

The pipelined schedule fetches a tile of positions again for every tap. Here the tile is a box of
positions, its bounding box is fetched once for each chunk of the inner sum, and a tap only moves
the multiply's descriptor. The other operand stays in staging memory if it fits. Where the terms of
the sum are not contiguous, as in a channels-first image, the halo is a patch: see `patches`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tilewright.builder.kernel import Builder
from tilewright.builder.long_sums import multiplying_steps
from tilewright.builder.multiply import as_operand, multiply_all, new_accumulator, operand_feed
from tilewright.builder.pipeline import Feed, pipeline
from tilewright.builder.ring import resident
from tilewright.ir import arith
from tilewright.plan.request import Refused
from tilewright.schedules.assembly import Assembly, tensor_bytes
from tilewright.schedules.gpu.halo.patches import FLAT, Patch
from tilewright.schedules.gpu.pipelined.kernel import (
    Pipelined,
    each_tile,
    share_registers,
    start_kernel,
)
from tilewright.schedules.rewrites.matrices import Matrices, tile_origin
from tilewright.schedules.storing import store_sums
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Window, bounding_window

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


def window_of(view: View) -> Window:
    window = bounding_window(view)
    if window is None:
        raise Refused("window", f"{view.name} to move by constant steps")
    return window


def _halo(form: Matrices, config: Halo, at: Coord) -> tuple[Feed, Callable[[View], View]]:
    """What to stage, and how to see its copy as a view over the box, the taps and `k`."""
    source, terms = form.a if config.rows == "m" else form.b, config.base.plan.tile.only("k")
    if patch := config.patch:
        return patch.feed(source, at, terms.extent("k")), partial(patch.windows, taps=form.outer_k)
    window = window_of(source.tile(config.box | form.outer_k | terms, at))
    return Feed(window.box), window.read_from


def _weights(form: Matrices, config: Halo, extents: Tile, at: Coord) -> Feed:
    plan, source = config.base.plan, form.b if config.rows == "m" else form.a
    tile = source.tile(plan.tile.without([config.rows]) | extents, at)
    return operand_feed(plan, tile, config.columns)


@contextmanager
def _each_step(
    k: Builder, form: Matrices, config: Halo, at: Coord, kept: View | None
) -> Iterator[tuple[Coord, View]]:
    """The first tap of each step, and that step's tile of the other operand."""
    if kept is not None:
        yield Coord(), kept.tile(config.base.plan.tile.only("k"), at.only("k"))
        return
    counts = Tile((dim, size // config.taps[dim]) for dim, size in form.outer_k.items())

    def feeds(step: Coord) -> list[Feed]:
        return [_weights(form, config, config.taps, at | tile_origin(step, config.taps))]

    with pipeline(k, counts, feeds, config.tap_depth) as (step, (staged,)):
        yield tile_origin(step, config.taps), staged


def _crowds_cache(assembly: Assembly, weights: View) -> bool:
    """If so, groups should finish one product before they start on the next."""
    return tensor_bytes(weights) * _CACHE_SHARE > assembly.caps.rates.far_cache_bytes


def add_kernel(assembly: Assembly, form: Matrices, config: Halo) -> None:
    plan, rows, columns = config.base.plan, config.rows, config.columns
    tile = plan.tile | config.box
    across = form.batch.without(config.patch.outputs if config.patch else config.positions)
    across |= {columns: arith.ceil_div(form.sizes[columns], tile[columns])}
    order = Tile((d, arith.ceil_div(n, tile[d])) for d, n in config.positions.items()) | across
    if config.tap_depth and _crowds_cache(assembly, form.b if rows == "m" else form.a):
        order = across.without([columns]) | order
    chunks = arith.ceil_div(form.sizes["k"], tile["k"])
    # A group that keeps its weights must meet the same columns in every tile.
    stride = 1 if config.tap_depth else int(across.elements)
    k = start_kernel(NAME, assembly, config.base, order.elements, stride)
    k.note(f"a box of {config.box}, {'streamed' if config.tap_depth else 'resident'} weights")
    if patch := config.patch:
        # Waiting for a halo's loads must not hold up the weights.
        k.tma_producers, k.copies_in_flight = int(config.tap_depth > 0), config.copies_in_flight
        if patch.is_flat:
            form = form.with_positions(config.positions, patch.place(index_of(FLAT)))
    kept = None
    if not config.tap_depth:
        own = tile_origin(across.unravel(k.group % stride), tile)
        (kept,) = resident(k, [_weights(form, config, Tile(k=chunks * tile["k"]), own)])
    with each_tile(k, order.elements) as number:
        origin = tile_origin(order.unravel(number), tile)

        def chunk_at(chunk: Coord) -> Coord:
            return origin | tile_origin(chunk, tile)

        def feeds(chunk: Coord) -> list[Feed]:
            return [as_operand(plan, _halo(form, config, chunk_at(chunk))[0])]

        sums = new_accumulator(k, plan)
        taps = int(config.taps.elements)
        steps = chunks * (form.outer_k.elements // taps)
        with (
            multiplying_steps(k, plan, sums, steps, form.block_terms, taps) as after_step,
            pipeline(k, Tile(k=chunks), feeds, config.base.depth) as (chunk, (staged,)),
            _each_step(k, form, config, chunk_at(chunk), kept) as (first, weights),
        ):
            windows = _halo(form, config, chunk_at(chunk))[1](staged).fuse(rows, config.box)
            pairs = [
                (windows.tile({}, first + tap), weights.tile({}, tap))
                for tap in config.taps.origins()
            ]
            multiply_all(k, plan, sums, pairs if rows == "m" else [(b, a) for a, b in pairs])
            after_step()
        store_sums(k, form, plan, origin, sums, config.base.output_buffers, (rows, config.box))
    share_registers(k, plan)
    assembly.kernels.append(k.finish())
