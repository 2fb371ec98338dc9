"""What a backward graph computes again, so that the forward graph need not store it.

Autograd saves the input of a norm and that of the activation after it, and under autocast a float32
copy too. All follow from the first and the norm's statistics, in a few instructions.
An upsampling's indices and a causal mask are made again too, so that gradients can see their form.
A maximum's indices are saved in a narrower type.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.torch import traced
from tilewright.torch.attention.operators import BACKWARD

aten = torch.ops.aten
_NORMS = aten.native_group_norm.default, aten._native_batch_norm_legit_functional.default
_DEEPEST = 24
_SOURCES = aten.arange, aten.scalar_tensor, aten.full, aten.ones
_READ_POSITIONS = aten._unsafe_index_put.default, BACKWARD
_CAST, _INDEX_TYPES = aten._to_copy.default, (torch.int16, torch.int32)
_POOL_GRADIENTS = {getattr(aten, f"max_pool{n}d_with_indices_backward").default: n for n in (2, 3)}
_ACTIVATIONS = {f"{name}_backward" for name in ("hardtanh", "hardswish", "leaky_relu", "mish")}


def _normalised(
    x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The statistics are each channel's, or each image's and group's."""

    def by_channel(each: Tensor) -> Tensor:
        each = each.repeat_interleave(x.shape[1] // each.shape[-1], -1)
        return each.reshape(*each.shape, *[1] * (x.ndim - 2))

    y = (x - by_channel(mean)) * by_channel(inverse)
    y = y if weight is None else y * by_channel(weight)
    return torch.empty_like(x).copy_(y if bias is None else y + by_channel(bias))


_LIBRARY = torch.library.Library("tilewright_private", "DEF")
_LIBRARY.define(
    "normalised(Tensor x, Tensor mean, Tensor inverse, Tensor? weight, Tensor? bias) -> Tensor"
)
_LIBRARY.impl("normalised", _normalised, "CompositeExplicitAutograd")
NORMALISED = torch.ops.tilewright_private.normalised.default


def _is_plain_view(node: fx.Node) -> bool:
    is_view = traced.is_operator(node) and traced.is_view(node) and traced.is_tensor(node)
    return is_view and node.target is not aten.as_strided.default


def _aliases(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for user in filter(traced.is_view, node.users):
        yield from _aliases(user)


def _is_private(node: fx.Node) -> bool:
    """Whether the caller has no view of it, through which to change it before the backward pass."""
    while traced.is_view(node):
        node = node.all_input_nodes[0]
    is_returned = any(user.op == "output" for x in _aliases(node) for user in x.users)
    return node.op == "call_function" and not is_returned


def _widens(node: fx.Node) -> bool:
    if node.target is not _CAST:
        return False
    old, new = traced.value(source := node.all_input_nodes[0]), traced.value(node)
    is_float = old.is_floating_point() and new.is_floating_point() and old.device == new.device
    return is_float and old.element_size() < new.element_size() and _is_private(source)


def _from_sizes(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The tensors that follow from no other, as an upsampling's indices and a causal mask do."""
    depths: dict[fx.Node, int] = {}
    for node in (x for x in nodes if traced.is_tensor(x) and traced.is_operator(x)):
        op, tensors = node.target, [*filter(traced.is_tensor, node.all_input_nodes)]
        is_pure = torch.Tag.nondeterministic_seeded not in op.tags and not traced.mutates(node)
        if is_pure and op.namespace in ("aten", "prims") and all(x in depths for x in tensors):
            depth = max((depths[x] + 1 for x in tensors), default=0)
            if depth < _DEEPEST and (tensors or op.overloadpacket in _SOURCES):
                depths[node] = depth
    return {*depths}


def _is_pointwise(node: fx.Node) -> bool:
    return traced.is_operator(node) and (
        torch.Tag.pointwise in node.target.tags or traced.origin_of(node) in _ACTIVATIONS
    )


def _statistics(node: fx.Node) -> list[fx.Node]:
    """If it is a norm's result, the mean and the inverse deviation that were saved with it."""
    if node.target is not operator.getitem or node.args[1] or node.args[0].target not in _NORMS:
        return []
    norm = node.args[0]
    parts = {user.args[1]: user for user in norm.users}
    weight, bias = norm.args[1:3]
    is_safe = bias is None or (weight is not None and not any(map(traced.mutates, bias.users)))
    is_exact = all(n in parts and traced.value(parts[n]).element_size() > 2 for n in (1, 2))
    return [parts[1], parts[2]] if is_safe and is_exact else []


class _Recomputing:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._made = graph, dict[fx.Node, fx.Node]()
        self._of_sizes = _from_sizes(graph.nodes)

    def _call(self, like: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._made[like] = self._graph.call_function(target, args, kwargs)
        node.meta = like.meta | {"partitioner_tag": "is_backward"}
        with (value := traced.value(like)).fake_mode:
            node.meta["val"] = value.detach()
        return node

    def _viewed(self, node: fx.Node) -> fx.Node:
        """A view is made again, since saving it would hold its base to the traced strides."""
        if node in self._made or not _is_plain_view(node):
            return self._made.get(node, node)
        source, *rest = node.args
        return self._call(node, node.target, self._viewed(source), *rest, **node.kwargs)

    def spelled_out(self, node: fx.Node) -> fx.Node:
        """An index or a mask, with all that follows from sizes made again."""
        if node in self._made or not self._shows_sizes(node):
            return self._made.get(node, node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.spelled_out)
        return self._call(node, node.target, *args, **kwargs)

    def _shows_sizes(self, node: fx.Node) -> bool:
        if node in self._of_sizes:
            return True
        tensors = [*filter(traced.is_tensor, node.all_input_nodes)]
        is_simple = _is_plain_view(node) or node.target is aten.bitwise_and.Tensor
        return is_simple and all(map(_is_private, tensors)) and any(map(self._shows_sizes, tensors))

    def again(self, node: fx.Node, is_pointwise: bool) -> fx.Node:
        """The node itself, if it is better saved. Only a pointwise reader takes a norm in."""
        if node in self._made:
            return self._made[node]
        if _widens(node):
            return self._call(node, node.target, self._viewed(node.args[0]), **node.kwargs)
        if is_pointwise and (statistics := _statistics(node)):
            x, weight, bias = node.args[0].args[:3]
            return self._call(node, NORMALISED, self.again(x, False), *statistics, weight, bias)
        if _is_plain_view(node) or node.target is aten.clone.default:
            source, *rest = node.args
            if (new := self.again(source, is_pointwise)) is not source:
                return self._call(node, node.target, new, *rest, **node.kwargs)
        return node

    def _narrowly_saved(self, indices: fx.Node, pooled: fx.Node, rank: int) -> fx.Node:
        """They count the positions of one plane, for which 64 bits are far too many."""
        count = math.prod(traced.value(pooled).shape[-rank:])
        fitting = (x for x in _INDEX_TYPES if statically_known_true(count <= torch.iinfo(x).max))
        if not (dtype := next(fitting, None)):
            return indices
        with self._graph.inserting_after(indices), (value := traced.value(indices)).fake_mode:
            narrow = self._graph.call_function(_CAST, (indices,), {"dtype": dtype})
            narrow.meta = indices.meta | {"val": value.to(dtype)}
        return self._call(indices, _CAST, narrow, dtype=torch.int64)

    def read_by(self, user: fx.Node, node: fx.Node) -> fx.Node:
        """What a node of the backward graph reads in place of a forward one."""
        if user.target in _POOL_GRADIENTS and node is user.args[7]:
            return self._narrowly_saved(node, user.args[1], _POOL_GRADIENTS[user.target])
        if user.target in _READ_POSITIONS and not traced.value(node).is_floating_point():
            return self.spelled_out(node)
        return self.again(node, _is_pointwise(user))


def _recompute(graph: fx.Graph, forward: set[fx.Node], backward: Iterable[fx.Node]) -> None:
    recomputing = _Recomputing(graph)
    for user in backward:
        if user.op != "call_function" or isinstance(traced.value(user), torch.SymInt):
            continue
        with graph.inserting_before(user):
            for x in user.all_input_nodes:
                if x in forward and traced.is_tensor(x):
                    user.replace_input_with(x, recomputing.read_by(user, x))


def _is_strided(node: fx.Node) -> bool:
    return traced.is_tensor(node) and traced.value(node).layout is torch.strided


def partition(joint: fx.GraphModule, *args: Any, **keywords: Any) -> Any:
    """As PyTorch's default. A graph with checkpoints has chosen for itself what to save."""
    nodes = [*joint.graph.nodes]
    tags = [x.meta.get("partitioner_tag") for x in nodes]
    if "is_forward" in tags and not any("recompute" in x.meta for x in nodes):
        count = len(tags) - tags[::-1].index("is_forward")
        _recompute(joint.graph, {*nodes[:count]}, nodes[count:])
    given = filter(_is_strided, joint.graph.find_nodes(op="placeholder"))
    held = {traced.storage_key(traced.value(x)) for x in given}
    forward, backward = default_partition(joint, *args, **keywords)
    for x in filter(_is_strided, backward.graph.find_nodes(op="placeholder")):
        if (key := traced.storage_key(traced.value(x))) not in held:
            x.meta[traced.STORAGE] = key
    return forward, backward
