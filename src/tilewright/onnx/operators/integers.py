"""Products of quantised tensors.

The bytes are multiplied in integers, with their zero points. The scales come after the sum.
"""

from __future__ import annotations

import operator
from typing import Any

from tilewright.graph.nodes import Input, Map, Node, Product
from tilewright.graph.ops import maps, views
from tilewright.ir.types import F32, Type
from tilewright.onnx.operators.contractions import convolved, multiplied, with_bias
from tilewright.onnx.operators.elementwise import elementwise
from tilewright.onnx.rules import Bytes, Call
from tilewright.onnx.source import Initializer

_MOST_STEPS = 8


def product(call: Call, a: Bytes, b: Bytes, type_: Type) -> Node:
    """Without the scales."""
    return multiplied(call, a.values, b.values, type_, (a.zero, b.zero))


def is_fixed(x: Node) -> bool:
    """Whether it follows from weights alone, in a few steps."""
    pending = {x}
    for _ in range(_MOST_STEPS):
        if any(isinstance(each, Input) and not isinstance(each, Initializer) for each in pending):
            return False
        pending = {source for each in pending for source in each.inputs}
    return not pending


def is_rescaled(x: Node) -> bool:
    """Whether it is a few maps after a product of bytes, and so has been rounded by its scales."""
    pending = {x}
    for _ in range(2 * _MOST_STEPS):
        pending = {source for each in pending if isinstance(each, Map) for source in each.inputs}
        if any(isinstance(each, Product) and each.inputs[0].type.is_integer for each in pending):
            return True
    return False


def folded(call: Call, x: Node) -> Node:
    """Stored once if it is fixed, however cheap, so that an epilogue has one operand for it."""
    is_worth = call.options.trims_epilogues and isinstance(x, Map) and is_fixed(x)
    return maps.together(x)[0] if is_worth else x


def _scaled(call: Call, total: Node, *scales: Node) -> Node:
    return elementwise(
        call, operator.mul, total, folded(call, elementwise(call, operator.mul, *scales, type=F32))
    )


def real_product(call: Call, a: Bytes, b: Bytes, bias: Node | None = None) -> Node:
    """The bias joins the integer sum."""
    total = product(call, a, b, F32)
    total = elementwise(call, operator.add, total, maps.cast(bias, F32)) if bias else total
    return _scaled(call, total, a.scale, b.scale)


def convolution(call: Call, x: Bytes, w: Bytes, type_: Type, **options: Any) -> Node:
    """Without the scales. `x` has one zero point, and `w` may have one for each filter."""
    return convolved(call, x.values, w.values, type_, (x.zero, w.zero), **options)


def real_convolution(call: Call, x: Bytes, w: Bytes, bias: Node | None, **options: Any) -> Node:
    """The bias joins the integer sum."""
    total = with_bias(call, convolution(call, x, w, F32, **options), bias and maps.cast(bias, F32))
    return _scaled(call, total, x.scale, views.along(w.scale, 1, total.rank))
