"""`torch.compile(model, backend="tilewright")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, list_mode_options, list_options
from torch.fx import GraphModule

from tilewright.api.options import flag
from tilewright.errors import ArgumentError
from tilewright.torch import compiling, guards, releasing, support


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` has `freeze`, `weights` and `keep_parameters`. Inductor's modes and options are
    accepted too, of which only `freezing` and `fallback_random` do anything."""
    settings = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    freeze = flag("freeze", settings.pop("freeze", False))
    keep_parameters = settings.pop("keep_parameters", True)
    weights = settings.pop("weights", None)
    list_mode_options(mode or "default")  # it refuses one that it does not know
    if unknown := settings.keys() - list_options():
        raise ArgumentError(f"Unexpected optimization option {min(unknown)}")
    freeze |= settings.get("freezing", config.freezing) and not torch.is_grad_enabled()
    needs_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in example_inputs)
    if freeze and needs_gradient and torch.is_grad_enabled():
        raise ArgumentError(
            "freeze is for inference, but this call records gradients: "
            "make it under torch.no_grad(), or compile without freeze"
        )
    releases = releasing.is_asked(freeze, keep_parameters)
    parameters = (x for x in example_inputs if isinstance(x, torch.nn.Parameter))
    weights = support.narrow_format(weights, freeze, parameters)
    guards.complete(module)
    draws_as_eager = settings.get("fallback_random", config.fallback_random)
    run = compiling.compiled(module, example_inputs, freeze, weights, draws_as_eager)
    return releasing.releasing(run, example_inputs) if releases else run
