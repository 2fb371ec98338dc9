"""The matrices of Winograd's minimal filtering, and their application to staged vectors.

A filter of `r` taps over `m + r - 1` inputs gives `m` outputs. Read as polynomials, the filter and
the inputs are evaluated at `m + r - 1` points, multiplied point by point, and interpolated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.builder.access import load, store
from tilewright.builder.block_staging import scratch
from tilewright.builder.fragment import allocate
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import values
from tilewright.ir.expr import Expr
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

Matrix: TypeAlias = tuple[tuple[float, ...], ...]
Terms: TypeAlias = list[tuple[float, Expr]]

VECTOR = "vector"
_MOST_UNROLLED = 16  # inputs of a transform that stays in registers; more would only spill
# With infinity. Nearly reciprocal pairs round about half as badly as the usual 1 and 2.
_POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}


class Matrices(NamedTuple):
    inputs: Matrix
    taps: Matrix
    outputs: Matrix


@cache
def matrices(outputs: int, taps: int) -> Matrices:
    count = outputs + taps - 1
    points = _POINTS[count]
    others = [[q for q in points if q != p] for p in points]

    def powers(length: int) -> list[list[float]]:
        return [[p**i for i in range(length)] for p in points] + [[0.0] * (length - 1) + [1.0]]

    scales = [math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)]
    evaluated = np.array(powers(taps)) / np.array([*scales, 1])[:, None]
    vanishing = [[*np.poly(roots)[::-1], 0][:count] for roots in (*others, points)]
    arrays = (np.array(vanishing), evaluated, np.array(powers(outputs)).T)
    return Matrices(*(tuple(map(tuple, array.astype(float).tolist())) for array in arrays))


def _add(total: Expr, term: tuple[float, Expr]) -> Expr:
    weight, x = term
    return total + x if weight == 1 else total - x if weight == -1 else values.fma(x, weight, total)


def _sum(terms: Terms) -> Expr:
    (weight, x), *rest = sorted(terms, key=lambda term: term[0] != 1)
    return reduce(_add, rest, x if weight == 1 else x * weight)


def _mirror(lines: Sequence[Sequence[float]], number: int) -> bool:
    """Whether the next line differs only in its signs, as those of opposite points do."""
    pair = [list(map(abs, line)) for line in lines[number : number + 2]]
    return len(pair) == 2 and pair[0] == pair[1]


def _applied(matrix: Matrix, inputs: Sequence[Expr]) -> list[Expr]:
    rows = [list(zip(row, inputs, strict=True)) for row in matrix]
    columns = list(zip(*matrix, strict=True))
    for i in range(len(inputs)):
        if _mirror(columns, i) and not (i and _mirror(columns, i - 1)):
            for row in rows:
                (weight, x), (other, y) = row[i : i + 2]
                row[i : i + 2] = (weight, x + y if weight == other else x - y), (0, y)
    results: list[Expr] = []
    while (number := len(results)) < len(rows):
        terms = [term for term in rows[number] if term[0]]
        following = rows[number + 1] if _mirror(matrix, number) else []
        same = [term for term in terms if term in following]
        opposite = [(weight, x) for weight, x in terms if (-weight, x) in following]
        if same and opposite and len(same) + len(opposite) == len(terms):
            scale = opposite[-1][0]
            even, odd = _sum(same), _sum([(weight / scale, x) for weight, x in opposite])
            results += [_add(even, (scale, odd)), _add(even, (-scale, odd))]
        else:
            results.append(_sum(terms))
    return results


def _line(k: Builder, dim: str, count: int) -> FragmentLayout:
    lanes = FragmentLayout.of((VECTOR, k.caps.lanes, LANE))
    return lanes.covering(Tile({dim: count}) | lanes.tile)


def _read(k: Builder, source: View, dim: str, matrix: Matrix, at: Coord) -> list[Expr]:
    """A line of vectors along `dim`, times the matrix."""
    count = len(matrix[0])
    line = source.sub(Region(Tile({dim: count, VECTOR: k.caps.lanes}), at))
    loaded = load(k, line, _line(k, dim, count))
    return _applied(matrix, [loaded.slots[i] for i in range(count)])


def _write(k: Builder, target: View, dim: str, vectors: Sequence[Expr], at: Coord) -> None:
    result = allocate(k, "transformed", _line(k, dim, len(vectors)), target.type)
    for slot, x in enumerate(vectors):
        k.assign(result.slots[slot], x)
    store(k, target.sub(Region(Tile({dim: len(vectors), VECTOR: k.caps.lanes}), at)), result)


def transform(k: Builder, source: View, target: View, axes: dict[str, Matrix]) -> None:
    """Applies a matrix along each axis in turn. The views have those and one `VECTOR`."""
    sizes = source.sizes.only(axes)
    if len(axes) == 2 and int(sizes.elements) <= _MOST_UNROLLED:
        (outer, first), (inner, second) = axes.items()
        columns = [_read(k, source, outer, first, Coord({inner: n})) for n in range(len(second[0]))]
        for n, row in enumerate(zip(*columns, strict=True)):
            _write(k, target, inner, _applied(second, row), Coord({outer: n}))
        return
    for number, (dim, matrix) in enumerate(axes.items(), 1):
        sizes |= {dim: len(matrix)}
        is_last, layout = number == len(axes), sizes | {VECTOR: k.caps.lanes}
        result = target if is_last else scratch(k, "halfway", Layout.dense(target.type, layout))
        with nest(k, sizes.without([dim])) as at:
            _write(k, result, dim, _read(k, source, dim, matrix, at), at)
        source = result
