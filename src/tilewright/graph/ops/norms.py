"""Normalising layers. Their results are in the type in which the input is computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.graph.nodes import Node, computed
from tilewright.graph.ops import views
from tilewright.graph.ops.maps import mapped, number, retyped, together
from tilewright.graph.ops.reductions import (
    Chunks,
    Moments,
    chunks_of,
    mean,
    moments,
    pooled,
    reduce,
    terms_of,
)
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Function

_FEW_POSITIONS = 16  # for so few, a group's chunks would be mostly padding
_MOST_POOLED = 2048  # chunks, in one row of a kernel


class Normalised(NamedTuple):
    result: Node
    mean: Node
    inverse_deviation: Node


def inverse_deviation(variance: Node, epsilon: float) -> Node:
    return mapped(lambda v: 1 / values.unary(Function.SQRT, v + epsilon), variance)


def _times(x: Node, factor: Node | None) -> Node:
    return mapped(lambda a, b: a * b, x, retyped(factor, computed(x.type))) if factor else x


def _scaled(x: Node, scale: Node, shift: Node | None) -> Node:
    if shift is None:
        return _times(x, scale)
    wide = computed(x.type)
    return mapped(values.fma, x, retyped(scale, wide), retyped(shift, wide))


def _centred(x: Node, centre: Node) -> Node:
    return mapped(lambda a, b: a - b, x, retyped(centre, computed(x.type)))


def layer_norm(
    x: Node, axes: Sequence[int], weight: Node | None, bias: Node | None, epsilon: float
) -> Normalised:
    centre, variance = moments(x, axes)
    inverse, centred = inverse_deviation(variance, epsilon), _centred(x, centre)
    if weight:
        return Normalised(_scaled(_times(centred, inverse), weight, bias), centre, inverse)
    return Normalised(_scaled(centred, inverse, bias), centre, inverse)


def rms_norm(
    x: Node, axes: Sequence[int], weight: Node | None, epsilon: float
) -> tuple[Node, Node]:
    inverse = inverse_deviation(mean(mapped(lambda a: a * a, x), axes), epsilon)
    return _times(_times(x, inverse), weight), inverse


def _factors(
    x: Node, variance: Node, weight: Node | None, bias: Node | None, epsilon: float
) -> tuple[Node, Node, Node | None]:
    """The inverse deviation, and each channel's scale and shift."""
    inverse = inverse_deviation(retyped(variance, computed(x.type)), epsilon)
    weight, bias = (each and views.along(each, 1, x.rank) for each in (weight, bias))
    return inverse, _times(inverse, weight), bias


def by_channel(
    x: Node, statistics: Moments, weight: Node | None, bias: Node | None, epsilon: float
) -> Normalised:
    """The weight and the bias are vectors along axis 1, and the statistics broadcast."""
    inverse, scale, shift = _factors(x, statistics.variance, weight, bias, epsilon)
    centre, scale = together(retyped(statistics.mean, scale.type), scale)
    return Normalised(_scaled(_centred(x, centre), scale, shift), statistics.mean, inverse)


def by_running_statistics(
    x: Node, statistics: Moments, weight: Node | None, bias: Node | None, epsilon: float
) -> Node:
    """A batch norm in inference: one multiply and one add, as PyTorch's own is on a CPU."""
    _, scale, bias = _factors(x, statistics.variance, weight, bias, epsilon)
    negated = mapped(lambda centre: -centre, statistics.mean)
    return _scaled(x, *together(scale, _scaled(retyped(negated, scale.type), scale, bias)))


def batch_norm_gradients(
    grad: Node, x: Node, centre: Node, inverse: Node, weight: Node | None
) -> tuple[Node, Node, Node]:
    """Those of the input, the weight and the bias, from the batch's own statistics."""
    axes, wide = [0, *range(2, x.rank)], computed(x.type)
    centre, inverse = (retyped(views.along(each, 1, x.rank), wide) for each in (centre, inverse))
    centred, count = _centred(x, centre), number(terms_of(x, axes), wide)
    of_bias, moment = reduce(grad, axes), reduce(_times(centred, grad), axes)
    of_weight, scale = (
        _times(moment, inverse),
        _times(inverse, weight and views.along(weight, 1, x.rank)),
    )
    slope = mapped(lambda w, i: w * i / count, of_weight, inverse)
    factors = together(mapped(lambda b: b / count, of_bias), slope, scale)
    of_x = mapped(lambda g, c, shift, s, by: (g - c * s - shift) * by, grad, centred, *factors)
    return of_x, *_vectors(of_weight, of_bias)


def running_norm_gradients(
    grad: Node, x: Node, statistics: Moments, weight: Node | None, epsilon: float
) -> tuple[Node, Node, Node]:
    """Likewise, where the statistics are given vectors."""
    axes = [0, *range(2, x.rank)]
    centre, variance = (views.along(each, 1, x.rank) for each in statistics)
    inverse, scale, _ = _factors(x, variance, weight, None, epsilon)
    of_weight = _times(reduce(_times(_centred(x, centre), grad), axes), inverse)
    return _times(grad, scale), *_vectors(of_weight, reduce(grad, axes))


def _vectors(a: Node, b: Node) -> tuple[Node, Node]:
    return views.reshape(a, [a.elements]), views.reshape(b, [b.elements])


def group_norm(
    x: Node, groups: int, weight: Node | None, bias: Node | None, epsilon: float
) -> Normalised:
    """The statistics are `(batch, groups)`."""
    batch, channels, *spatial = x.shape
    grouped = (batch, groups, channels // groups)
    if x.typical_elements > _FEW_POSITIONS * typical(batch * channels):
        parts = chunks_of(x, range(2, x.rank))
        if typical(grouped[2] * parts.terms.shape[-1]) > _MOST_POOLED:  # more rows then share them
            terms = arith.product(spatial)
            centre, variance = pooled(parts, 1, terms)
            count = mapped(lambda: number(terms, centre.type), shape=centre.shape)
            own = count, *together(centre, _times(variance, count))
            parts = Chunks(*(views.reshape(each, (batch, channels, 1)) for each in own))
        by_group = Chunks(*(views.reshape(each, (*grouped, each.shape[-1])) for each in parts))
        found = pooled(by_group, 2, grouped[2] * arith.product(spatial))
    else:
        found = moments(views.reshape(x, (*grouped, *spatial)), range(2, x.rank + 1))
    centre, variance = (
        views.broadcast(views.reshape(each, (batch, groups, 1)), grouped) for each in found
    )
    scale = _times(
        inverse_deviation(variance, epsilon), weight and views.reshape(weight, grouped[1:])
    )
    each_channel = (batch, channels, *[1] * len(spatial))
    centre, scale = (views.reshape(each, each_channel) for each in together(centre, scale))
    result = _scaled(_centred(x, centre), scale, bias and views.along(bias, 1, x.rank))
    statistics = found.mean, inverse_deviation(found.variance, epsilon)
    return Normalised(result, *(views.reshape(each, (batch, groups)) for each in statistics))


def _each_channel(statistic: Node, x: Node) -> Node:
    """One for each channel, or for each image and group, shaped to broadcast against `x`."""
    *batch, groups = statistic.shape
    wide = retyped(views.reshape(statistic, (*batch, groups, 1)), computed(x.type))
    repeated = views.broadcast(wide, (*batch, groups, arith.plain(x.shape[1] // groups)))
    return views.reshape(repeated, (*batch, x.shape[1], *[1] * (x.rank - 2)))


def by_saved_statistics(
    x: Node, centre: Node, inverse: Node, weight: Node | None, bias: Node | None
) -> Node:
    """A batch norm's or a group norm's result, again."""
    weight, bias = (each and views.along(each, 1, x.rank) for each in (weight, bias))
    centre, scale = together(_each_channel(centre, x), _times(_each_channel(inverse, x), weight))
    return _scaled(_centred(x, centre), scale, bias)


def group_norm_gradients(
    grad: Node, x: Node, centre: Node, inverse: Node, weight: Node | None
) -> tuple[Node, Node, Node]:
    """Those of the input, the weight and the bias. The statistics are `(batch, groups)`."""
    (batch, groups), spatial = centre.shape, range(2, x.rank)
    centre, inverse = together(_each_channel(centre, x), _each_channel(inverse, x))
    centred, weight = _centred(x, centre), weight and views.along(weight, 1, x.rank)
    totals, moment = reduce(grad, spatial), _times(reduce(_times(centred, grad), spatial), inverse)
    members = arith.plain(x.shape[1] // groups)
    count = number(members * terms_of(x, spatial), computed(x.type))

    def group_mean(each: Node) -> Node:
        total = reduce(views.reshape(_times(each, weight), (batch, groups, members)), [2])
        return _each_channel(views.reshape(total, (batch, groups)), x)

    shift = mapped(lambda total, i: total * i / count, group_mean(totals), inverse)
    slope = mapped(lambda total, i: total * i * i / count, group_mean(moment), inverse)
    factors = together(shift, slope, _times(inverse, weight))
    of_x = mapped(lambda g, c, shift, s, by: g * by - c * s - shift, grad, centred, *factors)
    return of_x, *_vectors(reduce(moment, [0]), reduce(totals, [0]))
