"""The transforms, tiles and blocks that a Winograd kernel could take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache

from tilewright.ir.estimate import typical
from tilewright.ir.types import F32
from tilewright.schedules.staged.costs import Costs, Extents, Work, pieces, volume
from tilewright.schedules.staged.form import Form, Window
from tilewright.schedules.staged.offer import Offer
from tilewright.schedules.staged.scratch import spans

FEWEST_CHANNELS = 8  # below these, the transforms cost more than they save
_MOST_TILES = 64


def suitable_windows(form: Form) -> list[Window]:
    """The last two: a third transform would round too badly."""
    m, k = form.problem.m, form.problem.k
    windows = [
        window
        for window in sorted(form.windows, key=lambda window: list(m).index(window.row))
        if window.row_step == 1 and window.term != "k"
        # In a weight gradient, the terms are positions and the rows are taps.
        if 1 < k.extent(window.term) < 2 * typical(m[window.row])
    ]
    return windows[-2:] if k.extent("k") >= FEWEST_CHANNELS else []


def _transform_clocks(before: Sequence[int], after: Sequence[int]) -> float:
    """For one vector of each of a tile's points."""
    clocks, sizes = 10.0, list(before)
    for axis, count in enumerate(after):
        clocks += math.prod(sizes) / sizes[axis] * (0.9 * (sizes[axis] + count))
        sizes[axis] = count
    return clocks


class _Transform:
    def __init__(self, costs: Costs, outputs: Sequence[int]) -> None:
        self._costs, windows = costs, costs.form.windows
        taps = [costs.k[window.term] for window in windows]
        points = [n + r - 1 for n, r in zip(outputs, taps, strict=True)]
        self.tile = {window.row: n for window, n in zip(windows, outputs, strict=True)}
        self._points, self._taps = math.prod(points), math.prod(taps)
        self.products = self._points * pieces(costs.m, self.tile)
        self._inward, self._outward, self._filtering = (
            _transform_clocks(*ends) / costs.caps.lanes
            for ends in ((points, points), (points, outputs), (taps, points))
        )

    def fits(self, results: Extents, terms: Extents, rows: int, width: int) -> bool:
        channels, padded = (
            volume(terms) // self._taps,
            -(-pieces(results, self.tile) // rows) * rows,
        )
        staged = volume(spans(terms | results, self._costs.form.windows))
        elements = self._points * padded * (channels + width) + staged
        return elements * F32.bytes <= 0.75 * self._costs.budget_bytes

    def work(self, results: Extents, terms: Extents, rows: int, vectors: int) -> Work:
        costs, points, windows = self._costs, self._points, self._costs.form.windows
        tiles, steps = pieces(results, self.tile), pieces(costs.k, terms)
        channels, width = volume(terms) // self._taps, vectors * costs.caps.lanes
        staged, padded = spans(terms | results, windows), -(-tiles // rows) * rows
        sums_bytes, panel = points * padded * width * F32.bytes, channels * width
        points_bytes = points * padded * channels * F32.bytes
        staging = costs.staging_clocks(staged, "k", windows) + channels * tiles * self._inward
        each = costs.tile_clocks(rows, vectors, channels, terms["k"]) + (steps > 1) * rows * vectors
        writing = volume(results) * costs.write_clocks(results, width) + tiles * self._outward
        filling = self._taps * costs.fill_clocks(width) + self._filtering + points / 6
        return Work(
            steps * (staging + costs.overflow_clocks(points_bytes) / 2),
            steps * points * padded // rows * each,
            width * writing + costs.overflow_clocks(sums_bytes) / 2,
            steps * panel * filling,
            steps * points * panel * F32.bytes,
            points_bytes + volume(staged) * F32.bytes,
            sums_bytes,
            steps,
            panel * F32.bytes,
        )


def _transforms(costs: Costs) -> list[_Transform]:
    """The one with fewest products, and the one with fewest points, whose panels are smallest."""
    windows = costs.form.windows
    sizes = list(itertools.product((2, 3, 4), repeat=len(windows)))
    if [costs.k[window.term] for window in windows] == [3]:
        sizes.append((6,))
    transforms = [_Transform(costs, outputs) for outputs in sizes]
    return list(dict.fromkeys([min(transforms, key=lambda each: each.products), transforms[0]]))


def offers(costs: Costs, taken: Sequence[Window]) -> Iterator[Offer]:
    """`costs` are of the form in which the `taken` windows have been made short."""
    lanes = costs.caps.lanes
    term_blocks = costs.term_blocks(lanes, whole=[window.term for window in costs.form.windows])

    @cache
    def register_tiles(tiles: int) -> list[tuple[int, int]]:
        """The best, and narrower ones, which share out among more threads."""
        even = [(-(-tiles // -(-tiles // most)), n) for most, n in costs.register_tiles()]
        best, *others = sorted(
            even,
            key=lambda shape: (
                costs.tile_clocks(*shape, 128, 128)
                * pieces(costs.n | {"m": tiles}, {"m": shape[0], "n": shape[1] * lanes})
            ),
        )
        return [best, *[shape for shape in others if shape[1] < best[1]][:2]]

    for transform in _transforms(costs):
        tile = transform.tile
        for results in costs.row_blocks(tile, _MOST_TILES * volume(tile)):
            for rows, vectors in register_tiles(pieces(results, tile)):
                width, unroll = vectors * lanes, 4 if rows * vectors <= 12 else 2
                fitting = (t for t in term_blocks if transform.fits(results, t, rows, width))
                for terms in itertools.islice(fitting, 1):
                    work = transform.work(results, terms, rows, vectors)
                    sharing = min(costs.sharings(work, results, width, splits=False))
                    shape = rows, width, unroll
                    yield Offer(sharing, costs.instruction, *shape, tile, results | terms, taken)
