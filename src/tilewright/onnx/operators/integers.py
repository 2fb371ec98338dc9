"""Products of quantised tensors.

The bytes are multiplied as they are, in integers, and each sum is then rounded to float32. Zero
points come off after that, as `(a - z) @ b = a @ b - z * sum(b)`, and last come the scales.
"""

from __future__ import annotations

import operator
from typing import Any

from tilewright.graph.nodes import Node
from tilewright.graph.ops import maps, reductions, views
from tilewright.ir.expr import Expr
from tilewright.ir.types import F32, S32, Type
from tilewright.onnx.operators.contractions import convolved, multiplied, with_bias
from tilewright.onnx.operators.elementwise import elementwise
from tilewright.onnx.rules import Bytes, Call
from tilewright.problems.arithmetic.numbers import convert


def centred(x: Node, zero: Node | None, type_: Type) -> Node:
    if zero is None:
        return maps.mapped(lambda value: convert(value, type_), x)
    return maps.mapped(lambda value, origin: convert(value - origin, type_), x, zero)


def _less(call: Call, total: Node, zero: Node, sums: Node) -> Node:
    def term(value: Expr, origin: Expr, other: Expr) -> Expr:
        return value - convert(origin, F32) * other

    return elementwise(call, term, total, zero, maps.cast(sums, F32), type=F32)


def product(call: Call, a: Bytes, b: Bytes) -> Node:
    """Without the scales."""
    if min(a.values.rank, b.values.rank) < 2:
        return multiplied(call, centred(a.values, a.zero, F32), centred(b.values, b.zero, F32), F32)
    total = multiplied(call, a.values, b.values, F32)
    if a.zero:
        total = _less(call, total, a.zero, reductions.reduce(b.values, [b.values.rank - 2]))
    if b.zero:
        sums = reductions.reduce(centred(a.values, a.zero, S32), [a.values.rank - 1])
        total = _less(call, total, b.zero, sums)
    return total


def _scaled(call: Call, total: Node, *scales: Node) -> Node:
    return elementwise(
        call, operator.mul, total, elementwise(call, operator.mul, *scales, type=F32)
    )


def real_product(call: Call, a: Bytes, b: Bytes, bias: Node | None = None) -> Node:
    """The bias joins the integer sum."""
    total = product(call, a, b)
    total = elementwise(call, operator.add, total, maps.cast(bias, F32)) if bias else total
    return _scaled(call, total, a.scale, b.scale)


def convolution(call: Call, x: Bytes, w: Bytes, **options: Any) -> Node:
    """Without the scales. `x` has one zero point, and `w` may have one for each filter."""
    if w.zero:
        left, right = centred(x.values, x.zero, F32), centred(w.values, w.zero, F32)
        return convolved(call, left, right, F32, **options)
    total = convolved(call, x.values, w.values, F32, x.zero, **options)
    if not x.zero:
        return total
    sums = reductions.reduce(w.values, range(1, w.values.rank))
    return _less(call, total, x.zero, views.along(sums, 1, total.rank))


def real_convolution(call: Call, x: Bytes, w: Bytes, bias: Node | None, **options: Any) -> Node:
    """The bias joins the integer sum."""
    total = with_bias(call, convolution(call, x, w, **options), bias and maps.cast(bias, F32))
    return _scaled(call, total, x.scale, views.along(w.scale, 1, total.rank))
