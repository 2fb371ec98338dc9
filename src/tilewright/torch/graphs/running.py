"""A rewritten graph as a Python function, for when no compiler takes the rest of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from tilewright.api.ahead import Precompiled, precompile
from tilewright.torch import kernels
from tilewright.torch.attention import launching
from tilewright.torch.graphs import attention, launches, nodes


def calls_of(module: GraphModule) -> Iterator[Precompiled]:
    """Runs the graph on fake tensors, to learn the strides that each kernel will meet."""
    interpreter = Interpreter(module, garbage_collect_values=False)
    inputs = [nodes.value(node) for node in module.graph.find_nodes(op="placeholder")]
    with torch._guards.detect_fake_mode(inputs):
        interpreter.run(*inputs)
    for node in module.graph.find_nodes(op="call_function", target=launches.LAUNCH):
        (tensors, shape, site, packs), _ = interpreter.fetch_args_kwargs_from_env(node)
        yield kernels.precompiled_call(launches.site_of(site), tensors, shape, packs)
    for node in module.graph.find_nodes(op="call_function", target=attention.LAUNCH):
        (tensors, text), _ = interpreter.fetch_args_kwargs_from_env(node)
        yield launching.precompiled_call(tensors, attention.options_of(text))


def compile_kernels(calls: Sequence[Precompiled]) -> None:
    """On as many cores as PyTorch may use, so that the ranks of one machine share them."""
    precompile(calls, torch.get_num_threads())


def as_function(module: GraphModule) -> Callable[..., Sequence[Tensor | Any]]:
    for node in module.graph.nodes:
        if launches.is_launch(node):
            node.target = launches.launch  # the dispatcher would only add to a call's cost
        elif node.target is attention.LAUNCH:
            node.target = attention.launch
        elif node.target is torch.ops.prims.convert_element_type.default:
            node.op, node.target = "call_method", "to"
    module.recompile()
    return module.forward  # type: ignore[no-any-return]
