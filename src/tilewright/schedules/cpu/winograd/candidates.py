"""The transforms, tiles and blocks that a Winograd kernel could take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache

from tilewright.ir.estimate import typical
from tilewright.ir.types import F32
from tilewright.schedules.cpu.staged.config import Offer
from tilewright.schedules.cpu.staged.cost import Costs, Extents, Work, pieces, volume
from tilewright.schedules.cpu.staged.form import Form, Window
from tilewright.schedules.cpu.staged.scratch import spans
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM
from tilewright.tensor.algebra import divisors

FEWEST_CHANNELS = 8  # below these, the transforms cost more than they save
_MOST_TILES = {"k": 64, "m": 128}
_MOST_POINTS = 6


def suitable_windows(form: Form, channels: str) -> list[Window]:
    """The last two: a third transform would round too badly."""
    m, k = form.problem.m, form.problem.k
    if typical((m | k)[channels]) < FEWEST_CHANNELS or any(channels in w for w in form.windows):
        return []

    def is_suitable(window: Window) -> bool:
        rows, terms = typical(m[window.row]), k.extent(window.term)
        overlaps = 1 in window[2:] and terms > window.row_step
        if channels == "m":
            return overlaps and window.term_step < rows <= terms
        return overlaps and terms < 2 * rows * window.row_step

    return sorted(filter(is_suitable, form.windows), key=lambda w: list(m).index(w.row))[-2:]


def _transform_clocks(before: Sequence[int], after: Sequence[int]) -> float:
    """For one vector of each of a tile's points."""
    clocks, sizes = 10.0, list(before)
    for axis, count in enumerate(after):
        clocks += math.prod(sizes) / sizes[axis] * (0.9 * (sizes[axis] + count))
        sizes[axis] = count
    return clocks


class _Transform:
    def __init__(self, costs: Costs, outputs: Sequence[int], channels: str) -> None:
        self._costs, self._vector_dim, windows = costs, channels, costs.form.windows
        taps = [costs.k[window.term] for window in windows]
        points = [n + r - 1 for n, r in zip(outputs, taps, strict=True)]
        self.tile = {window.row: n for window, n in zip(windows, outputs, strict=True)}
        self._points, self._taps = math.prod(points), math.prod(taps)
        self.products = self._points * pieces(costs.m, self.tile)
        self._inward, self._outward, self._filtering = (
            _transform_clocks(*ends) / costs.caps.lanes
            for ends in ((points, points), (points, outputs), (taps, points))
        )

    def _staged(self, block: Extents) -> Extents:
        form = self._costs.form
        joined = {dim: n for dim, n in block.items() if dim not in form.runs.values()}
        joined |= {tap: block[tap] * block[run] for tap, run in form.runs.items()}
        return spans(joined, form.windows)

    def fits(self, results: Extents, terms: Extents, rows: int, width: int) -> bool:
        channels, padded = (
            volume(terms) // self._taps,
            -(-pieces(results, self.tile) // rows) * rows,
        )
        staged = volume(self._staged(terms | results))
        elements = self._points * padded * (channels + width) + staged
        return elements * F32.bytes <= 0.75 * self._costs.budget_bytes

    def work(self, results: Extents, terms: Extents, rows: int, vectors: int) -> Work:
        costs, points, windows = self._costs, self._points, self._costs.form.windows
        tiles, steps = pieces(results, self.tile), pieces(costs.k, terms)
        channels, width = volume(terms) // self._taps, vectors * costs.caps.lanes
        staged, padded = self._staged(terms | results), -(-tiles // rows) * rows
        sums_bytes, panel = points * padded * width * F32.bytes, channels * width
        points_bytes = points * padded * channels * F32.bytes
        staging = costs.staging_clocks(staged, self._vector_dim, windows)
        staging += channels * tiles * self._inward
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


def _transforms(costs: Costs, channels: str) -> list[_Transform]:
    """The one with fewest products, and the one with fewest points, whose panels are smallest."""
    windows = costs.form.windows
    taps = [costs.k[window.term] for window in windows]
    sizes = list(itertools.product(*(range(2, min(5, _MOST_POINTS + 2 - n)) for n in taps)))
    if taps == [3] and channels == "k":
        sizes.append((6,))
    transforms = [_Transform(costs, outputs, channels) for outputs in sizes]
    fewest = min(transforms, key=lambda each: each.products)
    return list(dict.fromkeys([fewest, transforms[0]] if channels == "k" else [fewest]))


def offers(costs: Costs, taken: Sequence[Window], channels: str) -> Iterator[Offer]:
    """`costs` are of the form in which the `taken` windows have been made short."""
    lanes, by_rows = costs.caps.lanes, channels == "m"
    taps = [window.term for window in costs.form.windows]
    term_blocks = costs.term_blocks(1 if by_rows else lanes, whole=taps)
    splits = -(-volume(costs.k) // LONGEST_SUM) * by_rows

    def height(tiles: int, most: int) -> int:
        if by_rows:  # a vector of rows must be whole register tiles
            return max(n for n in divisors(lanes) if n <= most)
        return -(-tiles // -(-tiles // most))

    @cache
    def register_tiles(tiles: int) -> list[tuple[int, int]]:
        """The best, and narrower ones, which share out among more threads."""
        even = [(height(tiles, most), n) for most, n in costs.register_tiles()]
        best, *others = sorted(
            even,
            key=lambda shape: (
                costs.tile_clocks(shape[0], shape[1], 128, 128)
                * pieces(costs.n | {"m": tiles}, {"m": shape[0], "n": shape[1] * lanes})
            ),
        )
        return [best, *[shape for shape in others if shape[1] < best[1]][:2]]

    for transform in _transforms(costs, channels):
        tile = transform.tile
        grain = tile | {"m": lanes} if by_rows else tile
        for results in costs.row_blocks(grain, _MOST_TILES[channels] * volume(tile)):
            for rows, vectors in register_tiles(pieces(results, tile)):
                width, unroll = vectors * lanes, 1 if by_rows else 4 if rows * vectors <= 12 else 2
                fitting = (t for t in term_blocks if transform.fits(results, t, rows, width))
                for terms in itertools.islice(fitting, 1):
                    work = transform.work(results, terms, rows, vectors)
                    sharing = min(costs.sharings(work, results, width, splits))
                    shape, block = (rows, width, unroll, tile), results | terms
                    yield Offer(sharing, costs.instruction, *shape, block, taken, channels)
