"""Attention and its gradients, as steps."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir import values
from tilewright.ir.expr import Expr, Function, Index
from tilewright.ir.types import F16, F32, F64, Type
from tilewright.problems.access import Access
from tilewright.problems.operations import (
    Attention,
    AttentionBackward,
    Elementwise,
    Map,
    Problem,
    ScoreGradient,
    unchanged,
)
from tilewright.problems.result import Result
from tilewright.problems.scattering import add_scattered
from tilewright.problems.score_function import Indices
from tilewright.problems.scores import Scores
from tilewright.problems.steps import Steps, fill
from tilewright.problems.stored import Stored
from tilewright.tensor.tile import Tile, index_of

MASK = "mask"
_LARGEST_FLOAT32 = (2 - 2**-23) * 2**127


def _product_type(given: Type, result: Type) -> Type:
    """Weights are rounded to it, so it must be as precise as the result's bound asks."""
    if given.bits == 8:
        return F64 if result is F64 else F16
    if result is given or result.bits == 8:
        return given
    return F64 if F64 in (given, result) else F32


def _converted(
    steps: Steps, tensor: Stored, type_: Type, function: Elementwise = unchanged
) -> Stored:
    if tensor.type is type_:
        return tensor
    copy = steps.workspace(f"converted_{tensor.name}", tensor, type_)
    access = Access.elementwise(copy.name, copy)
    source = replace(access, role=tensor.name).view(tensor)
    steps.add(Map(access.loops, (source,), access.view(copy), function))
    return copy


def _within_float32(x: Expr) -> Expr:
    bounded = values.minimum(values.maximum(x, -_LARGEST_FLOAT32), _LARGEST_FLOAT32)
    return values.select(values.unary(Function.ABS, x) < math.inf, bounded, x)


def _in_type(steps: Steps, scores: Scores, type_: Type) -> Scores:
    """A float64 bias that is finite stays so, since a row of those is an average and not zero."""
    q, k, bias = _converted(steps, scores.q, type_), _converted(steps, scores.k, type_), scores.bias
    if bias and bias.type is F64 and type_ is not F64:
        own = (n if axis.varies else None for n, axis in enumerate(bias.axes))
        bias = _converted(steps, bias.arranged(own), F32, _within_float32)
    return replace(scores, q=q, k=k, bias=bias)


def _fill(steps: Steps, result: Result, value: float) -> None:
    if not (output := result.output).is_empty:
        number = values.constant(value, F64 if output.type is F64 else F32)
        steps.add(fill(result, number, Access.elementwise(output.name, output)))


def attention(
    scores: Scores, v: Stored, result: Result, lse: Stored | None, reduced_precision: bool
) -> Problem:
    steps = Steps()
    if 0 in scores.shape:
        _fill(steps, result, 0)
        if lse:
            _fill(steps, Result(lse), -math.inf)
        return steps.problem()
    type_ = _product_type(v.type, result.output.type)
    scores, v = _in_type(steps, scores, type_), _converted(steps, v, type_)
    with steps.unblocked(result) as plain:
        finishing = plain.inputs, plain.epilogue(F64 if type_ is F64 else F32)
        steps.add(Attention(scores, v, plain.output, lse, *finishing, reduced_precision))
    return steps.problem()


def score_indices(scores: Scores) -> Indices:
    """With a dimension for each axis of the scores."""
    assert scores.function
    sizes = Tile((f"s{axis}", size) for axis, size in enumerate(scores.shape))
    return Indices(scores.function, scores.shape, [*map(index_of, sizes)], sizes)


def attention_backward(
    scores: Scores,
    v: Stored,
    given: tuple[Stored, Stored, Stored],
    gradients: tuple[Stored, ...],
    wrt: tuple[str | int, ...],
    reduced_precision: bool,
) -> Problem:
    """`given` are the result's gradient, the result and `lse`. The `gradients` are those of q, k
    and v, and then of `wrt`: the mask, or a score operand by its number."""
    steps = Steps()
    if 0 in scores.shape:
        for gradient in gradients:
            _fill(steps, Result(gradient), 0)
        return steps.problem()
    grad, result, lse = given
    type_ = _product_type(v.type, gradients[0].type)
    scores = _in_type(steps, scores, type_)
    v, grad = _converted(steps, v, type_), _converted(steps, grad, type_)
    others = dict(zip(wrt, gradients[3:], strict=True))
    sums = [ScoreGradient(others.pop(MASK), None)] if MASK in others else []
    scattered: dict[str | int, list[tuple[Stored, list[Index]]]] = {key: [] for key in others}
    for lookup, slope in scores.function.trace.slopes if scores.function else ():
        indices = score_indices(scores)
        used = indices.view(lookup).sizes
        shape = [size if dim in used else 1 for dim, size in indices.sizes.items()]
        dense = steps.dense(f"grad_lookup{lookup}", shape, F64 if type_ is F64 else F32)
        sums.append(ScoreGradient(dense, slope))
        scattered[indices.function.operand_of(lookup)].append((dense, indices.of(lookup)))
    inputs, (grad_q, grad_k, grad_v) = (scores, v, grad, result, lse), gradients[:3]
    steps.add(AttentionBackward(*inputs, grad_q, grad_k, grad_v, tuple(sums), reduced_precision))
    for key, parts in scattered.items():
        if parts:
            add_scattered(steps, others[key], score_indices(scores).sizes, parts)
        else:
            _fill(steps, Result(others[key]), 0)
    return steps.problem()
