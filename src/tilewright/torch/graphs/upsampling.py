"""Keeping `interpolate` one operator in a graph whose nodes run one by one.

AOTAutograd always decomposes it into indexing, which only a compiler makes as fast again.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.functional import interpolate

from tilewright.torch.operators import LIBRARY


def _interpolate(x: Tensor, dtype: torch.dtype, *options: Any) -> Tensor:
    """`dtype` is the result's, which autocast may have widened."""
    return interpolate(x.to(dtype), *options)


LIBRARY.define(
    "_interpolate(Tensor x, ScalarType dtype, SymInt[]? size, float[]? scale_factor, str mode,"
    " bool? align_corners, bool? recompute_scale_factor, bool antialias) -> Tensor"
)
LIBRARY.impl("_interpolate", _interpolate, "CompositeExplicitAutograd")
torch.library.register_fake("tilewright::_interpolate", _interpolate, lib=LIBRARY)
INTERPOLATE = torch.ops.tilewright._interpolate.default


def keep_whole(module: GraphModule) -> None:
    """In Dynamo's graph, wherever no gradient is needed."""
    for node in module.graph.find_nodes(op="call_function", target=interpolate):
        call = inspect.signature(interpolate).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        x, size, scale, *options = call.args
        result = node.meta["example_value"]
        size, scale = (_per_axis(each, result.ndim - 2) for each in (size, scale))
        is_plain = all(isinstance(factor, int | float) for factor in scale or ()) and all(
            isinstance(n.meta["example_value"] if isinstance(n, Node) else n, int | torch.SymInt)
            for n in size or ()
        )
        if is_plain and not result.requires_grad:
            node.target, node.kwargs = INTERPOLATE, {}
            node.args = x, result.dtype, size, scale, *options
    module.recompile()


def _per_axis(value: Any, rank: int) -> list[Any] | None:
    if value is None:
        return None
    return list(value) if isinstance(value, list | tuple) else [value] * rank
