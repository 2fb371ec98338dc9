"""A scale and a shift for each channel, which a run of affine operators comes down to.

Batch norm and a bias are `sum * scale + shift`, where both vectors are small formulas of the
model's parameters. They are worked out once a call, and not for each element of the result.

Only a batch norm's factor is multiplied into an earlier scale or shift, as PyTorch's own kernel
does. Any other could be infinite or huge, and make NaN where the model's order of steps does not.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright.api.tracing import Value, trace
from tilewright.problems.formula import Formula
from tilewright.torch.graphs import nodes, pointwise
from tilewright.torch.graphs.nodes import aten, emit, value
from tilewright.torch.operators import LIBRARY

_MAX_DEPTH = 12
_RESHAPES = (aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.permute.default)
_ATEN = {"add": aten.add.Tensor, "sub": aten.sub.Tensor, "mul": aten.mul.Tensor}
_ATEN |= {"div": aten.div.Tensor, "neg": aten.neg.default, "sqrt": aten.sqrt.default}
_SWAPPED = {"add": ("add", None), "sub": ("add", aten.neg.default)}
_SWAPPED |= {"mul": ("mul", None), "div": ("mul", aten.reciprocal.default)}

# Inductor's own `cat` makes a view for each vector, which costs the host as much as the layers do.
LIBRARY.define("_join(Tensor[] vectors) -> Tensor")
LIBRARY.impl("_join", torch.cat, "CompositeExplicitAutograd")
JOIN = torch.ops.tilewright._join.default


@dataclass(frozen=True)
class Affine:
    """None is a scale of one, or a shift of zero. Input `i` of a formula is `leaves[i]`."""

    channels: int
    dtype: torch.dtype
    scale: Value | None = None
    shift: Value | None = None
    leaves: tuple[Node, ...] = ()

    def after(self, node: Node, source: Node, axis: int) -> Affine | None:
        """With `node` applied to `source`, which has its channels along `axis`."""
        if node.target in pointwise.CONVERSIONS:
            return None if pointwise.is_cast(node) else self
        is_product = node.target is aten.mul.Tensor
        if node.kwargs or not (is_product or node.target in pointwise.ADDITIONS):
            return None
        is_first = self.scale is None and self.shift is None
        if is_product and not (is_first or nodes.name_of(node) == "batch_norm"):
            return None
        first, other = node.args
        if first is not source and node.target in (aten.add.Tensor, aten.mul.Tensor):
            first, other = other, first
        if first is not source or not self._lies_along(other, value(source).ndim - axis):
            return None
        leaves = list(self.leaves)
        if (term := self._term(other, leaves)) is None:
            return None
        grown = replace(self, leaves=tuple(leaves))
        if is_product:
            return grown._times(term)
        return grown._plus(term if node.target is aten.add.Tensor else -term)

    def with_bias(self, bias: Node) -> Affine | None:
        leaves: list[Node] = []
        term = self._term(bias, leaves) if self._lies_along(bias, 1) else None
        return None if term is None else replace(self, shift=term, leaves=tuple(leaves))

    def _times(self, term: Value) -> Affine:
        scale = term if self.scale is None else self.scale * term
        return replace(self, scale=scale, shift=None if self.shift is None else self.shift * term)

    def _plus(self, term: Value) -> Affine:
        return replace(self, shift=term if self.shift is None else self.shift + term)

    def _lies_along(self, node: object, axes_from_the_end: int) -> bool:
        if not nodes.is_tensor(node) or not self._is_vector(node):
            return False
        return nodes.same_sizes(
            value(node).shape[-axes_from_the_end:], (self.channels, *[1] * (axes_from_the_end - 1))
        )

    def _is_vector(self, node: Node) -> bool:
        shape = value(node).shape
        if not all(map(nodes.is_static, shape)):
            return False
        return bool(value(node).numel() == self.channels == max(shape, default=1))

    def _term(self, node: Node, leaves: list[Node], depth: int = 0) -> Value | None:
        """The node as a formula of the graph's inputs, which are added to `leaves`."""
        if depth > _MAX_DEPTH or not nodes.is_tensor(node) or not self._is_vector(node):
            return None
        if node.op == "placeholder":
            leaves.append(node)
            return Value("input", (len(leaves) - 1,))
        if node.target in _RESHAPES:
            return self._term(node.args[0], leaves, depth + 1)
        if node.target not in pointwise.ARITHMETIC or not pointwise.is_supported(node, self.dtype):
            return None
        if pointwise.is_cast(node) and pointwise.is_cast(node.args[0]):  # down and up again
            return None
        terms = {x: self._term(x, leaves, depth + 1) for x in node.all_input_nodes}
        known = {x: term for x, term in terms.items() if term is not None}
        return pointwise.apply(node, known.__getitem__) if len(known) == len(terms) else None


class Vectors:
    """Makes the nodes for scales and shifts.

    Those that are computed on every call and share a formula are one long vector, so that a network
    launches a few small kernels in all, and not a few for each layer.
    """

    def __init__(self, graph: Graph, constant: Collection[Node]) -> None:
        self._graph, self._constant = graph, constant
        self._requests: defaultdict[Hashable, list[tuple[Node, list[Node]]]] = defaultdict(list)

    def node(self, affine: Affine, term: Value, trailing_axes: int) -> Node:
        """Shaped `(channels, 1, ...)`. It may be a stand-in, until `finish`."""
        formula, numbers = trace(lambda _: term, 0)
        used = [affine.leaves[fields[0]] for name, *fields in formula if name == "input"]
        real = torch.promote_types(affine.dtype, torch.float32)
        shape = (affine.channels, *[1] * trailing_axes)
        if len(formula) == 1 and value(used[0]).dtype in (real, affine.dtype):
            return nodes.reshaped(used[0], shape)
        formula = tuple(step[:1] if step[0] == "input" else step for step in formula)
        if all(leaf in self._constant for leaf in used):
            flat = [nodes.converted(nodes.reshaped(leaf, shape[:1]), real) for leaf in used]
            return nodes.reshaped(self._evaluate(formula, numbers, flat), shape)
        stand_in = emit(self._graph, aten.new_empty.default, used[0], shape, dtype=real)
        kinds = tuple((value(leaf).dtype, value(leaf).device) for leaf in used)
        self._requests[formula, tuple(numbers), trailing_axes, real, kinds].append((stand_in, used))
        return stand_in

    def finish(self) -> None:
        graph = self._graph
        joined: dict[Hashable, Node] = {}
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            for key, requests in self._requests.items():
                assert isinstance(key, tuple)
                formula, numbers, trailing_axes, real, _ = key
                columns = list(zip(*(leaves for _, leaves in requests), strict=True))
                for column in columns:
                    if (column, real) not in joined:
                        flat = [nodes.reshaped(x, [value(x).numel()]) for x in column]
                        whole = emit(graph, JOIN, flat) if flat[1:] else flat[0]
                        joined[column, real] = nodes.converted(whole, real)
                result = self._evaluate(formula, numbers, [joined[c, real] for c in columns])
                sizes = [len(value(stand_in)) for stand_in, _ in requests]
                result = nodes.reshaped(result, [sum(sizes), *[1] * trailing_axes])
                parts = emit(graph, aten.split_with_sizes.default, result, sizes)
                for position, (stand_in, _) in enumerate(requests):
                    stand_in.replace_all_uses_with(emit(graph, operator.getitem, parts, position))

    def _evaluate(self, formula: Formula, numbers: Sequence[float], inputs: list[Node]) -> Node:
        done: list[Any] = []
        pending = iter(inputs)
        for name, *fields in formula:
            if name == "input":
                done.append(next(pending))
            elif name in ("number", "integer"):
                done.append(numbers[fields[0]] if name == "number" else fields[0])
            else:
                first, *rest = (done[position] for position in fields)
                if not isinstance(first, Node):  # ATen takes a number only in second place
                    name, inverse = _SWAPPED[name]
                    other = emit(self._graph, inverse, rest[0]) if inverse else rest[0]
                    first, rest = other, [first]
                done.append(emit(self._graph, _ATEN[name], first, *rest))
        return done[-1]
