"""Normalising layers."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.graph.nodes import Node, computed, position, positions
from tilewright.graph.ops import functions, maps, norms, reductions, views
from tilewright.ir import values
from tilewright.ir.expr import Expr, Index
from tilewright.onnx.rules import Call, axis_of, floats, in_type, is_empty, require, rule
from tilewright.onnx.source import TYPES
from tilewright.problems.arithmetic.numbers import convert
from tilewright.tiles.combine import Combine


def _vectors(call: Call, size: Index, *parameters: Node) -> list[Node]:
    return [call.fitted(floats(x), [size]) for x in parameters]


def _over(call: Call, x: Node, parameter: Node | None) -> Node | None:
    return parameter and call.stretching(floats(parameter), x.shape)


@rule("BatchNormalization")
def _batch_norm(
    call: Call,
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Node, ...]:
    """Networks that standardise their weights use the training mode for that."""
    own = views.reshape(x, (*x.shape, 1)) if floats(x).rank == 1 else x
    scale, bias, *given = _vectors(call, own.shape[1], scale, bias, mean, variance)
    if not training_mode:
        statistics = reductions.Moments(*(views.along(each, 1, own.rank) for each in given))
        result = norms.by_running_statistics(own, statistics, scale, bias, epsilon)
        return (views.reshape(in_type(result, x.type), x.shape),)

    def moved(old: Expr, new: Expr) -> Expr:
        return old * momentum + convert(new, old.type) * (1 - momentum)

    statistics = reductions.moments(own, [0, *range(2, own.rank)])
    result = norms.by_channel(own, statistics, scale, bias, epsilon).result
    pairs = zip(given, statistics, strict=True)
    running = (maps.mapped(moved, a, views.reshape(b, a.shape), type=a.type) for a, b in pairs)
    return views.reshape(in_type(result, x.type), x.shape), *running


@rule("InstanceNormalization")
def _instance_norm(call: Call, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    groups = call.sizes.pinned(x.shape[1])
    return _group_norm(call, x, scale, bias, num_groups=groups, epsilon=epsilon)


@rule("GroupNormalization")
def _group_norm(
    call: Call,
    x: Node,
    scale: Node,
    bias: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    channels = (x := call.fixed(floats(x), [1])).shape[1]
    require(num_groups > 0 and channels % num_groups == 0, "its groups do not divide the channels")
    if is_empty(x):
        return x
    if scale.shape == (num_groups,):  # before opset 21, each group has one
        group = position(0) // (channels // num_groups)
        given = _vectors(call, num_groups, scale, bias)
        scale, bias = (views.indexed(each, [channels], [group]) for each in given)
    scale, bias = _vectors(call, channels, scale, bias)
    return in_type(norms.group_norm(x, num_groups, scale, bias, epsilon).result, x.type)


def _last_axes(x: Node, axis: int) -> Sequence[int]:
    return range(axis_of(axis, floats(x).rank), x.rank)


@rule("LayerNormalization")
def layer_norm(
    call: Call,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Node, ...]:
    parameters = _over(call, x, scale), _over(call, x, bias)
    result, *statistics = norms.layer_norm(x, _last_axes(x, axis), *parameters, epsilon)
    return in_type(result, x.type), *(in_type(each, TYPES[stash_type]) for each in statistics)


@rule("RMSNormalization SimplifiedLayerNormalization")
def rms_norm(
    call: Call, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Node, Node]:
    result, inverse = norms.rms_norm(x, _last_axes(x, axis), _over(call, x, scale), epsilon)
    type_ = x.type if x.type is call.options.narrow else scale.type
    return in_type(result, type_), in_type(inverse, TYPES[stash_type])


@rule("LpNormalization", only={"p": (1, 2)})
def _unit_length(call: Call, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    def term(value: Expr, length: Expr) -> Expr:
        return values.select(values.equal(length, 0), 0, value / length)

    return maps.mapped(term, x, reductions.norm(floats(x), [axis_of(axis, x.rank)], p), type=x.type)


@rule("LRN")
def _local_response(
    call: Call, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Node:
    require(0 < size <= 2**16, f"its size is {size}")
    indices = [*positions(floats(x).rank)]
    indices[1] += position(x.rank) - (size - 1) // 2
    squares = maps.mapped(lambda a: a * a, views.padded(x, (*x.shape, size), indices))
    exponent = values.constant(-beta, computed(x.type))

    def term(value: Expr, total: Expr) -> Expr:
        return value * functions.power(bias + alpha / size * total, exponent)

    return maps.mapped(term, x, reductions.over_last(squares, 1, Combine.SUM), type=x.type)
