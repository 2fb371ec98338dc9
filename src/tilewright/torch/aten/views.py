"""ATen's views, and its operators that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.graph.nodes import Input, Node, Shape, position, positions
from tilewright.graph.ops import lookups, maps, views
from tilewright.graph.ops.lookups import Lookup
from tilewright.graph.partition.launches import strides_in
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Const, Index
from tilewright.ir.types import BOOL, U8, Kind
from tilewright.problems.geometry import PaddingMode
from tilewright.torch import traced
from tilewright.torch.aten.pointwise import scalar
from tilewright.torch.aten.rules import Call, axis_of, fixed, rule
from tilewright.torch.aten.sizes import Unsupported
from tilewright.torch.aten.upsampling import as_repeats
from tilewright.torch.kernels import order_of


@rule("alias detach clone lift_fresh_copy lift_fresh")
def _same(call: Call, x: Node, **options: Any) -> Node:
    return x


@rule("view _unsafe_view _reshape_alias unsqueeze squeeze.default,dim,dims")
def _reshape(call: Call, x: Node, *sizes: Any) -> Node:
    return views.reshape(x, call.shape)


@rule("expand")
def _expand(call: Call, x: Node, size: Any, implicit: bool = False) -> Node:
    return views.broadcast(x, call.shape)


@rule("permute")
def _permute(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return views.permute(x, dims)


@rule("t transpose.int")
def _transpose(call: Call, x: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return views.permute(x, order)


def _start(start: Index | None, size: Index) -> Index:
    """As Python counts it in a slice that is not empty."""
    at = arith.as_index(start or 0)
    if at.low >= 0:
        return arith.plain(at)
    return arith.plain(values.select(at < 0, values.maximum(at + size, 0), at))


@rule("slice.Tensor")
def _slice(
    call: Call, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: Index = 1
) -> Node:
    axis = axis_of(x, dim)
    return views.narrow(x, axis, _start(start, x.shape[axis]), call.shape[axis], step)


@rule("select.int")
def _select(call: Call, x: Node, dim: int, index: Index) -> Node:
    axis = axis_of(x, dim)
    return views.select(x, axis, _start(index, x.shape[axis]))


@rule("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def _split(call: Call, x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    axis, parts = axis_of(x, dim), list[Node]()
    for shape in call.shapes:
        parts.append(views.narrow(x, axis, sum(p.shape[axis] for p in parts), shape[axis]))
    return parts


@rule("unbind.int")
def _unbind(call: Call, x: Node, dim: int = 0) -> list[Node]:
    return [_select(call, x, dim, number) for number in range(len(call.shapes))]


@rule("unfold")
def _unfold(call: Call, x: Node, dimension: int, size: int, step: int) -> Node:
    axis, indices = axis_of(x, dimension), list(positions(x.rank))
    indices[axis] = position(axis) * step + position(x.rank)
    return views.indexed(x, call.shape, indices)


@rule("flip")
def _flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    return views.flip(x, {axis_of(x, dim) for dim in dims})


@rule("roll")
def _roll(call: Call, x: Node, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Node:
    if not dims:
        return views.reshape(views.roll(views.reshape(x, [x.elements]), shifts), x.shape)
    pairs = [(axis_of(x, dim), shift) for dim, shift in zip(dims, shifts, strict=True)]
    return views.roll(x, [sum(by for a, by in pairs if a == axis) for axis in range(x.rank)])


@rule("repeat")
def _repeat(call: Call, x: Node, repeats: Sequence[Index]) -> Node:
    return views.reshape(views.repeat(x, repeats), call.shape)


@rule("cat")
def _cat(call: Call, tensors: Sequence[Node | None], dim: int = 0) -> Node:
    axis = dim % len(call.shape)
    parts = [x if x.type is call.type else maps.cast(x, call.type) for x in tensors if x]
    return views.join_after(call.joins, parts, axis)


@rule("stack")
def _stack(call: Call, tensors: Sequence[Node], dim: int = 0) -> Node:
    shape = list(call.shape)
    shape[dim] = 1
    return _cat(call, [views.reshape(x, shape) for x in tensors], dim)


def _pad(mode: PaddingMode, call: Call, x: Node, pad: Sequence[Index], value: Any = 0) -> Node:
    before = [*[0] * (x.rank - len(pad) // 2), *pad[-2::-2]]
    if not isinstance(fill := scalar(value, x.type, True), Const):
        raise Unsupported("its fill varies")
    return views.pad(x, call.shape, before, mode, fill.value)


rule("constant_pad_nd")(partial(_pad, PaddingMode.ZEROS))
rule("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_pad, PaddingMode.REFLECT))
rule("replication_pad1d replication_pad2d replication_pad3d")(partial(_pad, PaddingMode.REPLICATE))


@rule("slice_scatter")
def _slice_scatter(
    call: Call, x: Node, part: Node, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Node:
    axis, indices = axis_of(x, dim), list(positions(x.rank))
    (step,), moved = fixed(step), position(axis) - _start(start, x.shape[axis])
    part = maps.cast(part, x.type)
    if part.shape == x.shape:
        return part
    if isinstance(x, Input):  # such as a cache, which may then be updated where it lies
        indices[axis] = position(axis) * step + _start(start, x.shape[axis])
        return views.scatter(x, part, indices, adds=False)
    indices[axis] = moved // step
    inside = arith.within(indices[axis], part.shape[axis]) & arith.equal(moved % step, 0)
    shown = views.padded(part, x.shape, indices)
    return maps.mapped(partial(values.select, inside), shown, x, type=x.type)


@rule("select_scatter")
def _select_scatter(call: Call, x: Node, part: Node, dim: int, index: Index) -> Node:
    shape = list(x.shape)
    shape[dim] = 1
    return _slice_scatter(call, x, views.reshape(part, shape), dim, index)


def _memory_order(
    call: Call, x: Node, shape: Shape, strides: Shape, offset: Index | None
) -> list[int]:
    """Of a window on all the memory of `x`, as autograd takes for a view that is written."""
    order = sorted(range(len(shape)), key=lambda axis: -typical(strides[axis]))
    steps = zip(shape, strides, strides_in(order, shape), strict=True)
    is_dense = all(n == 1 or step == usual for n, step, usual in steps)
    if not (is_dense and not offset and arith.product(shape) == x.elements):
        raise Unsupported("it shows part of a tensor's memory")
    # An argument may start anywhere in its memory.
    if not traced.fills_its_memory(call.traced[0]) or isinstance(views.behind(x), Input):
        raise Unsupported("it depends on where a tensor lies")
    return order


def _relaid(x: Node, own: Sequence[int], shape: Shape, order: Sequence[int]) -> Node:
    """A tensor of that shape and order, in the memory that `x` has in its `own` order."""
    flat = views.reshape(views.permute(x, own), [shape[axis] for axis in order])
    return views.permute(flat, [order.index(axis) for axis in range(len(order))])


@rule("as_strided")
def _as_strided(call: Call, x: Node, size: Any, stride: Any, storage_offset: Any = None) -> Node:
    order = _memory_order(call, x, call.shape, stride, storage_offset)
    return _relaid(x, order_of(call.traced[0]), call.shape, order)


@rule("as_strided_scatter")
def _as_strided_scatter(
    call: Call, x: Node, source: Node, size: Any, stride: Any, storage_offset: Any = None
) -> Node:
    order = _memory_order(call, x, source.shape, stride, storage_offset)
    return _relaid(maps.cast(source, x.type), order, x.shape, order_of(call.traced[0]))


def checked(
    call: Call, x: Node, indices: Sequence[Lookup], shape: Shape, wraps: bool, checks: bool = True
) -> list[Lookup]:
    """Indices into `x`, of which those that are tensors are broadcast to the shape."""
    types = [index.type for index in indices if isinstance(index, Node)]
    if any(type_ in (BOOL, U8) or type_.kind is Kind.FLOAT for type_ in types):
        raise Unsupported("it indexes by a mask")
    call.outside += lookups.outside(x, indices, wraps) * checks
    return lookups.spread(indices, shape)


def _looked_up(
    call: Call, x: Node, indices: Sequence[Lookup], wraps: bool, checks: bool = True
) -> Node:
    own = checked(call, x, indices, call.shape, wraps, checks)
    return views.gather(x, call.shape, [*map(as_repeats, own, x.shape)], wraps)


@rule("embedding")
def _embedding(call: Call, weight: Node, indices: Node, *of_the_gradient: Any) -> Node:
    return _looked_up(
        call, weight, [lookups.with_trailing_axes(indices, 1), position(indices.rank)], False
    )


@rule("index_select")
def _index_select(call: Call, x: Node, dim: int, index: Node) -> Node:
    axis, indices = axis_of(x, dim), list[Lookup](positions(x.rank))
    indices[axis] = views.along(index, axis, x.rank)
    return _looked_up(call, x, indices, False)


@rule("gather")
def _gather(call: Call, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    indices = list[Lookup](positions(x.rank))
    indices[axis_of(x, dim)] = index
    return _looked_up(call, x, indices, False)


def _index(checks: bool, call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    return _looked_up(call, x, lookups.advanced(x, indices)[1], True, checks)


rule("index.Tensor")(partial(_index, True))
rule("_unsafe_index.Tensor")(partial(_index, False))
