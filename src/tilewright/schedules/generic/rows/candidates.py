"""The tile of a `Rows` kernel. Lanes lie along the dimension in which its largest tensor does."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Index
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import contiguous_dim
from tilewright.problems.rows import Rows, Sweep
from tilewright.schedules.generic.fused.lanes import covering
from tilewright.tensor.algebra import divisors
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.tile import Tile
from tilewright.tiles.passes.distribute import dealt, run_length

INNER = "r"  # each sweep's last dimension takes this name, so that one layout serves them all

_VECTORS = 4  # that a lane has in flight
_BUSY_SUBGROUPS = 16  # on each processor
_MOST_HELD = 64  # elements of a row in each lane's registers
_ROW_VECTORS = 2  # of short rows, each of which is reduced across lanes
_FEWEST_LANES, _LINE_LANES = 4, 8
_SHARED_TERMS = 16
_SHARERS = range(3, 9)  # of a row; fewer do not repay their barriers


@dataclass(frozen=True)
class Tiling:
    """A tile that `holds_rows` has no loop along `INNER`, and loads each element once. Each
    subgroup has a tile of its own, unless it has several `sharers`.

    Where rows are too few to hide each other's waits, it `loads_first` what any sweep reads.
    """

    extents: Tile
    layout: FragmentLayout
    holds_rows: bool
    sharers: int = 1
    loads_first: bool = False


def inner_dim(sweep: Sweep) -> str | None:
    return sweep.dims[-1] if sweep.dims else None


def _lane_dim(step: Rows, caps: Capabilities) -> str:
    views = step.views
    largest = max(reversed(views), key=lambda view: typical(view.sizes.elements))
    usable = [*step.outer, *filter(None, map(inner_dim, () if step.is_ordered else step.sweeps))]
    ranked = [dim for dim in (contiguous_dim(largest), *reversed([*step.sizes])) if dim in usable]
    if caps.linear.block_lane_masks:  # a vector cannot go on to the next dimension
        ranked.sort(key=lambda dim: typical(step.sizes[dim]) < _FEWEST_LANES)
    return ranked[0] if ranked else INNER


def _sharers(rows: Index, vectors: int, caps: Capabilities) -> int:
    """Where long rows are too few to keep a GPU busy, so many subgroups take each one."""
    spare = caps.rates.processors * _BUSY_SUBGROUPS // arith.as_index(rows).high
    count = min(_SHARERS[-1], spare, vectors // _ROW_VECTORS)
    return count if caps.async_copy_bytes and count in _SHARERS else 1


def _along_rows(length: Index, vector: int, can_hold: bool, caps: Capabilities) -> tuple[int, bool]:
    """The extent along a row that is reduced, and whether that is all of it."""
    is_cpu, size = caps.linear.block_lane_masks, typical(length)
    holds = can_hold and size <= caps.lanes * (_VECTORS if is_cpu else _MOST_HELD)
    size = size if holds else min(size, vector * _VECTORS)
    return arith.round_up(size, vector) if size > vector or is_cpu else covering(
        size, vector
    ), holds


def _across_rows(length: int, most: int, least: int) -> int:
    """The power of two that pads the length least, a wider one being worth a little padding."""
    widths = [n for bit in range(most.bit_length()) if (n := 1 << bit) >= min(least, most)]
    return min(widths, key=lambda n: arith.round_up(length, n) * (1 + least / n / 4))


def _is_thin_sum(step: Rows, along: str, lanes: int) -> bool:
    """Whether several turns of a long sum lie side by side, and fill a vector."""
    length, (first, *_) = step.sizes[along], step.sweeps
    if not (first.sums and (dim := inner_dim(first))) or length not in divisors(lanes)[:-1]:
        return False
    views = (x for x in step.views if dim in x.sizes)
    is_dense = all(along in x.sizes and x.indexing.stride_of(dim) == length for x in views)
    return is_dense and typical(step.sizes[dim]) >= _SHARED_TERMS and not step.is_ordered


def tiling_of(step: Rows, caps: Capabilities) -> Tiling:
    along, is_cpu = _lane_dim(step, caps), caps.linear.block_lane_masks
    lengths = {step.sizes[dim] for dim in map(inner_dim, step.sweeps) if dim}
    length, terms = step.sizes[along], max(map(typical, lengths), default=1)
    widest = max(step.views, key=lambda view: (typical(view.sizes.elements), view.type.bits))
    run = 1 if is_cpu else math.gcd(run_length(caps, widest.type), arith.as_index(length).multiple)
    vector, others = caps.lanes * run, [dim for dim in reversed([*step.outer]) if dim != along]
    busy = caps.rates.processors * min(caps.subgroups, _BUSY_SUBGROUPS)
    each, holds_rows = typical(step.outer.elements) // busy, False  # of a subgroup, if all are busy
    if along not in step.outer:
        is_one_loop = len(lengths) == 1 and all(len(sweep.dims) < 2 for sweep in step.sweeps)
        can_hold = is_one_loop and type(length) is int
        if (sharers := _sharers(step.outer.elements, typical(length) // vector, caps)) > 1:
            own, holds_rows = _along_rows(arith.ceil_div(length, sharers), vector, can_hold, caps)
            tile = Tile({INNER: own * sharers} | dict.fromkeys(others, 1))
            return Tiling(
                tile, dealt(tile, run, caps.lanes, sharers), holds_rows, sharers, holds_rows
            )
        first, holds_rows = _along_rows(length, vector, can_hold, caps)
        extents, room = {INNER: first}, max(vector, min(_ROW_VECTORS * vector, each * first))
    elif is_cpu and _is_thin_sum(step, along, caps.lanes):
        extents, room = {along: typical(length), INNER: vector // typical(length) * _VECTORS}, 1
    elif is_cpu or step.is_ordered:
        room = vector * max(1, min(_VECTORS, each // vector))
        extents = {along: min(arith.round_up(typical(length), vector), room)}
    elif terms >= _SHARED_TERMS:  # the lanes that the rows leave idle share their sums
        most = max(_LINE_LANES * run, min(vector, covering(max(each, 1), vector)))
        first = _across_rows(typical(length), most, _FEWEST_LANES * run // 2)
        extents = {along: first, INNER: covering(terms, vector // first * _VECTORS)}
        room = vector * _VECTORS
    else:
        room = vector * max(1, min(_VECTORS, each // vector))
        # Rows share what they read of a vector that broadcasts, so a tile is rather tall.
        most = vector if typical(step.outer.only(others).elements) >= _VECTORS else room
        extents = {along: _across_rows(typical(length), covering(most, most), run)}
    room = 1 if step.is_ordered else max(1, room // math.prod(extents.values()))
    for dim in others:
        extents[dim] = _across_rows(typical(step.sizes[dim]), 1 << room.bit_length() - 1, 1)
        room //= extents[dim]
    tile = Tile(extents)
    loads_first = holds_rows and not (each or is_cpu)
    return Tiling(tile, dealt(tile, run, caps.lanes), holds_rows, loads_first=loads_first)
