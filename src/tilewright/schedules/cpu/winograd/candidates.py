"""The transforms, tiles and blocks that a Winograd kernel could take."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from tilewright.builder.block_staging import spans
from tilewright.ir.estimate import typical
from tilewright.ir.types import F32
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.cost.traffic import TrafficCosts
from tilewright.schedules.cpu.staged.balancing import dealt
from tilewright.schedules.cpu.staged.config import Config, block_text
from tilewright.schedules.cpu.staged.cost import Extents, Model, Work, pieces, volume
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.cpu.winograd.kernel import TILES, with_flat_tiles
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile
from tilewright.tensor.window import Slide

FEWEST_CHANNELS = 8  # below these, the transforms cost more than they save
_MOST_TILES = {"k": 64, "m": 128}
_MOST_POINTS = 6
_MOST_TERM_BLOCKS = 5
_SCALES = (1, 2)  # of the example, at which a kernel for any image is judged


class WinogradCosts(NamedTuple):
    """What the transforms add to a staged kernel. Clocks are for a vector."""

    transform_clocks: float  # for each tile
    point_clocks: float  # for each point that a 1-D transform reads or writes
    product_slowdown: float
    resuming_clocks: float  # for each accumulator, where a sum takes several steps
    panel_points_per_clock: float
    overflow_share: float  # of a direct kernel's, for buffers beyond the nearest cache


def suitable_windows(form: Form, channels: str) -> list[Slide]:
    """The last two: a third transform would round too badly."""
    m, k = form.problem.m, form.problem.k
    if typical((m | k)[channels]) < FEWEST_CHANNELS or any(channels in w for w in form.windows):
        return []

    def is_suitable(window: Slide) -> bool:
        rows, terms = typical(m[window.row]), typical(k[window.term])
        overlaps = 1 in window[2:] and terms > window.row_step
        if channels == "m":
            return overlaps and window.term_step < rows <= terms
        return overlaps and terms < 2 * rows * window.row_step

    return sorted(filter(is_suitable, form.windows), key=lambda w: list(m).index(w.row))[-2:]


def fails_most_tiles(windows: Sequence[Slide], form: Form, short: Form) -> bool:
    """Whether a stride leaves 2 x 2 filters, padded with zero taps, as one of 2 does of 3 x 3.

    A filter with a zero tap adds nothing to the accuracy test's floor, and so few taps leave the
    test no margin. Ordinary data is then multiplied twice.
    """
    taps = [short.problem.k[window.term] for window in short.windows]
    is_padded = typical(short.problem.k.elements) > typical(form.problem.k.elements)
    return taps == [2, 2] and is_padded and all(window.row_step > 1 for window in windows)


def _transform_clocks(costs: WinogradCosts, before: Sequence[int], after: Sequence[int]) -> float:
    """For one vector of each of a tile's points."""
    clocks, sizes = costs.transform_clocks, list(before)
    for axis, count in enumerate(after):
        clocks += math.prod(sizes) / sizes[axis] * (costs.point_clocks * (sizes[axis] + count))
        sizes[axis] = count
    return clocks


class _Transform:
    def __init__(self, model: Model, outputs: Sequence[int], channels: str) -> None:
        self._model, self._vector_dim, windows = model, channels, model.form.windows
        self._costs = model.caps.costs[WinogradCosts]
        taps = [model.k[window.term] for window in windows]
        points = [n + r - 1 for n, r in zip(outputs, taps, strict=True)]
        self.tile = {window.row: n for window, n in zip(windows, outputs, strict=True)}
        self._points, self._taps = math.prod(points), math.prod(taps)
        self.products = self._points * pieces(model.m, self.tile)
        size_bytes = self._points * volume(model.k) // self._taps * volume(model.n) * F32.bytes
        # Such filters may be better kept as they are, and transformed as they are needed.
        self.is_bulky = model.is_bulky(model.batch * size_bytes)
        self._inward, self._outward, self._filtering = (
            _transform_clocks(self._costs, *ends) / model.caps.lanes
            for ends in ((points, points), (points, outputs), (taps, points))
        )

    def _staged(self, block: Extents) -> Extents:
        form = self._model.form
        joined = {dim: n for dim, n in block.items() if dim not in form.runs.values()}
        joined |= {tap: block[tap] * block[run] for tap, run in form.runs.items()}
        return spans(joined, form.windows)

    def fits(
        self, results: Extents, terms: Extents, rows: int, width: int, panels: int = 0
    ) -> bool:
        """In a thread's cache, beside so many transformed `panels`."""
        channels, padded = (
            volume(terms) // self._taps,
            -(-pieces(results, self.tile) // rows) * rows,
        )
        staged = volume(self._staged(terms | results))
        elements = self._points * padded * (channels + width) + staged
        elements += panels * self._points * channels * width
        return elements * F32.bytes <= 0.75 * self._model.budget_bytes

    def work(self, results: Extents, terms: Extents, rows: int, vectors: int) -> Work:
        model, points, windows = self._model, self._points, self._model.form.windows
        tiles, steps = pieces(results, self.tile), pieces(model.k, terms)
        channels, width = volume(terms) // self._taps, vectors * model.caps.lanes
        staged, padded = self._staged(terms | results), -(-tiles // rows) * rows
        sums_bytes, panel = points * padded * width * F32.bytes, channels * width
        points_bytes = points * padded * channels * F32.bytes
        if TILES in results:  # the last register tile is a shorter one
            padded = min(padded, tiles + rows // 3)
        staging = model.staging_clocks(staged, self._vector_dim, windows)
        staging += channels * tiles * self._inward
        costs = self._costs
        each = model.tile_clocks(rows, vectors, channels, terms["k"]) * costs.product_slowdown
        each += (steps > 1) * rows * vectors * costs.resuming_clocks
        writing = volume(results) * model.write_clocks(results, width) + tiles * self._outward
        packed = F32.bytes / model.caps.costs[TrafficCosts].shared_rate
        reading = packed if model.is_constant else model.fill_clocks(width)
        filling = self._taps * reading + self._filtering
        filling += points / costs.panel_points_per_clock
        return Work(
            steps * (staging + model.overflow_clocks(points_bytes) * costs.overflow_share),
            steps * points * padded / rows * each,
            width * writing + model.overflow_clocks(sums_bytes) * costs.overflow_share,
            steps * panel * filling,
            steps * points * panel * F32.bytes,
            points_bytes + volume(staged) * F32.bytes,
            sums_bytes,
            steps,
            panel * F32.bytes,
        )


def _transforms(model: Model, channels: str) -> list[_Transform]:
    """The one with fewest products, and the one with fewest points, whose panels are smallest."""
    windows = model.form.windows
    taps = [model.k[window.term] for window in windows]
    sizes = list(itertools.product(*(range(2, min(5, _MOST_POINTS + 2 - n)) for n in taps)))
    if taps == [3] and channels == "k":
        sizes.append((6,))
    transforms = [_Transform(model, outputs, channels) for outputs in sizes]
    if channels == "k" and not all(isinstance(model.form.problem.m[w.row], int) for w in windows):
        return list(dict.fromkeys([transforms[-1], transforms[0]]))
    fewest = min(transforms, key=lambda each: each.products)
    return list(dict.fromkeys([fewest, transforms[0]] if channels == "k" else [fewest]))


def _suits_flat_tiles(form: Form, channels: str) -> bool:
    """Images whose sizes vary, with their channels last."""
    problem = form.problem
    is_last = distance(problem.a, "k") == distance(problem.c, "n") == 1
    return (
        channels == "k"
        and is_last
        and not all(isinstance(problem.m[w.row], int) for w in form.windows)
    )


def _flat_configs(
    model: Model,
    tile: Extents,
    shapes: Sequence[tuple[int, int]],
    term_blocks: Sequence[Extents],
    taken: Sequence[Slide],
) -> Iterator[Config]:
    """Each has the largest block that fits, which a launch then cuts down: see `balancing`."""
    transform, cores = _Transform(model, list(tile.values()), "k"), model.caps.rates.processors
    for (rows, vectors), terms in itertools.product(shapes, term_blocks[:_MOST_TERM_BLOCKS]):
        width = vectors * model.caps.lanes
        blocks = (model.m | {TILES: n} for n in range(_MOST_TILES["k"] // rows * rows, 0, -rows))
        if block := next((x for x in blocks if transform.fits(x, terms, rows, width)), None):
            panels = pieces(model.n, {"n": width})
            most = min(panels, model.most_panels(transform.work(block, terms, rows, vectors)))
            sharings = []
            for scale in _SCALES:
                sizes = Tile(rows=scale * model.m[TILES], panels=panels)
                deal = dealt(cores, model.batch, sizes, Tile(rows=block[TILES], panels=most))
                work = transform.work(block | {TILES: int(deal.rows)}, terms, rows, vectors)
                shares = -(-panels // int(deal.panels))
                sharings.append(min(model.dealt(work, int(deal.blocks), panels, shares, 1)))
            clocks = statistics.fmean(x.clocks / n for x, n in zip(sharings, _SCALES, strict=True))
            sharing = sharings[0]._replace(clocks=clocks, panels=most)
            shape = rows, width, _unroll(rows, vectors), tile, block | terms
            yield Config(sharing, model.instruction, *shape, taken, "k")


def _unroll(rows: int, vectors: int) -> int:
    return 4 if rows * vectors <= 12 else 2


def winograd_configs(model: Model, taken: Sequence[Slide], channels: str) -> Iterator[Config]:
    """`model` are of the form in which the `taken` windows have been made short."""
    lanes, by_rows = model.caps.lanes, channels == "m"
    taps = [window.term for window in model.form.windows]
    term_blocks = model.term_blocks(1 if by_rows else lanes, whole=taps)
    splits = -(-volume(model.k) // LONGEST_SUM) * by_rows

    def height(tiles: int, most: int) -> int:
        if by_rows:  # a vector of rows must be whole register tiles
            return max(n for n in divisors(lanes) if n <= most)
        return -(-tiles // -(-tiles // most))

    @cache
    def register_tiles(tiles: int) -> list[tuple[int, int]]:
        """The best, and narrower ones, which share out among more threads."""
        even = [(height(tiles, most), n) for most, n in model.register_tiles()]
        best, *others = sorted(
            even,
            key=lambda shape: (
                model.tile_clocks(shape[0], shape[1], 128, 128)
                * pieces(model.n | {"m": tiles}, {"m": shape[0], "n": shape[1] * lanes})
            ),
        )
        narrower = [shape for shape in others if shape[1] < best[1]][:2]
        sought = [x for x in others if model.seeks("winograd {}x{} ".format, x[0], x[1] * lanes)]
        return list(dict.fromkeys([best, *narrower, *sought]))

    for transform in _transforms(model, channels):
        tile = transform.tile
        if _suits_flat_tiles(model.form, channels):
            flat = Model(model.assembly, with_flat_tiles(model.form, Tile(tile)), model.instruction)
            shapes = register_tiles(_MOST_TILES[channels])
            yield from _flat_configs(flat, tile, shapes, term_blocks, taken)
            continue
        grain = tile | {"m": lanes} if by_rows else tile
        for results in model.row_blocks(grain, _MOST_TILES[channels] * volume(tile)):
            for rows, vectors in register_tiles(pieces(results, tile)):
                width, unroll = vectors * lanes, 1 if by_rows else _unroll(rows, vectors)
                fitting = (
                    next((t for t in term_blocks if transform.fits(results, t, rows, width, n)), {})
                    for n in range(1 + transform.is_bulky)
                )
                for terms in {(*t.values(),): t for t in fitting if t}.values():
                    work = transform.work(results, terms, rows, vectors)
                    shape, block = (rows, width, unroll, tile), results | terms
                    is_sought = model.seeks(block_text, block)
                    for sharing in model.sharings(work, results, width, splits, is_sought):
                        yield Config(sharing, model.instruction, *shape, block, taken, channels)
