"""`GridSample`: reading an image at coordinates that a tensor gives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

from tilewright.graph.nodes import Node, computed, position
from tilewright.graph.ops import functions, lookups, maps, views
from tilewright.ir import values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import S32
from tilewright.onnx.operators.resizing import cubic_weights
from tilewright.onnx.rules import Call, floats, in_type, require, rule
from tilewright.problems.arithmetic import floats as arithmetic
from tilewright.problems.arithmetic.numbers import convert

# How many elements a sample reads along each axis. Opset 16 has the longer names.
_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}


def _reflected(at: Expr, size: Expr, aligns: bool) -> Expr:
    """About the centres of the outermost elements if it `aligns`, and else about their edges."""
    margin = 0 if aligns else 0.5
    span = size - 1 + 2 * margin
    turn = arithmetic.remainder(at + margin, values.maximum(2 * span, 1))
    return values.minimum(turn, 2 * span - turn) - margin


def _taps(
    coordinate: Node, size: Index, count: int, padding: str, aligns: bool
) -> Iterator[tuple[Node, Node]]:
    """Along one axis, the index and the weight of each. One that reads padding has no weight."""

    def confined(at: Expr, n: Expr) -> Expr:
        return functions.clamp(
            _reflected(at, n, aligns) if padding == "reflection" else at, 0, n - 1
        )

    def tap(number: int, unit: Expr) -> tuple[Expr, Expr]:
        n = maps.number(size, unit.type)
        at = (unit + 1) / 2 * (n - 1) if aligns else ((unit + 1) * n - 1) / 2
        at = confined(at, n) if padding != "zeros" and count < 4 else at
        first = functions.rounded(at) if count == 1 else maps.floor(at)
        t, whole = at - first, first + (number - (count - 1) // 2)
        weights = cubic_weights(t, -0.75) if count == 4 else [1 - t, t]
        weight = values.constant(1, t.type) if count == 1 else weights[number]
        if padding == "zeros":
            weight = values.select((whole >= 0) & (whole < n), weight, 0)
        return values.cast(confined(whole, n), S32), weight

    def part(which: int, number: int, unit: Expr) -> Expr:
        return tap(number, unit)[which]

    for number in range(count):
        index, weight = (maps.mapped(partial(part, which, number), coordinate) for which in (0, 1))
        yield index, weight


@rule("GridSample", only={"mode": _TAPS, "padding_mode": ("zeros", "border", "reflection")})
def _grid_sample(
    call: Call,
    x: Node,
    grid: Node,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Node:
    rank, batch = floats(x).rank - 2, x.shape[0]
    require(1 <= rank <= 3 and grid.rank == x.rank, "its grid does not fit its input")
    points = grid.shape[1:-1]
    grid, shape = call.fitted(floats(grid), (batch, *points, rank)), (*x.shape[:2], *points)
    # The grid has the last axis's coordinate first.
    columns = (views.select(grid, rank + 1, rank - 1 - axis) for axis in range(rank))
    axes = (
        [
            *_taps(
                views.reshape(column, (batch, 1, *points)),
                size,
                _TAPS[mode],
                padding_mode,
                bool(align_corners),
            )
        ]
        for column, size in zip(columns, x.shape[2:], strict=True)
    )

    def added(total: Expr, value: Expr, *weights: Expr) -> Expr:
        weight = convert(math.prod(weights[1:], start=weights[0]), value.type)
        return values.select(values.equal(weight, 0), total, values.fma(value, weight, total))

    total = maps.filled(0, computed(x.type), shape)
    for taps in itertools.product(*axes):
        indices, weights = zip(*taps, strict=True)
        seen = views.gather(x, shape, lookups.spread([position(0), position(1), *indices], shape))
        total = maps.mapped(added, total, seen, *weights)
    return in_type(total, x.type)
