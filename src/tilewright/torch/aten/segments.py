"""Cutting an imported graph where PyTorch has to run an operator.

Each run of our own nodes becomes one call. A view costs nothing, so only the tensor that it shows
is ever passed on, and PyTorch takes its own views of that.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tilewright.graph.nodes import Node, in_order
from tilewright.graph.ops import lookups
from tilewright.torch import traced
from tilewright.torch.aten.importing import Imported
from tilewright.torch.aten.rules import aten, overloads
from tilewright.torch.aten.sizes import function_of

_SIZE_QUERIES = frozenset(overloads("sym_size.int sym_stride.int sym_numel sym_storage_offset"))


@dataclass(eq=False)
class Segment:
    """It is called with a call's state and a list of its `inputs`, and returns its `results`.

    Those that are `saved` go only to a backward graph, and may have any strides. `check` holds
    unless an index is out of range.
    """

    inputs: dict[Node, fx.Node]
    results: list[tuple[Node, fx.Node]]
    saved: set[fx.Node]
    updates: list[tuple[Node, Node]]  # a value, and the input that it overwrites
    check: Node | None


def with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    if all(a == b or n == 1 for a, b, n in zip(x.stride(), strides, x.shape, strict=True)):
        return x
    own = tuple(slice(None) if step else slice(1) for step in strides)
    copy = x.new_empty_strided(x.shape, strides)
    copy[own] = x[own]
    return copy


def _boxed(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """In a statement of its own, after which the graph's code drops those that it has done with."""
    return [*tensors]


class Cutting:
    """`graph` takes a call's state and a list of the graph's arguments, which it empties. Each of
    its `calls` is a node whose target is to be set to what runs the segment."""

    def __init__(
        self, module: fx.GraphModule, imported: Imported, frozen: Collection[fx.Node]
    ) -> None:
        self._imported, self.graph = imported, fx.Graph()
        self._state = self.graph.placeholder("state")
        self._copies: dict[fx.Node, fx.Node] = {}
        arguments = self.graph.placeholder("arguments")
        for number, node in enumerate(module.graph.find_nodes(op="placeholder")):
            self._copies[node] = self.graph.call_function(operator.getitem, (arguments, number))
            self._copies[node].meta = node.meta.copy()
        self.graph.call_method("clear", (arguments,))
        self._sources: dict[Node, fx.Node] = {}
        self.calls: dict[Segment, fx.Node] = {}
        self.left: list[fx.Node] = []
        # The segment that makes a node, or after which PyTorch does.
        self._stage: dict[fx.Node, int] = {}
        self._ours = defaultdict[int, list[fx.Node]](list)
        self._theirs = defaultdict[int, list[fx.Node]](list)
        self._passed_on: set[fx.Node] = set()
        self._updates: list[fx.Node] = []
        self._as_traced: set[fx.Node] = set()  # whose strides someone counts on
        self._schedule(module.graph, set(frozen))
        self._passed_on |= self._as_traced
        self._restrided: dict[fx.Node, fx.Node] = {}
        for stage in range(-1, max([*self._ours, *self._theirs], default=-1) + 1):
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

    def _seen(self, output: fx.Node) -> Iterator[fx.Node]:
        """The tensors behind all but the plain ones that are saved for a backward pass."""
        kinds = [type(x).__name__ for x in output.meta.get("desc") or ()]
        for x, kind in itertools.zip_longest(output.args[0], kinds, fillvalue=""):
            if isinstance(x, fx.Node) and self._is_ours(x) and traced.is_view(x):
                yield from self._bases(x)
            elif isinstance(x, fx.Node) and not kind.startswith("SavedForBackwards"):
                yield x

    def _can_update(self, target: fx.Node, source: Any) -> bool:
        old, new = (self._imported.nodes.get(x) for x in (target, source))
        is_alike = old and new and (old.shape, old.type) == (new.shape, new.type)
        return bool(is_alike) and target.op == "placeholder"

    def _schedule(self, graph: fx.Graph, fixed: set[fx.Node]) -> None:
        current, latest = 0, -1
        for node in list(graph.nodes)[-2::-1]:
            if node.target is not aten.copy_.default:
                break
            self._updates.append(node)
        if not all(self._can_update(*node.args[:2]) for node in self._updates):
            self._updates = []
        for node in graph.nodes:
            if self._is_size(node) or node.target is aten._assert_tensor_metadata.default:
                continue
            if self._is_ours(node) and traced.is_view(node):
                continue
            bases = [*self._bases(node)]
            if node.op == "output" and self._updates:
                current = max(current, latest + 1)
                self._ours[current] += self._updates
                sources = (
                    x for each in self._updates for x in self._bases(each) if self._is_ours(x)
                )
                self._as_traced.update(x for x in sources if self._stage[x] < current)
            if node in self._updates:
                self._stage[node] = -1
                continue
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
                    self._as_traced.update(filter(self._is_ours, earlier))
                if fixed.issuperset(tensors):  # a later segment computes it again, at no cost
                    fixed.add(node)
                continue
            self._passed_on.update(bases)
            self._as_traced.update(self._seen(node) if node.op == "output" else bases)
            latest = max([latest, *(self._stage[x] for x in bases)])
            if traced.mutates(node) and self._ours[current]:  # all that read the old values first
                latest, current = current, current + 1
            self._stage[node] = -1 if node.op in ("placeholder", "get_attr") else latest
            if node.op != "output":
                self._theirs[self._stage[node]].append(node)

    def _real(self, node: fx.Node) -> fx.Node:
        """The new graph's node that has its value."""
        if node not in self._copies and self._is_size(node):
            function = self._function_of([traced.value(node)])

            def size(state: Any) -> Any:
                return function(*state.symbols)[0]

            self._copies[node] = self.graph.call_function(size, (self._state,))
        elif node not in self._copies:
            self._copies[node] = self.graph.node_copy(node, self._real)
        return self._copies[node]

    def _with_traced_strides(self, node: fx.Node, copy: fx.Node) -> fx.Node:
        strides = self._function_of(traced.value(node).stride())

        def restrided(state: Any, x: torch.Tensor) -> torch.Tensor:
            return with_strides(x, strides(*state.symbols))

        call = self.graph.call_function(restrided, (self._state, copy))
        call.meta["val"] = traced.value(node)
        return call

    def _function_of(self, sizes: Iterable[Any]) -> Callable[..., Any]:
        terms = [x if isinstance(x, int) else x.node.expr for x in sizes]
        return function_of([*self._imported.sizes.examples], terms)

    def _add_theirs(self, node: fx.Node) -> None:
        copy = self._real(node)
        if node in self._imported.orders and node in self._as_traced:
            self._restrided[node] = copy
            self._copies[node] = self._with_traced_strides(node, copy)
        if node.op == "call_function":
            self.left.append(copy)
            copy.meta["reason"] = self._imported.left.get(node, "")
        if node in self._imported.nodes:
            self._sources[self._imported.nodes[node]] = node

    def _add_segment(self, members: list[fx.Node]) -> None:
        made = self._imported.nodes
        passed = (x for x in members if x in self._passed_on and x not in self._updates)
        results = [(made[x], x) for x in passed if traced.is_tensor(x)]
        self._copies |= {x: self._real(x.args[0]) for x in members if x in self._updates}
        check = lookups.none_of(
            [x for node in members for x in self._imported.outside.get(node, ())]
        )
        updates = [(made[x.args[1]], made[x.args[0]]) for x in members if x in self._updates]
        roots = [*(node for node, _ in results), *itertools.chain(*updates), *filter(None, [check])]
        if not roots:
            return
        reached = in_order(roots, self._sources.__contains__)
        inputs = {node: self._sources[node] for node in reached if node in self._sources}
        tensors = tuple(self._restrided.get(x) or self._real(x) for x in inputs.values())
        box = self.graph.call_function(_boxed, tensors)
        call = self.graph.call_function(print, (self._state, box))
        self.calls[
            Segment(inputs, results, {x for _, x in results} - self._as_traced, updates, check)
        ] = call
        for number, (node, original) in enumerate(results):
            self._copies[original] = self.graph.call_function(operator.getitem, (call, number))
            self._copies[original].meta["val"] = traced.value(original)
            self._sources.setdefault(node, original)
