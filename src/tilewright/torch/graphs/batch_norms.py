"""Finding batch norms in an ATen graph, whether they are whole or have been decomposed."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx import Graph, Node

from tilewright.torch.graphs import nodes
from tilewright.torch.graphs.nodes import aten

_WITH_STATISTICS = aten._native_batch_norm_legit_no_training.default


def _with_true_strides(x: Tensor, *rest: Any) -> Any:
    """A fake result has its input's layout, where the CPU's own is always a standard one."""
    if x.is_cuda or not nodes.has_numbers(x):
        return NotImplemented
    dense = x.contiguous(memory_format=suggest_memory_format(x))
    return NotImplemented if dense is x else _WITH_STATISTICS(dense, *rest)


DECOMPOSITIONS = {_WITH_STATISTICS: _with_true_strides}


def is_part(node: Node) -> bool:
    return "batch_norm" in nodes.origin_of(node)


def join(graph: Graph) -> None:
    """Makes each that uses running statistics one node with one result, which a chain can take."""
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=_WITH_STATISTICS):
        if [(user.target, user.args[1]) for user in node.users] == [(operator.getitem, 0)]:
            (result,) = node.users
            result.target = aten.batch_norm.default
            result.args = (*node.args[:5], False, *node.args[5:], True)
            graph.erase_node(node)
