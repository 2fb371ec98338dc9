"""Finding batch norms in an ATen graph, whether they are whole or have been decomposed."""

from __future__ import annotations

import operator

from torch.fx import Graph, Node

from tilewright.torch.graphs import nodes
from tilewright.torch.graphs.nodes import aten


def is_part(node: Node) -> bool:
    return "batch_norm" in nodes.origin_of(node)


def join(graph: Graph) -> None:
    """Makes each that uses running statistics one node with one result, which a chain can take."""
    graph.eliminate_dead_code()
    target = aten._native_batch_norm_legit_no_training.default
    for node in graph.find_nodes(op="call_function", target=target):
        if [(user.target, user.args[1]) for user in node.users] == [(operator.getitem, 0)]:
            (result,) = node.users
            result.target = aten.batch_norm.default
            result.args = (*node.args[:5], False, *node.args[5:], True)
            graph.erase_node(node)
