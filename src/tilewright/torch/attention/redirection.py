"""Making the calls of attention in Dynamo's graph our own.

It has to be done there, before PyTorch decomposes a call or picks a kernel for it.
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from tilewright.runtime.arrays import Shape
from tilewright.torch import support
from tilewright.torch.attention import function, layers
from tilewright.torch.attention.launching import order_like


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
