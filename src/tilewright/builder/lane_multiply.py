"""A product in which each lane has a tile of its own, and loads overlapping windows only once.

8 results of 3 taps need 10 elements, not 24: a lane loads each operand's bounding box.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.builder.access import Loading, request
from tilewright.builder.fragment import Fragment, map_elements, zeros
from tilewright.builder.kernel import Builder
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr
from tilewright.ir.stmt import Action
from tilewright.ir.types import Type
from tilewright.plan.access import plan_access
from tilewright.plan.request import Refused
from tilewright.tensor.fragment import LANE, OWN, FragmentLayout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Window, bounding_window


def window_of(view: View) -> Window:
    window = bounding_window(view)
    if window is None:
        raise Refused("window", f"{view.name} to move by constant steps")
    return window


def own_tiles(lanes: int, tile: Tile) -> FragmentLayout:
    return FragmentLayout.of((OWN, lanes, LANE)).covering(tile)


def _aligned(box: View, axis: str, width: int) -> tuple[View, int]:
    """The box grown to whole vectors, and how far its start has moved back."""
    if width == 1:
        return box, 0
    back = arith.terms_of(box.origin[axis])[1] % width
    extent = arith.round_up(box.extents.extent(axis) + back, width)
    origin = box.origin + Coord({axis: -back})
    return replace(box, extents=box.extents | {axis: extent}, origin=origin), back


class _Operand:
    """The registers that hold a tile's bounding box, loaded as they are first needed."""

    def __init__(self, k: Builder, view: View, vector: tuple[str, int]) -> None:
        window = window_of(view)
        box, back = _aligned(window.box, *vector)
        layout = own_tiles(k.caps.lanes, box.extents)
        self._loading = Loading(k, plan_access(request(k, Action.LOAD, box, layout), k.caps))
        # Slots are numbered densely over the box, so a step along a dimension is a fixed stride.
        slot_of = {axis: layout.slot_at.get(Coord({axis: 1}), 0) for axis in window.axes}
        slot = arith.weighted_sum((x, slot_of[axis]) for axis, x in window.axes.items())
        terms, self._first = arith.terms_of(slot + back * slot_of.get(vector[0], 0))
        self._strides = {dim: terms.get(index_of(dim), 0) for dim in window.extents}

    def slot(self, point: Coord) -> int:
        return self._first + sum(int(point[dim]) * n for dim, n in self._strides.items())

    def value(self, slot: int) -> Expr:
        register = self._loading.fragment.slots[slot]
        self._loading.need([register])
        return register


def _is_a_term(exists: Expr) -> bool:
    """The zeros that pad a sum are left out, and so spread no infinity."""
    if exists.free:
        raise Refused("sliding", "a lane's tile to hold all the phases and their taps")
    return exists is TRUE


def multiply_windows(
    k: Builder,
    sums: Fragment,
    views: Sequence[View],
    tile: Tile,
    vectors: Sequence[tuple[str, int]],
    type_: Type,
    exists: Callable[[Coord], Expr] | None = None,
) -> None:
    """Where `type_` is not the accumulator's, the tile's products are first summed in that."""
    part = sums if type_ is sums.type else zeros(k, "part", sums.layout, type_)
    a, b = (_Operand(k, view, vector) for view, vector in zip(views, vectors, strict=True))
    products = [
        (a.slot(point), b.slot(point), part.at(point.only(sums.layout.tile)))
        for point in tile.origins()
        if exists is None or _is_a_term(exists(point))
    ]
    # Using up the larger operand element by element keeps only the smaller one in registers.
    larger = max((0, 1), key=lambda side: len({product[side] for product in products}))
    for i, j, total in sorted(products, key=lambda product: (product[0], product[1])[larger]):
        left, right = (values.cast(x, type_) for x in (a.value(i), b.value(j)))
        k.assign(total, values.fma(left, right, total))
    if part is not sums:
        map_elements(k, lambda x, y: x + values.cast(y, x.type), sums, part, into=sums)
