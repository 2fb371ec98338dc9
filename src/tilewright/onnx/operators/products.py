"""Matrix products and convolutions."""

from __future__ import annotations

import math
from typing import Any

from tilewright.graph.nodes import Node
from tilewright.graph.ops import functions, maps, views
from tilewright.graph.quantizing import quantized
from tilewright.ir.expr import Expr
from tilewright.ir.types import F64, Kind
from tilewright.onnx.operators import integers
from tilewright.onnx.operators.contractions import (
    by_codes,
    convolution_of,
    convolved,
    factors,
    filter_axes,
    multiplied,
    with_bias,
)
from tilewright.onnx.operators.elementwise import common_type, elementwise
from tilewright.onnx.operators.windows import AUTO_PADS
from tilewright.onnx.rules import Call, floats, in_type, is_empty, require, rule
from tilewright.onnx.source import Initializer
from tilewright.problems import convolution
from tilewright.problems.geometry import Geometry

_MOST_PHASES = 4096  # of a transposed convolution, each of which may be a loop nest of its own


def transposed(call: Call, x: Node) -> Node:
    """With its last two axes swapped, unless it is a vector."""
    if x.rank < 2:
        return x
    order = (*range(x.rank - 2), -1, -2)
    swapped = call.once(views.permute, x, order)
    if parts := call.memo.dequantized.get(x):
        call.memo.dequantized[swapped] = parts.arranged(order)
    return swapped


@rule("MatMul")
def matmul(call: Call, a: Node, b: Node) -> Node:
    if b.rank > 2 and (hidden := call.memo.hidden_rows.get(a)):  # so that attention is recognised
        whole = matmul(call, hidden[1], b)
        zero = maps.filled(0, whole.type, ())
        return elementwise(call, functions.choose, hidden[0], zero, whole, type=whole.type)
    left, right = map(call.memo.dequantized.get, (a, b))
    if left and right and min(a.rank, b.rank) > 1 and left.is_even(-1) and right.is_even(-2):
        return in_type(integers.real_product(call, left, right), common_type(a, b))
    is_linear = b.rank == 2 and isinstance(views.behind(b), Initializer) and b.type is not F64
    if call.options.weights and is_linear and b.type.kind is Kind.FLOAT and not is_empty(b):
        common_type(a, b)
        return by_codes(call, a, quantized(b, call.options.weights), b.shape[0])
    a, b = factors(call, a, b)
    return multiplied(call, a, b, a.type)


@rule("Gemm")
def gemm(
    call: Call,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Node:
    require(b.rank == 2, "its second input must be a matrix")
    a, b = (transposed(call, x) if t else x for x, t in ((a, trans_a), (b, trans_b)))
    product = matmul(call, a, b)
    added = [call.stretching(c, product.shape)] if c and beta else []

    def term(total: Expr, bias: Expr | None = None) -> Expr:
        total = functions.times(total, alpha)
        return total if bias is None else total + functions.times(bias, beta)

    return elementwise(call, term, product, *added) if added or alpha != 1 else product


@rule("Conv", only=AUTO_PADS)
def conv(call: Call, x: Node, w: Node, bias: Node | None = None, **options: Any) -> Node:
    image, filters = map(call.memo.dequantized.get, (x, w))
    if image and filters and image.is_even(*range(x.rank)) and filters.is_even(*range(1, w.rank)):
        y = integers.real_convolution(call, image, filters, None, **options)
        return with_bias(call, in_type(y, common_type(x, w)), bias and integers.folded(call, bias))
    x, w = factors(call, floats(x), w)
    return with_bias(call, convolved(call, x, w, x.type, **options), bias)


@rule("ConvTranspose", only=AUTO_PADS)
def _conv_transpose(
    call: Call,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    x, w = factors(call, call.fixed(floats(x), [1]), call.fixed(w))
    axes = filter_axes(x, w, kernel_shape, strides, dilations, pads)
    fits = group > 0 and x.shape[1] == w.shape[0] and w.shape[0] % group == 0
    require(fits, f"weights {w.shape} in {group} groups do not fit input {call.described(x)}")
    require(math.prod(axis.stride for axis in axes) <= _MOST_PHASES, "its strides are too long")
    slides, counts, rank = [], [], len(axes)
    asked = (output_shape or [None] * rank)[-rank:]
    for axis, extra, size in zip(axes, output_padding or [0] * rank, asked, strict=True):
        whole = (axis.size - 1) * axis.stride + axis.reach + extra
        if size is not None or auto_pad.startswith("SAME"):
            total = call.sizes.pinned(whole - (axis.size * axis.stride if size is None else size))
            axis = axis.padded_by(max(total, 0), auto_pad)
            whole -= min(total, 0)
        slides.append(axis.slide)
        counts.append(call.sizes.extent(whole - axis.before - axis.after))
    shape, geometry = (x.shape[0], w.shape[1] * group, *counts), Geometry((*slides,), group)
    return with_bias(
        call, convolution_of(convolution.transposed, x, w, shape, x.type, geometry), bias
    )
