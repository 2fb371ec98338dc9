"""Making a graph's outputs contiguous where eager PyTorch's are.

Fake tensors give an axis of length one other strides than real ones do. With a batch of one, that
can decide whether every later convolution is channels-last, and so whether the caller can `view`
the result. Only a real run shows it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Parameter


def restore_contiguity(module: GraphModule, example_inputs: Sequence[Any]) -> None:
    """In Dynamo's graph. Dynamo undoes the random numbers that this draws."""
    output = module.graph.output_node()
    results = list(output.args[0])
    doubtful = [x and _is_one_channels_last_image(x.meta.get("example_value")) for x in results]
    if not any(doubtful) or any(map(_is_one_channels_last_image, example_inputs)):
        return
    inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    is_written = any(
        isinstance(x, Parameter) and (fake.is_inference() or fake._version)
        for x, fake in zip(example_inputs, inputs, strict=True)
    )
    # The run must leave no trace: no write to a parameter, no autograd graph, no collective.
    if is_written or torch.is_grad_enabled() or torch.distributed.is_initialized():
        return
    with torch.no_grad():
        real = module.forward(*map(_scratch, example_inputs))
    for position, is_doubtful in enumerate(doubtful):
        if is_doubtful and real[position].is_contiguous():
            with module.graph.inserting_before(output):
                results[position] = module.graph.call_method("contiguous", (results[position],))
    output.args = (tuple(results),)
    module.recompile()


def _is_one_channels_last_image(x: Any) -> bool:
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested or x.ndim < 4:
        return False
    batch, step = x.size(0), x.stride(1)
    return type(batch) is type(step) is int and batch == step == 1 != x.stride(-1)


def _scratch(x: Any) -> Any:
    """An input that the run may write to."""
    if isinstance(x, torch.SymInt):
        return x.node.hint
    return x.clone() if isinstance(x, Tensor) and not isinstance(x, Parameter) else x
