"""Views and access plans as grids of elements, in SVG that reads well on light and on dark.

A grid's columns are the dimension along which memory is contiguous, and its rows count through
all the others.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Mapping
from html import escape
from typing import Any

import numpy as np

from tilewright.ir import arith
from tilewright.ir import expr as e
from tilewright.ir.estimate import typical
from tilewright.plan.copy import LinearCopy, contiguous_dim
from tilewright.plan.tma import TmaPlan
from tilewright.report.advice import Plan, request_of
from tilewright.tensor.fragment import COPIES, LANE, OWN
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

_WIDTH, _HEIGHT, _LARGEST_CELL, _DIGIT_WIDTH, _LEAST_TEXT_HEIGHT = 720, 320, 22, 6.2, 10
_PLAIN_HEIGHT = 96  # where one copy or lane moves everything
_MOST_SIDE, _MOST_OFFSETS = 256, (16, 24)
_MASKED = -1
_HATCH = (
    '<pattern id="{}" width="6" height="6" patternUnits="userSpaceOnUse">'
    '<path d="M-1 7 7-1" stroke="#888"/></pattern>'
)
_BINARY: dict[e.Op, Any] = {
    e.Op.DIV: np.floor_divide,
    e.Op.MOD: np.mod,
    e.Op.MIN: np.minimum,
    e.Op.MAX: np.maximum,
    e.Op.XOR: np.bitwise_xor,
    e.Op.AND: np.logical_and,
    e.Op.OR: np.logical_or,
    e.Op.LT: np.less,
    e.Op.EQ: np.equal,
    e.Op.WITHIN: lambda x, bound: (x >= 0) & (x < bound),
}


def _over_grid(index: e.Index, known: Mapping[e.Expr, Any]) -> Any:
    """The value at every point at once. Loops are at their start, and sizes are typical."""
    node, at = arith.as_index(index), functools.partial(_over_grid, known=known)
    match node:
        case e.Const():
            return int(node)
        case e.Var(example=int(example)):
            return example
        case e.Sum(terms, constant):
            return sum(at(x) * factor for x, factor in terms) + constant
        case e.Product(factors):
            return math.prod(map(at, factors))
        case e.Binary(op, left, right):
            return _BINARY[op](at(left), at(right))
        case e.Select():
            return np.where(*map(at, node.operands))
        case e.Unary(e.Function.NOT, operand):
            return np.logical_not(at(operand))
    return known.get(node, max(node.low, 0))


class _Grid:
    def __init__(self, view: View, extents: Tile, most: tuple[int, int]) -> None:
        moving = [dim for dim in extents if extents[dim] != 1]
        along = contiguous_dim(view) or next(reversed(moving), "")
        self._rows, self._columns = extents.only(moving).without([along]), extents.only([along])
        whole = (int(self._rows.elements), int(self._columns.elements))
        self.shape = (min(whole[0], most[0]), min(whole[1], most[1]))
        self._is_cropped = self.shape != whole
        rest, column = np.indices(self.shape)
        self.points: dict[str, Any] = dict.fromkeys(view.sizes, 0) | {along: column}
        for dim in reversed(list(self._rows)):
            rest, self.points[dim] = np.divmod(rest, self._rows.extent(dim))

    def known(self, origin: Mapping[str, int]) -> dict[e.Expr, Any]:
        return {index_of(dim): x + origin.get(dim, 0) for dim, x in self.points.items()}

    def exists(self, view: View, origin: Mapping[str, int]) -> Any:
        known = self.known(origin)
        limits = [(mask.value, mask.bound) for mask in view.indexing.masks_over_dims]
        limits += [(index_of(dim), size) for dim, size in view.sizes.items()]
        tests = (_BINARY[e.Op.WITHIN](_over_grid(x, known), typical(n)) for x, n in limits)
        return functools.reduce(np.logical_and, tests, np.ones(self.shape, bool))

    def figure(self, labels: Any, hue_step: float, caption: str) -> str:
        """Neighbours in a row that have one label are one rectangle."""
        rows, columns = self.shape
        text_width = _DIGIT_WIDTH * len(str(labels.max())) + 4
        width = min(max(_LARGEST_CELL, text_width), _WIDTH / max(1, columns))
        height = min(_LARGEST_CELL, _HEIGHT / max(1, rows))
        height = min(height, _PLAIN_HEIGHT / rows) if labels.max() == 0 else height
        # A pattern in a picture that is folded away cannot be used by the others.
        hatch = f"masked{zlib.crc32(caption.encode() + labels.tobytes())}"
        marks, y = [], 0.0
        # Rows too thin to label are drawn as one where they are alike.
        for row, alike in itertools.groupby(map(tuple, labels.tolist())):
            tall, x = height * len(list(alike)), 0.0
            for label, run in itertools.groupby(row):
                wide = width * len(list(run))
                fill = (
                    f"url(#{hatch})" if label == _MASKED else f"hsl({label * hue_step:.0f} 65% 78%)"
                )
                place = f'x="{x:.1f}" y="{y:.1f}" width="{wide:.1f}" height="{tall:.1f}"'
                marks.append(f'<rect {place} fill="{fill}" stroke="#8886" stroke-width=".5"/>')
                if label != _MASKED and wide >= text_width and tall >= _LEAST_TEXT_HEIGHT:
                    middle = f'x="{x + wide / 2:.1f}" y="{y + tall / 2 + 3.5:.1f}"'
                    marks.append(f"<text {middle}>{label}</text>")
                x += wide
            y += tall
        axes = f"Rows: {self._rows}. Columns: {self._columns}."
        axes += f" Only {rows} by {columns} are drawn." * self._is_cropped
        axes += " Hatched elements are masked." * bool((labels == _MASKED).any())
        return (
            f'<figure><svg role="img" aria-label="{escape(caption)}" style="max-width:100%" '
            f'width="{width * columns:.0f}" viewBox="0 0 {width * columns:.1f} {y:.1f}" '
            f'font-size="10" font-family="monospace" text-anchor="middle" fill="#111">'
            f"{_HATCH.format(hatch)}{''.join(marks)}</svg>"
            f"<figcaption>{escape(caption)} {escape(axes)}</figcaption></figure>"
        )


def offsets(view: View, caption: str) -> str:
    """Where each element of a whole view lies in memory."""
    sizes = Tile((dim, typical(size)) for dim, size in view.sizes.items())
    if sizes.elements == 0:
        return f"<p>{escape(caption)} has no elements.</p>"
    grid = _Grid(view, sizes, _MOST_OFFSETS)
    found = _over_grid(view.indexing.offset, grid.known({}))
    labels = np.where(grid.exists(view, {}), found, _MASKED)
    return grid.figure(labels, 300 / max(1, labels.max()), f"{caption}: offsets, in elements.")


def _movers(plan: Plan, points: Mapping[str, Any]) -> tuple[Any, str]:
    """The number of the lane, or of the copy, that moves each point."""
    if isinstance(plan, TmaPlan):
        number = 0
        for dim, extent in plan.request.view.extents.items():
            side = plan.tile.extent(dim)
            number = number * -(-int(extent) // side) + points[dim] // side
        return number, "Which TMA copy moves each element"
    layout = (plan.in_global if isinstance(plan, LinearCopy) else plan).layout
    left, lane = dict(points), 0
    for digit in layout.digits:
        left[digit.dim], position = np.divmod(left.get(digit.dim, 0), digit.size)
        lane += position * digit.stride * (digit.level is LANE)
    if layout.digits_of(OWN):
        return lane, "One lane's elements; each of the others has a tile of its own"
    copies = any(digit.level is LANE for digit in layout.digits_of(COPIES))
    return lane, "Which lane moves each element" + " (the first of those with a copy)" * copies


def lanes(plan: Plan) -> str:
    """Of the array's first tile or its last, whichever shows more of a mask's edge."""
    view = request_of(plan).view
    grid = _Grid(view, view.extents, (_MOST_SIDE, _MOST_SIDE))
    first = {dim: int(_over_grid(x, {})) for dim, x in view.origin.items()}
    steps = {dim: view.extents.extent(dim) for dim in view.sizes}
    last = {dim: (typical(view.sizes[dim]) - 1) // n * n for dim, n in steps.items()}
    corners = {"first": grid.exists(view, first), "last": grid.exists(view, last)}
    corner = max(corners, key=lambda name: corners[name].var())
    movers, caption = _movers(plan, grid.points)
    labels = np.where(corners[corner], movers, _MASKED)
    return grid.figure(labels, 137.5, f"{caption}, in the {corner} tile.")
