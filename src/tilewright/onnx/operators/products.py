"""Matrix products and convolutions."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from tilewright.graph.nodes import Convolution, Matmul, Node, Shape, position
from tilewright.graph.ops import attention, functions, maps, reductions, views
from tilewright.graph.quantizing import Codes, narrow_matmul, quantized
from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import F32, F64, Kind, Type
from tilewright.onnx.operators import windows
from tilewright.onnx.operators.elementwise import common_type, elementwise
from tilewright.onnx.operators.windows import AUTO_PADS
from tilewright.onnx.rules import Call, floats, in_type, is_empty, require, rule
from tilewright.onnx.source import Initializer
from tilewright.problems import convolution
from tilewright.problems.geometry import Geometry

_MOST_PHASES = 4096  # of a transposed convolution, each of which may be a loop nest of its own


def factors(call: Call, *inputs: Node) -> list[Node]:
    """In the one type in which they are multiplied."""
    type_ = common_type(*inputs)
    type_ = call.options.narrow or type_ if type_ is F32 else type_
    return [call.once(maps.retyped, x, type_) for x in inputs]


def transposed(call: Call, x: Node) -> Node:
    """With its last two axes swapped, unless it is a vector."""
    return call.once(views.permute, x, (*range(x.rank - 2), -1, -2)) if x.rank > 1 else x


def _rows(call: Call, x: Node) -> Node:
    return call.once(views.reshape, x, (arith.product(x.shape[:-1]), x.shape[-1]))


def _stack_product(a: Node, b: Node, type_: Type) -> Node:
    shape = (*a.shape[:-1], b.shape[-1])
    if is_empty(a) or is_empty(b):
        return maps.filled(0, type_, shape)
    if type_.is_integer:
        rows = views.reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
        columns = views.permute(b, [*range(b.rank - 2), -1, -2])
        columns = views.reshape(columns, (*b.shape[:-2], 1, *columns.shape[-2:]))
        total = reductions.reduce(maps.mapped(operator.mul, rows, columns), [a.rank])
        return in_type(views.reshape(total, shape), type_)
    product = Matmul(shape, type_, (a, b), False)
    return attention.recognised(product) or product


def multiplied(call: Call, a: Node, b: Node, type_: Type) -> Node:
    """As NumPy's `matmul`. The sum has this type, whatever those of its factors."""
    require(a.rank and b.rank, "it takes no scalars")
    fits = call.sizes.are_equal(depth := b.shape[-min(b.rank, 2)], a.shape[-1])
    require(fits, f"shapes {call.described(a)} and {call.described(b)} cannot be multiplied")
    a = call.once(call.fitted, a, (*a.shape[:-1], depth))
    if b.rank <= 2:
        matrix = views.reshape(b, (depth, arith.product(b.shape[1:])))
        return views.reshape(
            _stack_product(_rows(call, a), matrix, type_), (*a.shape[:-1], *b.shape[1:])
        )
    stack = call.joint_shape(a.shape[:-2], b.shape[:-2])
    shapes = (*stack, arith.product(a.shape[-2:-1]), depth), (*stack, *b.shape[-2:])
    left, right = (
        views.broadcast(call.stretching(x, s), s) for x, s in zip((a, b), shapes, strict=True)
    )
    return views.reshape(_stack_product(left, right, type_), (*stack, *a.shape[-2:-1], b.shape[-1]))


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


@rule("MatMul")
def matmul(call: Call, a: Node, b: Node) -> Node:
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


def _labels(equation: str, inputs: Sequence[Node]) -> tuple[list[list[Any]], list[Any]]:
    """Of each input's axes and of the result's. Those of an ellipsis are negative numbers."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def spelled(term: str, rank: int) -> list[Any]:
        head, ellipsis, tail = term.partition("...")
        require(not (head + tail) or (head + tail).isalpha(), "its equation is malformed")
        return [*head, *(range(len(head + tail) - rank, 0) if ellipsis else ()), *tail]

    own = [spelled(term, x.rank) for term, x in zip(given.split(","), inputs, strict=True)]
    require([*map(len, own)] == [x.rank for x in inputs], "its equation does not fit its inputs")
    every = [label for each in own for label in each]
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if x.isalpha() and every.count(x) == 1))
    dots = len({label for label in every if isinstance(label, int)})
    result = spelled(wanted, dots + len(wanted.replace("...", "")))
    require(len({*result} & {*every}) == len(result), "its equation's result is malformed")
    return own, result


@rule("Einsum")
def _einsum(call: Call, *inputs: Node, equation: str) -> Node:
    """Each input in turn is multiplied into the first, as a stack of matrices."""
    terms, wanted = _labels(equation, inputs)
    seen = [
        pair
        for x, own in zip(inputs, terms, strict=True)
        for pair in zip(own, x.shape, strict=True)
    ]
    sizes = {x: call.joint_shape(*([n] for y, n in seen if y == x))[0] for x, _ in seen}

    def arranged(x: Node, own: list[Any], *groups: list[Any]) -> Node:
        """With an axis for each group of labels, and summed along the other labels."""
        kept = [label for group in groups for label in group]
        x = views.broadcast(call.stretching(x, whole := [sizes[y] for y in own]), whole)
        order = [*dict.fromkeys([*kept, *own])]
        if len(order) == len(own):
            x = views.permute(x, [*map(own.index, order)])
        else:  # a diagonal
            x = views.indexed(x, [sizes[y] for y in order], [position(order.index(y)) for y in own])
        x = in_type(reductions.reduce(x, range(len(kept), x.rank)), x.type) if order != kept else x
        return views.reshape(x, [arith.product(sizes[y] for y in group) for group in groups])

    result, own = inputs[0], terms[0]
    for number, (x, other) in enumerate(zip(inputs[1:], terms[1:], strict=True), 2):
        later = {*wanted, *(label for each in terms[number:] for label in each)}
        stack = [[y] for y in sizes if y in own and y in other and y in later]
        inner = [y for y in sizes if y in own and y in other and y not in later]
        rows = [y for y in sizes if y in own and y not in other and y in later]
        columns = [y for y in sizes if y in other and y not in own and y in later]
        left, right = (
            arranged(result, own, *stack, rows, inner),
            arranged(x, other, *stack, inner, columns),
        )
        own = [*(y for (y,) in stack), *rows, *columns]
        result = views.reshape(matmul(call, left, right), [sizes[y] for y in own])
    return arranged(result, own, *([label] for label in wanted))


def _filter_axes(x: Node, w: Node, kernel_shape: Any, *options: Any) -> list[windows.Axis]:
    require(w.rank == x.rank and not is_empty(w), "its weights do not fit its input")
    taps = [*map(int, w.shape[2:])]
    require(
        kernel_shape in (None, taps), f"kernel_shape is {kernel_shape}, but the weights have {taps}"
    )
    return windows.axes_of(x, taps, *options)


def _product(problem: Any, x: Node, w: Node, shape: Shape, type_: Type, geometry: Geometry) -> Node:
    if is_empty(x):
        return maps.filled(0, type_, shape)
    return Convolution(shape, type_, (x, w), False, problem, geometry)


def with_bias(call: Call, y: Node, bias: Node | None) -> Node:
    if bias is None:
        return y
    return elementwise(
        call, operator.add, y, views.along(call.fitted(bias, y.shape[1:2]), 1, y.rank)
    )


def convolved(
    call: Call,
    x: Node,
    w: Node,
    type_: Type,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    x, w = call.fixed(x, [1]), call.fixed(w)
    given = _filter_axes(x, w, kernel_shape, strides, dilations, pads)
    fits = group > 0 and x.shape[1] == w.shape[1] * group and w.shape[0] % group == 0
    require(fits, f"weights {w.shape} in {group} groups do not fit input {call.described(x)}")
    axes, counts = windows.sliding(call, x, given, auto_pad)
    geometry = Geometry(tuple(axis.slide for axis in axes), group)
    return _product(convolution.forward, x, w, (x.shape[0], w.shape[0], *counts), type_, geometry)


@rule("Conv", only=AUTO_PADS)
def conv(call: Call, x: Node, w: Node, bias: Node | None = None, **options: Any) -> Node:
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
    axes = _filter_axes(x, w, kernel_shape, strides, dilations, pads)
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
    return with_bias(call, _product(convolution.transposed, x, w, shape, x.type, geometry), bias)
