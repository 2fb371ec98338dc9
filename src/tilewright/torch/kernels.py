"""Launching a site's kernel on tensors, under PyTorch's settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.api.control import set_num_threads
from tilewright.api.sites import Site, SiteDispatcher
from tilewright.runtime.arrays import (
    Device,
    Shape,
    dense_strides,
)
from tilewright.targets.cpu.pool import MAX_THREADS
from tilewright.targets.cpu.threads import get_num_threads

CONV, TRANSPOSE, MATMUL = "conv", "conv_transpose", "matmul"
DATA_GRADIENT, WEIGHT_GRADIENT = "conv_backward_data", "conv_backward_weights"
GRADIENTS = (DATA_GRADIENT, WEIGHT_GRADIENT)

_GUESS = 64


class Window(NamedTuple):
    """A convolution's options, with `(before, after)` padding. A matmul has the defaults."""

    stride: Shape = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Shape = ()
    groups: int = 1

    @staticmethod
    def of_aten(
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        output_padding: Sequence[int],
        groups: int,
        rank: int,
    ) -> Window:
        """Output padding is so much less cropping at the end."""
        stride, padding, dilation, extra = (
            tuple(each) * (rank if len(each) == 1 else 1)
            for each in (stride, padding, dilation, output_padding)
        )
        pairs = tuple([(ends, ends - more) for ends, more in zip(padding, extra, strict=True)])
        return Window(stride, pairs, dilation, groups)


def plain_order(rank: int) -> Shape:
    return tuple(range(rank))


def channels_last_order(rank: int) -> Shape:
    return 0, *range(2, rank), 1


def order_of(tensor: Tensor) -> Shape:
    """Its axes from outermost to innermost in memory."""
    if all(type(size) is int for size in tensor.shape) and tensor.is_contiguous():
        return plain_order(tensor.ndim)
    strides = [hint(stride) or math.inf for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda i: (-strides[i], hint(tensor.size(i)) == 1)))


def hint(size: Any) -> int:
    """A symbolic size's value in the traced call, taken without making it a constant.

    Where it depends on data, this is a guess.
    """
    if isinstance(size, int):
        return size
    known = size.node.shape_env.backed_var_to_val
    return int(size.node.expr.subs({x: known.get(x, _GUESS) for x in size.node.expr.free_symbols}))


def strides_in(order: Shape, shape: Sequence[Any]) -> list[Any]:
    """Like `dense_strides`, for sizes that may be symbolic."""
    if all(isinstance(size, int) for size in shape):
        return list(dense_strides(shape, order))
    return [math.prod(shape[a] for a in order[order.index(axis) + 1 :]) for axis in sorted(order)]


def result_shape(operation: str, a: Tensor, b: Tensor, window: Window, shape: Shape) -> Shape:
    if operation in GRADIENTS:
        return tuple(shape)
    if operation == MATMUL:
        return *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    sizes = []
    for size, taps, stride, ends, dilation in zip(
        a.shape[2:], b.shape[2:], *window[:3], strict=True
    ):
        reach = dilation * (taps - 1) + 1 - sum(ends)
        grown = (size - 1) * stride + reach
        sizes.append(grown if operation == TRANSPOSE else (size - reach) // stride + 1)
    return a.shape[0], b.shape[1] * window.groups if operation == TRANSPOSE else b.shape[0], *sizes


def flops(operation: str, a: Shape, b: Shape, result: Shape) -> int:
    """From the shapes of the two inputs and of the result. It is symbolic if they are."""
    if operation == MATMUL:
        factors = (*result, a[-1])
    else:
        outputs = result if operation == CONV else a
        factors = (*outputs, *(result if operation == WEIGHT_GRADIENT else b)[1:])
    return 2 * math.prod(factors)


def precision_for(operation: str, first: Tensor) -> str | None:
    """Also brings the number of threads into line."""
    if not first.is_cuda:
        threads = min(torch.get_num_threads(), MAX_THREADS)
        if threads != get_num_threads():
            set_num_threads(threads)
    elif first.dtype is torch.float32:
        switches = torch.backends.cuda.matmul if operation == MATMUL else torch.backends.cudnn.conv
        if switches.fp32_precision == "tf32":
            return "tf32"
    return None


class Kernel:
    """Call it with the operation's inputs, and with the `shape` of a gradient."""

    def __init__(self, site: Site) -> None:
        self._operation, self._dispatcher = site.operation, SiteDispatcher(site)
        self._settings = lru_cache(64)(site.settings)

    def __call__(self, *tensors: Tensor | None, shape: Shape = ()) -> Tensor:
        precision = precision_for(self._operation, tensors[0])
        settings = self._settings(shape, precision) if shape or precision else ()
        return self._dispatcher.call(settings, tensors, None, (), None)


def device_named(device: torch.device) -> Device:
    return Device(device.type, device.index or 0)
