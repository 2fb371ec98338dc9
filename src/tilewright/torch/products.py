"""PyTorch's own convolutions and matmuls, in the terms of ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.torch import kernels
from tilewright.torch.kernels import CONV, DATA_GRADIENT, MATMUL, TRANSPOSE, WEIGHT_GRADIENT, Window

aten = torch.ops.aten


class Product(NamedTuple):
    """`a`, `b`, `bias` and `like` are positions among the operator's arguments."""

    operation: str
    a: int
    b: int
    bias: int | None = None
    window: Window = Window()
    like: int | None = None  # the tensor whose gradient this is
    output: int | None = None  # which of the operator's results


def products_of(op: Any, args: Sequence[Any]) -> list[Product]:
    if op in (aten.mm.default, aten.bmm.default):
        return [Product(MATMUL, 0, 1)]
    if op in (aten.addmm.default, aten.baddbmm.default):
        return [Product(MATMUL, 1, 2, 0)]
    if op is aten.convolution.default:
        transposed, window = _window(args[1], *args[3:9])
        return [Product(TRANSPOSE if transposed else CONV, 0, 1, 2, window)]
    if op is aten.convolution_backward.default:
        transposed, window = _window(args[2], *args[4:10])
        data = Product(DATA_GRADIENT, 0, 2, None, window, like=1, output=0)
        weights = Product(WEIGHT_GRADIENT, 0, 1, None, window, like=2, output=1)
        if transposed:
            data, weights = data._replace(operation=CONV), weights._replace(a=1, b=0)
        return [p for p, wanted in zip((data, weights), args[10], strict=False) if wanted]
    return []


def _window(weight: Tensor, *options: Any) -> tuple[bool, Window]:
    stride, padding, dilation, transposed, output_padding, groups = options
    extra = output_padding if transposed else [0]
    return transposed, Window.of_aten(stride, padding, dilation, extra, groups, weight.ndim - 2)


def flops_of(product: Product, args: Sequence[Any]) -> Any:
    a, b = args[product.a], args[product.b]
    if product.like is None:
        shape = kernels.result_shape(product.operation, a, b, product.window, ())
    else:
        shape = args[product.like].shape
    return kernels.flops(product.operation, a.shape, b.shape, shape)
