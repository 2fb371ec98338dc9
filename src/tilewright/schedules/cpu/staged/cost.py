"""What a staged kernel would cost, in plain numbers: the search asks it often."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeAlias

from tilewright.ir.estimate import typical
from tilewright.ir.expr import UNBOUNDED
from tilewright.ir.rewrite import split_linear
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.staged.form import Form
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide

Extents: TypeAlias = dict[str, int]

_CUTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 2**10, 2**12, 2**14, 2**16)
_SHORTEST_INNER_SUM = 64
_JUMPS = 2**20
_BULKY_BYTES, _BULKY_GROWTH = 2**22, 2.5
_WORTH_PREFETCHING = 0.05  # of the multiplies' time, spent on far panels


class StagingCosts(NamedTuple):
    """Of copying blocks to and from a core's cache. Clocks are for a vector."""

    vector_clocks: float
    strided_clocks: float  # for each element of the stride
    transposing_clocks: float
    shuffle_clocks: float  # for each round of a transpose
    gather_clocks: float  # for each lane
    narrow_slowdown: float  # of those, for elements of under four bytes
    run_clocks: float  # to start a run of adjacent elements
    run_bytes: float  # what that wastes of the traffic
    scatter_clocks: float  # for one result
    scatter_bytes: float
    overflow_passes: float  # over a buffer that the nearest cache cannot hold


class StagedCosts(NamedTuple):
    """A step is one instruction's terms of a register tile."""

    multiply_slowdown: float  # beside the instruction's peak rate
    dot_slowdown: float  # likewise, for dot products and matrix instructions
    latency_clocks: float
    load_clocks: float
    exposed_loads: float
    exposed_feed: float
    one_vector_share: float
    run_clocks: float  # to start an inner sum
    accumulator_clocks: float
    tile_clocks: float
    row_clocks: float  # for each row of a tile, in ranking tiles
    matrix_row_clocks: float  # to load a row of a matrix register
    matrix_pitch_clocks: float  # more, for a register whose rows are not adjacent in the panel
    matrix_full_clocks: float  # for a step, if the tile leaves no matrix register free
    matrix_latency_clocks: float
    matrix_store_clocks: float  # for each row of accumulators
    matrix_tile_clocks: float
    group_clocks: float
    tail_waves: float
    evicted_clocks: float  # for each byte that a thread meets, if its cache cannot hold them all
    expansion_clocks: float  # for each far byte that a transform has added to constant weights
    packed_reads: float  # of the panels that a thread meets, just after they are packed
    exposed_matrix_share: (
        float  # of the multiplies, as a matrix register cannot be loaded while in use
    )
    lines_slowdown: float  # where a tile's rows run on from line to line


def volume(extents: Mapping[str, int]) -> int:
    return math.prod(extents.values())


def pieces(sizes: Mapping[str, int], extents: Mapping[str, int]) -> int:
    count = 1
    for dim, size in sizes.items():
        count *= -(-size // extents.get(dim, 1))
    return count


def even_extents(size: int, grain: int, most: int) -> list[int]:
    """Multiples of `grain` that cut `size` into nearly equal parts, largest first."""
    units = -(-size // grain)
    found = {-(-units // cuts) * grain for cuts in _CUTS} | {grain}
    return sorted((n for n in found if n <= max(most, grain)), reverse=True)


class Copying:
    """The cost of moving blocks of a view, whose bytes come or go at `rate`."""

    def __init__(self, caps: Capabilities, view: View, sizes: Extents, rate: float) -> None:
        self._lanes, self._sizes, self._rate = caps.lanes, sizes, rate
        self._bytes, self._costs = view.type.bytes, caps.costs[StagingCosts]
        self.steps = {dim: distance(view, dim) for dim in sizes}
        for dim in sizes:  # a fused dimension that jumps has to be gathered
            if self.steps[dim] == 1 and split_linear(view.indexing.offset, index_of(dim)) is None:
                self.steps[dim] = 0 if sizes[dim] == 1 else _JUMPS

    def each(self, step: int, can_transpose: bool, run: int) -> float:
        """For one element, where the `run` of them that fill vectors lie `step` apart."""
        lanes, costs = self._lanes, self._costs
        if step <= 1:
            return (-(-run // lanes) * costs.vector_clocks + costs.run_clocks) / run
        if 2 * step <= lanes:
            vector = costs.strided_clocks * step
        elif can_transpose:
            vector = costs.transposing_clocks + costs.shuffle_clocks * lanes.bit_length()
        else:
            vector = costs.gather_clocks * lanes
        vector *= costs.narrow_slowdown if self._bytes < 4 else 1
        return (-(-run // lanes) * vector + costs.run_clocks) / run

    def far(self, block: Extents, steps: Extents | None = None) -> float:
        """For one element. Short runs waste parts of lines, and defeat prefetching."""
        steps, run = steps or self.steps, 1
        for dim in self._nearest_first(block, steps):
            if steps[dim] > 2 * run:
                break
            run *= block[dim]
            if block[dim] < self._sizes[dim]:
                break
        return (self._bytes + self._costs.run_bytes / run) / self._rate

    @staticmethod
    def _nearest_first(block: Extents, steps: Extents) -> list[str]:
        return sorted(block, key=lambda dim: (block[dim] == 1, steps[dim] or math.inf))

    def staging(self, staged: Extents, along: str, windows: Sequence[Slide]) -> float:
        """For a whole block that has `along` innermost, or else the view's own order."""
        steps = self.steps | {w.row: self.steps[w.row] // w.row_step for w in windows}
        nearest = self._nearest_first(staged, steps)[0]
        along = along or nearest
        can_transpose = 0 < 2 * steps[nearest] <= self._lanes and steps[along] != _JUMPS
        each = self.each(steps[along], can_transpose, max(staged[along], self._lanes // 2))
        if can_transpose and nearest != along and steps[nearest] > 1:
            each += self._costs.vector_clocks * steps[nearest] / self._lanes
        return volume(staged) * (each + self.far(staged, steps))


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


class Model:
    """If `b` `is_packed` already, it lies in strips that any tile can read."""

    def __init__(
        self,
        assembly: Assembly,
        form: Form,
        instruction: MultiplyInstruction,
        is_packed: bool = False,
    ) -> None:
        self.is_packed = is_packed
        problem, self.assembly = form.problem, assembly
        self.form, self.caps, self.instruction = form, assembly.caps, instruction
        self.costs, self._staging = self.caps.costs[StagedCosts], self.caps.costs[StagingCosts]
        self.m, self.n, self.k = (_typical(dims) for dims in (problem.m, problem.n, problem.k))
        self.batch = typical(problem.batch.elements)
        self.is_constant = assembly.is_constant(problem.b)
        self.budget_bytes = min(self.caps.rates.far_cache_bytes, self.caps.staging_bytes // 4)
        rate, b_rate = (
            traffic.activation_rate(self.caps, problem),
            traffic.weight_rate(self.caps, problem),
        )
        self._a = Copying(self.caps, problem.a, self.m | self.k, rate)
        self._b = Copying(self.caps, problem.b, self.n | self.k, b_rate)
        self._c = Copying(self.caps, problem.c, self.m | self.n, rate)
        self._a_bytes, self._c_bytes = problem.a.touched_bytes, problem.c.touched_bytes
        self._b_bytes = problem.b.touched_bytes
        self._sums_bytes = 4 * self.batch * volume(self.m) * volume(self.n)
        self._launch, self._fresh_rate = (
            traffic.launch_clocks(self.caps),
            traffic.fresh_rate(self.caps),
        )
        self._far_rate = cache(partial(traffic.far_rate, self.caps))
        self._adding_clocks = cache(partial(traffic.adding_clocks, self.caps))
        self.staging_clocks = self._a.staging

    def is_bulky(self, packed_bytes: float) -> bool:
        """Whether constant weights would grow so much in packing as to cost a model memory."""
        least = max(_BULKY_BYTES, _BULKY_GROWTH * self._b_bytes)
        return self.is_constant and not self.is_packed and packed_bytes > least

    def seeks(self, text: Callable[..., str], *parts: object) -> bool:
        """Whether a sought label has this text, which is seldom needed and so made only here."""
        return bool(self.assembly.sought and self.assembly.seeks(text(*parts)))

    def register_tiles(self) -> Iterator[tuple[int, int]]:
        """The most rows for each count of vectors, both in instructions."""
        instruction = self.instruction
        registers = self.caps.registers * 4 // instruction.sum_type.bytes
        registers -= 1 + bool(instruction.spelling)
        for vectors in range(1, min(6, -(-self.n["n"] // instruction.n)) + 1):
            if instruction.m > 1:  # eight tiles hold the sums and both operands
                rows = 2 * (vectors <= 2)
            else:
                rows = min((registers + 1) // 2, registers // vectors - 1)
            if rows:
                yield rows, vectors

    def fill_clocks(self, width: int) -> float:
        """For each element of a panel."""
        b, panel = self._b, self.k | {"n": min(width, self.n["n"])}
        can_transpose = any(b.steps[dim] == 1 for dim in self.k) and b.steps["n"] != _JUMPS
        return b.each(b.steps["n"], can_transpose, width) + b.far(panel)

    def widening_clocks(self) -> float:
        """For each element of a panel that was packed in a narrower type."""
        type_ = self.instruction.b_type
        widens = self.is_packed and self.form.problem.b.type is not type_
        return widens * 2 * self._staging.vector_clocks * type_.bytes / self.caps.register_bytes

    def write_clocks(self, block: Extents, width: int) -> float:
        """For each result."""
        c, width = self._c, min(width, self.n["n"])
        if c.steps["n"] == 1:
            return c.each(1, False, width) + c.far(block | {"n": max(width, 32)})
        nearest = min(block, key=lambda dim: c.steps[dim] or math.inf)
        if c.steps[nearest] != 1:
            far = self._staging.scatter_bytes / self._far_rate()
            return self._staging.scatter_clocks + far
        run = volume(block) if block[nearest] == self.m[nearest] else block[nearest]
        return c.each(self.caps.lanes, True, run) + c.far(block)

    def overflow_clocks(self, size_bytes: int) -> float:
        """Of writing and reading a buffer, if that goes beyond the nearest cache."""
        rates = self.caps.rates
        overflows = size_bytes > rates.near_cache_bytes / 3
        return overflows * self._staging.overflow_passes * size_bytes / rates.cache_bytes_per_clock

    def tile_clocks(self, rows: int, vectors: int, terms: int, inner: int) -> float:
        """Of a register tile of so many instructions, over `terms`, `inner` at a time."""
        instruction, costs, count = self.instruction, self.costs, rows * vectors
        slowdown = costs.dot_slowdown if instruction.spelling else costs.multiply_slowdown
        work, steps = count * instruction.clocks * slowdown, terms / instruction.k
        if instruction.m > 1:
            loads = (rows + vectors) * costs.matrix_row_clocks * instruction.m
            ending = count * costs.matrix_store_clocks * instruction.m + costs.matrix_tile_clocks
            step = max(work, loads, costs.matrix_latency_clocks)
            step += costs.matrix_pitch_clocks * vectors * (vectors > 1)
            step += costs.matrix_full_clocks * (min(rows, vectors) > 1)
            return steps * (step + costs.exposed_matrix_share * work) + ending
        wide = instruction.sum_type.bytes // 4
        loads = (rows + vectors * wide) * costs.load_clocks
        feed = vectors * wide * self.caps.register_bytes / self.caps.rates.cache_bytes_per_clock
        step = max(work, loads, feed, costs.latency_clocks)
        step += (
            costs.exposed_loads * loads
            + costs.exposed_feed * feed
            + costs.one_vector_share * loads * (vectors == 1)
        )
        runs = costs.run_clocks * terms / inner
        return steps * step + runs + count * costs.accumulator_clocks + costs.tile_clocks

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

    def _keeps_sums(self, work: Work) -> bool:
        """Between steps, for every panel. A sum whose length varies may always have several."""
        return work.steps > 1 or not isinstance(self.form.problem.k.elements, int)

    def most_panels(self, work: Work) -> int:
        room = max(1, self.caps.staging_bytes // 4 // work.sums_bytes)
        return room if self._keeps_sums(work) else UNBOUNDED

    def sharings(
        self, work: Work, block: Extents, width: int, splits: int, is_sought: bool
    ) -> list[Sharing]:
        """The cheapest, or all that a sought label could name."""
        found = self._all_sharings(work, block, width, splits)
        if not is_sought:
            return [min(x for x in found if x.packs or not self.is_packed)]
        return [
            sharing._replace(fetches=fetches)
            for sharing in found
            for fetches in (sharing.fetches, not sharing.fetches)[: 1 + sharing.packs]
        ]

    def _all_sharings(
        self, work: Work, block: Extents, width: int, splits: int
    ) -> Iterator[Sharing]:
        """Ways to deal out the panels, and unless `splits` is 0, at least so many partial sums."""
        cores, panels = self.caps.rates.processors, pieces(self.n, {"n": width})
        blocks = pieces(self.m, block)
        most = self.most_panels(work)
        shares = {1, 2, 4, *(max(1, n * cores // (self.batch * blocks)) for n in (1, 2, 3, 4))}
        for count in {-(-panels // min(most, -(-panels // n))) for n in shares}:
            idle = max(1, cores // (self.batch * blocks * count)) if splits else 1
            wanted = (max(1, splits), max(idle, -(-splits // idle) * idle))
            for parts in {-(-work.steps // -(-work.steps // n)) for n in wanted}:
                yield from self.dealt(work, blocks, panels, count, parts)

    def dealt(
        self, work: Work, blocks: int, panels: int, shares: int, splits: int
    ) -> Iterator[Sharing]:
        """With the panels filled by each group, if they fit, and packed beforehand."""
        caps, cores = self.caps, self.caps.rates.processors
        cache_bytes = traffic.USABLE * self.budget_bytes
        each, part = -(-panels // shares), -(-work.steps // splits) / work.steps
        # The last group to end holds the others up, and cores are never equally fast.
        groups = self.batch * blocks * shares * splits
        turns = -(-groups // cores)
        waves = turns + self.costs.tail_waves * (cores > 1)
        all_bytes = self.batch * panels * work.panel_bytes
        rate = self._far_rate(all_bytes)
        own_bytes = work.rows_bytes + work.sums_bytes * (each if self._keeps_sums(work) else 1)
        spilled = (own_bytes > cache_bytes) * (work.steps - 1) * work.sums_bytes / rate
        once = part * work.rows + each * (work.finish + part * spilled) + self.costs.group_clocks
        keeps = shares > 1 and all_bytes > self._a_bytes
        # Each share of the panels reads the rows, unless one thread takes those shares in turn.
        readers = min(shares, cores) if keeps else max(1, shares * min(1, cores / groups))
        panels_bytes = (each if keeps else min(panels, each * turns)) * work.panel_bytes * part
        working_bytes = max(panels_bytes, all_bytes / cores)
        working_bytes += (readers * self._a_bytes + self._c_bytes) / cores
        # A cache starts to lose lines when it is half full.
        lost = min(1, max(0, 2 * working_bytes / caps.rates.far_cache_bytes - 1))
        more = self.costs.evicted_clocks * lost * working_bytes
        if splits > 1:
            more += self._adding_clocks(splits * self._sums_bytes)
        if work.panel_bytes / work.steps + work.rows_bytes < cache_bytes:
            clocks = waves * (once + each * part * (work.product + work.fill)) + more
            yield Sharing(clocks, each, False, keeps, splits, False)

        # A thread's groups that have the same panels find them in its cache, if they fit.
        met_bytes = (each if keeps else min(panels, each * waves)) * work.panel_bytes * part
        thread_bytes = max(met_bytes, all_bytes / cores)
        needed_bytes = waves * each * part * work.panel_bytes
        far_bytes = (
            min(thread_bytes, needed_bytes) if met_bytes + own_bytes < cache_bytes else needed_bytes
        )
        packing = 0.0
        if not self.is_constant:
            moved_bytes = all_bytes / cores + self.costs.packed_reads * thread_bytes
            packing = self._launch + self.batch * panels * work.fill / cores
            packing += moved_bytes / self._fresh_rate
        elif thread_bytes + own_bytes < cache_bytes:
            more += traffic.COLD_SHARE * far_bytes / rate
            far_bytes = 0
        product, far = waves * each * part * work.product, far_bytes / rate
        if self.is_constant and not self.is_packed:  # in a network, no cache has room for them
            added = max(0, 1 - self._b_bytes / all_bytes)
            more += self.costs.expansion_clocks * added * far_bytes
        clocks = waves * once + traffic.beside(caps, product, far) + more + packing
        if self.is_bulky(all_bytes):  # in a network they come from memory, for each thread
            clocks += min(thread_bytes, needed_bytes) / self._far_rate(math.inf)
        fetches = far > _WORTH_PREFETCHING * product and work.fetched_bytes < cache_bytes / 4
        yield Sharing(clocks, each, True, keeps, splits, fetches)


def _typical(sizes: Tile) -> Extents:
    return {dim: typical(size) for dim, size in sizes.items()}
