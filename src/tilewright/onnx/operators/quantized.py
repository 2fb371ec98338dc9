"""Quantised tensors, and products of 8-bit integers."""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

from tilewright.graph.nodes import Node, position, positions
from tilewright.graph.ops import functions, maps, reductions, views
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr
from tilewright.ir.types import F32, F64, S8, S32, U8, Type
from tilewright.onnx.operators import products
from tilewright.onnx.operators.elementwise import elementwise
from tilewright.onnx.operators.windows import AUTO_PADS
from tilewright.onnx.rules import Call, axis_of, floats, in_type, require, rule
from tilewright.onnx.source import TYPES, Initializer
from tilewright.problems.arithmetic.numbers import convert
from tilewright.tiles.combine import Combine

Operand: TypeAlias = tuple[Node, Node, Node | None]  # integers, their scale and their zero point


def _spread(call: Call, parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or a zero point, shaped to broadcast against its tensor."""
    if not block_size and call.sizes.are_equal(parameter.elements, 1):
        return views.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if not block_size:
        return views.along(call.fitted(parameter, [x.shape[axis]]), axis, x.rank)
    require(block_size > 0, f"its block_size is {block_size}")
    shape, indices = [*x.shape], [*positions(x.rank)]
    shape[axis], indices[axis] = (
        arith.ceil_div(shape[axis], block_size),
        position(axis) // block_size,
    )
    return views.indexed(call.fitted(parameter, shape), x.shape, indices)


def _is_zero(zero: Node | None) -> bool:
    return zero is None or (isinstance(zero, Initializer) and not zero.array.any())


def _centred(x: Node, zero: Node | None, type_: Type) -> Node:
    if zero is None:
        return maps.mapped(lambda value: convert(value, type_), x)
    return maps.mapped(lambda value, origin: convert(value - origin, type_), x, zero)


def _rounded(x: Node, scale: Node, zero: Node | None, type_: Type) -> Node:
    """The parameters broadcast against `x`."""
    require(type_.is_integer and type_.bits <= 16, f"it cannot quantise to {type_.numpy_name}")

    def term(value: Expr, step: Expr, origin: Expr | None = None) -> Expr:
        exact = convert(maps.as_stored(value, x.type), step.type)
        whole = functions.rounded(maps.as_stored(exact / step, scale.type))
        whole = whole if origin is None else whole + convert(origin, step.type)
        return values.cast(functions.clamp(whole, *type_.limits), S32)

    return maps.mapped(term, x, floats(scale), *filter(None, [zero]), type=type_)


@rule("QuantizeLinear com.microsoft.QuantizeLinear", only={"precision": (0,)})
def quantize(
    call: Call,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    type_ = zero.type if zero else TYPES[output_dtype] if output_dtype else U8
    zero = zero and _spread(call, zero, x, axis, block_size)
    return _rounded(x, _spread(call, scale, x, axis, block_size), zero, type_)


@rule("DequantizeLinear com.microsoft.DequantizeLinear")
def dequantize(
    call: Call,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    require(x.type.is_integer, f"it takes integers, not {x.type.numpy_name}")
    zero = None if not zero or _is_zero(zero) else _spread(call, zero, x, axis, block_size)
    scale = _spread(call, floats(scale), x, axis, block_size)
    result = maps.mapped(operator.mul, _centred(x, zero, F32), scale)
    return in_type(result, TYPES[output_dtype] if output_dtype else scale.type)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(call: Call, x: Node) -> tuple[Node, Node, Node]:
    low, high = (
        views.reshape(reductions.reduce(floats(x), range(x.rank), each), ())
        for each in (Combine.MIN, Combine.MAX)
    )

    def step(least: Expr, most: Expr) -> Expr:
        width = values.maximum(most, 0) - values.minimum(least, 0)
        return values.select(values.equal(width, 0), 1, width / 255)

    def origin(least: Expr, by: Expr) -> Expr:
        return values.cast(functions.rounded(functions.clamp(-least / by, 0, 255)), S32)

    scale = maps.mapped(step, low, high)
    scale, zero = maps.together(scale, maps.mapped(origin, low, scale, type=U8))
    return _rounded(x, scale, zero, U8), scale, zero


def _bytes(*inputs: Node) -> None:
    require(all(x.type in (U8, S8) for x in inputs), "it takes 8-bit integers")


def _for_matrix(call: Call, parameter: Node, x: Node, axis: int) -> Node:
    """A scale or a zero point of a matrix that is summed along its other axis."""
    if parameter.rank < 2:
        return _spread(call, parameter, x, axis)
    shape = [*x.shape]
    shape[-3 - axis] = 1
    return call.stretching(parameter, shape)


def _zero_for(call: Call, zero: Node | None, x: Node, axis: int) -> Node | None:
    return None if not zero or _is_zero(zero) else _for_matrix(call, zero, x, axis)


def _integer_product(
    call: Call, a: Node, b: Node, a_zero: Node | None, b_zero: Node | None
) -> Node:
    """In float32. The bytes are multiplied as they are, and the zero points come off the sums."""
    if min(a.rank, b.rank) < 2:
        return products.multiplied(call, _centred(a, a_zero, F32), _centred(b, b_zero, F32), F32)
    total = products.multiplied(call, a, b, F32)
    for zero, other, other_zero, axis in ((a_zero, b, None, -2), (b_zero, a, a_zero, -1)):
        if zero:
            terms = _centred(other, other_zero, S32)
            sums = maps.cast(reductions.reduce(terms, [other.rank + axis]), F32)
            total = elementwise(
                call, lambda t, z, s: t - convert(z, F32) * s, total, zero, sums, type=F32
            )
    return total


@rule("MatMulInteger")
def _integer_matmul(
    call: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    _bytes(a, b)
    a_zero, b_zero = _zero_for(call, a_zero, a, -2), _zero_for(call, b_zero, b, -1)
    exact = products.multiplied(call, _centred(a, a_zero, F64), _centred(b, b_zero, F64), F64)
    result = maps.cast(exact, S32)
    # A dynamically quantised model goes straight on to floats, and needs no more digits than those.
    call.memo.as_float32[result] = _integer_product(call, a, b, a_zero, b_zero)
    return result


def real_product(call: Call, left: Operand, right: Operand, bias: Node | None = None) -> Node:
    """Of what two quantised matrices stand for, in float32. The bias joins the integer sum."""
    (a, a_scale, a_zero), (b, b_scale, b_zero) = left, right
    _bytes(a, b)
    zeros = _zero_for(call, a_zero, a, -2), _zero_for(call, b_zero, b, -1)
    total = _integer_product(call, a, b, *zeros)
    total = elementwise(call, operator.add, total, maps.cast(bias, F32)) if bias else total
    scales = _for_matrix(call, a_scale, a, -2), _for_matrix(call, b_scale, b, -1)
    return elementwise(call, operator.mul, total, maps.mapped(operator.mul, *scales))


@rule("QLinearMatMul")
def _quantized_matmul(call: Call, *inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    real = real_product(call, (a, a_scale, a_zero), (b, b_scale, b_zero))
    return quantize(call, real, in_type(scale, F32), zero, axis=-2)


def _integer_conv(
    call: Call,
    x: Node,
    w: Node,
    x_zero: Node | None,
    w_zero: Node | None,
    type_: Type,
    **options: Any,
) -> Node:
    _bytes(x, w)
    x_zero = x_zero and views.reshape(call.fitted(x_zero, [1] * x_zero.rank), ())
    left, right = (
        _centred(x, x_zero, type_),
        _centred(w, w_zero and _spread(call, w_zero, w, 0), type_),
    )
    return products.convolved(call, left, right, type_, **options)


@rule("ConvInteger", only=AUTO_PADS)
def _conv_integer(
    call: Call,
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    **options: Any,
) -> Node:
    result = maps.cast(_integer_conv(call, x, w, x_zero, w_zero, F64, **options), S32)
    call.memo.as_float32[result] = _integer_conv(call, x, w, x_zero, w_zero, F32, **options)
    return result


@rule("QLinearConv", only=AUTO_PADS)
def _quantized_conv(call: Call, *inputs: Node, **options: Any) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = _integer_conv(call, x, w, x_zero, w_zero, F32, **options)
    total = products.with_bias(call, total, maps.cast(bias[0], F32) if bias else None)
    scales = (_spread(call, each, total, 1) for each in (x_scale, w_scale))
    real = maps.mapped(lambda t, a, b: t * (a * b), total, *scales)
    return quantize(call, real, scale, zero)
