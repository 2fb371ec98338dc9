"""`Resize`, one axis after another.

Output `o` reads the input at `(step * o + start) / unit`. Those are whole numbers or sizes, so the
taps are plain views, rounding at a tie is exact, and a new size needs no table.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tilewright.graph.nodes import Node, computed, position, positions
from tilewright.graph.ops import maps, views
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.onnx.rules import Call, axes_of, floats, is_empty, require, rule
from tilewright.tensor.loaded import clamped

_PLAIN_DENOMINATOR = 1000
_SUPPORTED = {
    "antialias": (0,),
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ),
}


class _Scale(NamedTuple):
    """An axis grows by `above / below` to this size."""

    above: Index
    below: Index
    size: Index


def _fraction(scale: float) -> Fraction:
    """The simple one that a float32 stands for, if there is one."""
    simple = Fraction(scale).limit_denominator(_PLAIN_DENOMINATOR)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(scale)


def _scales(call: Call, old: Sequence[Index], scales: Any, sizes: Any, policy: str) -> list[_Scale]:
    require(bool(scales) != bool(sizes), "it takes either scales or sizes")
    require(len(scales or sizes) == len(old), "it needs a scale or a size for each axis")
    if scales:
        require(all(2**-16 <= scale <= 2**16 for scale in scales), f"its scales are {scales}")
        ratios = (_fraction(scale).as_integer_ratio() for scale in scales)
        return [
            _Scale(a, b, call.sizes.extent(n * a // b))
            for (a, b), n in zip(ratios, old, strict=True)
        ]
    new = [*map(call.sizes.extent, sizes)]
    if policy == "stretch":
        return [_Scale(a, b, a) for a, b in zip(new, old, strict=True)]
    before, after = ([*map(call.sizes.pinned, each)] for each in (old, new))
    ratio = (min if policy == "not_larger" else max)(map(Fraction, after, before))
    return [_Scale(*ratio.as_integer_ratio(), int(n * ratio + Fraction(1, 2))) for n in before]


def _source(call: Call, axis: int, size: Index, scale: _Scale, mode: str) -> tuple[Expr, Index]:
    """The coordinate that each output reads, times a unit, and that unit."""
    at, (above, below, new) = position(axis), scale
    if mode in ("align_corners", "pytorch_half_pixel") and call.sizes.are_equal(new, 1):
        return arith.as_index(0), 1
    if mode == "align_corners":
        return at * (size - 1), call.sizes.extent(new - 1)
    if mode == "asymmetric":
        return at * below, above
    shift = size * above - new * below if mode == "half_pixel_symmetric" else 0
    return (2 * at + 1) * below - above + shift, 2 * above


def _tap(x: Node, axis: int, size: Index, index: Expr) -> Node:
    indices = [*positions(x.rank)]
    indices[axis] = index
    return views.indexed(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]), indices)


def _nearest(x: Node, axis: int, size: Index, source: Expr, unit: Index, mode: str) -> Node:
    if mode in ("floor", "ceil"):
        index = (source if mode == "floor" else source + unit - 1) // unit
    else:
        index = (2 * source + unit - (mode == "round_prefer_floor")) // (2 * unit)
    return _tap(x, axis, size, clamped(index, 0, x.shape[axis] - 1))


def cubic_weights(t: Expr, a: float) -> list[Expr]:
    """Keys's kernel, at the four taps about a fraction."""
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (1 + t, 2 - t)]
    return [far[0], *near, far[1]]


def _interpolated(
    x: Node, axis: int, size: Index, source: Expr, unit: Index, cubic: float | None, excludes: bool
) -> Node:
    wide, old = computed(floats(x).type), x.shape[axis]
    t = maps.number(source % unit, wide) / maps.number(unit, wide)
    weights = [1 - t, t] if cubic is None else cubic_weights(t, cubic)
    indices = [source // unit + n + 1 - len(weights) // 2 for n in range(len(weights))]
    if excludes:
        pairs = zip(indices, weights, strict=True)
        weights = [values.select(arith.within(index, old), weight, 0) for index, weight in pairs]
        weights = [weight / reduce(operator.add, weights) for weight in weights]

    def term(*taps: Expr) -> Expr:
        first, *rest = (tap * weight for tap, weight in zip(taps, weights, strict=True))
        return sum(rest, first)

    taps = (_tap(x, axis, size, clamped(index, 0, old - 1)) for index in indices)
    return maps.mapped(term, *taps, type=x.type)


@rule("Resize", sizes="sizes", constants="scales", only=_SUPPORTED)
def _resize(
    call: Call,
    x: Node,
    roi: Node | None = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    own = axes_of(axes or range(x.rank), x.rank)
    found = _scales(call, [x.shape[axis] for axis in own], scales, sizes, keep_aspect_ratio_policy)
    for axis, scale in zip(own, found, strict=True):
        if scale.above == scale.below:
            continue
        if scale.size == 0 or is_empty(x):
            x = views.narrow(x, axis, 0, scale.size)
            continue
        source = _source(call, axis, x.shape[axis], scale, coordinate_transformation_mode)
        if mode == "nearest":
            x = _nearest(x, axis, scale.size, *source, nearest_mode)
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            x = _interpolated(x, axis, scale.size, *source, cubic, bool(exclude_outside))
    return x
