"""Sums, extremes and statistics along some axes, which stay as axes of size 1."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.graph.nodes import (
    ChunkStatistic,
    Convolution,
    Map,
    Matmul,
    Node,
    Reduce,
    Shape,
    Summed,
    Team,
    View,
    computed,
    operand,
    position,
    positions,
)
from tilewright.graph.ops import functions, views
from tilewright.graph.ops.maps import as_stored, mapped, number, retyped
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Const, Expr, Function, Index
from tilewright.ir.types import BOOL, S32, S64, Kind
from tilewright.problems.arithmetic.numbers import convert
from tilewright.tiles.combine import Combine, Statistic

# With so few results and so many terms, a sum is taken in chunks, for the processors to share.
_FEW_ROWS, _LONG_ROW, _ROW_CHUNK = 1024, 16384, 2048
_FEW_COLUMNS, _LONG_COLUMN = 32768, 512
_SHORTEST_CHUNK, _MOST_CHUNKS, _ALL_CHUNKS = 48, 2048, 2**17  # the last is of all columns
_TILE_COLUMNS = 192, 256  # a product can sum its result if no chunk is longer than a tile's row
_NEARBY_NODES = 32
_MOST_RUNNING_TERMS = 2**24  # in all, as each of a running sum's results is summed on its own


def terms_of(x: Node, axes: Sequence[int]) -> Index:
    return arith.product(x.shape[axis] for axis in axes)


def _kept(x: Node, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _chunk_length(x: Node, axes: Sequence[int]) -> int:
    """0 if one subgroup may as well take a whole sum."""
    terms = typical(terms_of(x, axes))
    results = x.typical_elements // max(terms, 1)
    if [axis for axis in axes if x.shape[axis] != 1] == [x.rank - 1]:
        return _ROW_CHUNK * (terms > _LONG_ROW and results < _FEW_ROWS)
    return _column_chunk(x, axes) * (terms > _LONG_COLUMN and results < _FEW_COLUMNS)


def _column_chunk(x: Node, axes: Sequence[int]) -> int:
    """Enough chunks to fill a GPU, and few enough for one more kernel to finish the sums."""
    terms = terms_of(x, axes)
    least = max(
        _SHORTEST_CHUNK, -(-typical(terms) // _MOST_CHUNKS), x.typical_elements // _ALL_CHUNKS
    )
    most = 2 * least - 1
    if most > _TILE_COLUMNS[1] and _follows_a_product(x):
        least, most = min(least, _TILE_COLUMNS[0]), _TILE_COLUMNS[1]
    even = (n for n in range(least, most + 1) if terms % n == 0)
    return next(even, arith.round_up(least, 16))


def _follows_a_product(x: Node) -> bool:
    found = [x]
    for node in itertools.islice(found, _NEARBY_NODES):  # which grows
        if isinstance(node, Map | View):
            found += (y for y in node.inputs if y.elements == x.elements)
    return any(
        isinstance(y, Matmul) or (isinstance(y, Convolution) and y.geometry.groups == 1)
        for y in found
    )


def _in_chunks(x: Node, axes: Sequence[int], length: int, fill: float) -> Node:
    """The other axes, then the chunks, and then the terms of each."""
    terms, kept = terms_of(x, axes), x.rank - len(axes)
    moved = views.moved_last(x, axes)
    moved = Summed(moved.shape, x.type, (moved,), positions(x.rank), True, positions(x.rank))
    rows = views.reshape(moved, (*moved.shape[:kept], terms))
    shape = (*rows.shape[:-1], arith.ceil_div(terms, length), length)
    if terms % length == 0:
        return views.reshape(rows, shape)
    return views.padded(
        rows, shape, [*positions(kept), position(kept) * length + position(kept + 1)], fill
    )


def over_last(x: Node, count: int, combine: Combine, team: Team | None = None) -> Node:
    """Without those axes, and in the type in which `x` is computed."""
    return Reduce(x.shape[: x.rank - count], computed(x.type), (x,), combine, team=team)


def neutral_of(x: Node, combine: Combine) -> float:
    neutral = combine.neutral(computed(x.type))
    assert isinstance(neutral, Const)
    return neutral.value


def reduce(x: Node, axes: Sequence[int], combine: Combine = Combine.SUM) -> Node:
    """In the type in which `x` is computed. Conditions take only extremes."""
    if x.type is BOOL:
        extreme = reduce(mapped(lambda value: convert(value, S32), x), axes, combine)
        return mapped(lambda value: value > 0, extreme)
    if terms_of(x, axes) == 0:
        return mapped(lambda: combine.neutral(computed(x.type)), shape=_kept(x, axes))
    if terms_of(x, axes) == 1:
        return retyped(x, computed(x.type))
    if length := _chunk_length(x, axes):
        chunks = _in_chunks(x, axes, length, neutral_of(x, combine))
        parts = over_last(chunks, 1, combine, Team(has_chunks=True))
        return views.reshape(reduce(parts, [parts.rank - 1], combine), _kept(x, axes))
    total = over_last(views.moved_last(x, axes), len(axes), combine)
    return views.reshape(total, _kept(x, axes))


def _divided(total: Node, terms: Index) -> Node:
    return mapped(lambda value: value / number(terms, value.type), total)


def mean(x: Node, axes: Sequence[int]) -> Node:
    return _divided(reduce(x, axes), terms_of(x, axes))


def norm(x: Node, axes: Sequence[int], order: int) -> Node:
    """The `order` is 1 or 2."""
    if order == 1:
        return reduce(mapped(functions.absolute, x), axes)
    return mapped(functions.sqrt, reduce(mapped(lambda value: value * value, x), axes))


class Moments(NamedTuple):
    mean: Node
    variance: Node  # the mean of the squared deviations


class Chunks(NamedTuple):
    """For each chunk of some terms: how many it has, their mean, and their squared deviations."""

    terms: Node
    mean: Node
    squares: Node


def moments(x: Node, axes: Sequence[int]) -> Moments:
    """They lose nothing to a large mean."""
    if length := _chunk_length(x, axes):
        found = pooled(chunks_of(x, axes, length), 1, terms_of(x, axes))
        return Moments(*(views.reshape(each, _kept(x, axes)) for each in found))
    centre = mean(x, axes)
    return Moments(centre, mean(mapped(lambda a, b: (a - b) * (a - b), x, centre), axes))


def _counts(like: Node, terms: Index, length: int) -> Node:
    start = position(like.rank - 1) * length
    count = length if terms % length == 0 else values.minimum(length, terms - start)
    return mapped(lambda: number(count, like.type), shape=like.shape)


def chunks_of(x: Node, axes: Sequence[int], length: int = 0) -> Chunks:
    """With the other axes, and then one of chunks. It reads `x` once.

    Each chunk's sums are taken about its own first term, which cannot be far from its mean. The
    counts are stored too, so a product that takes these itself may cut the terms in another way.
    """
    length = length or _column_chunk(x, axes)
    terms, chunks = terms_of(x, axes), _in_chunks(x, axes, length, 0)
    last = chunks.rank - 1
    first = views.indexed(chunks, chunks.shape[:-1], [*positions(last), 0])

    def deviation(value: Expr, origin: Expr) -> Expr:
        if terms % length == 0:
            return value - origin
        return values.select(
            position(last - 1) * length + position(last) < terms, value - origin, 0
        )

    away = mapped(deviation, chunks, views.reshape(first, (*first.shape, 1)))
    sums, squares = (over_last(x, 1, Combine.SUM) for x in (away, mapped(lambda d: d * d, away)))
    count = _counts(sums, terms, length)
    means = mapped(lambda origin, s, n: origin + s / n, first, sums, count)
    squares = mapped(lambda q, s, n: values.maximum(q - s * (s / n), 0), squares, sums, count)
    found = {Statistic.COUNT: count, Statistic.MEAN: means, Statistic.SQUARES: squares}
    team, same = Team(has_chunks=True), operand(0, sums.type)
    return Chunks(
        *(
            ChunkStatistic(y.shape, y.type, (y, first), same, statistic, team=team)
            for statistic, y in found.items()
        )
    )


def pooled(chunks: Chunks, axes: int, terms: Index) -> Moments:
    """Of the so many terms in the chunks along the last axes, which go, by Chan's formula."""
    total = over_last(mapped(lambda n, m: n * m, chunks.terms, chunks.mean), axes, Combine.SUM)
    centre = _divided(total, terms)
    whole = views.reshape(centre, (*centre.shape, *[1] * axes))
    spreads = mapped(lambda n, m, q, c: q + n * (m - c) * (m - c), *chunks, whole)
    return Moments(centre, _divided(over_last(spreads, axes, Combine.SUM), terms))


def first_extreme(x: Node, axes: Sequence[int], combine: Combine, place: Expr) -> tuple[Node, Node]:
    """The extreme, and the least `place` at which it stands. A NaN is the extreme."""
    exact = mapped(lambda value: as_stored(value, x.type), x)
    best = reduce(exact, axes, combine)

    def where(value: Expr, extreme: Expr) -> Expr:
        is_best = values.equal(value, extreme)
        if value.type.kind is Kind.FLOAT:
            is_best |= ~values.equal(value, value)
        return values.select(is_best, number(place, S64), S64.limits[1])

    return retyped(best, x.type), reduce(mapped(where, exact, best), axes, Combine.MIN)


def is_long_running_sum(x: Node, axis: int) -> bool:
    return x.typical_elements * typical(x.shape[axis]) > _MOST_RUNNING_TERMS


def running_sum(x: Node, axis: int) -> Node:
    """Each result is a sum of its own, so this is for short axes."""
    indices = list(positions(x.rank))
    indices[axis] = position(axis) - position(x.rank)
    return over_last(views.padded(x, (*x.shape, x.shape[axis]), indices), 1, Combine.SUM)


def log_sum_parts(x: Node, axis: int) -> tuple[Node, Node, Node]:
    """`x` less its greatest element, the exponentials of that, and their sum."""
    shifted = mapped(lambda value, most: value - most, x, reduce(x, [axis], Combine.MAX))
    weights = mapped(lambda value: values.unary(Function.EXP, value), shifted)
    return shifted, weights, reduce(weights, [axis])


def softmax(x: Node, axis: int, hides_rows: bool = False) -> Node:
    """If it `hides_rows`, one that is all minus infinity gives zeros, and not NaN."""
    _, weights, total = log_sum_parts(x, axis)
    result = mapped(lambda weight, scale: weight * scale, weights, mapped(lambda t: 1 / t, total))
    if not hides_rows:
        return result
    most = reduce(x, [axis], Combine.MAX)
    return mapped(lambda y, m: values.select(values.equal(m, -math.inf), 0, y), result, most)


def log_softmax(x: Node, axis: int) -> Node:
    shifted, _, total = log_sum_parts(x, axis)
    logarithm = mapped(lambda value: values.unary(Function.LOG, value), total)
    return mapped(lambda value, by: value - by, shifted, logarithm)
