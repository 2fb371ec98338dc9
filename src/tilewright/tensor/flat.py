"""Views reduced to one offset and a list of masks, which can be cut up and composed freely.

A tile of an ordinary view keeps an origin, and can no longer be composed or fused. Here the origin
goes into the offset and the masks, so a block of a flat view is again a whole view whose dimensions
count from zero.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from tilewright.ir import arith
from tilewright.ir.expr import TRUE, Expr, Index, variable
from tilewright.ir.rewrite import split_linear, substituter
from tilewright.ir.types import Type
from tilewright.tensor.indexing import Indexing
from tilewright.tensor.layout import Layout
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View

_AXIS = "element"


def _flat(view: View, offset: Expr, masks: Iterable[Mask], sizes: Tile) -> View:
    shape = Tile({_AXIS: view.indexing.shape.elements})
    distinct = {(mask.value, mask.bound): mask for mask in masks}
    layout = Layout.dense(view.type, shape)
    indexing = Indexing(layout, shape, {_AXIS: offset}, tuple(distinct.values()), sizes)
    return View(view.name, view.pointer, indexing, sizes, fill=view.fill)


def addressed(
    name: str, pointer: Expr, type_: Type, offset: Expr, masks: Iterable[Mask], sizes: Tile
) -> View:
    """The view whose elements lie at this offset, which is an expression of its dimensions."""
    whole = View.of(name, pointer, Layout.dense(type_, Tile({_AXIS: sizes.elements})))
    return _flat(whole, offset, masks, sizes)


def flattened(view: View, may_overrun: bool = False) -> View:
    """If it `may_overrun` its sizes, it keeps the bounds even of windows that fit."""
    old = view.indexing
    moving = {axis: x for axis, x in old.axes.items() if may_overrun and x.operands}
    bounds = (Mask(axis, old.over_dims(x), old.shape[axis]) for axis, x in moving.items())
    return _flat(view, old.offset, (*old.masks_over_dims, *bounds), old.sizes)


def moved(view: View, sizes: Tile, dims: Mapping[str, Index]) -> View:
    """As `View.compose`, but the caller answers for the old dimensions' bounds."""
    old = view.indexing
    kept = {dim: index_of(dim) if dim in sizes else 0 for dim in old.sizes}
    change = substituter({index_of(dim): x for dim, x in {**kept, **dims}.items() if dim in kept})
    return _flat(view, change(old.offset), (m.mapped(change) for m in old.masks_over_dims), sizes)


def pruned(view: View) -> View:
    """Without the masks that hold everywhere within its sizes."""
    ranges = {d: variable(d, low=0, high=arith.as_index(n).high - 1) for d, n in view.sizes.items()}
    inside = substituter({index_of(dim): x for dim, x in ranges.items()})
    return without_masks(view, (mask for mask in view.indexing.masks if inside(mask.test) is TRUE))


def row_bounds(view: View, dims: Collection[str]) -> dict[str, Mask]:
    """The masks that only end one of `dims` early, as at the edge of a tensor."""
    own, found = set(map(index_of, view.sizes)), {}
    for mask in view.indexing.masks:
        for dim in dims:
            step, start = split_linear(mask.value, index_of(dim)) or (0, 0)
            start, bound = arith.as_index(start), arith.as_index(mask.bound)
            if step == 1 and start.low >= 0 and own.isdisjoint(start.free | bound.free):
                found[dim] = mask
    return found


def without_masks(view: View, masks: Iterable[Mask]) -> View:
    """The caller answers for them."""
    tests = {mask.test for mask in masks}
    kept = tuple(mask for mask in view.indexing.masks if mask.test not in tests)
    return replace(view, indexing=replace(view.indexing, masks=kept))


def shifted(view: View, extents: Tile, origin: Coord, unbounded: Collection[str] = ()) -> View:
    """A block that starts inside the view. Past the end it is masked, unless `unbounded`."""
    own = Tile((dim, n) for dim, n in extents.items() if dim in view.sizes and n != 1)
    for dim in own.without(unbounded):
        view = view.where(dim, index_of(dim), view.sizes[dim])
    return moved(view, own, {d: origin[d] + (index_of(d) if d in own else 0) for d in view.sizes})


def block_of(view: View, extents: Tile, origin: Coord) -> View:
    return pruned(shifted(view, extents, origin))
