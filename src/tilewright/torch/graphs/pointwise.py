"""The ATen operators that an epilogue can compute, as functions of traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright.api import functions as tw
from tilewright.api.tracing import Value, as_value
from tilewright.torch.graphs.nodes import aten, is_tensor, value

prims = torch.ops.prims


def _add(a: Any, b: Any, alpha: float = 1) -> Any:
    return a + (b if alpha == 1 else b * alpha)


def _subtract(a: Any, b: Any, alpha: float = 1) -> Any:
    return a - (b if alpha == 1 else b * alpha)


def _divide(a: Any, b: Any) -> Any:
    """By a number as PyTorch's GPU kernels do, which is several times quicker."""
    return a * (1 / b) if isinstance(b, int | float) and 1e-30 < abs(b) < 1e30 else a / b


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    # Near zero `exp(x) - 1` cancels, and `tanh` does not.
    half = tw.tanh(x * (input_scale / 2))
    return tw.where(x > 0, x * float(scale), half / (1 - half) * (2.0 * alpha * scale))


def _hardsigmoid(x: Value) -> Any:
    return _divide(tw.clip(x + 3, 0, 6), 6)


_COMPARISONS = {
    overload: getattr(operator, name)
    for name in ("lt", "le", "gt", "ge")
    for overload in (getattr(aten, name).Scalar, getattr(aten, name).Tensor)
}
CONVERSIONS = (prims.convert_element_type.default, aten._to_copy.default)
ADDITIONS = {aten.add.Tensor: _add, aten.sub.Tensor: _subtract}
MULTIPLICATIONS = {aten.mul.Tensor: operator.mul, aten.div.Tensor: _divide}
ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **ADDITIONS,
    **MULTIPLICATIONS,
    **dict.fromkeys(CONVERSIONS, lambda x, *type_, **options: x),
    aten.add.Scalar: _add,
    aten.mul.Scalar: operator.mul,
    aten.div.Scalar: _divide,
    aten.neg.default: operator.neg,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.sqrt.default: tw.sqrt,
    aten.rsqrt.default: lambda x: 1 / tw.sqrt(x),
}
_RULES: dict[Any, Callable[..., Any]] = {
    **ARITHMETIC,
    **_COMPARISONS,
    **{
        getattr(aten, name).default: getattr(tw, name)
        for name in ("relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "exp", "erf", "abs")
    },
    aten.minimum.default: tw.minimum,
    aten.maximum.default: tw.maximum,
    aten.clamp_min.default: tw.maximum,
    aten.clamp_max.default: tw.minimum,
    aten.clamp.default: lambda x, min=None, max=None: tw.clip(x, min, max),
    aten.hardtanh.default: lambda x, low=-1, high=1: tw.clip(x, low, high),
    aten.hardsigmoid.default: _hardsigmoid,
    aten.hardswish.default: lambda x: x * _hardsigmoid(x),
    aten.elu.default: _elu,
    aten.where.self: tw.where,
    aten.pow.Tensor_Scalar: operator.pow,
}


def is_supported(node: Node, dtype: torch.dtype) -> bool:
    """Whether an epilogue on sums of `dtype` gives the node's value, at least as exactly."""
    if node.target not in _RULES or not all(map(is_tensor, [node, *node.all_input_nodes])):
        return False
    if node.target is aten.pow.Tensor_Scalar and node.args[1] not in (2, 3):
        return False
    floats = (dtype,) if dtype is torch.float64 else (dtype, torch.float32)
    result, inputs = value(node), [value(each) for each in node.all_input_nodes]
    return (
        (result.dtype in floats or is_comparison(node))
        and all(x.dtype in (*floats, torch.bool) and x.device == result.device for x in inputs)
        and not any(isinstance(argument, complex) for argument in node.args)
    )


def is_comparison(node: Node) -> bool:
    return node.target in _COMPARISONS


def constant_of(node: Node) -> float | None:
    """The number that fills a tensor of floats."""
    position = {aten.full.default: 1, aten.scalar_tensor.default: 0}.get(node.target)
    if position is None or not isinstance(node.args[position], int | float):
        return None
    number: float = node.args[position]
    return number if value(node).is_floating_point() else None


def apply(node: Node, value_of: Callable[[Node], Value]) -> Value:
    return as_value(_RULES[node.target](*map_arg(node.args, value_of), **node.kwargs))
