"""Sums, extremes and softmax along axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.graph.nodes import Node, position
from tilewright.graph.ops import attention, functions, maps, reductions, views
from tilewright.ir import values
from tilewright.ir.expr import Expr
from tilewright.ir.types import BOOL, F64, S64
from tilewright.onnx.operators.views import unshaped
from tilewright.onnx.rules import (
    Call,
    OnHost,
    axes_of,
    axis_of,
    floats,
    in_type,
    is_empty,
    require,
    rule,
)
from tilewright.problems.arithmetic.floats import if_finite
from tilewright.tiles.combine import Combine

_MOST_FACTORS = 8  # in one map


def _real(x: Node) -> Node:
    return maps.cast(x, F64) if x.type.is_integer else x


def _extreme(combine: Combine, x: Node, axes: Sequence[int]) -> Node:
    found = reductions.reduce(x, axes, combine)
    if x.type.is_integer and reductions.terms_of(x, axes) == 0:  # that of its own type
        return maps.filled(x.type.limits[combine is Combine.MIN], x.type, found.shape)
    return found


def _product(x: Node, axes: Sequence[int]) -> Node:
    """As a tree of maps, since no kernel multiplies along an axis. The axes have constant sizes."""
    if is_empty(x):
        return maps.filled(1, x.type, [1 if a in axes else n for a, n in enumerate(x.shape)])
    for axis in axes:
        while (size := int(x.shape[axis])) > 1:
            count = min(size, _MOST_FACTORS)
            length = -(-size // count)
            shape = (*x.shape[:axis], length * count, *x.shape[axis + 1 :])
            whole = views.pad(x, shape, [0] * x.rank, fill=1)
            parts = (views.narrow(whole, axis, n * length, length) for n in range(count))
            x = maps.mapped(lambda *factors: reduce(operator.mul, factors), *parts)
    return x


def _log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    most = maps.mapped(if_finite, reductions.reduce(x := _real(x), axes, Combine.MAX))
    total = reductions.reduce(maps.mapped(lambda a, b: functions.exp(a - b), x, most), axes)
    return maps.mapped(lambda a, b: functions.log(a) + b, total, most)


_REDUCTIONS: dict[str, Callable[[Node, Sequence[int]], Node]] = {
    "Sum": reductions.reduce,
    "Mean": lambda x, axes: reductions.mean(_real(x), axes),
    "Max": partial(_extreme, Combine.MAX),
    "Min": partial(_extreme, Combine.MIN),
    "Prod": _product,
    "L1": lambda x, axes: reductions.norm(x, axes, 1),
    "L2": lambda x, axes: reductions.norm(_real(x), axes, 2),
    "SumSquare": lambda x, axes: reductions.reduce(maps.mapped(lambda a: a * a, x), axes),
    "LogSum": lambda x, axes: maps.mapped(functions.log, reductions.reduce(_real(x), axes)),
    "LogSumExp": _log_sum_exp,
}


def _without(x: Node, axes: Sequence[int]) -> Node:
    return views.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _reduce(
    function: Callable[[Node, Sequence[int]], Node],
    call: Call,
    x: Node,
    axes: Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    own = sorted(axes_of(axes or (() if noop_with_empty_axes else range(x.rank)), x.rank))
    result = function(call.fixed(x, own) if function is _product else x, own)
    return in_type(result if keepdims else _without(result, own), x.type)


for _name, _function in _REDUCTIONS.items():
    rule(f"Reduce{_name}", constants="axes")(partial(_reduce, _function))


def _place(
    combine: Combine,
    call: Call,
    x: Node,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Node:
    axis = axis_of(axis, x.rank)
    require(x.type is not BOOL and x.shape[axis] != 0, "it needs numbers to choose from")
    sign = -1 if select_last_index else 1
    _, least = reductions.first_extreme(x, [axis], combine, sign * position(axis))
    place = maps.mapped(operator.neg, least) if select_last_index else least
    return place if keepdims else _without(place, [axis])


rule("ArgMax")(partial(_place, Combine.MAX))
rule("ArgMin")(partial(_place, Combine.MIN))


@rule("Hardmax")
def _hardmax(call: Call, x: Node, *, axis: int = -1) -> Node:
    own = maps.number(position(axis_of(axis, x.rank)), S64)

    def term(place: Expr) -> Expr:
        return maps.converted(values.equal(place, own), x.type)

    return maps.mapped(term, _place(Combine.MAX, call, x, axis=axis), type=x.type, shape=x.shape)


@rule("Softmax")
def softmax(call: Call, x: Node, *, axis: int = -1) -> Node:
    if (axis := axis_of(axis, floats(x).rank)) == x.rank - 1 and not is_empty(x):
        # A softmax of before opset 13 is converted to one of a flattened tensor.
        is_flattened = x.rank == 2 and unshaped(x).shape[-1:] == x.shape[-1:]
        weights = attention.weights_of(unshaped(x) if is_flattened else x, hides_rows=False)
        return views.reshape(replace(weights, type=x.type), x.shape)
    return in_type(reductions.softmax(x, axis), x.type)


@rule("LogSoftmax")
def _log_softmax(call: Call, x: Node, *, axis: int = -1) -> Node:
    return in_type(reductions.log_softmax(floats(x), axis_of(axis, x.rank)), x.type)


@rule("CumSum", constants="axis")
def _running_sum(
    call: Call, x: Node, axis: Any, *, exclusive: int = 0, reverse: int = 0
) -> Node | OnHost:
    along = axis_of(axis[0], x.rank)
    terms = views.flip(x, [along]) if reverse else x
    if exclusive:
        terms = views.pad(terms, x.shape, [int(each == along) for each in range(x.rank)])
    if reductions.is_long_running_sum(x, along):

        def summed(array: Any) -> list[Any]:
            wide = np.int64 if x.type.is_integer else np.float64
            sums = np.cumsum(array, along, wide).astype(array.dtype)
            return [np.flip(sums, along) if reverse else sums]

        return OnHost(summed, [terms], [(x.type, x.shape)])
    sums = in_type(reductions.running_sum(terms, along), x.type)
    return views.flip(sums, [along]) if reverse else sums
