"""Computing only the parts of a matmul that are read.

A classifier reads one token of its last layer, so that layer needs only that query. A gate
multiplies the two halves of a matmul's columns, and as two matmuls one can be the other's epilogue.

What each reader needs is passed back through views, maps, sums and products, as a range along each
axis. The graph is then made again, with a node for each part.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence, Set
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tilewright.graph.indices import Dims, recombined
from tilewright.graph.nodes import (
    Attention,
    Map,
    Matmul,
    NarrowMatmul,
    Node,
    Product,
    Reduce,
    Shape,
    View,
    position,
    positions,
)
from tilewright.graph.ops import views
from tilewright.graph.partition.launches import span
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.rewrite import substituter
from tilewright.problems.scores import Band

_MATMULS = Matmul, NarrowMatmul
_MOST_PARTS = 3  # as Q, K and V are
_MOST_READ = 0.75  # of a node, for its parts to be worth nodes of their own


class Range(NamedTuple):
    start: Index
    size: Index
    step: Index = 1


Box: TypeAlias = tuple[Range, ...]


def _whole(shape: Shape) -> Box:
    return tuple(Range(0, size) for size in shape)


def _sizes(box: Box) -> Shape:
    return tuple(x.size for x in box)


def _inside(box: Box, indices: Sequence[Expr]) -> list[Expr]:
    """A node's own indices, for those of an element of its part."""
    pairs = zip(box, indices, strict=True)
    return [arith.as_index(x.start if x.size == 1 else x.start + x.step * at) for x, at in pairs]


def _through(view: View, box: Box) -> tuple[Box, tuple[Expr, ...]]:
    """The part of its input that a part of a view shows, and the indices into that."""
    dims, ranges, indices = Dims(), [], []
    axes = [*map(dims.new, _sizes(box))]
    inner = substituter(dict(zip(positions(view.rank), _inside(box, axes), strict=True)))
    outer = substituter({x: position(n) for n, x in enumerate(axes) if isinstance(x, Var)})
    for index, size in zip(view.indices, view.inputs[0].shape, strict=True):
        at = recombined(dims.tightened(inner(index)))
        used = dims.used_by([at])
        linear = dims.strides_of(at, used)
        if linear and used[1:]:
            reach = span(tuple(dims[x] for x in used), linear[0])
            is_less = isinstance(reach, int) and isinstance(size, int) and reach < size
            ranges.append(Range(linear[1], reach) if is_less else Range(0, size))
            indices.append(outer(at - ranges[-1].start))
        elif linear and used:
            ranges.append(Range(linear[1], dims[used[0]], arith.plain(linear[0][0])))
            indices.append(outer(used[0]))
        else:
            ranges.append(Range(linear[1], 1) if linear else Range(0, size))
            indices.append(arith.as_index(0) if linear else outer(at))
    return tuple(ranges), tuple(indices)


def _needs(node: Node, box: Box) -> list[Box]:
    """Of each input, for that part of a node which `_can_narrow`."""
    if isinstance(node, View):
        return [_through(node, box)[0]]
    if isinstance(node, Reduce):
        return [box + _whole(node.reduced)]
    if isinstance(node, _MATMULS):
        a, *others = node.inputs
        columns = ((*box[:-2], Range(0, x.shape[-2]), box[-1]) for x in others)
        return [(*box[:-1], Range(0, a.shape[-1])), *columns]
    if isinstance(node, Attention):
        q, k, v, *masks = (_whole(x.shape) for x in node.inputs)
        q, *masks = ((*x[:-2], box[-2], x[-1]) if x[-2].size != 1 else x for x in (q, *masks))
        return [q, k, v, *masks]
    return [box] * len(node.inputs)


def _can_narrow(node: Node, boxes: Iterable[Box]) -> bool:
    if isinstance(node, _MATMULS):  # packed weights serve all sizes, so their columns cannot vary
        columns = {x[-1] for x in boxes} - {Range(0, node.shape[-1])}
        is_stacked = all(x.shape[:-2] == node.shape[:-2] for x in node.inputs)
        return (
            is_stacked
            and not node.zero_points
            and all(isinstance(n, int) for each in columns for n in each)
        )
    if type(node) is Attention:  # where no query's result depends on its position
        whole = _whole(node.shape)
        are_queries = all((x[:-2], x[-1]) == (whole[:-2], whole[-1]) for x in boxes)
        is_even = node.band == Band() and not node.dropout
        return are_queries and is_even and all(x.rank > 1 for x in node.inputs)
    return node.is_plain if isinstance(node, View) else isinstance(node, Map | Reduce)


class _Demand:
    """The `parts` to compute of each node that is not wanted whole. Only `slices` begin any."""

    def __init__(
        self,
        order: Sequence[Node],
        roots: Iterable[Node],
        kept: Container[Node],
        slices: Container[Node],
    ) -> None:
        self.parts: dict[Node, list[Box]] = {}
        self._readers = defaultdict[Node, list[Node]](list)
        asked, wholes = defaultdict[Node, dict[Box, None]](dict), set(roots)
        for node in reversed(order):
            boxes = [*asked[node]]
            if not (node in wholes or node in kept or node.team) and self._pays(node, boxes):
                self.parts[node] = boxes
            for x in node.inputs:
                self._readers[x].append(node)
            if node in self.parts or node in slices:
                for box in self.parts.get(node, [_whole(node.shape)]):
                    for x, need in zip(node.inputs, _needs(node, box), strict=True):
                        asked[x][need] = None
            else:
                wholes.update(node.inputs)

    def _pays(self, node: Node, boxes: Sequence[Box]) -> bool:
        if len(boxes) > _MOST_PARTS or _whole(node.shape) in boxes or not _can_narrow(node, boxes):
            return False
        read = sum(typical(arith.product(_sizes(x))) for x in boxes) / node.typical_elements
        are_halves = read <= 1 and len(boxes) == 2 and boxes[0][:-1] == boxes[1][:-1]
        return read <= _MOST_READ or (are_halves and self._is_gate(node))

    def _is_gate(self, node: Node) -> bool:
        """Whether it is on the way to slices that only maps read."""
        return all(
            reader in self.parts or all(isinstance(x, Map) for x in self._readers[reader])
            for reader in self._readers[node]
        )

    def slices_of_products(self, order: Sequence[Node]) -> set[Node]:
        """The views at which those parts begin that reach a product."""
        found = set[Node]()
        for node in order:
            if any(x in found and x in self.parts for x in node.inputs) or (
                isinstance(node, Product) and node in self.parts
            ):
                found.add(node)
        return found - self.parts.keys()


def _is_slice(node: Node) -> bool:
    return isinstance(node, View) and node.is_plain and not node.is_whole


def _part_of(node: Node, box: Box, inputs: tuple[Node, ...]) -> Node:
    shape = _sizes(box)
    if isinstance(node, Map):
        own = positions(node.rank)
        term = substituter(dict(zip(own, _inside(box, own), strict=True)))(node.term)
        return replace(node, shape=shape, inputs=inputs, term=term)
    if not isinstance(node, View):
        return replace(node, shape=shape, inputs=inputs)
    (source,), indices = inputs, _through(node, box)[1]
    # It keeps what it can of a view's properties, which let kernels fuse across it.
    moving = [x for x, size in zip(indices, source.shape, strict=True) if size != 1]
    axes = [x for x, size in zip(positions(node.rank), shape, strict=True) if size != 1]
    if source.elements == arith.product(shape) and (node.is_reshape or moving == axes):
        return views.reshape(source, shape)
    return View(shape, node.type, inputs, indices, {*moving} <= {*axes} and node.is_whole)


def narrowed(
    order: Sequence[Node], roots: Sequence[Node], given: Collection[Node], constants: Set[Node]
) -> list[tuple[Node, Node]]:
    """Each node in `order` with what replaces it or a part of it, or none if that gains nothing.

    Those that are `given` stay, and `constants` are computed whole.
    """
    kept = {*given, *constants}
    slices = {x for x in order if _is_slice(x) and x not in given}
    if not (slices and (slices := _Demand(order, roots, kept, slices).slices_of_products(order))):
        return []
    parts, made = _Demand(order, roots, kept, slices).parts, dict[tuple[Node, Box], Node]()

    def part(x: Node, box: Box) -> Node:
        if (x, box) in made:
            return made[x, box]
        whole = made[x, _whole(x.shape)]
        return views.indexed(whole, _sizes(box), _inside(box, positions(x.rank)))

    for node in order:
        for box in parts.get(node, [_whole(node.shape)]):
            if node in given:
                made[node, box] = node
            elif node in parts or node in slices:
                inputs = tuple(map(part, node.inputs, _needs(node, box)))
                made[node, box] = _part_of(node, box, inputs)
            else:
                inputs = tuple(part(x, _whole(x.shape)) for x in node.inputs)
                made[node, box] = replace(node, inputs=inputs)
    return [(old, new) for (old, _), new in made.items()]
