"""Splitting off the part of a graph that depends only on frozen inputs."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.torch.graphs import launches, nodes


def _is_pure(node: Node) -> bool:
    if not nodes.is_operator(node):
        return getattr(node.target, "__module__", None) == "_operator"
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    is_foreign = node.target.namespace not in ("aten", "prims")
    return bool(node.all_input_nodes) and not (is_random or is_foreign or nodes.mutates(node))


def constant_nodes(graph: Graph, frozen: Collection[Node]) -> set[Node]:
    constant = set(frozen)
    for node in graph.nodes:
        if constant.issuperset(node.all_input_nodes) and _is_pure(node):
            constant.add(node)
    return constant


def split(graph: Graph, frozen: Collection[Node]) -> tuple[GraphModule, list[Node]]:
    """The kernels' constant arguments become the graph's last inputs.

    Returns the module that computes those from the graph's other inputs, and their nodes.
    """
    constant = constant_nodes(graph, frozen)
    kernels = graph.find_nodes(op="call_function", target=launches.LAUNCH)
    needed = list(dict.fromkeys(x for node in kernels for x in node.args[0] if x in constant))
    preparation = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op == "placeholder" or node in constant:
            copies[node] = preparation.node_copy(node, copies.__getitem__)
    preparation.output([copies[node] for node in needed])
    preparation.eliminate_dead_code()

    inputs = {}
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        for position, node in enumerate(needed):
            inputs[node] = graph.placeholder(f"frozen_{position}")
            inputs[node].meta["val"] = nodes.value(node).clone()
    for node in kernels:
        node.update_arg(0, [inputs.get(x, x) for x in node.args[0]])
    graph.eliminate_dead_code()
    return GraphModule({}, preparation), list(inputs.values())
