"""The CPU contraction: a tile of sums stays in registers for the whole of its sum.

Each step broadcasts one element from each of a few rows of `a`, and multiplies it by a few
vectors of `b`. Padding costs nothing in the inner loop, because a pass points a masked row at
zeros once, outside it. A tap that is padding for all of a tile's rows can be skipped.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_

from tilewright.builder.access import store
from tilewright.builder.long_sums import summing_nest
from tilewright.builder.multiply import multiply, multiplying_kernel, new_accumulator
from tilewright.ir import arith, values
from tilewright.ir.expr import FALSE, TRUE, Expr
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.rewrites import padded_taps
from tilewright.schedules.rewrites.matrices import SPLIT, Matrices, tile_origin
from tilewright.tensor.tile import Coord, Region, index_of
from tilewright.tensor.view import View


@dataclass(frozen=True)
class Tiled:
    """`band` tiles of rows meet each panel of columns before the next rows begin."""

    plan: MultiplyPlan
    band: int
    splits: int = 1
    skips: bool = False
    inner_batch: tuple[str, ...] = ()


def _reaches_data(rows: View) -> Expr:
    masks = [m for m in rows.indexing.masks_over_dims if index_of("k") not in m.value.free]
    return reduce(or_, (rows.test(Coord(m=row), masks) for row in range(rows.extents.extent("m"))))


def add_kernel(
    assembly: Assembly, form: Matrices, config: Tiled, total_of_b: View | None = None
) -> None:
    plan, tile = config.plan, config.plan.tile
    rows, columns = (arith.ceil_div(form.sizes[dim], tile[dim]) for dim in "mn")
    bands = arith.ceil_div(rows, config.band)
    order = form.batch.without(config.inner_batch) | {SPLIT: config.splits, "band": bands}
    order |= form.batch.only(config.inner_batch) | {"n": columns, "m": config.band}
    name = f"tiled/{plan.instruction.family}"
    k = multiplying_kernel(name, assembly.caps, plan, order.elements, assembly.known)
    k.note(f"bands of {config.band} tiles, {config.splits} splits of the sum")
    place = order.unravel(k.group)
    row = place["band"] * config.band + place["m"]
    origin = tile_origin(place | {"m": values.minimum(row, rows - 1)}, tile)
    steps, first = form.steps(tile.extent("k"), config.splits, place[SPLIT])
    may_skip = padded_taps.may_skip(k, total_of_b) if config.skips else FALSE

    def is_needed(tap: Coord) -> Expr:
        if may_skip is FALSE:
            return TRUE
        return _reaches_data(form.a.tile(tile, origin | tap)) | ~may_skip

    with k.guarded(arith.less(row, rows)):
        sums = new_accumulator(k, plan)
        with summing_nest(
            k, sums, steps, form.block_terms // tile.extent("k"), guard=is_needed
        ) as step:
            at = origin | step | {"k": (first + step["k"]) * tile["k"]}
            multiply(k, plan, sums, form.a.tile(tile, at), form.b.tile(tile, at))
        region = Region(tile.only("mn"), origin)
        result = form.c.sub(region)
        # Masked stores are slow on some cores, so only the last panel has them.
        whole = arith.less(origin["n"] + tile["n"] - 1, form.sizes["n"])
        with k.guarded(whole):
            store(k, result, form.finished(k, region, sums, ["n"]), ["n"])
        if whole is not TRUE:
            with k.otherwise():
                store(k, result, form.finished(k, region, sums))
    assembly.kernels.append(k.finish())
