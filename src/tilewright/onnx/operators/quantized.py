"""Quantised tensors, and products of 8-bit integers."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tilewright.graph.nodes import Node, position, positions
from tilewright.graph.ops import functions, maps, reductions, views
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr
from tilewright.ir.types import F32, S8, S32, U8, Type
from tilewright.onnx.operators import integers
from tilewright.onnx.operators.windows import AUTO_PADS
from tilewright.onnx.rules import Bytes, Call, axis_of, floats, in_type, require, rule
from tilewright.onnx.source import TYPES, Initializer
from tilewright.problems.arithmetic.numbers import convert
from tilewright.tiles.combine import Combine

_LEAST_SCALE = 2.0**-100


def _spread(call: Call, parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or a zero point, shaped to broadcast against its tensor."""
    if not (block_size and parameter.rank) and call.sizes.are_equal(parameter.elements, 1):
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


def _raised(zero: Node | None) -> Node:
    """The zero point of signed bytes, once they are unsigned and greater by 128."""
    if isinstance(zero, Initializer):
        return Initializer.of(np.asarray(zero.array.view(np.uint8) ^ 128))
    return (
        maps.mapped(lambda value: value + 128, zero, type=U8) if zero else maps.filled(128, U8, ())
    )


def _as_stored(call: Call, x: Node, zero: Node | None) -> tuple[Node, Node | None]:
    """Bytes and their zero point, which are unsigned if `quantize` has made them so."""
    if x in call.memo.unsigned and (zero or x).type is S8:
        return call.memo.unsigned[x], call.once(_raised, zero)
    return x, zero


def _centred(x: Node, zero: Node | None) -> Node:
    if zero is None:
        return maps.mapped(lambda value: convert(value, F32), x)
    return maps.mapped(lambda value, origin: convert(value - origin, F32), x, zero)


def _reciprocal(scale: Node) -> Node | None:
    """Of fixed float32 scales, if it is a normal number."""
    if not (isinstance(scale, Initializer) and scale.type is F32):
        return None
    is_moderate = (scale.array > _LEAST_SCALE) & (scale.array < 1 / _LEAST_SCALE)
    return Initializer.of(np.asarray(1 / scale.array)) if is_moderate.all() else None


def _rounded(
    call: Call, x: Node, scale: Node, zero: Node | None, type_: Type, is_reciprocal: bool = False
) -> Node:
    """The parameters broadcast against `x`."""
    require(type_.is_integer and type_.bits <= 16, f"it cannot quantise to {type_.numpy_name}")

    def term(value: Expr, step: Expr, origin: Expr | None = None) -> Expr:
        exact = convert(maps.as_stored(value, x.type), step.type)
        steps = maps.as_stored(exact * step if is_reciprocal else exact / step, scale.type)
        whole = functions.rounded(steps)
        whole = whole if origin is None else whole + convert(origin, step.type)
        if call.options.trims_epilogues:  # the cast itself rounds and saturates
            return values.cast(values.cast(steps if origin is None else whole, type_), S32)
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
    if type_ is S8 and call.options.is_unsigned_faster and not integers.is_fixed(x):
        raised = quantize(
            call, x, scale, call.once(_raised, zero), axis=axis, block_size=block_size
        )
        call.memo.unsigned[signed := maps.mapped(lambda v: v - 128, raised, type=S8)] = raised
        return signed
    is_needless = call.options.trims_epilogues and _is_zero(zero)
    zero = None if not zero or is_needless else _spread(call, zero, x, axis, block_size)
    may_multiply = call.options.trims_epilogues and integers.is_rescaled(x)
    reciprocal = _reciprocal(scale) if may_multiply else None
    scale = _spread(call, reciprocal or scale, x, axis, block_size)
    return _rounded(call, x, scale, zero, type_, is_reciprocal=bool(reciprocal))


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
    x, zero = _as_stored(call, x, zero)
    zero = None if not zero or _is_zero(zero) else _spread(call, zero, x, axis, block_size)
    scale = _spread(call, floats(scale), x, axis, block_size)
    result = maps.mapped(operator.mul, _centred(x, zero), scale)
    result = in_type(result, TYPES[output_dtype] if output_dtype else scale.type)
    if x.type in (U8, S8) and (not zero or zero.type is x.type):
        call.memo.dequantized[result] = Bytes(x, scale, zero)
    return result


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
    return _rounded(call, x, scale, zero, U8), scale, zero


def bytes_of(call: Call, x: Node, scale: Node | None, zero: Node | None, axis: int | None) -> Bytes:
    """The parameters may vary along this axis, if there is one, and along a stack of matrices."""
    require(x.type in (U8, S8) and (zero or x).type is x.type, "it takes 8-bit integers")
    x, zero = _as_stored(call, x, zero)

    def fitted(parameter: Node) -> Node:
        if axis is None or x.rank < 2:
            return views.reshape(call.fitted(parameter, [1] * parameter.rank), ())
        if parameter.rank < 2 or axis >= 0:
            return _spread(call, parameter, x, axis)
        shape = [*x.shape]
        shape[-3 - axis] = 1
        return call.stretching(parameter, shape)

    own = None if not zero or _is_zero(zero) else fitted(zero)
    return Bytes(x, fitted(floats(scale)) if scale else maps.filled(1, F32, ()), own)


@rule("MatMulInteger")
def _integer_matmul(
    call: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    both = bytes_of(call, a, None, a_zero, -2), bytes_of(call, b, None, b_zero, -1)
    return integers.product(call, *both, S32)


@rule("ConvInteger", only=AUTO_PADS)
def _conv_integer(
    call: Call,
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    **options: Any,
) -> Node:
    both = bytes_of(call, x, None, x_zero, None), bytes_of(call, w, None, w_zero, 0)
    return integers.convolution(call, *both, S32, **options)


@rule("QLinearMatMul")
def _quantized_matmul(call: Call, *inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    both = bytes_of(call, a, a_scale, a_zero, -2), bytes_of(call, b, b_scale, b_zero, -1)
    return quantize(call, integers.real_product(call, *both), in_type(scale, F32), zero, axis=-2)


@rule("QLinearConv", only=AUTO_PADS)
def _quantized_conv(call: Call, *inputs: Node, **options: Any) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    both = bytes_of(call, x, x_scale, x_zero, None), bytes_of(call, w, w_scale, w_zero, 0)
    real = integers.real_convolution(call, *both, next(iter(bias), None), **options)
    return quantize(call, real, scale, zero)
