"""Pooling."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.graph.nodes import Node, Shape, computed, position
from tilewright.graph.ops import functions, maps, pooling, reductions, views
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import S64
from tilewright.onnx.operators import windows
from tilewright.onnx.operators.windows import AUTO_PADS, Axis
from tilewright.onnx.rules import Call, floats, in_type, require, rule
from tilewright.problems.geometry import Slide
from tilewright.tiles.combine import Combine


def _windows(
    call: Call,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> tuple[list[Axis], Shape]:
    """And the result's shape."""
    given = windows.axes_of(x, kernel_shape, strides, dilations, pads)
    axes, counts = windows.sliding(call, x, given, auto_pad, bool(ceil_mode))
    return axes, (*x.shape[:2], *counts)


def _taps(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.taps for axis in axes)


def _sums(x: Node, shape: Shape, taps: Shape, slides: Sequence[Slide]) -> Node:
    return reductions.over_last(views.windows(x, shape, taps, slides), len(taps), Combine.SUM)


@rule("MaxPool", only=AUTO_PADS | {"storage_order": (0,)})
def _max_pool(call: Call, x: Node, *, storage_order: int = 0, **options: Any) -> tuple[Node, Node]:
    axes, shape = _windows(call, x, **options)
    own = in_type(x, computed(x.type)) if x.type.is_integer else x
    best, place = pooling.max_pool(own, shape, _taps(axes), [axis.slide for axis in axes])
    image = (position(0) * x.shape[1] + position(1)) * arith.product(x.shape[2:])
    return in_type(best, x.type), maps.mapped(lambda at: at + maps.number(image, S64), place)


@rule("AveragePool", only=AUTO_PADS)
def _average_pool(call: Call, x: Node, *, count_include_pad: int = 0, **options: Any) -> Node:
    axes, shape = _windows(call, floats(x), **options)
    taps, slides = _taps(axes), [axis.slide for axis in axes]
    is_even = not count_include_pad or all(axis.before == axis.after for axis in axes)
    if is_even and all(axis.dilation == 1 for axis in axes):
        return in_type(
            pooling.average_pool(x, shape, taps, slides, bool(count_include_pad)), x.type
        )
    sizes: list[Index] = [a.size + (a.before + a.after) * bool(count_include_pad) for a in axes]
    inner = [replace(slide, before=0) for slide in slides] if count_include_pad else slides
    counts = _sums(maps.filled(1, x.type, sizes), shape[2:], taps, inner)
    return maps.mapped(operator.truediv, _sums(x, shape, taps, slides), counts, type=x.type)


def _powers(x: Node, p: float) -> Node:
    require(p > 0, f"p is {p}")
    exponent = values.constant(p, computed(floats(x).type))
    return maps.mapped(lambda value: functions.power(functions.absolute(value), exponent), x)


def _root(p: float, total: Expr) -> Expr:
    return functions.power(total, values.constant(1 / p, total.type))


@rule("LpPool", only=AUTO_PADS)
def _norm_pool(call: Call, x: Node, *, p: int = 2, **options: Any) -> Node:
    axes, shape = _windows(call, x, **options)
    total = _sums(_powers(x, p), shape, _taps(axes), [axis.slide for axis in axes])
    return maps.mapped(partial(_root, p), total, type=x.type)


@rule("GlobalLpPool")
def _global_norm_pool(call: Call, x: Node, *, p: int = 2) -> Node:
    total = reductions.reduce(_powers(x, p), range(2, x.rank))
    return maps.mapped(partial(_root, p), total, type=x.type)


@rule("GlobalAveragePool")
def _global_average_pool(call: Call, x: Node) -> Node:
    return in_type(reductions.mean(floats(x), range(2, x.rank)), x.type)


@rule("GlobalMaxPool")
def _global_max_pool(call: Call, x: Node) -> Node:
    return in_type(reductions.reduce(x, range(2, x.rank), Combine.MAX), x.type)
