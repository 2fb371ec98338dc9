"""Indexing by tensors, and the check that their indices are in range."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

from tilewright.graph.nodes import Node, Shape, positions
from tilewright.graph.ops import maps, reductions, views
from tilewright.ir import values
from tilewright.ir.expr import Index
from tilewright.tiles.combine import Combine

Lookup: TypeAlias = "Index | Node"

_MOST_CHECKS = 16  # in one map


def with_trailing_axes(index: Node, count: int) -> Node:
    return views.reshape(index, (*index.shape, *[1] * count))


def advanced(x: Node, indices: Sequence[Node | None]) -> tuple[Shape, list[Lookup]]:
    """The shape of `x[indices]`, and an index for each axis of `x` in terms of its positions."""
    axes = [axis for axis, index in enumerate(indices) if index]
    joint = maps.common_shape([index for index in indices if index])
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    # The indices' axes stand where they do if they are neighbours, and otherwise first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    shape = (*kept[:first], *joint, *kept[first:])
    others = iter([*positions(first), *positions(len(shape))[first + len(joint) :]])
    each = (*indices, *[None] * (x.rank - len(indices)))
    return shape, [with_trailing_axes(i, len(kept) - first) if i else next(others) for i in each]


def spread(indices: Sequence[Lookup], shape: Shape) -> list[Lookup]:
    """With those that are tensors broadcast to the shape, as `gather` and `scatter` take them."""
    return [views.broadcast(x, shape) if isinstance(x, Node) else x for x in indices]


def outside(x: Node, indices: Sequence[Lookup], wraps: bool) -> list[Node]:
    """For each index into `x` that is a tensor, where it is out of range."""
    pairs = zip(indices, x.shape, strict=True)
    return [maps.is_outside(at, -n if wraps else 0, n) for at, n in pairs if isinstance(at, Node)]


def none_of(conditions: Sequence[Node]) -> Node | None:
    """A boolean with no axes that is true if no element of any condition is."""
    flags = (reductions.reduce(x, range(x.rank), Combine.MAX) for x in conditions)
    clear = [maps.mapped(operator.invert, views.reshape(flag, ())) for flag in flags]
    while len(clear) > 1:
        clear[:_MOST_CHECKS] = [maps.mapped(lambda *x: values.all_of(x), *clear[:_MOST_CHECKS])]
    return clear[0] if clear else None
