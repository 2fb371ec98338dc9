"""Multiplying some of a Winograd block's tiles again, directly, from its untransformed operands."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tilewright.builder.access import load, store
from tilewright.builder.block_multiply import Summing, multiply_tile
from tilewright.builder.block_staging import scratch
from tilewright.builder.fragment import zeros
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import values
from tilewright.ir.expr import Expr, Function, Index
from tilewright.ir.types import F32
from tilewright.schedules.cpu.staged.kernel import IS_FIRST, Method
from tilewright.schedules.cpu.winograd.transforms import VECTOR
from tilewright.schedules.rewrites.matrices import tile_origin
from tilewright.tensor.algebra import divisors
from tilewright.tensor.flat import moved
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.place import Place


class Marks:
    """Which of a block's tiles have to be multiplied again."""

    def __init__(self, k: Builder, tiles: Tile) -> None:
        self._k, self._lanes = k, FragmentLayout.of((VECTOR, k.caps.lanes, LANE))
        self._marks = scratch(k, "marks", Layout.dense(F32, tiles | self._lanes.tile))
        self._any = zeros(k, "failed", self._lanes, F32).slots[0]

    @contextmanager
    def judging(self, tile: Index) -> Iterator[Callable[[Expr], None]]:
        """Gives a function of a condition. If one fails in any lane, the tile is marked."""
        k, mark = self._k, zeros(self._k, "mark", self._lanes, F32)
        yield lambda holds: k.assign(mark.slots[0], values.select(holds, mark.slots[0], 1))
        store(k, self._marks.tile({}, {"m": tile}), mark)
        k.assign(self._any, self._any + mark.slots[0])

    @property
    def is_needed(self) -> Expr:
        return values.unary(Function.ANY, self._any > 0)

    def has(self, tile: Index) -> Expr:
        mark = load(self._k, self._marks.tile({}, {"m": tile}), self._lanes)
        return values.unary(Function.ANY, mark.slots[0] > 0)


def _fitting_part(k: Builder, rows: Tile, width: int) -> Tile:
    """The largest even part of these rows whose sums fit into registers."""
    most = max(1, (k.caps.registers - 1) // (width // k.caps.lanes) - 1)
    parts = itertools.product(*(divisors(int(n)) for n in rows.values()))
    best = max((part for part in parts if math.prod(part) <= most), key=math.prod)
    return Tile(zip(rows, best, strict=True))


def multiply_directly(
    k: Builder,
    method: Method,
    region: Region,
    terms: Tile,
    step: Place,
    views: tuple[View, View, View],
    summing: Summing,
) -> None:
    """One step of the sums of a region of the block's rows. `terms` gives its loops' order."""
    (box, taps, results), b = views, method.problem.b
    part = _fitting_part(k, region.tile, method.width)
    tile = Tile(m=part.elements, n=method.width, k=1)
    # A long filter's last run may have taps to spare, whose zeros must meet no infinity.
    spare = [mask for mask in b.indexing.masks if mask.value.free <= set(map(index_of, terms))]
    with nest(k, Tile((dim, n // part[dim]) for dim, n in region.tile.items())) as place:
        rows = region.origin + tile_origin(place, part) + part.unravel(index_of("m"))
        multiply_tile(
            k,
            replace(method.plan, tile=tile),
            (
                moved(box, terms | tile.only("m"), rows),
                moved(taps, terms | tile.only("n"), {}),
                moved(results, tile.only("mn"), rows),
            ),
            method.live(terms, step.origin),
            step.bind(IS_FIRST),
            summing,
            has_term=lambda term: b.test(step.origin + term, spare),
        )
