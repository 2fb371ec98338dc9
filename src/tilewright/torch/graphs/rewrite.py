"""Replacing each convolution and matmul of a graph, and the chain after it, by one kernel."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilewright.api.sites import Site
from tilewright.api.tracing import Value, trace
from tilewright.runtime.arrays import Shape, name_of_dtype
from tilewright.torch import kernels, products, support
from tilewright.torch.graphs import attention, freezing, launches, layouts, nodes, sizes, stacks
from tilewright.torch.graphs.chains import Chain, Chains
from tilewright.torch.graphs.nodes import aten, emit, value
from tilewright.torch.graphs.vectors import Affine, Vectors
from tilewright.torch.kernels import GRADIENTS, MATMUL, WEIGHT_GRADIENT
from tilewright.torch.operators import TOO_MANY_SHAPES
from tilewright.torch.products import Product
from tilewright.torch.reporting import FUSED, LEFT, TAKEN, WHY_LEFT, Entry
from tilewright.torch.work import work_of

_EVERY_SHAPE = 2**16


@dataclass(frozen=True)
class Setting:
    """What the graph's owner knows."""

    seen_outputs: Sequence[Any]  # whose strides must not change
    restrided_inputs: Collection[Node] = ()  # whose strides are not those traced
    frozen: Collection[Node] = ()
    packs: bool = False  # frozen weights
    is_backward: bool = False


def rewrite(module: GraphModule, setting: Setting) -> list[Entry]:
    """In place. Returns what became of each product."""
    graph = module.graph
    graph.eliminate_dead_code()
    pinned = layouts.pinned_nodes(graph, setting.seen_outputs)
    changed = layouts.loosen(graph, pinned) | set(setting.restrided_inputs)
    stacks.flatten(graph)
    sizes.free_from_tensors(graph)
    rewriter = _Rewriter(module, setting, pinned, changed)
    entries = [entry for node in list(graph.nodes) for entry in rewriter.visit(node)]
    rewriter.vectors.finish()
    layouts.restore(graph, pinned, changed)
    layouts.feed_channels_last(graph, pinned)
    graph.eliminate_dead_code()
    graph.lint()
    for inner in list(module.modules())[1:]:
        for node in inner.graph.nodes if isinstance(inner, GraphModule) else ():
            entries += _left(node, "it is inside a branch, a loop or a nested region")
    return entries


def _left(node: Node, reason: str) -> list[Entry]:
    if not isinstance(node.target, torch._ops.OperatorBase):
        return []
    reason = node.meta.get("custom", {}).get(WHY_LEFT, reason)
    work = work_of(node.target, nodes.values(node.args), value(node))
    return [
        Entry(nodes.layer_of(node), w.operation, LEFT, w.reason or reason, w.flops) for w in work
    ]


class _Rewriter:
    def __init__(
        self, module: GraphModule, setting: Setting, pinned: set[Node], changed: set[Node]
    ) -> None:
        self._graph = graph = module.graph
        self._setting, self._pinned, self._changed = setting, pinned, changed
        self._constant = freezing.constant_nodes(graph, setting.frozen)
        self._chains = Chains(graph, self._is_stored)
        self.vectors = Vectors(graph, self._constant)

    def _is_stored(self, operand: Node) -> bool:
        """A backward pass recomputes much inside Inductor's kernels, and never stores it."""
        if not self._setting.is_backward:
            return True
        return (base := nodes.base_of(operand)).op == "placeholder" or launches.is_launch(base)

    def visit(self, node: Node) -> Iterator[Entry]:
        if node._erased or not isinstance(node.target, torch._ops.OperatorBase):
            return
        if node.target in attention.OPERATORS:
            yield attention.make_launch(node)
            return
        args = nodes.values(node.args)
        found = products.products_of(node.target, args)
        if not found:
            yield from _left(node, "PyTorch chose this kernel before tilewright saw the call")
        results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        kept = []
        for product in found:
            result = node if product.output is None else results.get(product.output)
            if result is None:
                continue
            status, detail = LEFT, self._refusal(node, product)
            if detail:
                kept.append(product.output)
            else:
                fused = self._replace(node, product, result)
                status, detail = FUSED if fused else TAKEN, ", ".join(fused)
            flops = products.flops_of(product, args)
            yield Entry(nodes.layer_of(node), product.operation, status, detail, flops)
        if node.target is aten.convolution_backward.default:
            self._keep_gradients(node, kept, results.get(2))

    def _keep_gradients(self, node: Node, kept: list[int | None], of_bias: Node | None) -> None:
        node.update_arg(10, [0 in kept, 1 in kept, False])
        if of_bias:
            with self._graph.inserting_before(of_bias):
                axes = [0, *range(2, value(node.args[0]).ndim)]
                total = emit(self._graph, aten.sum.dim_IntList, node.args[0], axes)
            self._substitute(of_bias, total)

    def _refusal(self, node: Node, product: Product) -> str:
        a, b, bias = (p is not None and node.args[p] for p in product[1:4])
        if reason := support.refusal([value(x) for x in (a, b, bias) if x]):
            return reason
        if any(factor != 1 for factor in node.kwargs.values()):
            return "it has a factor alpha or beta"
        window = product.window
        options = [*window.stride, *window.dilation, *sum(window.padding, ()), window.groups]
        if not all(isinstance(option, int) for option in options):
            return "its stride, padding, dilation or groups are not constant"
        free = self._free_axes(product, value(a).ndim)
        if product.operation != WEIGHT_GRADIENT:  # `b` fixes the summed axis, whatever its symbol
            free += (value(a).ndim - 1 if product.operation == MATMUL else 1,)
        fixed = [size for axis, size in enumerate(value(a).shape) if axis not in free]
        return "" if all(map(nodes.is_static, [*fixed, *value(b).shape])) else TOO_MANY_SHAPES

    def _free_axes(self, product: Product, rank: int) -> Shape:
        """Those of the first input whose sizes a general kernel can take as arguments."""
        if product.operation == MATMUL:
            return (0,) if rank == 2 else ()
        return () if product.operation == WEIGHT_GRADIENT else (0, *range(2, rank))

    def _replace(self, node: Node, product: Product, result: Node) -> list[str]:
        """Returns the names of what is fused."""
        graph, operation = self._graph, product.operation
        a, b, bias = (None if p is None else node.args[p] for p in product[1:4])
        axis = value(result).ndim - 1 if operation == MATMUL else 1
        affine = None
        if product.like is None:
            affine = Affine(int(value(result).shape[axis]), value(result).dtype)
            affine = affine.with_bias(bias) if bias else affine
        # Under autocast, a parameter's gradient goes on to be converted.
        is_output = self._setting.is_backward and self._pinned.issuperset(result.users)
        chain = self._chains.after(result, axis, affine, is_output or operation == WEIGHT_GRADIENT)
        last, frame = chain.last, chain.frames[chain.last]
        is_frozen = b in self._constant and (bias is None or bias in self._constant)
        is_frozen &= operation != MATMUL or value(b).ndim == 2
        with graph.inserting_before(last):
            bias, start = self._affine_part(chain, product, bias, is_frozen)
            finished = chain.epilogue(start)
            formula, numbers = trace(lambda _: finished, 0)
            site = replace(
                self._site(product, chain, value(a), value(result).ndim),
                formula=formula if len(formula) > 1 else None,
                numbers=tuple(numbers),
            )
            packs = is_frozen and self._setting.packs
            if is_frozen and not packs and operation != MATMUL:
                b = layouts.in_order(b, kernels.channels_last_order(value(b).ndim))
            inputs = [a, b] if operation in GRADIENTS else [a, b, bias]
            shape = nodes.sizes_of(node.args[product.like]) if operation in GRADIENTS else []
            arguments = [*inputs, *chain.operands], shape, launches.text_of(site), packs
            launch = emit(graph, launches.LAUNCH, *arguments)
            new = frame.redone(launch)
        if not nodes.same_sizes(value(new).stride(), value(last).stride()):
            self._changed.add(new)
        self._substitute(last, new)
        for link in reversed(list(chain.frames)[:-1]):
            graph.erase_node(link)
        return chain.names

    def _substitute(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        if old in self._pinned:
            self._pinned.add(new)
            new.meta["traced"] = value(old)
        self._graph.erase_node(old)

    def _site(self, product: Product, chain: Chain, a: torch.Tensor, rank: int) -> Site:
        last, operation = chain.last, product.operation
        if operation == MATMUL:
            order = kernels.plain_order(rank)
        elif last in self._pinned and not chain.frames[last].views:
            order = kernels.order_of(value(last))
        else:
            order = kernels.channels_last_order(rank)
        free = self._free_axes(product, a.ndim)
        varying = [i for i in free if not nodes.is_static(a.shape[i])]
        # The rows of `x[:, 0]` have one shape, and another pitch for each length of `x`.
        varying = varying or [i for i in free if not nodes.is_static(a.stride(i))]
        dtype = value(last).dtype
        return Site(
            operation,
            order,
            *product.window,
            out_dtype=None if dtype == a.dtype else name_of_dtype(dtype, "the result"),
            dynamic=tuple(varying),
            specialised_shapes=_EVERY_SHAPE,
        )

    def _affine_part(
        self, chain: Chain, product: Product, bias: Node | None, is_frozen: bool
    ) -> tuple[Node | None, Value]:
        """The kernel's bias, and the value of the chain's affine part.

        A scale is never folded into the weights, where it could overflow or vanish in 16 bits.
        """
        affine, total = chain.affine, Value("input", (0,))
        if affine is None:
            return bias, total
        trailing_axes = len(product.window.stride)
        scale, shift = affine.scale, affine.shift
        is_constant = self._constant.issuperset(affine.leaves)
        if scale is None and (is_constant or not is_frozen):
            return None if shift is None else self.vectors.node(affine, shift, 0), total
        for term, combine in ((scale, operator.mul), (shift, operator.add)):
            if term is not None:
                total = combine(
                    total, chain.operand(self.vectors.node(affine, term, trailing_axes))
                )
        return None, total
