"""Dynamo's backends for `optimize`. They refuse a graph that would act unlike the model's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from tilewright.torch import compiling, guards, support
from tilewright.torch.attention import layers

_FIXED: ContextVar[nn.Module | None] = ContextVar("fixed", default=None)


class NeedsGradients(Exception):
    """Raised in place of running a graph, whose gradients would have no gradients of their own."""


def without_gradients_for(
    model: nn.Module | None, function: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    """Calls it with gradients off if there is a model, but a graph that reads anyone else's
    trainable tensor does not run."""
    token = _FIXED.set(model)
    try:
        if model is None:
            return function(*arguments)
        with torch.no_grad():
            return function(*arguments)
    finally:
        _FIXED.reset(token)


def _backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    freeze: bool,
    weights: str | None,
    is_whole: bool,
) -> Callable[..., Any]:
    guards.complete(module)
    if reason := _difference(module):
        raise NotImplementedError(reason)
    computed = (x.meta.get("example_value") for x in module.graph.nodes if x.op != "placeholder")
    if any(isinstance(x, Tensor) and x.grad_fn for x in computed):
        if not is_whole:
            raise NotImplementedError(support.RECORDS_GRADIENTS)
        return _refuse
    run = compiling.compiled(module, example_inputs, freeze, weights, draws_as_eager=True)
    trainable = [p for p, x in enumerate(example_inputs) if getattr(x, "requires_grad", False)]

    def checked(*inputs: Any) -> Any:
        if trainable and (model := _FIXED.get()) is not None:
            own = set(map(id, model.parameters()))
            if any(id(inputs[position]) not in own for position in trainable):
                raise NeedsGradients
        return run(*inputs)

    return checked


def _refuse(*inputs: Any) -> Any:
    raise NeedsGradients


def _difference(module: GraphModule) -> str | None:
    is_in_encoder = nn.TransformerEncoder.forward.__code__ in guards.traced_code()
    for node in module.graph.nodes:
        if "numpy" in type(node.target).__name__:
            return "it calls NumPy, which a graph only imitates"
        is_layer = is_in_encoder and node.target is layers.ENCODER_LAYER
        if is_layer and node.args[-1] == layers.KEY_PADDING:
            return "TransformerEncoder skips padded positions, and a graph cannot"
    return None


@cache
def backend_for(freeze: bool, weights: str | None, is_whole: bool) -> Callable[..., Any]:
    """Dynamo's cache tells backends apart, so handles share these."""
    return partial(_backend, freeze=freeze, weights=weights, is_whole=is_whole)
