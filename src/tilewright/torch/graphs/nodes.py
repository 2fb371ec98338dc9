"""Reading and making the nodes of an ATen graph, whose values are fake tensors."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

aten = torch.ops.aten


def value(node: Node) -> Any:
    return node.meta.get("val")


def values(arguments: Any) -> Any:
    return map_arg(arguments, value)


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(value(argument), Tensor)


def emit(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """At the graph's insertion point."""
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*values(args), **values(kwargs))
    return node


def reshaped(node: Node, shape: Sequence[int]) -> Node:
    if same_sizes(value(node).shape, shape):
        return node
    return emit(node.graph, aten.reshape.default, node, list(shape))


def converted(node: Node, dtype: torch.dtype) -> Node:
    if value(node).dtype == dtype:
        return node
    return emit(node.graph, torch.ops.prims.convert_element_type.default, node, dtype)


def is_static(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def has_numbers(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))


def sizes_of(node: Node) -> list[Any]:
    """Numbers, and new nodes for those that are symbolic."""
    return [
        int(size) if is_static(size) else emit(node.graph, aten.sym_size.int, node, axis)
        for axis, size in enumerate(value(node).shape)
    ]


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether they are equal whatever the symbols' values. It adds no guard."""
    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def is_operator(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return is_operator(node) and (node.target.is_view or node.target is aten._unsafe_view.default)


def mutates(node: Node) -> bool:
    return is_operator(node) and bool(node.target._schema.is_mutable)


def base_of(node: Node) -> Node:
    """The node whose memory this one shows."""
    while is_view(node):
        node = node.args[0]
    return node


def origin_of(node: Node) -> str:
    """The name of the operator that the model called, of whose decomposition this may be a part."""
    return str(node.meta.get("original_aten", node.target)).partition(".")[2].partition(".")[0]


def layer_of(node: Node) -> str:
    """The path of the module that the node came from, where PyTorch has recorded it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path, _ = list(stack.values())[-1]
    words = re.findall(r"\w+", re.sub(r"^(getattr\()*[LG]\['\w+'\]", "", path))
    return ".".join(word for word in words if word not in ("_modules", "_orig_mod"))


def name_of(node: Node) -> str:
    """The operator's name as users know it."""
    name = origin_of(node) or str(getattr(node.target, "__name__", node.target))
    if name in ("_to_copy", "convert_element_type"):
        return "cast"
    return "batch_norm" if "batch_norm" in name else name.strip("_").removeprefix("native_")
