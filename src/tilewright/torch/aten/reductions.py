"""ATen's reductions, norms and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.graph.nodes import Node, position
from tilewright.graph.ops import attention, maps, norms, pooling, reductions, views
from tilewright.graph.ops.reductions import Moments
from tilewright.ir import values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import BOOL, F64, Kind
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.geometry import Slide
from tilewright.tiles.combine import Combine
from tilewright.torch.aten.rules import Call, axis_of, fixed, rule
from tilewright.torch.aten.sizes import Unsupported
from tilewright.torch.recomputing import NORMALISED


def _axes(x: Node, dim: int | Sequence[int] | None) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim
    return sorted(each % x.rank for each in dims) if dims and x.rank else [*range(x.rank)]


def _floats(x: Node) -> Node:
    if x.type.kind is not Kind.FLOAT:
        raise Unsupported("it takes only floats")
    return x


def _as_result(call: Call, x: Node) -> Node:
    if x.type is not call.type:
        x = maps.retyped(x, call.type) if x.type.kind is Kind.FLOAT else maps.cast(x, call.type)
    return views.reshape(x, call.shape)


def _terms(call: Call, x: Node) -> Node:
    """In the result's type, as PyTorch converts them before it sums."""
    if call.type is BOOL:
        raise Unsupported("it sums in bools")
    is_widened = x.type.kind is call.type.kind is Kind.FLOAT and x.type.bits < call.type.bits
    return maps.retyped(x, call.type) if is_widened else maps.cast(x, call.type)


@rule("sum.default,dim_IntList")
def _sum(call: Call, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return _as_result(call, reductions.reduce(_terms(call, x), _axes(x, dim)))


@rule("mean.default,dim")
def _mean(call: Call, x: Node, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return _as_result(call, reductions.mean(_floats(_terms(call, x)), _axes(x, dim)))


def _extreme(combine: Combine, call: Call, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    return _as_result(call, reductions.reduce(x, _axes(x, dim), combine))


def _any_or_all(
    combine: Combine, call: Call, x: Node, dim: Any = None, keepdim: bool = False
) -> Node:
    axes = [] if dim is not None and not isinstance(dim, int) and not dim else _axes(x, dim)
    return _as_result(call, reductions.reduce(maps.cast(x, BOOL), axes, combine))


def _with_place(
    combine: Combine, call: Call, x: Node, dim: int | None = None, keepdim: bool = False
) -> list[Node]:
    if x.type is BOOL:
        raise Unsupported("it orders bools")
    if dim is None or not x.rank:
        x, dim = views.reshape(x, [x.elements]), 0
    found = reductions.first_extreme(x, [dim % x.rank], combine, position(dim % x.rank))
    return [views.reshape(each, call.shape) for each in found]


def _place(*args: Any, **keywords: Any) -> Node:
    return _with_place(*args, **keywords)[1]


for _name, _truth, _combine in (("max", "any", Combine.MAX), ("min", "all", Combine.MIN)):
    rule(f"a{_name} {_name}")(partial(_extreme, _combine))
    rule(f"{_name}.dim")(partial(_with_place, _combine))
    rule(f"arg{_name}")(partial(_place, _combine))
    rule(f"{_truth}.default,dim,dims")(partial(_any_or_all, _combine))


@rule("var_mean.correction")
def _variance_and_mean(
    call: Call, x: Node, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> list[Node]:
    axes, lost = _axes(x, dim), 1 if correction is None else correction
    (centre, variance), terms = reductions.moments(_floats(x), axes), reductions.terms_of(x, axes)

    def corrected(value: Expr) -> Expr:
        count = maps.number(terms, value.type)
        return value * count / values.maximum(count - lost, 0)

    variance = maps.mapped(corrected, variance) if lost else variance
    return [_as_result(call, variance), _as_result(call, centre)]


@rule("var.correction")
def _variance(*args: Any, **keywords: Any) -> Node:
    return _variance_and_mean(*args, **keywords)[0]


@rule("linalg_vector_norm")
def _norm(
    call: Call, x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    if ord not in (1, 2):
        raise Unsupported("its order is neither 1 nor 2")
    return _as_result(call, reductions.norm(_terms(call, x), _axes(x, dim), ord))


@rule("cumsum")
def _running_sum(call: Call, x: Node, dim: int, dtype: Any = None) -> Node:
    axis = axis_of(x, dim)
    if reductions.is_long_running_sum(x, axis):
        raise Unsupported("it is a long running sum")
    return _as_result(call, reductions.running_sum(_terms(call, x), axis))


def _softmax_of(call: Call, x: Node, axis: int, hides_rows: bool) -> Node:
    if call.feeds_a_matmul and axis == x.rank - 1:
        return attention.weights_of(x, hides_rows)
    return reductions.softmax(x, axis, hides_rows)


@rule("_softmax")
def _softmax(call: Call, x: Node, dim: int, half_to_float: bool = False) -> Node:
    return _as_result(call, _softmax_of(call, _floats(x), axis_of(x, dim), False))


@rule("_safe_softmax")
def _safe_softmax(call: Call, x: Node, dim: int, dtype: Any = None) -> Node:
    return _as_result(call, _softmax_of(call, _floats(_terms(call, x)), axis_of(x, dim), True))


@rule("_log_softmax")
def _log_softmax(call: Call, x: Node, dim: int, half_to_float: bool = False) -> Node:
    return _as_result(call, reductions.log_softmax(_floats(x), axis_of(x, dim)))


def _last_axes(x: Node, shape: Sequence[Index]) -> range:
    return range(x.rank - len(shape), x.rank)


@rule("native_layer_norm")
def _layer_norm(call: Call, x: Node, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    return norms.layer_norm(_floats(x), _last_axes(x, shape), weight, bias, eps)


@rule("_fused_rms_norm")
def _rms_norm(call: Call, x: Node, shape: Any, weight: Any, eps: float | None) -> Any:
    usual = torch.finfo(torch.float64 if x.type is F64 else torch.float32).eps
    return norms.rms_norm(_floats(x), _last_axes(x, shape), weight, usual if eps is None else eps)


@rule("native_group_norm")
def _group_norm(call: Call, x: Node, weight: Any, bias: Any, *rest: Any) -> Any:
    return norms.group_norm(_floats(x), fixed(rest[3])[0], weight, bias, rest[4])


@rule("native_group_norm_backward")
def _group_norm_gradients(call: Call, grad: Node, x: Node, *rest: Any) -> Any:
    return norms.group_norm_gradients(grad, _floats(x), *rest[:3])


@rule("", NORMALISED)
def _normalised(call: Call, x: Node, *rest: Any) -> Node:
    return norms.by_saved_statistics(x, *rest)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(call: Call, x: Node, weight: Any, bias: Any, *rest: Any) -> Any:
    statistics = Moments(*(views.along(each, 1, x.rank) for each in rest[:2]))
    return norms.by_running_statistics(_floats(x), statistics, weight, bias, rest[3]), None, None


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_of_batch(call: Call, x: Node, weight: Any, bias: Any, *rest: Any) -> Any:
    statistics = reductions.moments(_floats(x), [0, *range(2, x.rank)])
    result, *saved = norms.by_channel(x, statistics, weight, bias, rest[2])
    return result, *(views.reshape(each, [x.shape[1]]) for each in saved)


@rule("_native_batch_norm_legit_functional")
def _batch_norm_in_training(call: Call, x: Node, weight: Any, bias: Any, *rest: Any) -> Any:
    old_mean, old_variance, is_training, momentum, eps = rest
    if not is_training:
        raise Unsupported("it is in neither training nor inference")
    axes = [0, *range(2, x.rank)]
    statistics, terms = reductions.moments(_floats(x), axes), reductions.terms_of(x, axes)
    result, *saved = norms.by_channel(x, statistics, weight, bias, eps)

    def moved(old: Node, new: Node, lost: int) -> Node:
        def term(before: Expr, value: Expr) -> Expr:
            count = maps.number(terms, value.type)
            unbiased = value * count / (count - lost) if lost else value
            return values.fma(convert(before, value.type), 1 - momentum, unbiased * momentum)

        return maps.mapped(term, old, views.reshape(new, old.shape))

    running = moved(old_mean, statistics.mean, 0), moved(old_variance, statistics.variance, 1)
    return result, *(views.reshape(each, [x.shape[1]]) for each in saved), *running


@rule("native_batch_norm_backward")
def _batch_norm_gradients(call: Call, grad: Node, x: Node, weight: Any, *rest: Any) -> Any:
    centre, variance, saved_mean, saved_inverse, is_training, eps, _ = rest
    if is_training:
        return norms.batch_norm_gradients(grad, _floats(x), saved_mean, saved_inverse, weight)
    return norms.running_norm_gradients(grad, _floats(x), Moments(centre, variance), weight, eps)


def _slides(rank: int, *options: Any) -> tuple[tuple[int, ...], list[Slide]]:
    """From a pool's taps, stride, padding and dilation."""

    def each(option: Any) -> tuple[int, ...]:
        given = fixed(*([option] if isinstance(option, int) else option))
        return given * rank if len(given) == 1 else given

    taps, stride, padding, dilation = map(each, options)
    return taps, [Slide(*x) for x in zip(stride or taps, dilation, padding, strict=True)]


def _max_pool(
    rank: int, call: Call, x: Node, taps: Any, stride: Any = (), padding: Any = 0, *rest: Any
) -> Any:
    windows = _slides(rank, taps, stride, padding, rest[0] if rest else 1)
    return pooling.max_pool(_floats(x), call.shape, *windows)


def _average_pool(
    rank: int, call: Call, x: Node, taps: Any, stride: Any = (), padding: Any = 0, *rest: Any
) -> Node:
    counts_padding, divisor = rest[1] if rest[1:] else True, rest[2] if rest[2:] else None
    windows = _slides(rank, taps, stride, padding, 1)
    return pooling.average_pool(_floats(x), call.shape, *windows, counts_padding, divisor)


def _max_pool_gradient(rank: int, call: Call, grad: Node, x: Node, *rest: Any) -> Node:
    return pooling.max_pool_gradient(_floats(grad), rest[5], x.shape, *_slides(rank, *rest[:4]))


def _average_pool_gradient(rank: int, call: Call, grad: Node, x: Node, *rest: Any) -> Node:
    windows = _slides(rank, *rest[:3], 1)
    return pooling.average_pool_gradient(_floats(grad), x.shape, *windows, *rest[4:])


def _adaptive_pool_gradient(rank: int, call: Call, grad: Node, x: Node) -> Node:
    return pooling.adaptive_average_pool_gradient(_floats(grad), x.shape, rank)


def _adaptive_pool(rank: int, call: Call, x: Node, size: Any) -> Node:
    return pooling.adaptive_average_pool(_floats(x), call.shape, rank)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_gradient, _rank))
    rule(f"avg_pool{_rank}d_backward")(partial(_average_pool_gradient, _rank))
    rule(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_pool_gradient, _rank))
