"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.graph.nodes import Node, Shape, View, computed, position, positions
from tilewright.graph.ops import functions, lookups, maps, views
from tilewright.graph.ops.lookups import Lookup
from tilewright.ir import values
from tilewright.ir.expr import Expr
from tilewright.ir.types import BOOL, S32, S64
from tilewright.onnx.operators.elementwise import common_type
from tilewright.onnx.rules import Call, axis_of, in_type, is_empty, require, rule
from tilewright.onnx.source import Initializer

_REDUCTIONS = {"reduction": ("none", "add")}


def _checked(call: Call, x: Node, indices: Sequence[Lookup], shape: Shape) -> list[Lookup]:
    """Indices that are in the file are checked now, and the others by each call."""
    unsure = list(indices)
    for axis, index in enumerate(indices):
        if isinstance(index, Node):
            require(index.type in (S32, S64), "its indices must be int32 or int64")
            if isinstance(source := _shown_weight(index), Initializer) and source.array.size:
                reach = max(int(source.array.max()), -1 - int(source.array.min()))
                unsure[axis] = 0 if call.sizes.holds(reach < x.shape[axis]) else index
    call.faults += lookups.outside(x, unsure, wraps=True)
    return lookups.spread(indices, shape)


def _shown_weight(x: Node) -> Node:
    while isinstance(x, View) and x.is_plain:
        x = x.inputs[0]
    return x


def _gathered(call: Call, x: Node, shape: Shape, indices: Sequence[Lookup]) -> Node:
    if 0 in shape:
        return maps.filled(0, x.type, shape)
    return views.gather(x, shape, _checked(call, x, indices, shape), wraps=True)


@rule("Gather")
def gather(call: Call, x: Node, indices: Node, *, axis: int = 0) -> Node:
    size = x.shape[axis := axis_of(axis, x.rank)]
    shape, own = lookups.advanced(x, [*[None] * axis, indices])
    known = call.known.of(indices) if indices.type.is_integer else None
    if known and len(known) == 1:
        at = known[0] + size if call.sizes.holds(known[0] < 0) else known[0]
        is_inside = call.sizes.holds(at >= 0) and call.sizes.holds(at < size)
        require(is_inside, f"index {call.sizes.value(known[0])} is outside {call.described(x)}")
        return views.reshape(views.select(x, axis, at), shape)
    return _gathered(call, x, shape, own)


def _along_axis(call: Call, x: Node, indices: Node, axis: int) -> list[Lookup]:
    require(indices.rank == x.rank, "its indices must have as many axes as its data")
    axis, own = axis_of(axis, x.rank), list[Lookup](positions(x.rank))
    pairs = (pair for n, pair in enumerate(zip(indices.shape, x.shape, strict=True)) if n != axis)
    require(all(call.sizes.holds(a <= b) for a, b in pairs), "its indices are larger than its data")
    own[axis] = indices
    return own


@rule("GatherElements")
def _gather_elements(call: Call, x: Node, indices: Node, *, axis: int = 0) -> Node:
    return _gathered(call, x, indices.shape, _along_axis(call, x, indices, axis))


def _by_tuples(call: Call, x: Node, indices: Node, shared: int) -> tuple[Shape, list[Lookup]]:
    """The last axis of `indices` has one for each of some axes, after the `shared` ones."""
    require(0 <= shared < indices.rank, "its indices have too few axes")
    count = call.sizes.pinned(indices.shape[-1])
    require(0 <= count <= x.rank - shared, "its indices name more axes than its data has")
    outer = (*x.shape[:shared], *indices.shape[shared:-1])
    indices, inner = call.fitted(indices, (*outer, count)), x.shape[shared + count :]
    columns = (views.select(indices, len(outer), number) for number in range(count))
    own = [lookups.with_trailing_axes(column, len(inner)) for column in columns]
    shape = (*outer, *inner)
    return shape, [*positions(shared), *own, *positions(len(shape))[len(outer) :]]


@rule("GatherND")
def _gather_nd(call: Call, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return _gathered(call, x, *_by_tuples(call, x, indices, batch_dims))


def _scattered(call: Call, x: Node, updates: Node, indices: Sequence[Lookup], adds: bool) -> Node:
    if is_empty(updates):
        return x
    type_ = common_type(x, updates)
    require(not (adds and type_ is BOOL), "it cannot add booleans")
    own, wide = _checked(call, x, indices, updates.shape), computed(type_) if adds else type_
    return in_type(views.scatter(in_type(x, wide), in_type(updates, wide), own, adds, True), type_)


@rule("ScatterElements", only=_REDUCTIONS)
def _scatter_elements(
    call: Call, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    own = _along_axis(call, x, indices, axis)
    return _scattered(call, x, call.fitted(updates, indices.shape), own, reduction == "add")


@rule("ScatterND", only=_REDUCTIONS)
def _scatter_nd(
    call: Call, x: Node, indices: Node, updates: Node, *, reduction: str = "none"
) -> Node:
    shape, own = _by_tuples(call, x, indices, 0)
    return _scattered(call, x, call.fitted(updates, shape), own, reduction == "add")


@rule("OneHot", sizes="depth")
def _one_hot(call: Call, indices: Node, depth: Any, pair: Node, *, axis: int = -1) -> Node:
    axis = axis_of(axis, indices.rank + 1)
    size = call.sizes.extent(depth[0] if isinstance(depth[0], Expr) else int(depth[0]))
    before, after = indices.shape[:axis], indices.shape[axis:]
    pair = call.fitted(views.reshape(pair, [pair.elements]), [2])

    def term(index: Expr, off: Expr, on: Expr) -> Expr:
        own = maps.number(position(axis), S64)
        is_on = values.equal(index, own) | values.equal(index + maps.number(size, S64), own)
        return functions.choose(is_on, on, off)

    whole = views.reshape(maps.cast(indices, S64), (*before, 1, *after))
    sides = (views.select(pair, 0, number) for number in (0, 1))
    return maps.mapped(term, whole, *sides, type=pair.type, shape=(*before, size, *after))
