"""What a compiled graph tells the report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from tilewright.graph.nodes import Attention, Convolution, Map, Node, Product
from tilewright.graph.partition.launches import Launch
from tilewright.problems.convolution import weight_gradient
from tilewright.torch import kernels, traced, work
from tilewright.torch.aten.importing import Imported
from tilewright.torch.attention.operators import BACKWARD, FORWARD
from tilewright.torch.reporting import FUSED, LEFT, TAKEN, WHY_LEFT, Entry

_UNSEEN = "PyTorch chose this kernel before tilewright saw the call"


def of_launches(launches: Sequence[Launch], imported: Imported) -> Iterator[Entry]:
    """One for each product, in the graph's order."""
    numbers = {node: number for number, node in enumerate(imported.outside)}
    found: list[list[Node]] = []
    for node in (
        n for x in launches if x.nodes and isinstance(x.nodes[0], Product) for n in x.nodes
    ):
        found += [[]] * isinstance(node, Product)  # merged siblings have several
        found[-1].append(node)
    chains: dict[Node, list[Node]] = {}
    for product, *chain in found:  # a gate's halves are two launches
        chains.setdefault(product, []).extend(chain)
    for product, chain in sorted(chains.items(), key=lambda x: numbers[imported.origins[x[0]]]):
        origin = imported.origins[product]
        fused = (imported.origins[x] for x in chain if isinstance(x, Map))
        names = ", ".join(dict.fromkeys(traced.name_of(x) for x in fused if x is not origin))
        operation, flops = _work_of(product, origin)
        yield Entry(traced.layer_of(origin), operation, FUSED if names else TAKEN, names, flops)


def _work_of(product: Node, origin: fx.Node) -> tuple[str, int]:
    args = traced.values(origin.args)
    if isinstance(product, Attention) and origin.target in (FORWARD, BACKWARD):
        return work.ATTENTION, work.attention_flops(args, origin.target is BACKWARD)
    if isinstance(product, Attention):  # its origin is the second of its products
        return work.ATTENTION, 2 * args[0].numel() * int(
            product.inputs[0].shape[-1] + product.shape[-1]
        )
    if origin.target.namespace == "tilewright":
        name = origin.target.name().rpartition("::")[2]
        return name, kernels.flops(name, args[0].shape, args[1].shape, traced.value(origin).shape)
    found = [*work.work_of(origin.target, args, traced.value(origin))]
    is_of_weights = isinstance(product, Convolution) and product.problem is weight_gradient
    own = found[-1 if is_of_weights else 0] if found else work.Work(kernels.MATMUL, None)
    return own.operation, own.flops


def of_left(node: fx.Node, reason: str) -> list[Entry]:
    """For an operator that PyTorch runs. One that multiplies nothing has no FLOPs."""
    if not isinstance(node.target, torch._ops.OperatorBase):
        return []
    layer, given = traced.layer_of(node), node.meta.get("custom", {}).get(WHY_LEFT)
    found = work.work_of(node.target, traced.values(node.args), traced.value(node))
    if listed := [
        Entry(layer, w.operation, LEFT, w.reason or given or _why(w, reason), w.flops)
        for w in found
    ]:
        return listed
    is_free = traced.is_view(node) or node.target.namespace == "tilewright"
    if is_free or not any(map(_has_elements, tree_leaves(traced.value(node)))):
        return []
    return [Entry(layer, traced.name_of(node), LEFT, reason, 0)]


def _has_elements(x: object) -> bool:
    return isinstance(x, torch.Tensor) and not traced.same_sizes([x.numel()], [0])


def _why(found: work.Work, reason: str) -> str:
    return _UNSEEN if found.operation == work.ATTENTION else reason


def of_inner_graphs(module: fx.GraphModule) -> Iterator[Entry]:
    for inner in list(module.modules())[1:]:
        for node in inner.graph.nodes if isinstance(inner, fx.GraphModule) else ():
            found = of_left(node, "it is inside a branch, a loop or a nested region")
            yield from (entry for entry in found if not isinstance(entry.flops, int) or entry.flops)


def failed(entries: Iterable[Entry], error: str) -> list[Entry]:
    detail = f"its graph did not compile: {error}"
    return [replace(x, detail=detail) if x.status == LEFT else x for x in entries]
