"""ONNX Runtime's operators on quantised tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.graph.dequantised import Codes
from tilewright.graph.nodes import Node, position
from tilewright.graph.ops import maps, reductions, views
from tilewright.ir import values
from tilewright.ir.expr import Expr, Op
from tilewright.ir.types import F32, S32, U4, U8
from tilewright.onnx.operators import contractions, integers, products, quantized
from tilewright.onnx.operators.elementwise import add, elementwise
from tilewright.onnx.operators.quantized import bytes_of, dequantize, quantize
from tilewright.onnx.rules import Call, floats, in_type, require, rule
from tilewright.onnx.source import number_of


def _unpacked(call: Call, packed: Node, columns: int, count: int, bits: int) -> Node:
    """`(count, columns)` integers. Each column's lie together, from the low bits of a byte up."""
    require(packed.type is U8, "its packed values must be bytes")
    each = 8 // bits
    row_bytes = -(-count // each)
    whole = call.fitted(views.reshape(packed, [packed.elements]), [columns * row_bytes])
    own = views.indexed(whole, (count, columns), [position(1) * row_bytes + position(0) // each])
    if each == 1:
        return own
    shift = maps.number(position(0) % each * bits, S32)
    return maps.mapped(
        lambda byte: values.binary(Op.SHR, byte, shift) & (2**bits - 1), own, type=U8
    )


@rule("com.microsoft.MatMulNBits", only={"bits": (2, 4, 8)})
def _narrow_matmul(
    call: Call,
    a: Node,
    b: Node,
    scales: Node,
    zeros: Node | None = None,
    order: Node | None = None,
    bias: Node | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Node:
    require(order is None, "reordered groups (g_idx) are not supported")
    require(min(k, n) > 0 and block_size >= 16 and block_size % 8 == 0, "its sizes are malformed")
    groups = -(-k // block_size)

    def by_group(x: Node) -> Node:
        flat = call.fitted(views.reshape(floats(x), [x.elements]), [n * groups])
        return views.permute(views.reshape(flat, (n, groups)), (1, 0))

    origins = maps.filled(2 ** (bits - 1), U8, (groups, n))
    if zeros:
        origins = _unpacked(call, zeros, n, groups, bits) if zeros.type is U8 else by_group(zeros)
    parameters = in_type(by_group(scales), F32), origins, block_size
    if bits == 4 and k % 2 == 0:  # the kernels take such pairs as they are
        pairs = _unpacked(call, b, n, groups * block_size // 2, 8)
        codes = Codes(views.narrow(pairs, 0, 0, k // 2), *parameters, U4)
    else:
        whole = _unpacked(call, b, n, groups * block_size, bits)
        codes = Codes(views.narrow(whole, 0, 0, k), *parameters)
    product = contractions.by_codes(call, a, codes, k)
    return add(call, product, bias) if bias else product


@rule("com.microsoft.MatMulIntegerToFloat")
def _integer_matmul_to_float(
    call: Call,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    real = integers.real_product(
        call, bytes_of(call, a, a_scale, a_zero, -2), bytes_of(call, b, b_scale, b_zero, -1)
    )
    return add(call, in_type(real, b_scale.type), bias) if bias else in_type(real, b_scale.type)


@rule("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(
    call: Call,
    a: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    whole, scale, zero = quantized.quantize_dynamically(call, a)
    return _integer_matmul_to_float(call, whole, b, scale, b_scale, zero, b_zero, bias)


@rule("com.microsoft.QGemm")
def _quantized_gemm(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Node:
    a, b = (products.transposed(call, x) if t else x for x, t in ((a, trans_a), (b, trans_b)))
    real = integers.real_product(
        call, bytes_of(call, a, a_scale, a_zero, -2), bytes_of(call, b, b_scale, b_zero, -1), bias
    )
    real = elementwise(call, lambda value: value * alpha, real) if alpha != 1 else real
    return quantize(call, real, scale, zero) if scale else real


def _of_two(function: Callable[[Expr, Expr], Expr], call: Call, *inputs: Any) -> Node:
    """Each input, and then the result, has a scale and a zero point."""
    a, b = dequantize(call, *inputs[:3]), dequantize(call, *inputs[3:6])
    real = elementwise(call, function, a, b)
    return quantize(call, real, *inputs[6:], output_dtype=number_of(inputs[0].type))


rule("com.microsoft.QLinearAdd")(partial(_of_two, operator.add))
rule("com.microsoft.QLinearMul")(partial(_of_two, operator.mul))


@rule("com.microsoft.QLinearGlobalAveragePool")
def _quantized_mean(call: Call, *inputs: Node, channels_last: int = 0) -> Node:
    x = dequantize(call, *inputs[:3])
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize(call, reductions.mean(x, axes), *inputs[3:])
