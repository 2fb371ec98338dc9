"""A stack of matrices times one weight matrix, as a single tall product.

PyTorch repeats the weight for a batched product where the stack's rows are not evenly spaced. They
mostly are once activations are channels-last, and a plain product can be packed and generalised.
"""

from __future__ import annotations

from torch.fx import Graph

from tilewright.torch.graphs import nodes
from tilewright.torch.graphs.nodes import aten, emit, value


def flatten(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        stack, weights = node.args
        matrix = weights
        while matrix.target in (aten.reshape.default, aten.expand.default) and nodes.same_sizes(
            value(matrix.args[0]).shape[-2:], value(weights).shape[1:]
        ):
            matrix = matrix.args[0]
        if value(matrix).ndim == 2 and all(map(nodes.is_static, value(matrix).shape)):
            depth, columns = map(int, value(matrix).shape)
            with graph.inserting_before(node):
                rows = emit(graph, aten.reshape.default, stack, [-1, depth])
                product = emit(graph, aten.mm.default, rows, matrix)
                shape = [*nodes.sizes_of(stack)[:2], columns]
            product.meta = {**node.meta, **product.meta}
            node.target, node.args = aten.reshape.default, (product, shape)
            for user in list(node.users):
                if user.target is aten.reshape.default:
                    user.update_arg(0, product)
    graph.eliminate_dead_code()
