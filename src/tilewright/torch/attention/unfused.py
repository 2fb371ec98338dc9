"""Attention's gradients in PyTorch's operators, which can be differentiated again, and batched.

They hold every score in memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.problems.scores import MAX_HEAD_SIZE
from tilewright.torch.attention import launching
from tilewright.torch.attention.launching import Options


def gradients(tensors: Sequence[Any], options: Options) -> list[Tensor]:
    """What `launching.launch` returns for a backward pass."""
    *inputs, mask, seed, grad, _, lse = tensors
    with torch.autocast(lse.device.type, enabled=False):
        q, k, v, grad = (x.to(lse.dtype) for x in (*inputs, grad))
        group = q.shape[-3] // k.shape[-3]
        k, v = (x.repeat_interleave(group, -3) for x in (k, v))
        scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
        weights = _weights(q @ k.mT * scale, mask, options)
        gains = 1 if seed is None else _dropout_gains(weights, seed, options)
        of_weights = grad @ v.mT * gains
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        of_k, of_v = (
            x.reshape(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3)
            for x in (of_scores.mT @ q * scale, (weights * gains).mT @ grad)
        )
        found = [of_scores @ k * scale, of_k, of_v]
    if options.has_extra:
        found.append(of_scores.sum_to_size(mask.shape))
    return [x.to(source.dtype) for x, source in zip(found, tensors, strict=False)]


def _weights(scores: Tensor, mask: Tensor | None, options: Options) -> Tensor:
    if options.causal:
        queries, keys = scores.shape[-2:]
        mask = scores.new_ones((queries, keys), dtype=torch.bool)
        mask = mask.tril(keys - queries if options.causal == "end" else 0)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


@torch.no_grad()
def _dropout_gains(weights: Tensor, seed: Tensor, options: Options) -> Tensor:
    """What the kernel multiplied each weight by: equal scores and one-hot values show that."""
    *batch, queries, keys = weights.shape
    q, k = (weights.new_zeros((*batch, count, 1)) for count in (queries, keys))
    one_hot = torch.eye(keys, dtype=weights.dtype, device=weights.device).expand(*batch, -1, -1)
    plain = Options(options.dropout_p, None, None)
    parts = [
        launching.launch((q, k, v, None, seed), plain)[0] for v in one_hot.split(MAX_HEAD_SIZE, -1)
    ]
    is_kept = (torch.cat(parts, -1) != 0).to(weights.dtype)
    return is_kept / (1 - options.dropout_p or 1)
