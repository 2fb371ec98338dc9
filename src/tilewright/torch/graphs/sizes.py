"""Working out symbolic sizes from the graph's inputs.

A graph asks for a size of the first tensor that has it, which is often a convolution's result.
That would count as a use of the result, and so keep anything from being fused into it.
"""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._sympy.functions import FloorDiv

from tilewright.torch.graphs.nodes import aten, emit, value


def free_from_tensors(graph: Graph) -> None:
    inputs = graph.find_nodes(op="placeholder")
    known = {value(x).node.expr: x for x in inputs if isinstance(value(x), torch.SymInt)}

    def computed(expression: Any) -> Node | int:
        if expression.is_Integer:
            return int(expression)
        if expression not in known:
            kind = "floordiv" if isinstance(expression, FloorDiv) else type(expression).__name__
            combine = {"floordiv": operator.floordiv, "Add": operator.add, "Mul": operator.mul}[
                kind
            ]
            terms = map(computed, expression.args)
            known[expression] = reduce(lambda a, b: emit(graph, combine, a, b), terms)
        return known[expression]

    for node in list(graph.nodes):
        if node.target is aten.sym_size.int and isinstance(value(node), torch.SymInt):
            try:
                with graph.inserting_before(node):
                    size = computed(value(node).node.expr)
            except KeyError:  # some other function, or a symbol that no input gives
                continue
            if isinstance(size, Node):
                node.replace_all_uses_with(size)
                graph.erase_node(node)
