"""Reading the nodes of an ATen graph, whose values are fake tensors."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

aten = torch.ops.aten
# Of a tensor that only a backward graph holds: a key that those which share its memory have too.
STORAGE = "tilewright_storage"


def value(node: Node) -> Any:
    return node.meta.get("val")


def values(arguments: Any) -> Any:
    return map_arg(arguments, value)


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(value(argument), Tensor)


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether they are equal whatever the symbols' values. It adds no guard."""
    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def fills_its_memory(x: Tensor) -> bool:
    held = [x.storage_offset(), x.untyped_storage().nbytes()]
    return same_sizes(held, [0, x.numel() * x.element_size()])


def storage_key(x: Tensor) -> int:
    """Tensors that share memory have the same."""
    return id(x.untyped_storage())


def is_operator(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return is_operator(node) and (node.target.is_view or node.target is aten._unsafe_view.default)


def mutates(node: Node) -> bool:
    return is_operator(node) and bool(node.target._schema.is_mutable)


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
