"""`scaled_dot_product_attention`, and which of a model's calls of PyTorch's become calls of it."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from tilewright.errors import ArgumentError, ArgumentTypeError, KernelError
from tilewright.problems.scores import MAX_HEAD_SIZE
from tilewright.runtime.arrays import Shape
from tilewright.runtime.tables import remember
from tilewright.torch import kernels, reporting, support
from tilewright.torch.attention import operators
from tilewright.torch.attention.launching import Options

PYTORCHS = torch._C._nn.scaled_dot_product_attention  # `nn.functional`'s may have been patched

# The calls that both routes leave, by device type, dtype and whether they are part of training.
SLOWER_THAN_PYTORCH: set[tuple[str, torch.dtype, bool]] = set()

_MAX_SIGNATURES = 4096


def route_refusal(query: Tensor, is_training: bool) -> str | None:
    """Why `optimize` and the compile route leave a call that our kernels could take."""
    if SLOWER_THAN_PYTORCH and (query.device.type, query.dtype, is_training) in SLOWER_THAN_PYTORCH:
        return "PyTorch's attention is faster for this device, type and pass"
    return None


class _Plan(NamedTuple):
    """How PyTorch's arguments become the kernel's."""

    options: Options
    leading: (
        tuple[Shape, Shape] | None
    )  # to expand q, and k and v, to; None if they fit as they are
    lacks_heads: bool


_plans: dict[Hashable, _Plan | str] = {}  # or the reason why there is none


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As in `torch.nn.functional`. The result's axes lie in memory as those of `query` do."""
    return _call((query, key, value, attn_mask), (dropout_p, is_causal, scale, enable_gqa), None)


def routed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    order: Shape = (),
) -> Tensor:
    """What a route runs where the model calls PyTorch's function.

    `order` lists the result's axes from outermost to innermost. By default they lie as in PyTorch's
    result, which the model may count on to `view` it.
    """
    return _call((query, key, value, attn_mask), (dropout_p, is_causal, scale, enable_gqa), order)


def _call(tensors: Sequence[Any], settings: tuple[Any, ...], order: Shape | None) -> Tensor:
    """`order` is None for a call that no route made."""
    result = _attempt(tensors, settings, order)
    if not isinstance(result, str):
        return result
    return reporting.leave(result, _by_pytorch, (*tensors, *settings))


def _by_pytorch(*args: Any) -> Tensor:
    return PYTORCHS(*args[:-2], scale=args[-2], enable_gqa=args[-1])


def _attempt(
    tensors: Sequence[Any], settings: tuple[Any, ...], order: Shape | None
) -> Tensor | str:
    """The result, or why there is none."""
    if torch.compiler.is_dynamo_compiling():
        if tensors[0].device.type not in ("cpu", "cuda") or tensors[0].dtype not in support.FLOATS:
            return "the type or the device is not supported"
    elif reason := support.transform_refusal():
        return reason
    bias = None
    if tensors[3] is not None and type(tensors[3]) not in support.ACCEPTED:
        if not (bias := _causal_bias(tensors[3])):
            return "the mask is not a plain tensor"
        tensors = (*tensors[:3], None)
    given = tensors if tensors[3] is not None else tensors[:3]
    if any(type(x) not in support.ACCEPTED for x in given):
        return "an argument is not a plain tensor"
    if torch._C._is_any_autocast_enabled():
        device_type = tensors[0].device.type
        if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
            tensors = support.autocast(tensors, device_type)
            given = tensors[: len(given)]
    # Dropout counts as training, so that a checkpoint's two runs drop the same weights.
    is_training = order is not None and bool(settings[0] or support.needs_gradient(*given))
    if order is not None and (reason := route_refusal(tensors[0], is_training)):
        return reason
    if support.is_traced(*given):
        return _follow(_plan(tensors, settings, bias, order), tensors)
    try:
        layouts = [(x.shape, x.stride(), x.dtype, x.device, x.layout) for x in given]
        key: Any = (settings, *map(type, settings), bias, order, is_training, *layouts)
        plan = _plans.get(key)
    except (TypeError, RuntimeError):  # a wrong setting, or a tensor with no strides
        key = plan = None
    if plan is None:
        plan = _plan(tensors, settings, bias, order)
        if key is not None:
            remember(_plans, key, plan, _MAX_SIGNATURES)
    try:
        return _follow(plan, tensors)
    except (ArgumentError, ArgumentTypeError) as error:
        return str(error)
    except KernelError as error:
        return remember(_plans, key, f"no kernel could be built: {error}", _MAX_SIGNATURES)


class _CausalBias(NamedTuple):
    alignment: Literal["start", "end"]
    lengths: tuple[int, int]


def _causal_bias(mask: Any) -> _CausalBias | None:
    module = sys.modules.get("torch.nn.attention.bias")  # importing it would import Dynamo
    if module is None or type(mask) is not module.CausalBias:
        return None
    is_at_end = mask.variant == module.CausalVariant.LOWER_RIGHT
    return _CausalBias("end" if is_at_end else "start", (mask.seq_len_q, mask.seq_len_kv))


def _plan(
    tensors: Sequence[Any], settings: tuple[Any, ...], bias: _CausalBias | None, order: Shape | None
) -> _Plan | str:
    """PyTorch gets whatever is refused here, and so raises its own error for a wrong argument."""
    (q, k, v, mask), (dropout_p, is_causal, scale, enable_gqa) = tensors, settings
    if not torch.compiler.is_dynamo_compiling() and (reason := support.refusal([q, k, v])):
        return reason
    numbers = (int, float, torch.SymInt, torch.SymFloat)
    if not (
        isinstance(dropout_p, numbers)
        and 0 <= dropout_p <= 1
        and (scale is None or isinstance(scale, numbers))
        and all(isinstance(flag, (bool, torch.SymBool)) for flag in (is_causal, enable_gqa))
    ):
        return "an option has the wrong type or range"
    least_rank = 3 if enable_gqa else 2
    if (
        min(q.ndim, k.ndim, v.ndim) < least_rank
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        return "the shapes do not suit attention"
    if q.shape[-1] > MAX_HEAD_SIZE or v.shape[-1] > MAX_HEAD_SIZE:
        return f"its head size is over {MAX_HEAD_SIZE}"
    if (leading := _leading_axes(q, k, v, bool(enable_gqa))) is None:
        return "the batches or the heads do not match"
    lengths = q.shape[-2], k.shape[-2]
    if is_causal and (bias or mask is not None):
        return "it has both a mask and is_causal"
    if (bias and bias.lengths != lengths) or (
        mask is not None and not _suits(mask, q, (*leading[0], *lengths))
    ):
        return "the mask's type, device or shape does not suit the scores"
    # A lone leading axis is taken for the batch, whose size may vary with no new kernel.
    lacks_heads = len(leading[0]) < 2 and leading[0] == leading[1]
    if order == ():
        order = _pytorchs_order(tensors, settings, len(leading[0]) + 2)
    if order and lacks_heads:
        heads = len(leading[0])
        order = heads, *[axis + (axis >= heads) for axis in order]
    causal = bias.alignment if bias else "start" if is_causal else None
    options = Options(float(dropout_p), causal, None if scale is None else float(scale), order)
    fits = q.shape[:-2] == leading[0] and k.shape[:-2] == leading[1] == v.shape[:-2]
    return _Plan(options, None if fits else leading, lacks_heads)


def _broadcast(shapes: Sequence[Shape]) -> Shape | None:
    rank = max([len(shape) for shape in shapes])
    whole = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if whole[axis] == 1:
                whole[axis] = size
            elif size != 1 and size != whole[axis]:
                return None
    return tuple(whole)


def _leading_axes(q: Tensor, k: Tensor, v: Tensor, is_grouped: bool) -> tuple[Shape, Shape] | None:
    """The batch and heads of the result, and of the keys and values."""
    shared = _broadcast([k.shape[:-2], v.shape[:-2]])
    if shared is None or (is_grouped and q.shape[-3] % shared[-1] != 0):
        return None
    whole = _broadcast([q.shape[:-2], (*shared[:-1], 1) if is_grouped else shared])
    if whole is None:
        return None
    return whole, (*whole[:-1], shared[-1] if shared else 1) if whole else ()


def _suits(mask: Tensor, q: Tensor, scores: Shape) -> bool:
    return (
        mask.dtype in (torch.bool, torch.float32, q.dtype)
        and mask.device == q.device
        and mask.layout is torch.strided
        and not mask.is_nested
        and mask.ndim >= 2
        and _broadcast([scores, mask.shape]) == scores
    )


def _pytorchs_order(tensors: Sequence[Any], settings: tuple[Any, ...], rank: int) -> Shape | None:
    """Of the result of the kernel that PyTorch would choose. None stands for the query's."""
    dropout_p, is_causal, scale, enable_gqa = settings
    if type(tensors[0]) not in support.PLAIN:
        return None
    try:
        choice = torch._fused_sdp_choice(
            *tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    except RuntimeError:  # `sdpa_kernel` allows none that can take the call
        return None
    if choice == SDPBackend.MATH.value:
        return kernels.plain_order(rank)
    return (0, 2, 1, 3) if choice == SDPBackend.EFFICIENT_ATTENTION.value else None


def _follow(plan: _Plan | str, tensors: Sequence[Any]) -> Tensor | str:
    if isinstance(plan, str):
        return plan
    (q, k, v, mask), seed = tensors, None
    if plan.leading:
        q = q.expand(*plan.leading[0], -1, -1)
        k, v = k.expand(*plan.leading[1], -1, -1), v.expand(*plan.leading[1], -1, -1)
    if plan.lacks_heads:
        q, k, v = q.unsqueeze(-3), k.unsqueeze(-3), v.unsqueeze(-3)
        mask = None if mask is None else mask.unsqueeze(-3)
    if plan.options.dropout_p:
        seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=q.device)
    result = operators.attend((q, k, v, mask, seed), plan.options)
    return result.squeeze(-3) if plan.lacks_heads else result
