"""The graph's products, made from inputs whose shapes are checked first."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from tilewright.graph.dequantised import Codes
from tilewright.graph.nodes import Convolution, Matmul, Node, Product, Shape, View, position
from tilewright.graph.ops import attention, maps, reductions, views
from tilewright.graph.quantizing import narrow_matmul
from tilewright.ir import arith, values
from tilewright.ir.expr import Index
from tilewright.ir.types import F32, Type
from tilewright.onnx.operators import windows
from tilewright.onnx.operators.elementwise import common_type, elementwise
from tilewright.onnx.rules import Call, floats, in_type, is_empty, require
from tilewright.onnx.source import Initializer
from tilewright.problems import convolution
from tilewright.problems.geometry import Geometry

ZeroPoints: TypeAlias = tuple[Node | None, Node | None]  # each broadcasts against its factor

_SEVEN_BITS = 64  # the largest weight that a quantiser's reduced range has


def factors(call: Call, *inputs: Node) -> list[Node]:
    """In the one type in which they are multiplied."""
    type_ = common_type(*inputs)
    type_ = call.options.narrow or type_ if type_ is F32 else type_
    return [call.once(maps.retyped, x, type_) for x in inputs]


def _rows(call: Call, x: Node) -> Node:
    return call.once(views.reshape, x, (arith.product(x.shape[:-1]), x.shape[-1]))


def _stack_product(a: Node, b: Node, type_: Type) -> Node:
    shape = (*a.shape[:-1], b.shape[-1])
    if is_empty(a) or is_empty(b):
        return maps.filled(0, type_, shape)
    if type_.is_integer and a.type.bits > 8:
        rows = views.reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
        columns = views.permute(b, [*range(b.rank - 2), -1, -2])
        columns = views.reshape(columns, (*b.shape[:-2], 1, *columns.shape[-2:]))
        total = reductions.reduce(maps.mapped(operator.mul, rows, columns), [a.rank])
        return in_type(views.reshape(total, shape), type_)
    product = Matmul(shape, type_, (a, b), False)
    return attention.recognised(product) or product


def _as_stacks(call: Call, a: Node, b: Node) -> tuple[Node, Node, Shape]:
    """The factors as stacks of matrices that have one rank, and the shape of their product."""
    depth = b.shape[-min(b.rank, 2)]
    a = call.once(call.fitted, a, (*a.shape[:-1], depth))
    if b.rank <= 2:
        matrix = views.reshape(b, (depth, arith.product(b.shape[1:])))
        return _rows(call, a), matrix, (*a.shape[:-1], *b.shape[1:])
    stack = call.joint_shape(a.shape[:-2], b.shape[:-2])
    shapes = (*stack, arith.product(a.shape[-2:-1]), depth), (*stack, *b.shape[-2:])
    left, right = (
        views.broadcast(call.stretching(x, s), s) for x, s in zip((a, b), shapes, strict=True)
    )
    return left, right, (*stack, *a.shape[-2:-1], b.shape[-1])


def _of_bytes(product: Node, zeros: ZeroPoints) -> Node:
    """With its factors' zero points, and with a bound on weights that have only seven bits."""
    if not (isinstance(product, Product) and product.inputs[1].type.is_integer):
        return product
    given = {number: x for number, x in enumerate(zeros) if x}
    ranked = (views.reshape(x, (*[1] * (product.rank - x.rank), *x.shape)) for x in given.values())
    weights = product.inputs[1]
    while isinstance(weights, View) and weights.is_plain:
        weights = weights.inputs[0]
    is_small = isinstance(weights, Initializer) and weights.largest <= _SEVEN_BITS
    return replace(
        product,
        inputs=(*product.inputs, *ranked),
        zero_points=(*given,),
        largest_weight=_SEVEN_BITS if is_small else None,
    )


def multiplied(call: Call, a: Node, b: Node, type_: Type, zeros: ZeroPoints = (None, None)) -> Node:
    """As NumPy's `matmul`. The sum has this type, whatever those of its factors."""
    require(a.rank and b.rank, "it takes no scalars")
    fits = call.sizes.are_equal(b.shape[-min(b.rank, 2)], a.shape[-1])
    require(fits, f"shapes {call.described(a)} and {call.described(b)} cannot be multiplied")
    left, right, shape = _as_stacks(call, a, b)
    of_a, of_b = zeros
    if of_a and of_a.rank:
        spread, _, _ = _as_stacks(call, views.broadcast(of_a, a.shape), b)
        of_a = views.narrow(spread, spread.rank - 1, 0, 1)
    if of_b and of_b.rank:
        _, spread, _ = _as_stacks(call, a, views.broadcast(of_b, b.shape))
        of_b = views.narrow(spread, spread.rank - 2, 0, 1)
    product = _of_bytes(_stack_product(left, right, type_), (of_a, of_b))
    return views.reshape(product, shape)


def by_codes(call: Call, a: Node, codes: Codes, depth: Index) -> Node:
    """`a` times a quantised matrix that has so many rows."""
    (a,) = factors(call, floats(a))
    shape = (*a.shape[:-1], codes.values.shape[1])
    rows = _rows(call, call.once(call.fitted, a, (*a.shape[:-1], depth)))
    return (
        maps.filled(0, a.type, shape)
        if is_empty(a)
        else views.reshape(narrow_matmul(rows, codes), shape)
    )


def filter_axes(x: Node, w: Node, kernel_shape: Any, *options: Any) -> list[windows.Axis]:
    require(w.rank == x.rank and not is_empty(w), "its weights do not fit its input")
    taps = [*map(int, w.shape[2:])]
    require(
        kernel_shape in (None, taps), f"kernel_shape is {kernel_shape}, but the weights have {taps}"
    )
    return windows.axes_of(x, taps, *options)


def convolution_of(
    problem: Any, x: Node, w: Node, shape: Shape, type_: Type, geometry: Geometry
) -> Node:
    if is_empty(x):
        return maps.filled(0, type_, shape)
    return Convolution(shape, type_, (x, w), False, problem, geometry)


def with_bias(call: Call, y: Node, bias: Node | None) -> Node:
    if bias is None:
        return y
    return elementwise(
        call, operator.add, y, views.along(call.fitted(bias, y.shape[1:2]), 1, y.rank)
    )


def _padded(call: Call, x: Node, axes: Sequence[windows.Axis], fill: Node) -> Node:
    shape = (*x.shape[:2], *(call.sizes.extent(a.before + a.size + a.after) for a in axes))
    moved = (position(n) - axis.before for n, axis in enumerate(axes, 2))
    inside = values.all_of(map(arith.within, moved, x.shape[2:]))
    whole = views.pad(x, shape, [0, 0, *(axis.before for axis in axes)])
    return maps.mapped(partial(values.select, inside), whole, fill, type=x.type)


def convolved(
    call: Call,
    x: Node,
    w: Node,
    type_: Type,
    zeros: ZeroPoints = (None, None),
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    """`x` may have one zero point. Padded with that, it needs the same correction everywhere."""
    x, w = call.fixed(x, [1]), call.fixed(w)
    given = filter_axes(x, w, kernel_shape, strides, dilations, pads)
    fits = group > 0 and x.shape[1] == w.shape[1] * group and w.shape[0] % group == 0
    require(fits, f"weights {w.shape} in {group} groups do not fit input {call.described(x)}")
    axes, counts = windows.sliding(call, x, given, auto_pad)
    if (fill := zeros[0]) and any(axis.before or axis.after for axis in axes):
        x, axes = _padded(call, x, axes, fill), [axis._replace(before=0) for axis in axes]
    geometry = Geometry(tuple(axis.slide for axis in axes), group)
    shape = (x.shape[0], w.shape[0], *counts)
    product = convolution_of(convolution.forward, x, w, shape, type_, geometry)
    return _of_bytes(product, zeros)
