"""Pooling along a tensor's last axes, and its gradients. `shape` is the result's."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.graph.nodes import Node, Shape, position, positions
from tilewright.graph.ops import views
from tilewright.graph.ops.maps import as_stored, mapped, number, retyped
from tilewright.graph.ops.reductions import mean, neutral_of, over_last
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import S32, S64, Type
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.geometry import Slide
from tilewright.tiles.combine import Combine


def _place(indices: Sequence[Index], sizes: Sequence[Index]) -> Index:
    place: Index = 0
    for index, size in zip(indices, sizes, strict=True):
        place = place * size + index
    return place


def _place_type(sizes: Sequence[Index]) -> Type:
    return S32 if arith.as_index(arith.product(sizes)).high < S32.limits[1] else S64


def max_pool(x: Node, shape: Shape, taps: Shape, slides: Sequence[Slide]) -> tuple[Node, Node]:
    """The maxima, and where each stands in its image: the first, or else the last NaN."""
    seen = views.windows(x, shape, taps, slides, neutral_of(x, Combine.MAX))
    best = retyped(over_last(seen, len(taps), Combine.MAX), x.type)
    sizes, indices = (
        each[-len(taps) :] for each in (x.shape, views.window_indices(x.rank, slides))
    )
    place, inside = _place(indices, sizes), values.all_of(map(arith.within, indices, sizes))
    type_ = _place_type(sizes)

    def rank(value: Expr, most: Expr) -> Expr:
        """A NaN's is negative, and the lower the later."""
        value, own = as_stored(value, x.type), number(place, type_)
        is_best = values.equal(value, as_stored(most, x.type)) & inside
        found = values.select(is_best, own, type_.limits[1])
        return values.select(values.equal(value, value), found, -1 - own)

    ranks = mapped(rank, seen, views.reshape(best, (*shape, *[1] * len(taps))))
    least = over_last(ranks, len(taps), Combine.MIN)
    return best, mapped(lambda r: convert(values.maximum(r, -1 - r), S64), least)


def _divisor(
    sizes: Shape, shape: Shape, taps: Shape, slides: Sequence[Slide], counts_padding: bool
) -> Index:
    """Padding is the same at both ends. What overhangs it never counts."""
    count = []
    for axis, length, slide in zip(range(-len(taps), 0), taps, slides, strict=True):
        start = position(len(shape) + axis) * slide.stride - slide.before
        margin = slide.before if counts_padding else 0
        last = (shape[axis] - 1) * slide.stride - slide.before + length
        if margin == slide.before and arith.as_index(sizes[axis] + margin - last).low >= 0:
            count.append(length)
        else:
            end = values.minimum(start + length, sizes[axis] + margin)
            count.append(end - values.maximum(start, -margin))
    return arith.product(count)


def _over(x: Node, count: Index) -> Node:
    return mapped(lambda v: v / number(count, v.type), x)


def average_pool(
    x: Node,
    shape: Shape,
    taps: Shape,
    slides: Sequence[Slide],
    counts_padding: bool,
    divisor: int | None = None,
) -> Node:
    total = over_last(views.windows(x, shape, taps, slides), len(taps), Combine.SUM)
    return _over(total, divisor or _divisor(x.shape, shape, taps, slides, counts_padding))


def _share(at: Index, size: Index, outputs: Index) -> tuple[Index, Index]:
    """Where output `at` of an adaptive pool starts, and its length: its share, rounded outwards."""
    start = at * size // outputs
    return start, arith.ceil_div((at + 1) * size, outputs) - start


def _shares_summed(x: Node, shape: Shape, count: int) -> Node:
    """Along the last `count` axes, each output is the sum of its share."""
    first = x.rank - count
    indices, longest, inside = [*positions(first)], [], []
    for axis in range(first, x.rank):
        size, outputs, tap = x.shape[axis], shape[axis], position(axis + count)
        start, length = _share(position(axis), size, outputs)
        longest.append(
            arith.ceil_div(size, outputs) + (size % outputs != 0 and outputs % size != 0)
        )
        indices.append(start + tap)
        inside.append(tap < length)
    seen = views.padded(x, (*shape, *longest), indices)
    terms = mapped(lambda v: values.select(values.all_of(inside), v, 0), seen)
    return over_last(terms, count, Combine.SUM)


def _share_sizes(sizes: Shape, shape: Shape, count: int) -> Index:
    axes = range(len(shape) - count, len(shape))
    return arith.product(_share(position(a), sizes[a], shape[a])[1] for a in axes)


def adaptive_average_pool(x: Node, shape: Shape, count: int) -> Node:
    """Along the last `count` axes."""
    if all(n == 1 for n in shape[-count:]):
        return mean(x, range(x.rank - count, x.rank))
    return _over(_shares_summed(x, shape, count), _share_sizes(x.shape, shape, count))


def adaptive_average_pool_gradient(grad: Node, shape: Shape, count: int) -> Node:
    """An input is in an output's share just where that output is in the input's."""
    return _shares_summed(_over(grad, _share_sizes(shape, grad.shape, count)), shape, count)


def _covering(x: Node, shape: Shape, taps: Shape, slides: Sequence[Slide]) -> Node:
    """For each position in `shape`, along further axes, the outputs whose windows may reach it.

    The last one of each axis is the earliest, and may end before the position.
    """
    first, reach = len(shape) - len(taps), []
    indices = [*positions(first)]
    for axis, (length, slide) in enumerate(zip(taps, slides, strict=True), first):
        indices.append((position(axis) + slide.before) // slide.stride - position(axis + len(taps)))
        reach.append(arith.ceil_div((length - 1) * slide.dilation + 1, slide.stride))
    return views.padded(x, (*shape, *reach), indices)


def max_pool_gradient(
    grad: Node, places: Node, shape: Shape, taps: Shape, slides: Sequence[Slide]
) -> Node:
    sizes = shape[-len(taps) :]
    own = number(_place(positions(len(shape))[-len(taps) :], sizes), _place_type(sizes))
    seen = (_covering(x, shape, taps, slides) for x in (grad, places))
    terms = mapped(
        lambda g, place: values.select(values.equal(convert(place, own.type), own), g, 0), *seen
    )
    return over_last(terms, len(taps), Combine.SUM)


def average_pool_gradient(
    grad: Node,
    shape: Shape,
    taps: Shape,
    slides: Sequence[Slide],
    counts_padding: bool,
    divisor: int | None = None,
) -> Node:
    each = _over(grad, divisor or _divisor(shape, grad.shape, taps, slides, counts_padding))
    axes = enumerate(zip(taps, slides, strict=True), len(shape) - len(taps))
    inside = values.all_of(
        (position(a) + s.before) % s.stride + position(a + len(taps)) * s.stride < n
        for a, (n, s) in axes
    )
    terms = mapped(lambda g: values.select(inside, g, 0), _covering(each, shape, taps, slides))
    return over_last(terms, len(taps), Combine.SUM)
