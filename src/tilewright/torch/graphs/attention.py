"""Attention in a graph, which is taken in two steps.

In Dynamo's graph, before PyTorch decomposes a call or picks a kernel for it, the call becomes one
of ours. In the ATen graph that comes of it, our operators then become plain launches.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from tilewright import __version__
from tilewright.api.options import frozen
from tilewright.runtime.arrays import Shape
from tilewright.torch import support, work
from tilewright.torch.attention import function, launching, layers, operators
from tilewright.torch.attention.launching import Options, order_like
from tilewright.torch.graphs import nodes
from tilewright.torch.operators import LIBRARY
from tilewright.torch.reporting import TAKEN, Entry

OPERATORS = (operators.FORWARD, operators.BACKWARD)


def redirect(module: GraphModule) -> None:
    """In Dynamo's graph, and those inside it."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            for node in each.graph.nodes:
                _redirect(node)
            each.recompile()


def _redirect(node: Node) -> None:
    if node.target is layers.MULTI_HEAD:
        node.target = layers.multi_head
    result = node.meta.get("example_value")
    if type(result) not in support.ACCEPTED or result.is_nested:
        return
    if node.target is function.PYTORCHS:
        order = _order_read(node, result.ndim) or order_like(result.shape, result.stride())
        node.target, node.kwargs = function.routed, {**node.kwargs, "order": order}
    elif node.target is layers.ENCODER_LAYER:
        node.target = layers.encoder_layer


def _order_read(node: Node, rank: int) -> Shape | None:
    """The order that spares a copy, if all that the model does is to transpose and copy it."""
    order = list(range(rank))
    while len(node.users) == 1:
        source, node = node, next(iter(node.users))
        name, axes = getattr(node.target, "__name__", node.target), node.args[1:]
        if node.kwargs or node.args[0] is not source:
            break
        if name in ("contiguous", "reshape", "flatten"):
            return tuple(order) if order[-1] == rank - 1 else None
        axes = axes[0] if len(axes) == 1 and isinstance(axes[0], list | tuple) else axes
        if name not in ("transpose", "permute") or not all(type(axis) is int for axis in axes):
            break
        if name == "permute":
            order = [order[axis] for axis in axes]
        else:
            order[axes[0]], order[axes[1]] = order[axes[1]], order[axes[0]]
    return None


@lru_cache(4096)
def options_of(text: str) -> Options:
    return Options(*frozen(json.loads(text)[1:]))


def launch(tensors: Sequence[Tensor | None], text: str) -> Sequence[Tensor]:
    return launching.launch(tensors, options_of(text))


def _fake(tensors: Sequence[Tensor | None], text: str) -> list[Tensor]:
    return launching.fake(tensors, options_of(text))


LIBRARY.define("_launch_attention(Tensor?[] tensors, str options) -> Tensor[]")
LIBRARY.impl("_launch_attention", launch, "CompositeExplicitAutograd")
torch.library.register_fake("tilewright::_launch_attention", _fake, lib=LIBRARY)
LAUNCH = torch.ops.tilewright._launch_attention.default


def make_launch(node: Node) -> Entry:
    """Of one of the `OPERATORS`. It computes no lse that nothing reads."""
    tensors, options = operators.gathered(node.target, node.args)
    results: Sequence[Any] = nodes.value(node)
    if not options.is_backward:
        is_read = any(x.target is not operator.getitem or x.args[1] != 0 for x in node.users)
        order = options.order or order_like(results[0].shape, results[0].stride())
        options, results = options._replace(order=order, has_extra=is_read), results[: 1 + is_read]
    # With the version, so that Inductor's cache never serves another release's code.
    node.target, node.args = LAUNCH, (list(tensors), json.dumps([__version__, *options]))
    node.meta["val"] = list(results)
    node.meta.pop("eager_input_vals", None)
    flops = work.attention_flops(nodes.values(tensors), options.is_backward)
    return Entry(nodes.layer_of(node), work.ATTENTION, TAKEN, "", flops)
