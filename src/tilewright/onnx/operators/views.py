"""Operators that only move elements, and those that tell a tensor's sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.graph.nodes import Node, View, position
from tilewright.graph.ops import functions, maps, views
from tilewright.ir import arith, values
from tilewright.ir.expr import MAX_SIZE, Expr, Index
from tilewright.ir.types import S64
from tilewright.onnx.operators.elementwise import common_type
from tilewright.onnx.rules import Call, axes_of, axis_of, is_empty, require, rule
from tilewright.problems.geometry import PaddingMode

_PADDING = {
    "constant": PaddingMode.ZEROS,
    "reflect": PaddingMode.REFLECT,
    "edge": PaddingMode.REPLICATE,
    "wrap": PaddingMode.CIRCULAR,
}


@rule("Shape")
def _shape(call: Call, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    sizes = [*x.shape[start:end]]
    return call.known.node_of(sizes, [len(sizes)], S64)


@rule("Size")
def _size(call: Call, x: Node) -> Node:
    return call.known.node_of([x.elements], (), S64)


def unshaped(x: Node) -> Node:
    """What a reshape was made of, so that two which undo each other leave nothing."""
    return x.inputs[0] if isinstance(x, View) and x.is_reshape else x


def _remaining(call: Call, x: Node, others: Sequence[Index]) -> Index:
    """The size that makes these up to the tensor's elements."""
    above, below = [*x.shape], []
    for size in others:
        if size in above:
            above.remove(size)
        else:
            below.append(size)
    require(0 not in others, "-1 cannot stand beside a size of 0")
    return call.sizes.extent(arith.product(above) // arith.product(below))


@rule("Reshape", sizes="shape")
def _reshape(call: Call, x: Node, shape: Sequence[Index], *, allowzero: int = 0) -> Node:
    free = [axis for axis, size in enumerate(shape) if size == -1]
    require(len(free) < 2, "its shape has -1 more than once")
    sizes = []
    for axis, size in enumerate(shape):
        if axis not in free:
            size = call.sizes.extent(size)
            sizes.append(x.shape[axis] if size == 0 and not allowzero else size)
    for axis in free:
        sizes.insert(axis, _remaining(call, x, sizes))
    fits = call.sizes.are_equal(arith.product(sizes), x.elements)
    require(fits, f"shape {call.described(x)} cannot become {(*map(call.sizes.value, shape),)}")
    return views.reshape(unshaped(x), sizes)


@rule("Flatten")
def flatten(call: Call, x: Node, *, axis: int = 1) -> Node:
    require(abs(axis) <= x.rank, f"there is no axis {axis} among {x.rank}")
    return views.reshape(x, [arith.product(x.shape[:axis]), arith.product(x.shape[axis:])])


@rule("Squeeze", constants="axes")
def _squeeze(call: Call, x: Node, axes: Sequence[int] | None = None) -> Node:
    if not axes:
        axes = [axis for axis, size in enumerate(x.shape) if call.sizes.are_equal(size, 1)]
    gone = axes_of(axes, x.rank)
    x = call.fitted(x, [1 if axis in gone else size for axis, size in enumerate(x.shape)])
    return views.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@rule("Unsqueeze", constants="axes")
def _unsqueeze(call: Call, x: Node, axes: Sequence[int]) -> Node:
    new, sizes = axes_of(axes, rank := x.rank + len(axes)), iter(x.shape)
    return views.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


@rule("Transpose")
def _transpose(call: Call, x: Node, *, perm: Sequence[int] | None = None) -> Node:
    order = axes_of(range(x.rank)[::-1] if perm is None else perm, x.rank)
    require(len(order) == x.rank, f"perm {order} does not fit shape {call.described(x)}")
    return views.permute(x, order)


@rule("Expand", sizes="shape")
def _expand(call: Call, x: Node, shape: Sequence[Index]) -> Node:
    joint = call.joint_shape(x.shape, [*map(call.sizes.extent, shape)])
    for size, whole in zip(shape[::-1], joint[::-1], strict=False):
        fits = size == 1 or call.sizes.are_equal(size, whole) or call.sizes.are_equal(size, 1)
        require(fits, f"shape {call.described(x)} does not broadcast against its shape")
    own, number = call.stretching(x, joint), call.known.uniform(x)
    return (
        views.broadcast(own, joint) if number is None else maps.filled(number.value, x.type, joint)
    )


@rule("Tile", sizes="repeats")
def _tile(call: Call, x: Node, repeats: Sequence[Index]) -> Node:
    require(len(repeats) == x.rank, "it needs a count for each axis")
    return views.repeat(x, [*map(call.sizes.extent, repeats)])


@rule("Concat")
def concatenate(call: Call, *parts: Node, axis: int) -> Node:
    axis, type_ = axis_of(axis, parts[0].rank), common_type(*parts)
    first, *_ = own = [x for x in parts if not is_empty(x)] or parts
    if is_empty(first):
        total = sum(x.shape[axis] for x in parts)
        return maps.filled(0, type_, (*first.shape[:axis], total, *first.shape[axis + 1 :]))
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    fitted = (call.fitted(x, (*before, *x.shape[axis : axis + 1], *after)) for x in own)
    return views.join_after(call.memo.joins, [maps.retyped(x, type_) for x in fitted], axis)


def split(call: Call, x: Node, axis: int, sizes: Sequence[Index]) -> list[Node]:
    sizes = [*map(call.sizes.extent, sizes)]
    require(call.sizes.are_equal(sum(sizes), x.shape[axis]), "its sizes do not add up to the axis")
    return [views.narrow(x, axis, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


@rule("Split", sizes="sizes")
def _split(
    call: Call, x: Node, sizes: Any = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Node, ...]:
    axis, count = axis_of(axis, x.rank), len(call.outputs)
    if not sizes:
        each = call.sizes.extent(arith.ceil_div(x.shape[axis], count))
        last = x.shape[axis] - each * (count - 1)
        sizes = [each] * (count - 1) + [each if call.sizes.are_equal(each, last) else last]
    require(len(sizes) == count, "it needs a size for each output")
    return tuple(split(call, x, axis, sizes))


def _clamped(call: Call, at: Index, size: Index, low: Index, high: Index) -> Index:
    """An end of a slice, counted from the axis's start."""
    holds = call.sizes.holds
    if isinstance(at, int) and abs(at) >= MAX_SIZE:
        return high if at > 0 else low
    at = at + size if holds(at < 0) else at
    return arith.plain(low if holds(at < low) else high if holds(at > high) else at)


@rule("Slice", sizes="starts ends", constants="axes steps")
def _slice(
    call: Call, x: Node, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Node:
    own = axes_of(axes or range(len(starts)), x.rank)
    for axis, start, end, step in zip(own, starts, ends, steps or [1] * len(own), strict=True):
        require(step, "a step is 0")
        size, is_reversed = x.shape[axis], step < 0
        start = _clamped(call, start, size, 0, size - is_reversed)
        end = _clamped(call, end, size, -is_reversed, size - is_reversed)
        length = start - end if is_reversed else end - start
        step = max(-MAX_SIZE, min(step, MAX_SIZE))
        count = arith.ceil_div(length, abs(step)) if call.sizes.holds(length > 0) else 0
        count = call.sizes.extent(count)
        x = views.narrow(x, axis, start, count, 1 if count == 1 else step)
    return x


def _reflected(x: Node, shape: Sequence[Index], before: Sequence[Index]) -> Node:
    """Padding that is wider than the axis goes to and fro."""
    indices: list[Index] = []
    for axis, (start, size) in enumerate(zip(before, x.shape, strict=True)):
        turn = (position(axis) - start) % max(2 * int(size) - 2, 1)
        indices.append(values.minimum(turn, 2 * size - 2 - turn))
    return views.indexed(x, shape, indices)


@rule("Pad", sizes="pads", constants="value axes", only={"mode": _PADDING})
def _pad(
    call: Call, x: Node, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Node:
    own, holds = axes_of(axes or range(x.rank), x.rank), call.sizes.holds
    require(len(pads) == 2 * len(own), "it needs two pads for each axis")
    before, after = list[Index]([0] * x.rank), list[Index]([0] * x.rank)
    for axis, *ends in zip(own, pads, pads[len(own) :], strict=False):
        # The other modes repeat only what negative pads have left.
        cuts = [-end if mode != "constant" and holds(end < 0) else 0 for end in ends]
        x = views.narrow(x, axis, cuts[0], call.sizes.extent(x.shape[axis] - sum(cuts)))
        before[axis], after[axis] = (arith.plain(a + b) for a, b in zip(ends, cuts, strict=True))
    shape = [call.sizes.extent(a + n + b) for a, n, b in zip(before, x.shape, after, strict=True)]
    fill = (value or [0])[0]
    if is_empty(x) and (mode == "constant" or 0 in shape):
        return maps.filled(fill, x.type, shape)
    ends = [*zip((*before, *after), x.shape * 2, strict=True)]
    if mode == "reflect" and not all(holds(end < size) for end, size in ends):
        return _reflected(call.fixed(x), shape, before)
    return views.pad(x, shape, before, _PADDING[mode], fill)


@rule("Trilu", sizes="k")
def _triangle(call: Call, x: Node, k: Any = None, *, upper: int = 1) -> Node:
    require(x.rank >= 2, "it takes matrices")
    (shift,) = k or [0]
    shift = max(-MAX_SIZE, min(shift, MAX_SIZE)) if isinstance(shift, int) else shift
    above = position(x.rank - 1) - position(x.rank - 2) - shift

    def term(value: Expr) -> Expr:
        zero = values.constant(0, value.type)
        return functions.choose(above >= 0 if upper else above <= 0, value, zero)

    return maps.mapped(term, x, type=x.type)


@rule("DepthToSpace", only={"mode": ("DCR", "CRD")})
def _depth_to_space(call: Call, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    batch, channels, height, width = (x := call.fixed(x, [1])).shape
    require(blocksize > 0 and channels % blocksize**2 == 0, "its blocks do not divide the channels")
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    inner = (*block, depth) if mode == "DCR" else (depth, *block)
    apart = views.reshape(x, (batch, *inner, height, width))
    moved = views.permute(apart, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return views.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


@rule("SpaceToDepth", only={"mode": ("DCR", "CRD")})
def _space_to_depth(call: Call, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    require(blocksize > 0, "its blocks are empty")
    batch, channels, *sides = x.shape
    height, width = (call.sizes.extent(side // blocksize) for side in sides)
    x = call.fitted(x, (batch, channels, height * blocksize, width * blocksize))
    apart = views.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    moved = views.permute(apart, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return views.reshape(moved, (batch, channels * blocksize**2, height, width))
