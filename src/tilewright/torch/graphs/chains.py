"""The operators after a product that its kernel can compute too.

A chain is a run of pointwise operators and views, of which only the last is used outside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Graph, Node

from tilewright.api.tracing import Value, as_value
from tilewright.torch.graphs import nodes, pointwise
from tilewright.torch.graphs.nodes import aten, emit, value
from tilewright.torch.graphs.vectors import Affine

MAX_LINKS = 32


@dataclass(frozen=True)
class Frame:
    """How the views so far show the product: its rows may be split, and then its axes permuted."""

    views: tuple[Node, ...]
    axes: tuple[int, ...]  # where each axis was before any permutation
    channel_axis: int
    unpermuted_shape: tuple[int, ...] | None = None  # once the rows are split

    def through(self, view: Node) -> Frame | None:
        before, after = value(view.args[0]).shape, value(view).shape
        views = (*self.views, view)
        if view.target is aten.permute.default:
            order = [axis % len(after) for axis in view.args[1]]
            axes = tuple(self.axes[axis] for axis in order)
            return Frame(views, axes, order.index(self.channel_axis), self.unpermuted_shape)
        splits_rows = len(before) == 2 and nodes.same_sizes(before[-1:], after[-1:])
        if view.target is aten.reshape.default and splits_rows and not self.views:
            return Frame(views, tuple(range(len(after))), len(after) - 1, tuple(after))
        return None

    def admits(self, operand: Node) -> bool:
        """Rows can be joined again only if the operand has all of them, or none."""
        if self.unpermuted_shape is None:
            return True
        padded = (1,) * len(self.axes) + tuple(value(operand).shape)
        shape = [padded[-len(self.axes) :][axis] for axis in self._inverse]
        rows = (self.unpermuted_shape[:-1], (1,) * (len(shape) - 1))
        return nodes.is_static(shape[-1]) and any(nodes.same_sizes(shape[:-1], r) for r in rows)

    def undone(self, operand: Node) -> Node:
        """The operand as it broadcasts against the product itself."""
        graph = operand.graph
        if self._inverse != sorted(self.axes):
            while value(operand).ndim < len(self.axes):
                operand = emit(graph, aten.unsqueeze.default, operand, 0)
            operand = emit(graph, aten.permute.default, operand, self._inverse)
        if self.unpermuted_shape is not None and value(operand).ndim > 1:
            operand = emit(
                graph, aten.reshape.default, operand, [-1, int(value(operand).shape[-1])]
            )
        return operand

    def redone(self, result: Node) -> Node:
        for view in self.views:
            result = emit(result.graph, view.target, result, *view.args[1:])
        return result

    @property
    def _inverse(self) -> list[int]:
        return [self.axes.index(axis) for axis in range(len(self.axes))]


@dataclass
class Chain:
    """`affine` stands for the links up to `affine_end`. `frames` has each link, in order."""

    frames: dict[Node, Frame]
    affine: Affine | None
    affine_end: Node
    operands: list[Node] = field(default_factory=list)

    @property
    def last(self) -> Node:
        return next(reversed(self.frames))

    def operand(self, node: Node) -> Value:
        if node not in self.operands:
            self.operands.append(node)
        return Value("input", (self.operands.index(node) + 1,))

    def epilogue(self, start: Value) -> Value:
        """The last link's value, from that of `affine_end`. It makes nodes for its operands."""
        links, known = list(self.frames), {self.affine_end: start}
        dtype = value(links[0]).dtype

        def value_of(node: Node) -> Value:
            if node in known:
                return known[node]
            if (number := pointwise.constant_of(node)) is not None:
                return as_value(number)
            if _is_test(node, dtype):
                return pointwise.apply(node, value_of)
            return self.operand(self.frames[link].undone(node))

        for link in links[links.index(self.affine_end) + 1 :]:
            is_view = link in self.frames[link].views
            # The store rounds what the last link casts.
            apply = pointwise.apply if link is self.last else pointwise.apply_with_casts
            known[link] = known[link.args[0]] if is_view else apply(link, value_of)
        return known[self.last]

    @property
    def names(self) -> list[str]:
        """Of what is fused, as the user wrote it."""
        views = self.frames[self.last].views
        links = [link for link in list(self.frames)[1:] if link not in views]
        return list(dict.fromkeys(map(nodes.name_of, links)))


def _is_test(node: Node, dtype: torch.dtype) -> bool:
    """A comparison with a number, which a product of `dtype` would rather repeat than load."""
    return (
        pointwise.is_comparison(node)
        and len(node.all_input_nodes) == 1
        and pointwise.is_supported(node, dtype)
    )


class Chains:
    """`is_stored` says whether an operand will be in memory, whether or not a kernel reads it."""

    def __init__(self, graph: Graph, is_stored: Callable[[Node], bool]) -> None:
        self._is_stored = is_stored
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._mutations = [p for node, p in self._positions.items() if nodes.mutates(node)]

    def after(self, product: Node, channel_axis: int, affine: Affine | None, widens: bool) -> Chain:
        """The longest. Only with `widens` may its result have another type than the product's."""
        first = Frame((), tuple(range(value(product).ndim)), channel_axis)
        best = Chain({product: first}, affine, product)
        for chain in self._growing(best):
            last, dtype = chain.last, value(chain.last).dtype
            is_wanted = dtype == value(product).dtype or (widens and dtype is torch.float32)
            if is_wanted and _is_closed(chain.frames) and last not in chain.frames[last].views:
                best = chain
        return best

    def _growing(self, chain: Chain) -> Iterator[Chain]:
        product = chain.last
        start, dtype = self._positions[product], value(product).dtype
        limit = min((p for p in self._mutations if p > start), default=len(self._positions))
        while len(chain.frames) < MAX_LINKS:
            users = {user for link in chain.frames for user in link.users} - chain.frames.keys()
            node = min(users, key=lambda user: self._positions.get(user, -1), default=None)
            if not 0 <= self._positions.get(node, -1) < limit or not nodes.is_tensor(node):
                return
            if (longer := self._extended(chain, node, dtype)) is None:
                return
            yield (chain := longer)

    def _extended(self, chain: Chain, node: Node, dtype: torch.dtype) -> Chain | None:
        last, frame = chain.last, chain.frames[chain.last]
        is_next = len(last.users) == 1 and _is_closed(chain.frames)
        affine = chain.affine if is_next and chain.affine_end is last else None
        if nodes.is_view(node):
            if not is_next or (viewed := frame.through(node)) is None:
                return None
            end = node if affine else chain.affine_end
            return replace(chain, frames={**chain.frames, node: viewed}, affine_end=end)
        is_supported = pointwise.is_supported(node, dtype)
        if not nodes.same_sizes(value(node).shape, value(last).shape):
            return None
        frames = {**chain.frames, node: frame}
        if affine and is_supported and (folded := affine.after(node, last, frame.channel_axis)):
            return Chain(frames, folded, node)
        operands = (x for x in node.all_input_nodes if x not in chain.frames)
        if is_supported and all(self._admits(x, frame, dtype) for x in operands):
            return replace(chain, frames=frames, operands=[])
        return None

    def _admits(self, operand: Node, frame: Frame, dtype: torch.dtype) -> bool:
        if pointwise.constant_of(operand) is not None:
            return True
        operand = operand.args[0] if _is_test(operand, dtype) else operand
        return frame.admits(operand) and self._is_stored(operand)


def _is_closed(links: Mapping[Node, Frame]) -> bool:
    return all(user in links for link in list(links)[:-1] for user in link.users)
