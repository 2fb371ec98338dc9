"""The halo contraction for windows that slide along the sum, as a weight gradient's do.

Here the taps are rows of the result. A step stages one box of positions with its halo, and every
tap multiplies its own shifted view of that by the same box of the other operand. Few channels
still fill the instruction, because neighbouring taps share its rows.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.builder.long_sums import multiplying_steps
from tilewright.builder.multiply import as_operand, multiply, new_accumulator
from tilewright.builder.pipeline import Feed, pipeline
from tilewright.ir import arith, values
from tilewright.plan.copy import stage_tile
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.gpu.halo.kernel import NAME, window_of
from tilewright.schedules.gpu.pipelined.kernel import (
    Pipelined,
    each_tile,
    share_registers,
    start_kernel,
)
from tilewright.schedules.rewrites.matrices import SPLIT, Matrices, tile_origin
from tilewright.schedules.storing import store_sums
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.window import Window


@dataclass(frozen=True)
class HaloSum:
    """The multiply's m counts through `rows`, and its k through a `box` that tiles the positions.

    A box may not overhang: the zeros of one operand would meet real, perhaps infinite, elements
    of the other. Where no run of 8 goes into the width, the run is of 8 images.
    """

    base: Pipelined
    rows: Tile
    box: Tile


def _halo_feed(window: Window, config: HaloSum) -> Feed:
    """The box's last dimension counts through neighbouring rows, whichever way the tensor lies."""
    inner = [
        axis
        for *_, dim in (config.box, config.rows)
        for axis, x in window.axes.items()
        if index_of(dim) in arith.as_index(x).free
    ]
    extents = window.box.extents.without(inner) | window.box.extents.only(inner)
    return Feed(window.box, stage_tile(extents, window.box.type, inner[-1]))


def add_kernel(assembly: Assembly, form: Matrices, config: HaloSum) -> None:
    plan, splits = config.base.plan, config.base.splits
    tile = config.rows | config.box | plan.tile.only("n")
    results = form.batch | form.sizes.only("n")
    order = Tile({SPLIT: splits}) | {d: arith.ceil_div(n, tile[d]) for d, n in results.items()}
    boxes = Tile((dim, size // tile[dim]) for dim, size in form.outer_k.items())
    each = arith.ceil_div(boxes.elements, splits)
    k = start_kernel(NAME, assembly, config.base, order.elements)
    k.note(f"rows of {config.rows}, summed over boxes of {config.box}")
    with each_tile(k, order.elements) as number:
        origin = tile_origin(order.unravel(number), tile)
        first = origin[SPLIT] * each

        def box_at(step: Coord) -> Coord:
            position = values.minimum(first + step["box"], boxes.elements - 1)
            return origin | tile_origin(boxes.unravel(position), tile)

        def feeds(step: Coord) -> list[Feed]:
            window, b = window_of(form.a.tile(tile, box_at(step))), form.b.tile(tile, box_at(step))
            staged = stage_tile(b.extents.only([*config.box, "n"]), b.type, "n", plan.instruction.n)
            return [as_operand(plan, x) for x in (_halo_feed(window, config), Feed(b, staged))]

        sums = new_accumulator(k, plan)
        steps = Tile(box=values.minimum(each, boxes.elements - first))
        with (
            multiplying_steps(k, plan, sums, each, form.block_terms) as after_step,
            pipeline(k, steps, feeds, config.base.depth) as (step, (halo, b)),
        ):
            windows = window_of(form.a.tile(tile, box_at(step))).read_from(halo)
            a = windows.fuse("m", config.rows).fuse("k", config.box)
            multiply(k, plan, sums, a, b.fuse("k", config.box))
            after_step()
        store_sums(k, form, plan, origin, sums, config.base.output_buffers, ("m", config.rows))
    share_registers(k, plan)
    assembly.kernels.append(k.finish())
