"""Letting activations stay channels-last between our kernels.

A functional graph's values do not depend on its strides, with a few exceptions. A node that one of
those reads, or that the caller sees, is *pinned*: it gets back the strides that it was traced with.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tilewright.torch import kernels
from tilewright.torch.graphs import launches, nodes
from tilewright.torch.graphs.nodes import aten, emit, value

_READS_STRIDES = re.compile(r"as_strided|resize|view\.dtype|view_as_|sym_stride|sym_storage|set_")
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _suits_inductor(node: Node) -> bool:
    """Whether the node can be given inputs with other strides. Inductor sees to its own needs."""
    if not nodes.is_operator(node):
        return not isinstance(node.target, torch._ops.HigherOrderOperator)
    is_known = node.target.namespace in ("aten", "prims")
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags  # it draws in memory's order
    reads_strides = _READS_STRIDES.search(str(node.target))
    return is_known and not reads_strides and not (is_random and not _is_attention(node))


def _is_attention(node: Node) -> bool:
    return "attention" in str(node.target)


def pinned_nodes(graph: Graph, seen: Iterable[Any]) -> set[Node]:
    """`seen` are the outputs whose strides the caller counts on."""
    calls = (
        node for node in graph.nodes if node.op == "call_function" and not _suits_inductor(node)
    )
    needed = [*seen, *(source for node in calls for source in node.all_input_nodes)]
    return {nodes.base_of(node) for node in needed if nodes.is_tensor(node)}


def loosen(graph: Graph, pinned: Collection[Node]) -> set[Node]:
    """Removes what fixes a layout needlessly. Returns the nodes whose inputs' strides changed."""
    changed: set[Node] = set()
    is_functional = not any(
        nodes.mutates(n) and n.target is not aten.copy_.default for n in graph.nodes
    )
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target is aten.clone.default and node not in pinned and is_functional:
            source = node.args[0]
            # The caller may overwrite an input, or an output.
            if (base := nodes.base_of(source)).op == "call_function" and base not in pinned:
                changed.update(node.replace_all_uses_with(source))
                graph.erase_node(node)
    return changed


def restrided(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or has == wanted for size, has, wanted in pairs):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def in_order(node: Node, order: Sequence[int]) -> Node:
    """A copy with its axes in that order. Inductor makes none if they already are."""
    graph, rank = node.graph, len(order)
    formats = {kernels.channels_last_order(rank): _FORMATS.get(rank)}
    formats[kernels.plain_order(rank)] = torch.contiguous_format
    if known := formats.get(tuple(order)):
        return emit(graph, aten.clone.default, node, memory_format=known)
    dense = in_order(emit(graph, aten.permute.default, node, list(order)), range(rank))
    return emit(graph, aten.permute.default, dense, [order.index(axis) for axis in range(rank)])


def restore(graph: Graph, pinned: Collection[Node], changed: set[Node]) -> None:
    """`changed` are the nodes whose strides, or whose inputs' strides, are not those traced."""
    for node in list(graph.nodes):
        if not launches.is_launch(node) and not changed.isdisjoint(node.all_input_nodes):
            changed.add(node)
        if node in changed and node in pinned:
            users, traced = list(node.users), node.meta.get("traced", value(node))
            with graph.inserting_before(node.next):
                restored = in_order(node, kernels.order_of(traced))
            for user in users:
                if not launches.is_launch(user):
                    user.replace_input_with(node, restored)


def feed_channels_last(graph: Graph, pinned: Collection[Node]) -> None:
    """Gives each convolution channels-last activations, made once for all that read them."""
    made: dict[Node, Node] = {}
    for launch in graph.find_nodes(op="call_function", target=launches.LAUNCH):
        tensors = list(launch.args[0])
        wanted = [tensors[position] for position in launches.activations_of(launch)]
        # Inductor writes a weight that it computes, or casts, in this layout at no cost.
        if wanted and not launch.args[3] and tensors[1].op != "placeholder":
            wanted.append(tensors[1])
        for source in wanted:
            order = kernels.channels_last_order(value(source).ndim)
            if source in made or (launches.is_launch(source) and source not in pinned):
                continue
            with graph.inserting_before(launch):
                if (len(order) in _FORMATS or source is tensors[1]) and not nodes.is_view(source):
                    made[source] = in_order(source, order)
                    if source not in pinned and source.op != "placeholder":
                        graph.output_node().replace_input_with(source, made[source])
        launch.update_arg(0, [made.get(x, x) for x in tensors] if wanted else tensors)
