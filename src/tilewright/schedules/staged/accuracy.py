"""Which of a Winograd kernel's tiles keep the numerical contract, output by output.

A transform mixes all the inputs of a tile, so each output has the rounding error of the largest
of them, whether it depends on that one or not. The contract measures an output against the
magnitudes of its own terms, which would cost a direct convolution to add up. But in one channel

    sum(|x| * |w|) >= (the least that any window has of |x|) * (the filter's least |w|)

and to add that over the channels is a product like the one at each of the transform's points. So
it travels as one point more, and gives each tile and filter a *floor* under its outputs' terms.
The sums at the real points show how large the rounding errors are. A tile is accurate if its floor
is not too far below those. One that holds a NaN or an infinity never is.

The least of a few random weights is far below what an output really meets, so the floor counts on
a multiple of it, up to their mean. That factor is the most by which the test can be deceived.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce

from tilewright.builder import fragment
from tilewright.builder.access import load, store
from tilewright.builder.fragment import filled
from tilewright.builder.kernel import Builder
from tilewright.ir import values
from tilewright.ir.expr import FALSE, Expr, Function
from tilewright.schedules.staged.transforms import VECTOR, Matrices
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

# The least floor, as a share of the sums' size, times the root of the number of points. Errors are
# about 3e-8 of that size with 36 points, and more where fewer points average them out.
_LEAST_FLOOR, _LEAST_COARSE_FLOOR = 0.025, 0.002
_LEAST_LINE_FACTOR = 16.0
# Equal taps are likely to give equal terms, whose rounding errors add up and do not average out.
_EVEN_TAPS_DISCOUNT = 0.75
# Of a channel's large inputs, to take off its floor: they may cancel between channels, and then
# leave their rounding errors in sums that are small.
_CANCELLING_SHARE = 2**-11
_HUGE = 3e38


def _least(terms: Iterable[Expr]) -> Expr:
    """One instruction each, where `minimum` takes more to pass a NaN on."""
    return reduce(lambda a, b: values.select(a < b, a, b), terms)


def _total(terms: Iterable[Expr]) -> Expr:
    first, *others = terms
    half = len(others) // 2
    return _total([first, *others[:half]]) + _total(others[half:]) if others else first


def _lanes(k: Builder) -> FragmentLayout:
    return FragmentLayout.of((VECTOR, k.caps.lanes, LANE))


def _magnitudes(k: Builder, view: View, tile: Tile, at: Coord) -> dict[tuple[int, ...], Expr]:
    """Of each vector in this part of the view, by its place in the part."""
    whole = tile | {VECTOR: k.caps.lanes}
    loaded = load(k, view.sub(Region(whole, at)), _lanes(k).covering(whole))
    return {
        place: values.unary(Function.ABS, loaded.at(Coord(zip(tile, place, strict=True))))
        for place in itertools.product(*map(range, map(int, tile.values())))
    }


class Accuracy:
    """For transforms with these matrices along each axis. Views have the axes and a `VECTOR`.

    A result that `is_coarse` has the bound of a 16-bit type.
    """

    def __init__(self, axes: Mapping[str, Matrices], is_coarse: bool) -> None:
        self._axes = axes
        self._taps = Tile((dim, len(each.taps[0])) for dim, each in axes.items())
        self._points = Tile((dim, len(each.inputs)) for dim, each in axes.items())
        # On two axes it is much cheaper to look only at the pairs of inputs that windows share.
        self._run = 2 if len(axes) > 1 else int(self._taps.elements)
        # A weight gradient's filters are patches of the output's gradient, which a ReLU leaves so
        # full of zeros that the least of 16 taps says nothing. There the least row or column
        # stands in for it, and an input that is large by itself is not counted on.
        self._by_lines = list(self._taps.values()) == [4, 4]
        least = _LEAST_COARSE_FLOOR if is_coarse else _LEAST_FLOOR
        self._least_share = least * (1 + self._by_lines) / math.sqrt(int(self._points.elements))

    def _groups(self, dim: str) -> dict[int, range]:
        """For each run of inputs, by its first: the neighbouring outputs that all read it."""
        size, outputs = self._taps.extent(dim) + 1 - self._run, len(self._axes[dim].outputs)
        groups = (range(n, min(n + size, outputs)) for n in range(0, outputs, size))
        return {group[-1]: group for group in groups}

    def store_input_floor(
        self,
        k: Builder,
        inputs: View,
        points: View,
        floor: View,
        exists: Callable[[str, int], Expr],
    ) -> Expr:
        """Returns it too. `points` are the transformed `inputs`, and `exists` says whether the
        result has a given output along an axis."""
        groups = {dim: self._groups(dim) for dim in self._axes}
        start = Coord((dim, min(own)) for dim, own in groups.items())
        span = Tile((dim, max(own) + self._run - min(own)) for dim, own in groups.items())
        sizes, shares = _magnitudes(k, inputs, span, start), []
        for corner in itertools.product(*groups.values()):
            firsts = dict(zip(groups, corner, strict=True))
            runs = (
                range(n - int(start[d]), n - int(start[d]) + self._run) for d, n in firsts.items()
            )
            held = [sizes[place] for place in itertools.product(*runs)]
            share = _total(held)
            if self._by_lines:  # all but the largest
                left, right = held[:2], held[2:]
                larger = [values.select(a < b, b, a) for a, b in (left, right)]
                share = _total(map(_least, (left, right, larger)))
            is_needed = values.all_of(
                reduce(operator.or_, (exists(dim, output) for output in groups[dim][n]), FALSE)
                for dim, n in firsts.items()
            )
            shares.append(values.select(is_needed, share, _HUGE / int(self._taps.elements)))
        # Between them, these points depend on every input, and the second keeps a constant.
        samples = itertools.product(*((0, 1, int(n) - 1) for n in self._points.values()))
        places = (Coord(zip(self._axes, sample, strict=True)) for sample in samples)
        largest = _total(_magnitudes(k, points, Tile(), place)[()] for place in places)
        scale = int(self._taps.elements) / (self._run ** len(groups) - self._by_lines)
        value = values.fma(_least(shares), scale, largest * -_CANCELLING_SHARE)
        store(k, floor, stored := filled(k, "floor", _lanes(k), value))
        return stored.slots[0]

    def refuse_if_negative(self, k: Builder, total: Expr, floor: View) -> None:
        """Takes a tile's input floors, added lane by lane. If they come to less than nothing, one
        of them becomes a NaN, which fails the tile even for filters whose own floors are zero."""
        lanes = filled(k, "floors", _lanes(k), total)
        whole = fragment.reduce(k, lanes, [VECTOR], operator.add).slots[0]
        with k.when(values.unary(Function.ANY, whole < 0)):
            store(k, floor, filled(k, "refused", _lanes(k), values.constant(math.nan, total.type)))

    def store_filter_floor(self, k: Builder, taps: View, floor: View) -> None:
        sizes = _magnitudes(k, taps, self._taps, Coord())
        if self._by_lines:
            lines = itertools.product(range(2), range(4))
            sums = [_total(x for at, x in sizes.items() if at[axis] == n) for axis, n in lines]
            least, total, factor = _least(sums) * 0.25, _total(sums[:4]), _LEAST_LINE_FACTOR
        else:
            # Real networks need 8 with 36 points and 9 taps, and next to nothing with half as many.
            least, total = _least(sizes.values()), _total(sizes.values())
            factor = max(1, min(int(self._points.elements) // 3, len(sizes)) ** 3 / 90)
        most = values.fma(least, -_EVEN_TAPS_DISCOUNT, total * (1 / len(sizes)))
        store(k, floor, filled(k, "floor", _lanes(k), _least([least * factor, most])))

    def is_accurate(self, k: Builder, sums: View, floor: View) -> Expr:
        """For each lane, from the sums at a tile's points and at the one more."""
        reach = [
            [max(map(abs, column)) for column in zip(*each.outputs, strict=True)]
            for each in self._axes.values()
        ]
        alike: dict[float, list[Expr]] = {}
        for place, size in _magnitudes(k, sums, self._points, Coord()).items():
            weight = math.prod(own[n] for own, n in zip(reach, place, strict=True))
            alike.setdefault(weight, []).append(size)
        # No output, and no step towards one, is larger than this: so none overflows unnoticed.
        size = _total(_total(sizes) * weight for weight, sizes in alike.items())
        return values.fma(size, -self._least_share, load(k, floor, _lanes(k)).slots[0]) >= 0
