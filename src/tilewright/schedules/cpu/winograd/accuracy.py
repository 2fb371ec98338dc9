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
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce

from tilewright.builder import fragment
from tilewright.builder.access import load, store
from tilewright.builder.fragment import Fragment, filled
from tilewright.builder.kernel import Builder
from tilewright.ir import values
from tilewright.ir.expr import Expr, Function, Index
from tilewright.schedules.cpu.winograd.transforms import VECTOR, Matrices
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

Magnitudes = dict[tuple[int, ...], Expr]

# The least floor, as a share of the sums' size, times the root of the number of points. Errors are
# about 3e-8 of that size with 36 points, and more where fewer points average them out.
_LEAST_FLOOR, _LEAST_COARSE_FLOOR = 0.025, 0.002
_FILTER_LINE_FACTOR, _PATCH_LINE_FACTOR = 1.0, 16.0  # on the mean of the least row or column
# Equal taps are likely to give equal terms, whose rounding errors add up and do not average out.
_EVEN_TAPS_DISCOUNT = 0.92
# Of a channel's large inputs, to take off its floor: they may cancel between channels, and then
# leave their rounding errors in sums that are small.
_CANCELLING_SHARE = 2**-10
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


def _magnitudes(k: Builder, view: View, tile: Tile, at: Coord) -> Magnitudes:
    """Of each vector in this part of the view, by its place in the part."""
    whole = tile | {VECTOR: k.caps.lanes}
    loaded = load(k, view.sub(Region(whole, at)), _lanes(k).covering(whole))
    return {
        place: values.unary(Function.ABS, loaded.at(Coord(zip(tile, place, strict=True))))
        for place in itertools.product(*map(range, map(int, tile.values())))
    }


def _lines(sizes: Magnitudes, taps: Tile, axis: int) -> list[list[Expr]]:
    count = taps.extent(list(taps)[axis])
    return [[x for place, x in sizes.items() if place[axis] == n] for n in range(count)]


def _least_line(sizes: Magnitudes, taps: Tile) -> Expr:
    """The least mean of a row or a column."""
    both = (_lines(sizes, taps, axis) for axis in range(len(taps)))
    return _least(_least(map(_total, lines)) * (1 / len(lines[0])) for lines in both)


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
        least *= 5 if self._by_lines else 1  # a line says less about a single term
        if all(len(each.outputs) == 2 for each in axes.values()):
            least *= 3  # these sums are hardly larger than their outputs, so there is room
        self._least_share = least / math.sqrt(int(self._points.elements))

    def _runs(self, dim: str, exists: Callable[[str, int], Expr]) -> Iterator[tuple[Index, Expr]]:
        """For each group of neighbouring outputs along an axis: the first of a run of inputs that
        they all read, and whether the result has any of them."""
        size, outputs = self._taps.extent(dim) + 1 - self._run, len(self._axes[dim].outputs)
        for start in range(0, outputs, size):
            group = range(start, min(start + size, outputs))
            tests = [exists(dim, output) for output in group]
            first: Index = group[-1]
            if len(group) > 1:  # where the result ends, the inputs that come later are padding
                first = values.select(tests[-1], first, first - 1)
            yield first, reduce(operator.or_, tests)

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
        shares, run = [], Tile(dict.fromkeys(self._axes, self._run))
        for corner in itertools.product(*(self._runs(dim, exists) for dim in self._axes)):
            firsts, tests = zip(*corner, strict=True)
            held = list(_magnitudes(k, inputs, run, Coord(zip(run, firsts, strict=True))).values())
            share = _total(held)
            if self._by_lines:  # all but the largest
                left, right = held[:2], held[2:]
                larger = [values.select(a < b, b, a) for a, b in (left, right)]
                share = _total(map(_least, (left, right, larger)))
            is_needed = values.all_of(tests)
            shares.append(values.select(is_needed, share, _HUGE / int(self._taps.elements)))
        # Between them, these points depend on every input, and the second keeps a constant.
        samples = itertools.product(*((0, 1, int(n) - 1) for n in self._points.values()))
        places = (Coord(zip(self._axes, sample, strict=True)) for sample in samples)
        largest = _total(_magnitudes(k, points, Tile(), place)[()] for place in places)
        scale = int(self._taps.elements) / (int(run.elements) - self._by_lines)
        value = values.fma(_least(shares), scale, largest * -_CANCELLING_SHARE)
        store(k, floor, stored := filled(k, "floor", _lanes(k), value))
        return stored.slots[0]

    def store_filter_floor(self, k: Builder, taps: View, floor: View) -> None:
        sizes = _magnitudes(k, taps, self._taps, Coord())
        # Real networks need 8 with 36 points and 9 taps, and next to nothing with half as many.
        factor = max(1, min(int(self._points.elements) // 3, len(sizes)) ** 3 / 90)
        least, limits = _least(sizes.values()), []
        if self._by_lines:
            least, factor = _least_line(sizes, self._taps), _PATCH_LINE_FACTOR
        elif factor > _FILTER_LINE_FACTOR:  # a whole line of small taps is no accident
            limits.append(_least_line(sizes, self._taps) * _FILTER_LINE_FACTOR)
        rows = (_total(line) for line in _lines(sizes, self._taps, 0))
        limits.append(values.fma(least, -_EVEN_TAPS_DISCOUNT, _total(rows) * (1 / len(sizes))))
        store(k, floor, filled(k, "floor", _lanes(k), _least([least * factor, *limits])))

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


def has_no_outlier(k: Builder, floors: Fragment) -> Expr:
    """From a tile's input floors, added up lane by lane. Unlike `is_accurate`, this also sees large
    inputs that cancel in channels whose filters have no floor."""
    return fragment.reduce(k, floors, [VECTOR], operator.add).slots[0] >= 0
