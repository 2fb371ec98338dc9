"""Stand-ins for the functions behind PyTorch's attention layers, which hide their attention."""

from __future__ import annotations

import types
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright.torch import support
from tilewright.torch.attention.function import PYTORCHS, routed

MULTI_HEAD = functional.multi_head_attention_forward
ENCODER_LAYER = torch._transformer_encoder_layer_fwd
KEY_PADDING = 1  # the kind of mask that has shape (batch, keys)

# The orders in which the layers go on to read attention's result.
_LENGTH_FIRST, _BATCH_FIRST = (2, 0, 1, 3), (0, 2, 1, 3)


def multi_head(*args: Any, **kwargs: Any) -> Any:
    """Runs the code of `multi_head_attention_forward`, in which one name has another meaning."""
    given = (*args, *kwargs.values())
    if any(isinstance(x, Tensor) and type(x) not in support.ACCEPTED for x in given):
        return MULTI_HEAD(*args, **kwargs)
    names = MULTI_HEAD.__globals__ | {"has_torch_function": lambda tensors: False}
    if names["scaled_dot_product_attention"] is PYTORCHS:
        names["scaled_dot_product_attention"] = partial(routed, order=_LENGTH_FIRST)
    function = types.FunctionType(MULTI_HEAD.__code__, names, None, MULTI_HEAD.__defaults__)
    return function(*args, **kwargs)


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The one operator that `nn.TransformerEncoderLayer` calls in inference, in its parts."""
    project, merge, (is_gelu, is_norm_first, epsilon) = rest[0:2], rest[2:4], rest[4:7]
    norms, widen, narrow, (mask, kind) = (
        (rest[7:9], rest[9:11]),
        rest[11:13],
        rest[13:15],
        rest[15:],
    )
    if mask is not None:  # that operator hides a key wherever a mask of any type is not zero
        mask = (mask[:, None, None] if kind == KEY_PADDING else mask) == 0

    def attend(x: Tensor) -> Tensor:
        q, k, v = (
            functional.linear(x, *project).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        )
        result = routed(q, k, v, mask, order=_BATCH_FIRST)
        return functional.linear(result.transpose(1, 2).flatten(2), *merge)

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else torch.relu
        return functional.linear(activation(functional.linear(x, *widen)), *narrow)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        norm = partial(
            torch.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=epsilon
        )
        x = x + block(norm(x)) if is_norm_first else norm(x + block(x))
    return x.contiguous()
