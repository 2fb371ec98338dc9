"""Cutting an imported graph where PyTorch has to run an operator.

Each run of our own nodes becomes one call. A view costs nothing, so only the tensor that it shows
is ever passed on, and PyTorch takes its own views of that.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tilewright.graph.nodes import Node, in_order
from tilewright.graph.ops import maps, reductions, views
from tilewright.ir import values
from tilewright.tiles.combine import Combine
from tilewright.torch.aten.importing import Imported
from tilewright.torch.aten.rules import aten, overloads
from tilewright.torch.aten.sizes import function_of
from tilewright.torch.graphs import nodes as traced

_SIZE_QUERIES = frozenset(overloads("sym_size.int sym_stride.int sym_numel sym_storage_offset"))
_MOST_CHECKS = 16  # in one map


@dataclass(eq=False)
class Segment:
    """It is called with a call's state and its `inputs`, and returns its `results`.

    `check` holds unless an index is out of range.
    """

    inputs: dict[Node, fx.Node]
    results: list[tuple[Node, fx.Node]]
    check: Node | None


def _all_inside(outside: list[Node]) -> Node | None:
    flags = [views.reshape(reductions.reduce(x, range(x.rank), Combine.MAX), ()) for x in outside]
    inside = [maps.mapped(operator.invert, flag) for flag in flags]
    while len(inside) > 1:
        inside[:_MOST_CHECKS] = [maps.mapped(lambda *x: values.all_of(x), *inside[:_MOST_CHECKS])]
    return inside[0] if inside else None


class Cutting:
    """`graph` takes a call's state and then the graph's arguments. Each of its `calls` is a node
    whose target is to be set to what runs the segment."""

    def __init__(
        self, module: fx.GraphModule, imported: Imported, frozen: Collection[fx.Node]
    ) -> None:
        self._imported, self.graph = imported, fx.Graph()
        self._state = self.graph.placeholder("state")
        self._copies: dict[fx.Node, fx.Node] = {}
        self._sources: dict[Node, fx.Node] = {}
        self.calls: dict[Segment, fx.Node] = {}
        self.left: list[fx.Node] = []
        # The segment that makes a node, or after which PyTorch does.
        self._stage: dict[fx.Node, int] = {}
        self._ours = defaultdict[int, list[fx.Node]](list)
        self._theirs = defaultdict[int, list[fx.Node]](list)
        self._passed_on: set[fx.Node] = set()
        self._schedule(module.graph, set(frozen))
        for stage in range(-1, max(self._ours, default=-1) + 1):
            self._add_segment(self._ours[stage])
            for node in self._theirs[stage]:
                self._add_theirs(node)
        self.graph.node_copy(module.graph.output_node(), self._real)

    def _is_ours(self, node: fx.Node) -> bool:
        source = node.args[0] if node.target is operator.getitem else node
        return source in self._imported.outside

    def _is_size(self, node: fx.Node) -> bool:
        """Whether it is a number that follows from the arguments' sizes."""
        value = traced.value(node)
        if node.op != "call_function" or not isinstance(value, torch.SymInt | int):
            return False
        symbols = value.node.expr.free_symbols if isinstance(value, torch.SymInt) else set()
        return node.target in _SIZE_QUERIES and symbols <= self._imported.sizes.examples.keys()

    def _bases(self, node: fx.Node) -> Iterator[fx.Node]:
        """What its inputs are, behind our views."""
        for x in node.all_input_nodes:
            if self._is_ours(x) and traced.is_view(x):
                yield from self._bases(x)
            elif not self._is_size(x):
                yield x

    def _schedule(self, graph: fx.Graph, fixed: set[fx.Node]) -> None:
        current, latest = 0, -1
        for node in graph.nodes:
            if self._is_size(node) or node.target is aten._assert_tensor_metadata.default:
                continue
            if self._is_ours(node) and traced.is_view(node):
                continue
            bases = [*self._bases(node)]
            if self._is_ours(node):
                tensors = [x for x in bases if x in self._imported.nodes]
                current = max(
                    [current, *(self._stage[x] + (not self._is_ours(x)) for x in tensors)]
                )
                self._stage[node] = current
                self._ours[current].append(node)
                if node.target is operator.getitem:
                    self._ours[current].pop()
                    self._stage[node] = self._stage[node.args[0]]
                    self._ours[self._stage[node]].append(node)
                elif not fixed.issuperset(tensors):
                    earlier = (x for x in tensors if self._stage[x] < current and x not in fixed)
                    self._passed_on.update(earlier)
                if fixed.issuperset(tensors):  # a later segment computes it again, at no cost
                    fixed.add(node)
                continue
            self._passed_on.update(bases)
            latest = max([latest, *(self._stage[x] for x in bases)])
            if traced.mutates(node) and self._ours[current]:  # all that read the old values first
                latest, current = current, current + 1
            self._stage[node] = -1 if node.op in ("placeholder", "get_attr") else latest
            if node.op != "output":
                self._theirs[self._stage[node]].append(node)

    def _real(self, node: fx.Node) -> fx.Node:
        """The new graph's node that has its value."""
        if node not in self._copies and self._is_size(node):
            value, symbols = traced.value(node), [*self._imported.sizes.examples]
            function = function_of(symbols, [value if isinstance(value, int) else value.node.expr])

            def size(state: Any) -> Any:
                return function(*state.symbols)[0]

            self._copies[node] = self.graph.call_function(size, (self._state,))
        elif node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self._real)
        return self._copies[node]

    def _add_theirs(self, node: fx.Node) -> None:
        copy = self._real(node)
        if node.op == "call_function":
            self.left.append(copy)
            copy.meta["reason"] = self._imported.left.get(node, "")
        if node in self._imported.nodes:
            self._sources[self._imported.nodes[node]] = node

    def _add_segment(self, members: list[fx.Node]) -> None:
        made = self._imported.nodes
        results = [(made[x], x) for x in members if x in self._passed_on and traced.is_tensor(x)]
        check = _all_inside([x for node in members for x in self._imported.outside.get(node, ())])
        roots = [*(node for node, _ in results), *filter(None, [check])]
        if not roots:
            return
        reached = in_order(roots, self._sources.__contains__)
        inputs = {node: self._sources[node] for node in reached if node in self._sources}
        arguments = self._state, *map(self._real, inputs.values())
        call = self.graph.call_function(print, arguments)
        self.calls[Segment(inputs, results, check)] = call
        for number, (node, original) in enumerate(results):
            self._copies[original] = self.graph.call_function(operator.getitem, (call, number))
            self._copies[original].meta["val"] = traced.value(original)
            self._sources.setdefault(node, original)
