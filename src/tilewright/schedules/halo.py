"""The halo contraction: overlapping windows are staged once, and each tap is a shifted view.

The pipelined schedule fetches a tile of positions again for every tap. Here the tile is a box of
positions, its bounding box is fetched once for each chunk of the inner sum, and a tap only moves
the multiply's descriptor. The other operand stays in staging memory if it fits.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.builder.fragment import Fragment
from tilewright.builder.kernel import Builder
from tilewright.builder.multiply import multiply_all, new_sums, operand_feed, team_region
from tilewright.builder.output import OutputStaging, choose_piece, store_in_pieces
from tilewright.builder.pipeline import Feed, pipeline, resident
from tilewright.ir import arith
from tilewright.ir.kernel import Kernel
from tilewright.plan.request import Refused
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.matrices import Matrices, tile_origin
from tilewright.schedules.pipelined import Pipelined, each_tile, share_registers, start_kernel
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Window, bounding_window

NAME = "halo"
RUN = 8  # a descriptor reads this many neighbouring positions together


@dataclass(frozen=True)
class Halo:
    """`box` lays the multiply's `rows` dimension, m or n, over the `positions`.

    The other operand comes `taps` at a time through a ring of `tap_depth`; 0 keeps it resident.
    """

    base: Pipelined
    rows: str
    positions: Tile
    box: Tile
    taps: Tile
    tap_depth: int

    @property
    def columns(self) -> str:
        return "n" if self.rows == "m" else "m"


def tap_steps(view: View, positions: Tile, taps: Tile) -> dict[str, dict[str, int]] | None:
    """How far each tap moves the axis of each position, if positions all move theirs by one."""
    found = {}
    for dim in positions:
        axes = [name for name, x in view.indexing.axes.items() if index_of(dim) in x.free]
        steps = [view.step(axis, d) for axis in axes for d in (dim, *taps)]
        known = [step for step in steps if isinstance(step, int)]
        if len(axes) != 1 or len(known) != len(steps) or known[0] != 1:
            return None
        found[dim] = dict(zip(taps, known[1:], strict=True))
    return found


def window_of(view: View) -> Window:
    window = bounding_window(view)
    if window is None:
        raise Refused("window", f"{view.name} to move by constant steps")
    return window


def _window(form: Matrices, config: Halo, at: Coord) -> Window:
    source = form.a if config.rows == "m" else form.b
    return window_of(source.tile(config.box | form.outer_k | config.base.plan.tile.only("k"), at))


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


def store_boxed(
    k: Builder,
    form: Matrices,
    config: Pipelined,
    rows: str,
    whole: Tile,
    origin: Coord,
    sums: Fragment,
) -> None:
    """Stores sums whose dimension `rows` counts through the box `whole`."""
    team = team_region(k, config.plan)

    def as_box(tile: Tile) -> Tile:
        box, left = whole, tile.extent(rows)
        for dim in reversed(list(box)):
            box |= {dim: min(box.extent(dim), left)}
            left //= box.extent(dim)
        return tile.without([rows]) | box

    start = origin + team.origin.without([rows]) + whole.unravel(team.origin[rows])
    boxed = Fragment(sums.layout.unfused(rows, as_box(team.tile).only(whole)), sums.slots)

    def produce(piece: Region) -> Fragment:
        return form.finished(k, Region(piece.tile, start + piece.origin), boxed.part(piece))

    staging = OutputStaging(as_box(choose_piece(sums.layout, form.c.type)), config.output_buffers)
    store_in_pieces(k, form.c.tile(as_box(team.tile), start), boxed.layout, produce, staging)


def build_kernel(assembly: Assembly, form: Matrices, config: Halo) -> Kernel:
    plan, rows, columns = config.base.plan, config.rows, config.columns
    tile = plan.tile | config.box
    across = form.batch.without(config.positions)
    across |= {columns: arith.ceil_div(form.sizes[columns], tile[columns])}
    order = Tile((d, arith.ceil_div(n, tile[d])) for d, n in config.positions.items()) | across
    chunks = arith.ceil_div(form.sizes["k"], tile["k"])
    # A group that keeps its weights must meet the same columns in every tile.
    stride = 1 if config.tap_depth else int(across.elements)
    k = start_kernel(NAME, assembly, config.base, order.elements, stride)
    k.note(f"a box of {config.box}, {'streamed' if config.tap_depth else 'resident'} weights")
    kept = None
    if not config.tap_depth:
        own = tile_origin(across.unravel(k.group % stride), tile)
        (kept,) = resident(k, [_weights(form, config, Tile(k=chunks * tile["k"]), own)])
    with each_tile(k, order.elements) as number:
        origin = tile_origin(order.unravel(number), tile)

        def chunk_at(chunk: Coord) -> Coord:
            return origin | tile_origin(chunk, tile)

        def feeds(chunk: Coord) -> list[Feed]:
            return [Feed(_window(form, config, chunk_at(chunk)).box)]

        sums = new_sums(k, plan)
        with (
            pipeline(k, Tile(k=chunks), feeds, config.base.depth) as (chunk, (staged,)),
            _each_step(k, form, config, chunk_at(chunk), kept) as (first, weights),
        ):
            windows = (
                _window(form, config, chunk_at(chunk)).read_from(staged).fuse(rows, config.box)
            )
            pairs = [
                (windows.tile({}, first + tap), weights.tile({}, tap))
                for tap in config.taps.origins()
            ]
            multiply_all(k, plan, sums, pairs if rows == "m" else [(b, a) for a, b in pairs])
        store_boxed(k, form, config.base, rows, config.box, origin, sums)
    share_registers(k, plan)
    return k.finish()
