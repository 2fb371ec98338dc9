"""The tile of a `Rows` kernel. Lanes lie along the dimension in which its largest tensor does."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import contiguous_dim
from tilewright.problems.rows import Rows, Sweep
from tilewright.schedules.generic.fused.lanes import covering
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.tile import Tile
from tilewright.tiles.passes.distribute import dealt, run_length

INNER = "r"  # each sweep's last dimension takes this name, so that one layout serves them all

_VECTORS = 4  # that a lane has in flight
_BUSY_SUBGROUPS = 16  # on each processor
_MOST_HELD = 64  # elements of a row in each lane's registers
_FEWEST_LANES = 4


@dataclass(frozen=True)
class Tiling:
    """A tile that `holds_rows` has no loop along `INNER`, and loads each element once."""

    extents: Tile
    layout: FragmentLayout
    holds_rows: bool


def inner_dim(sweep: Sweep) -> str | None:
    return sweep.dims[-1] if sweep.dims else None


def _lane_dim(step: Rows, caps: Capabilities) -> str:
    views = step.views
    largest = max(reversed(views), key=lambda view: typical(view.sizes.elements))
    usable = [*step.outer, *filter(None, map(inner_dim, step.sweeps))]
    ranked = [dim for dim in (contiguous_dim(largest), *reversed([*step.sizes])) if dim in usable]
    if caps.linear.block_lane_masks:  # a vector cannot go on to the next dimension
        ranked.sort(key=lambda dim: typical(step.sizes[dim]) < _FEWEST_LANES)
    return ranked[0] if ranked else INNER


def tiling_of(step: Rows, caps: Capabilities) -> Tiling:
    along, is_cpu = _lane_dim(step, caps), caps.linear.block_lane_masks
    lengths = {step.sizes[dim] for dim in map(inner_dim, step.sweeps) if dim}
    sizes = step.outer | {INNER: max(lengths, key=typical, default=1)}
    length = step.sizes[along]
    along = along if along in step.outer else INNER
    widest = max(
        (view for view in step.views),
        key=lambda view: (typical(view.sizes.elements), view.type.bits),
    )
    run = 1 if is_cpu else math.gcd(run_length(caps, widest.type), arith.as_index(length).multiple)
    vector, outer = caps.lanes * run, [*reversed([*step.outer])]
    busy = caps.rates.processors * min(caps.subgroups, _BUSY_SUBGROUPS)
    vectors = max(1, min(_VECTORS, typical(step.outer.elements) // (vector * busy)))
    is_one_loop = len(lengths) == 1 and all(len(sweep.dims) < 2 for sweep in step.sweeps)
    is_fixed = is_one_loop and isinstance(length, int)
    if along == INNER:
        most = caps.lanes * (_VECTORS if is_cpu else _MOST_HELD)
        holds_rows = is_fixed and typical(length) <= most
        first = typical(length) if holds_rows else min(typical(length), vector * _VECTORS)
        room = vector
    else:
        holds_rows, room = False, vector * vectors
        first = min(typical(length), room)
    first = arith.round_up(first, vector) if first > vector or is_cpu else covering(first, vector)
    if along != INNER and not is_cpu:  # the vectors that pad the dimension least
        options = (first >> n for n in range(4) if first % (run << n) == 0)
        powers = [n for n in options if n % vector == 0 or n & n - 1 == 0] or [first]
        first = min(powers, key=lambda n: arith.round_up(typical(length), n) * (1 + run / n))
    extents, room = {along: first}, max(1, room // first)
    if along != INNER and lengths and not is_cpu and typical(sizes[INNER]) >= 4 * _VECTORS:
        extents[INNER], room = covering(room * _VECTORS, 4 * _VECTORS), max(1, room // 4)
    for dim in (dim for dim in outer if dim != along):
        extents[dim] = covering(typical(sizes[dim]), 1 << room.bit_length() - 1)
        room = max(1, room // extents[dim])
    tile = Tile(extents)
    return Tiling(tile, dealt(tile, run, caps.lanes), holds_rows)
