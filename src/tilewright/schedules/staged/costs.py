"""What a staged kernel would cost, in plain numbers: the search asks it often."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.schedules.assembly import LAUNCH_CLOCKS, Assembly, tensor_bytes
from tilewright.schedules.order import distance
from tilewright.schedules.staged.form import Form, Window
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View

Extents: TypeAlias = dict[str, int]

FAR_BYTES_PER_CLOCK = 10  # between one core and the cache that all share
_MEMORY_BYTES_PER_CLOCK = 4.5
_SHARED_CACHE_BYTES = 12 * 2**20  # what one can count on, beside other programs
_CUTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 2**10, 2**12, 2**14, 2**16)
_RUN_BYTES = 96  # what starting a run of adjacent elements costs
_SHORTEST_INNER_SUM = 64
_LATENCY_CLOCKS = 4
_TILE_CLOCKS = 25
_GROUP_CLOCKS = 300


def volume(extents: Mapping[str, int]) -> int:
    return math.prod(extents.values())


def pieces(sizes: Mapping[str, int], extents: Mapping[str, int]) -> int:
    return math.prod(-(-size // extents.get(dim, 1)) for dim, size in sizes.items())


def even_extents(size: int, grain: int, most: int) -> list[int]:
    """Multiples of `grain` that cut `size` into nearly equal parts, largest first."""
    units = -(-size // grain)
    found = {-(-units // cuts) * grain for cuts in _CUTS} | {grain}
    return sorted((n for n in found if n <= max(most, grain)), reverse=True)


def _copy_clocks(lanes: int, step: int, can_turn: bool, run: int) -> float:
    """For each element, where the `run` of elements that fill vectors lie `step` apart."""
    turning = 3 + lanes.bit_length() if can_turn else 1.5 * lanes
    vector = 1.5 if step <= 1 else 3 * step if step <= 4 else turning
    return (-(-run // lanes) * vector + 2) / run


def staging_clocks(
    caps: Capabilities,
    source: View,
    steps: Extents,
    sizes: Extents,
    staged: Extents,
    along: str,
    windows: Sequence[Window],
) -> float:
    """Of copying a block that has `along` innermost, or else its source's own order."""
    steps = steps | {w.row: steps[w.row] // w.row_step for w in windows}
    order = sorted(staged, key=lambda dim: (staged[dim] == 1, steps[dim] or math.inf))
    run = 1  # adjacent in the source. Short ones waste parts of lines, and defeat prefetching.
    for dim in order:
        if steps[dim] > 2 * run:
            break
        run *= staged[dim]
        if staged[dim] < sizes[dim]:
            break
    along = along or order[0]
    vectors = max(staged[along], caps.lanes // 2)
    each = _copy_clocks(caps.lanes, steps[along], steps[order[0]] == 1, vectors)
    far_bytes = source.type.bytes + _RUN_BYTES / run
    return volume(staged) * (each + far_bytes / FAR_BYTES_PER_CLOCK)


class Work(NamedTuple):
    """The clocks of one block of rows over its whole sum: once, and for each panel."""

    rows: float
    product: float
    finish: float
    fill: float  # to prepare a panel
    panel_bytes: float  # over the whole sum
    rows_bytes: int  # of staging memory, for one step
    sums_bytes: int
    steps: int
    fetched_bytes: int  # how far ahead a prefetch would run


class Sharing(NamedTuple):
    clocks: float
    panels: int
    packs: bool
    keeps_panels: bool
    splits: int
    fetches: bool


class Costs:
    def __init__(self, assembly: Assembly, form: Form, instruction: MultiplyInstruction) -> None:
        problem = form.problem
        self.form, self.caps, self.instruction = form, assembly.caps, instruction
        self.m, self.n, self.k = (_typical(dims) for dims in (problem.m, problem.n, problem.k))
        self.batch = typical(problem.batch.elements)
        self.is_constant = assembly.is_constant(problem.b)
        self.budget_bytes = min(self.caps.rates.far_cache_bytes, self.caps.staging_bytes // 2)
        self.a_steps = _steps(problem.a, self.m | self.k)
        self.b_steps = _steps(problem.b, self.n | self.k)
        self.c_steps = _steps(problem.c, self.m | self.n)
        self._a_bytes = tensor_bytes(problem.a)

    def staging_clocks(self, staged: Extents, along: str, windows: Sequence[Window]) -> float:
        a, sizes = self.form.problem.a, self.m | self.k
        return staging_clocks(self.caps, a, self.a_steps, sizes, staged, along, windows)

    def fill_clocks(self, width: int) -> float:
        """For each element of a panel."""
        step, size = self.b_steps["n"], self.form.problem.b.type.bytes
        turns = 1 in (self.b_steps[dim] for dim in self.k)
        return _copy_clocks(self.caps.lanes, step, turns, width) + size / FAR_BYTES_PER_CLOCK

    def write_clocks(self, block: Extents, width: int) -> float:
        """For each result."""
        far = self.form.problem.c.type.bytes / FAR_BYTES_PER_CLOCK
        if self.c_steps["n"] == 1:
            return _copy_clocks(self.caps.lanes, 1, False, min(width, self.n["n"])) + far
        nearest = min(block, key=lambda dim: self.c_steps[dim] or math.inf)
        if self.c_steps[nearest] != 1:
            return 1.5 + 2 * far
        run = volume(block) if block[nearest] == self.m[nearest] else block[nearest]
        return _copy_clocks(self.caps.lanes, self.caps.lanes, True, run) + far * (1 + 16 / run)

    def tile_clocks(self, rows: int, vectors: int, terms: int, inner: int) -> float:
        """Of a register tile of so many instructions, over `terms`, `inner` at a time."""
        instruction, count = self.instruction, rows * vectors
        if instruction.m > 1:
            step = max(count * instruction.clocks, (rows + vectors) * 1.3 * instruction.m, 52)
            return terms / instruction.k * step + count * 2 * instruction.m + 60
        wide = instruction.sum_type.bytes // 4
        loads = (rows + vectors * wide) / 2
        feed = vectors * wide * self.caps.register_bytes / self.caps.rates.cache_bytes_per_clock
        step = max(count * instruction.clocks, loads, feed, _LATENCY_CLOCKS) + 0.1 * (loads + feed)
        return terms / instruction.k * step + 2 * terms / inner + count + _TILE_CLOCKS

    def row_blocks(self, grain: Mapping[str, int], most: int) -> Iterator[Extents]:
        """Blocks of up to `most` rows. Only overlapping windows make two cut dimensions pay."""
        windowed = {window.row for window in self.form.windows}
        options = [even_extents(size, grain.get(dim, 1), most) for dim, size in self.m.items()]
        for extents in itertools.product(*options):
            if math.prod(extents) > max(most, volume(grain)):
                continue
            block, cuts = dict(zip(self.m, extents, strict=True)), 0
            for dim in reversed(self.m):
                if cuts and block[dim] > grain.get(dim, 1) and (cuts > 1 or dim not in windowed):
                    break
                cuts += block[dim] < self.m[dim]
            else:
                yield block

    def term_blocks(self, grain: int, whole: Sequence[str] = ()) -> list[Extents]:
        """From the whole sum down. Windows are cut last, as their overlap is what saves copying."""
        windowed = {window.term for window in self.form.windows}
        block = self.k | {"k": -(-self.k["k"] // grain) * grain}
        blocks = [block]
        for dim in sorted((d for d in self.k if d not in whole), key=windowed.__contains__):
            least = min(_SHORTEST_INNER_SUM, block[dim]) if dim == "k" else 1
            extents = even_extents(self.k[dim], grain if dim == "k" else 1, block[dim] - 1)
            blocks += [block | {dim: extent} for extent in extents if least <= extent < block[dim]]
            block = blocks[-1]
        return blocks

    def sharings(self, work: Work, block: Extents, width: int, splits: bool) -> Iterator[Sharing]:
        """Ways to deal the panels out among groups, and if it `splits`, the sum."""
        cores, panels = self.caps.rates.processors, pieces(self.n, {"n": width})
        blocks = pieces(self.m, block)
        most = (
            panels if work.steps == 1 else max(1, self.caps.staging_bytes // 2 // work.sums_bytes)
        )
        shares = {1, 2, 4, *(max(1, n * cores // (self.batch * blocks)) for n in (1, 2, 3, 4))}
        for count in {-(-panels // min(most, -(-panels // n))) for n in shares}:
            idle = max(1, cores // (self.batch * blocks * count)) if splits else 1
            for parts in {1, -(-work.steps // -(-work.steps // idle))}:
                yield from self._sharings(work, blocks, panels, count, parts)

    def _sharings(
        self, work: Work, blocks: int, panels: int, shares: int, splits: int
    ) -> Iterator[Sharing]:
        cores, cache = self.caps.rates.processors, 0.8 * self.caps.rates.far_cache_bytes
        each, part = -(-panels // shares), -(-work.steps // splits) / work.steps
        waves = -(-self.batch * blocks * shares * splits // cores)
        all_bytes = self.batch * panels * work.panel_bytes
        keeps = shares > 1 and all_bytes > self._a_bytes
        # A thread's groups that have the same panels find them in its cache, if they fit.
        met_bytes = (each if keeps else panels) * work.panel_bytes * part
        own_bytes = work.rows_bytes + work.sums_bytes * (each if work.steps > 1 else 1)
        misses = 1 / min(waves, blocks) if met_bytes + own_bytes < cache else 1
        if self.is_constant and max(met_bytes, all_bytes / cores) + own_bytes < cache:
            misses = 0
        rate = _MEMORY_BYTES_PER_CLOCK if all_bytes > _SHARED_CACHE_BYTES else FAR_BYTES_PER_CLOCK
        far = work.panel_bytes / rate * misses
        spilled = (own_bytes > cache) * (work.steps - 1) * work.sums_bytes / FAR_BYTES_PER_CLOCK
        once = part * work.rows + each * (work.finish + part * spilled) + _GROUP_CLOCKS
        results = self.batch * volume(self.m) * volume(self.n)
        adding = (splits > 1) * (LAUNCH_CLOCKS + splits * results / cores)
        packing = LAUNCH_CLOCKS + (self.batch * panels * work.fill + 2 * all_bytes / rate) / cores
        panel = max(work.product, far) + 0.3 * min(work.product, far)
        clocks = waves * (once + each * part * panel) + adding + packing * (not self.is_constant)
        fetches = far > 0.05 * work.product and work.fetched_bytes < cache / 4
        yield Sharing(clocks, each, True, keeps, splits, fetches)
        if work.panel_bytes / work.steps + work.rows_bytes < cache:
            clocks = waves * (once + each * part * (work.product + work.fill)) + adding
            yield Sharing(clocks, each, False, keeps, splits, False)


def _typical(sizes: Tile) -> Extents:
    return {dim: typical(size) for dim, size in sizes.items()}


def _steps(view: View, dims: Extents) -> Extents:
    return {dim: distance(view, dim) for dim in dims}
