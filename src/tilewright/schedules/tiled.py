"""The CPU contraction: a tile of sums stays in registers for the whole of its sum.

Each step broadcasts one element from each of a few rows of `a`, and multiplies it by a few
vectors of `b`. Padding costs nothing in the inner loop, because a pass points a masked row at
zeros once, outside it.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.builder.access import store
from tilewright.builder.multiply import multiply, multiplying_kernel, new_sums
from tilewright.builder.pipeline import Feed, pipeline
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE
from tilewright.ir.kernel import Kernel
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.matrices import SPLIT, Matrices, tile_origin
from tilewright.tensor.tile import Coord, Region


@dataclass(frozen=True)
class Tiled:
    """`band` tiles of rows meet each panel of columns before the next rows begin."""

    plan: MultiplyPlan
    band: int
    splits: int = 1


def build_kernel(assembly: Assembly, form: Matrices, config: Tiled) -> Kernel:
    plan, tile = config.plan, config.plan.tile
    rows, columns = (arith.ceil_div(form.sizes[dim], tile[dim]) for dim in "mn")
    bands = arith.ceil_div(rows, config.band)
    order = form.batch | {SPLIT: config.splits, "band": bands, "n": columns, "m": config.band}
    name = f"tiled/{plan.instruction.family}"
    k = multiplying_kernel(name, assembly.caps, plan, order.elements, assembly.known)
    k.note(f"bands of {config.band} tiles, {config.splits} splits of the sum")
    place = order.unravel(k.group)
    row = place["band"] * config.band + place["m"]
    origin = tile_origin(place | {"m": values.minimum(row, rows - 1)}, tile)
    steps, first = form.steps(tile.extent("k"), config.splits, place[SPLIT])

    def feeds(step: Coord) -> list[Feed]:
        at = origin | step | {"k": (first + step["k"]) * tile["k"]}
        return [Feed(form.a.tile(tile, at)), Feed(form.b.tile(tile, at))]

    with k.guarded(arith.less(row, rows)):
        sums = new_sums(k, plan)
        with pipeline(k, steps, feeds) as (_, (a, b)):
            multiply(k, plan, sums, a, b)
        region = Region(tile.only("mn"), origin)
        result = form.c.sub(region)
        # Masked stores are slow on some cores, so only the last panel has them.
        whole = arith.less(origin["n"] + tile["n"] - 1, form.sizes["n"])
        with k.guarded(whole):
            store(k, result, form.finished(k, region, sums, ["n"]), ["n"])
        if whole is not TRUE:
            with k.otherwise():
                store(k, result, form.finished(k, region, sums))
    return k.finish()
