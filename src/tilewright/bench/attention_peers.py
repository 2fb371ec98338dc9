"""PyTorch's kernels of attention and FlexAttention, as contenders on the tensors of our own call.

A backward pass is timed alone, through autograd: each kernel's forward pass runs beforehand.
"""

import contextlib
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewright.bench.arrays import Array
from tilewright.bench.timing import Contender
from tilewright.problems.descriptor import Case
from tilewright.problems.tasks import Task

_FUSED_KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def plain_call(task: Task, *tensors: Array) -> Contender:
    """By the kernel that PyTorch chooses."""
    return _contender(task, partial(_attend, task.case), _one_mask, tensors)


def each_kernel(task: Task, *tensors: Array) -> dict[str, Contender]:
    """The fused CUDA kernels that take the problem, or the unfused one if none does."""
    found = {}
    for name, kernel in _FUSED_KERNELS.items():
        for repeats in (False, True) if _is_grouped(task.case) else (False,):
            forward = partial(_attend_by, kernel, repeats, task.case)
            if _runs(contender := _contender(task, forward, _one_mask, tensors)):
                found[name] = contender
                break
    unfused = partial(_attend_by, SDPBackend.MATH, False, task.case)
    return found or {"math": _contender(task, unfused, _one_mask, tensors)}


def flex(task: Task, *tensors: Array) -> dict[str, Contender]:
    """Compiled FlexAttention, if it takes the problem."""
    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    def forward(q: Array, k: Array, v: Array, bias: Array, blocks: Any) -> Array:
        def add_bias(score: Array, *place: Array) -> Array:
            return score + _element(bias, place)

        change = None if bias is None else add_bias
        return flex_attention(q, k, v, change, blocks, enable_gqa=is_grouped)

    is_grouped = _is_grouped(task.case)
    torch.compiler.reset()  # or it gives up on a function that meets so many shapes
    config.donated_buffer = False  # one forward pass serves many backward ones
    compiled = torch.compile(forward, dynamic=False, fullgraph=True)
    contender = _contender(task, compiled, _bias_and_blocks, tensors)
    return {"FlexAttention": contender} if _runs(contender) else {}


def _is_grouped(case: Case) -> bool:
    return case.x_shape[1] != case.w_shape[1]


def _runs(contender: Contender) -> bool:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError, ValueError):
        contender()
        return True
    return False


def _contender(
    task: Task,
    forward: Callable[..., Array],
    masks: Callable[[Case, Array, Array], tuple[Any, ...]],
    tensors: tuple[Array, ...],
) -> Contender:
    """`masks` gives the arguments of `forward` that follow q, k and v. It is not timed."""

    def arguments(q: Array, k: Array, v: Array, mask: Array = None) -> tuple[Any, ...]:
        return q, k, v, *masks(task.case, q, mask)

    def after_forward(grad: Array, q: Array, k: Array, v: Array, *mask: Array) -> tuple[Any, ...]:
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        return forward(*arguments(*inputs, *mask)), inputs, grad

    if task.direction == "fwd":
        return Contender(forward, tensors, arguments)
    without_our_forward = (*tensors[:4], *tensors[6:])
    backward = partial(torch.autograd.grad, retain_graph=True)
    return Contender(backward, without_our_forward, after_forward)


def _one_mask(case: Case, q: Array, mask: Array) -> tuple[Array]:
    """PyTorch takes a mask or `is_causal`, but not both."""
    if mask is None or not case.causal:
        return (mask,)
    seen = q.new_ones(case.scores_shape[2:], dtype=torch.bool).tril()
    return (mask & seen if case.mask_shape else torch.where(seen, mask, -math.inf),)


def _attend(case: Case, q: Array, k: Array, v: Array, mask: Array) -> Array:
    is_causal, is_grouped = case.causal and mask is None, q.shape[1] != k.shape[1]
    return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped)


def _attend_by(
    kernel: SDPBackend, repeats: bool, case: Case, q: Array, k: Array, v: Array, mask: Array
) -> Array:
    """With `repeats`, shared heads are copied, as models do for a kernel that cannot share them."""
    if repeats:
        shape = (-1, -1, q.shape[1] // k.shape[1], -1, -1)
        k, v = (x.unsqueeze(2).expand(shape).flatten(1, 2) for x in (k, v))
    with sdpa_kernel(kernel):
        return _attend(case, q, k, v, mask)


def _element(tensor: Array, place: tuple[Array, ...]) -> Array:
    return tensor[tuple(i if n > 1 else 0 for i, n in zip(place, tensor.shape, strict=True))]


def _bias_and_blocks(case: Case, q: Array, mask: Array) -> tuple[Array, Any]:
    """A boolean or causal mask becomes a block mask, by which FlexAttention skips tiles."""
    from torch.nn.attention.flex_attention import create_block_mask

    is_causal, is_masked = case.causal, bool(case.mask_shape)

    def is_seen(batch: Array, head: Array, query: Array, key: Array) -> Array:
        if not is_masked:
            return query >= key
        seen = _element(mask, (batch, head, query, key))
        return seen & (query >= key) if is_causal else seen

    blocks = None
    if is_causal or is_masked:
        batch, heads = case.mask_shape[:2] or (1, 1)
        queries, keys = case.scores_shape[2:]
        blocks = create_block_mask(is_seen, batch, heads, queries, keys, q.device)
    return (mask if case.bias_shape else None), blocks
