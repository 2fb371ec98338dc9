"""Pooling along a tensor's last axes. `shape` is the result's."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.graph.nodes import Node, Shape, position, positions
from tilewright.graph.ops import views
from tilewright.graph.ops.maps import as_stored, mapped, number, retyped
from tilewright.graph.ops.reductions import mean, neutral_of, over_last
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import S64
from tilewright.problems.geometry import Slide
from tilewright.tiles.combine import Combine


def max_pool(x: Node, shape: Shape, taps: Shape, slides: Sequence[Slide]) -> tuple[Node, Node]:
    """The maxima, and where each stands in its image: the first, or else the last NaN."""
    seen = views.windows(x, shape, taps, slides, neutral_of(x, Combine.MAX))
    best = over_last(seen, len(taps), Combine.MAX)
    sizes, indices = (
        each[-len(taps) :] for each in (x.shape, views.window_indices(x.rank, slides))
    )
    place: Index = 0
    for index, size in zip(indices, sizes, strict=True):
        place = place * size + index
    inside = values.all_of(map(arith.within, indices, sizes))

    def rank(value: Expr, most: Expr) -> Expr:
        """A NaN's is negative, and the lower the later."""
        value, own = as_stored(value, x.type), number(place, S64)
        is_best = values.equal(value, as_stored(most, x.type)) & inside
        found = values.select(is_best, own, S64.limits[1])
        return values.select(values.equal(value, value), found, -1 - own)

    ranks = mapped(rank, seen, views.reshape(best, (*shape, *[1] * len(taps))))
    least = over_last(ranks, len(taps), Combine.MIN)
    return retyped(best, x.type), mapped(lambda r: values.maximum(r, -1 - r), least)


def average_pool(
    x: Node,
    shape: Shape,
    taps: Shape,
    slides: Sequence[Slide],
    counts_padding: bool,
    divisor: int | None = None,
) -> Node:
    """Padding is the same at both ends. What overhangs it never counts."""
    total, count = over_last(views.windows(x, shape, taps, slides), len(taps), Combine.SUM), []
    for axis, length, slide in zip(range(-len(taps), 0), taps, slides, strict=True):
        start, margin = position(x.rank + axis) * slide.stride - slide.before, slide.before
        margin = margin if counts_padding else 0
        last = (shape[axis] - 1) * slide.stride - slide.before + length
        if margin == slide.before and arith.as_index(x.shape[axis] + margin - last).low >= 0:
            count.append(length)
        else:
            end = values.minimum(start + length, x.shape[axis] + margin)
            count.append(end - values.maximum(start, -margin))
    return mapped(lambda v: v / number(divisor or arith.product(count), v.type), total)


def adaptive_average_pool(x: Node, shape: Shape, count: int) -> Node:
    """Along the last `count` axes, output `i` of `n` takes the `i`th share, rounded outwards."""
    first = x.rank - count
    if all(n == 1 for n in shape[first:]):
        return mean(x, range(first, x.rank))
    indices, lengths, longest, inside = [*positions(first)], [], [], []
    for axis in range(first, x.rank):
        size, outputs, at, tap = x.shape[axis], shape[axis], position(axis), position(axis + count)
        start = at * size // outputs
        lengths.append(arith.ceil_div((at + 1) * size, outputs) - start)
        longest.append(arith.ceil_div(size, outputs) + (size % outputs != 0))
        indices.append(start + tap)
        inside.append(tap < lengths[-1])
    seen = views.padded(x, (*shape, *longest), indices)
    terms = mapped(lambda v: values.select(values.all_of(inside), v, 0), seen)
    total = over_last(terms, count, Combine.SUM)
    return mapped(lambda v: v / number(arith.product(lengths), v.type), total)
