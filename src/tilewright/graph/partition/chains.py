"""The maps that follow a product, and so can be its epilogue."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import Attention, Map, Node, View
from tilewright.graph.partition.launches import Placement
from tilewright.ir.expr import Expr

_LONGEST = 48


@dataclass(frozen=True)
class Chain:
    """`members` has each node's indices, in terms of the product's own `dims`.

    It could stop at any of its `ends`, as nothing else reads the members before one.
    """

    product: Node
    dims: Dims
    members: dict[Node, tuple[Expr, ...]]
    ends: list[Node]

    def can_compute(
        self, node: Node, indices: Sequence[Expr], placed: Mapping[Node, Placement]
    ) -> bool:
        """Whether each stored tensor behind that element has strides in the product's axes."""
        source, inner = self.dims.source_of(node, indices, placed)
        if at := placed.get(source):
            offset = self.dims.tightened(at.offset(inner))
            return self.dims.strides_of(offset, self.members[self.product]) is not None
        inputs = source.inputs if isinstance(source, Map) else ()
        return all(self.can_compute(x, inner, placed) for x in inputs)


def chain_after(
    product: Node,
    users: Mapping[Node, Collection[Node]],
    numbers: Mapping[Node, int],
    results: Collection[Node],
    taken: Collection[Node],
) -> Chain:
    """`numbers` count the nodes in an order of computing them. Those `taken` are other chains'."""
    dims = Dims()
    members, ends = {product: tuple(map(dims.new, product.shape))}, [product]
    waiting: list[tuple[int, Node]] = []
    last = product
    while last not in results and len(members) < _LONGEST and not isinstance(product, Attention):
        for user in users[last]:
            if (entry := (numbers[user], user)) not in waiting:
                heapq.heappush(waiting, entry)
        last = heapq.heappop(waiting)[1]
        given = [members[x] for x in last.inputs if x in members]
        if last in taken or (indices := _indices_of(last, given, dims)) is None:
            break
        members[last] = indices
        if not waiting and isinstance(last, Map) and (last in results or not last.only_widens):
            ends.append(last)
    kept = {x: at for x, at in members.items() if numbers[x] <= numbers[ends[-1]]}
    return Chain(product, dims, kept, ends)


def _indices_of(
    node: Node, given: Sequence[tuple[Expr, ...]], dims: Dims
) -> tuple[Expr, ...] | None:
    if isinstance(node, View) and node.inverse is not None:
        return dims.shown_at(node, given[0])
    is_alike = all(each == given[0] for each in given)
    return given[0] if isinstance(node, Map) and is_alike and not node.reads_positions else None
