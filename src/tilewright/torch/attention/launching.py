"""Calling `tw.attention` and `tw.attention_backward` on tensors, under PyTorch's settings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tilewright.api.attention import attention, attention_backward
from tilewright.runtime.arrays import Shape
from tilewright.torch import kernels
from tilewright.torch.kernels import hint


class Options(NamedTuple):
    """All of a call but its tensors.

    Those are `q, k, v, mask, seed`, and for the backward pass also `grad, result, lse`.
    """

    dropout_p: float
    causal: Literal["start", "end"] | None
    scale: float | None
    order: Shape | None = None  # the result's axes from outermost to innermost; by default q's
    is_backward: bool = False
    has_extra: bool = (
        False  # the forward pass also returns lse, and the backward the mask's gradient
    )


def order_like(shape: Sequence[Any], strides: Sequence[Any]) -> Shape:
    """That of a new array which the kernels lay out as a tensor with these sizes and strides.

    An axis along which the address does not change keeps its place.
    """
    moving = [axis for axis, size in enumerate(shape) if hint(size) != 1 and hint(strides[axis])]
    ranked = iter(sorted(moving, key=lambda axis: -hint(strides[axis])))
    return tuple([next(ranked) if axis in moving else axis for axis in range(len(shape))])


@lru_cache(4096)
def _other_strides(shape: Shape, strides: Shape, width: int, order: Shape) -> Shape | None:
    """The result's, unless they are the ones that `tw.attention` gives it for such a query."""
    whole = (*shape[:-1], width)
    usual, wanted = (
        kernels.strides_in(each, whole) for each in (order_like(shape, strides), order)
    )
    is_same = all(a == b or size == 1 for a, b, size in zip(usual, wanted, whole, strict=True))
    return None if is_same else tuple(wanted)


def _keywords(options: Options, tensors: Sequence[Any], precision: str | None) -> dict[str, Any]:
    keywords = {
        "mask": tensors[3],
        "causal": options.causal == "start" or options.causal or False,
        "scale": options.scale,
        "dropout": None if tensors[4] is None else (options.dropout_p, tensors[4]),
        "precision": precision,
    }
    if options.is_backward:
        keywords["wrt"] = ("mask",) if options.has_extra else ()
    else:
        keywords["return_lse"] = options.has_extra
    return keywords


def launch(tensors: Sequence[Any], options: Options) -> Sequence[Tensor]:
    """The result and perhaps lse, or the gradients of q, k, v and perhaps the mask."""
    q, k, v = tensors[:3]
    keywords = _keywords(options, tensors, kernels.precision_for(kernels.MATMUL, q))
    results: Any
    if options.is_backward:
        results = attention_backward(tensors[5], q, k, v, *tensors[6:], **keywords)
    else:
        if options.order:
            shape, width = q.shape, v.shape[-1]
            if strides := _other_strides(shape, q.stride(), width, options.order):
                keywords["out"] = q.new_empty_strided((*shape[:-1], width), strides)
        results = attention(q, k, v, **keywords)
    return results if type(results) is tuple else (results,)


def fake(tensors: Sequence[Any], options: Options) -> list[Tensor]:
    """Empty tensors like those that `launch` returns."""

    def like(x: Tensor, shape: Sequence[Any], order: Shape | None = None) -> Tensor:
        order = order or order_like(x.shape, x.stride())
        return x.new_empty_strided(shape, kernels.strides_in(order, shape))

    if options.is_backward:
        return [like(x, x.shape) for x in tensors[: 3 + options.has_extra]]
    q, _, v = tensors[:3]
    results = [like(q, (*q.shape[:-1], v.shape[-1]), options.order)]
    if options.has_extra:
        results.append(q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32)))
    return results
