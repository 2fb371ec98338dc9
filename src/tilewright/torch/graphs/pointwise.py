"""The ATen operators that an epilogue can compute, as functions of traced values.

An epilogue keeps float32 between steps where eager PyTorch would round to 16 bits. It does round
where that is the point: before a comparison, and at a cast that the model makes itself.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright.api import functions as tw
from tilewright.api.tracing import Value, as_value
from tilewright.torch.graphs.nodes import aten, is_tensor, origin_of, value, values

prims = torch.ops.prims


def _add(a: Any, b: Any, alpha: float = 1) -> Any:
    return a + (b if alpha == 1 else b * alpha)


def _subtract(a: Any, b: Any, alpha: float = 1) -> Any:
    return a - (b if alpha == 1 else b * alpha)


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    # Near zero `exp(x) - 1` cancels, and `tanh` does not.
    half = tw.tanh(x * (input_scale / 2))
    return tw.where(x > 0, x * float(scale), half / (1 - half) * (2.0 * alpha * scale))


def _hardsigmoid(x: Value) -> Any:
    return tw.clip(x + 3, 0, 6) * (1 / 6)


_COMPARISONS = {
    overload: getattr(operator, name)
    for name in ("lt", "le", "gt", "ge")
    for overload in (getattr(aten, name).Scalar, getattr(aten, name).Tensor)
}
CONVERSIONS = (prims.convert_element_type.default, aten._to_copy.default)
_ROUNDINGS = {getattr(torch, name): f"to_{name}" for name in ("bfloat16", "float16", "float32")}
_DIVISIONS = (aten.div.Tensor, aten.div.Scalar)
ADDITIONS = {aten.add.Tensor: _add, aten.sub.Tensor: _subtract}
ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **ADDITIONS,
    **dict.fromkeys(_DIVISIONS, operator.truediv),
    aten.mul.Tensor: operator.mul,
    **dict.fromkeys(CONVERSIONS, lambda x, *type_, **options: x),
    aten.add.Scalar: _add,
    aten.mul.Scalar: operator.mul,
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
    is_float = value(node).is_floating_point()
    return _number(node.args[position], value(node).dtype).item() if is_float else None


def is_cast(node: Node) -> bool:
    """One that the model or autocast makes. A decomposition's own only stand around its steps."""
    return node.target in CONVERSIONS and origin_of(node) in ("_to_copy", "convert_element_type")


def apply(node: Node, value_of: Callable[[Node], Value]) -> Value:
    args = list(map_arg(node.args, value_of))
    if is_comparison(node):
        dtype = torch.result_type(*values(node.args))
        is_sign = dtype is torch.bfloat16 and node.args[1] == 0  # which rounding does not change
        args = args if is_sign else [_rounded(x, dtype) for x in args]
    elif node.target in _DIVISIONS and isinstance(args[1], int | float) and value(node).is_cuda:
        # On a GPU, and only there, PyTorch multiplies by a number's reciprocal.
        real = torch.promote_types(value(node).dtype, torch.float32)
        return as_value(args[0] * _number(args[1], real).reciprocal().item())
    return as_value(_RULES[node.target](*args, **node.kwargs))


def apply_with_casts(node: Node, value_of: Callable[[Node], Value]) -> Value:
    result = apply(node, value_of)
    if not is_cast(node):
        return result
    return as_value(_rounded(_rounded(result, value(node.args[0]).dtype), value(node).dtype))


def _number(number: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype)


def _rounded(x: Any, dtype: torch.dtype) -> Any:
    if not dtype.is_floating_point:
        return x
    if isinstance(x, int | float):
        return _number(x, dtype).item()
    return Value(_ROUNDINGS[dtype], (x,)) if dtype in _ROUNDINGS else x
