"""What a tile of the sliding schedule costs a CPU, whose lanes lie along one dimension."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.footprint import Footprint
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.assembly import (
    Assembly,
)
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.staged_sliding import kernel as staged_sliding
from tilewright.schedules.generic.sliding.kernel import Sliding, factor_type
from tilewright.schedules.generic.sliding.search import Search, Sizes
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import index_of

LONGEST_FLOAT_STEP = 256  # terms, where a step's float sum is added to an integer one
_SPARE_REGISTERS = 2
_MOST_TESTS = 40  # beyond which their results crowd out the registers
_LONGEST_ROW = 8
_LONGEST_RUN, _GROUPS_FOR_EACH_CORE = 16, 4
_PAGE_ELEMENTS, _MOST_STREAMS = 1024, 32  # that a core prefetches at once
_PAGE_BYTES = 4096  # beyond which physical addresses scatter lines over a cache's sets
_CROWDING_BYTES = 256  # of a pitch; lines that lie closer are prefetched
_WORTH_A_VERSION = 0.25  # of the tiles


class CpuSlidingCosts(NamedTuple):
    """Clocks are for a vector."""

    slowdown: float  # of a kernel that reads its operands where they lie
    product_clocks: float
    integer_product_clocks: float
    latency_clocks: float  # of a multiply-add
    converting_clocks: float  # of adding a step's float sum to an integer one
    step_clocks: float
    load_clocks: float
    masked_clocks: float  # more
    narrow_clocks: float  # more, for elements of under four bytes
    straddling_clocks: float  # more, for a vector that lies in two lines
    staged_stride_clocks: float  # more, for every other element of a staged row
    strided_clocks: float  # for each element of the stride
    gather_clocks: float  # for each lane
    exposed_loads: float
    store_loads: float  # a store's time, in loads
    stream_clocks: float  # for each stream beyond those that a core prefetches
    miss_clocks: float
    evicted_clocks: float  # more, for a line that its pitch crowds out of a core's caches
    evicted_scalar_clocks: float  # likewise, for one whose element goes to all lanes
    column_share: float  # more, for each column of results that is a stream of its own
    test_clocks: float  # of a load's own mask
    tile_clocks: float
    staged_tile_clocks: float
    sliced_slowdown: float  # where a split-K reads thin slices of memory
    dense_slowdown: float  # of a product that reads its operands again and again
    adding_launch_clocks: float  # of the kernel that adds partial sums
    partial_passes: float


class CpuSearch(Search):
    def __init__(
        self, assembly: Assembly, problem: Contraction, lane_dim: str | None, staged: bool = False
    ) -> None:
        super().__init__(assembly, problem, lane_dim, staged)
        self._costs = assembly.caps.costs[CpuSlidingCosts]
        self._is_general = not isinstance(problem.m.elements, int)
        self._converts_steps = factor_type(problem) is not problem.sum_type
        self._is_streamed = problem.c.touched_bytes > self._caps.rates.far_cache_bytes
        self._crowded = [] if staged else list(self._crowded_operands())
        # Tiles that read the same part of the largest tensor follow each other.
        self._idle = [d for d in problem.m | problem.n if not distance(self._largest, d)]
        self._runs = self._run_lengths()
        self._borders = [
            (dim, -(start // steps[index_of(dim)]))
            for steps, start in (arith.terms_of(mask.value) for mask in problem.a.indexing.masks)
            for dim in problem.m.only(self._sizes).without([lane_dim or ""])
            if steps.get(index_of(dim), 0) > 0 > start
        ]

    def _crowded_operands(self) -> Iterator[tuple[int, Sizes, float]]:
        """Those whose sum steps by multiples of a large power of two: each one's index, its
        dimensions' pitches in bytes, and the clocks of a miss."""
        for index, footprint in enumerate(self._operands):
            pitches = {
                dim: abs(stride) * footprint.element_bytes
                for dim, stride in footprint.strides.items()
                if stride and self._sizes.get(dim, 1) > 1 and dim != self._lane_dim
            }
            summed = [pitch for dim, pitch in pitches.items() if dim in self._problem.k]
            step, costs = footprint.strides.get(self._lane_dim or "", 0), self._costs
            if summed and step in (0, 1) and math.gcd(*summed) % _CROWDING_BYTES == 0:
                yield index, pitches, costs.evicted_clocks if step else costs.evicted_scalar_clocks

    def _finished(self, config: Sliding, tile: Sizes) -> Sliding:
        spread = config.spread.without(self._idle) | config.spread.only(self._idle)
        has_interior = (
            self._is_general or self._is_staged or self._interior_share(tile) >= _WORTH_A_VERSION
        )
        run = self._run(tile, typical(spread.elements))
        return replace(config, spread=spread, has_interior=has_interior, run=run)

    def _run_lengths(self) -> list[int]:
        """A run's tiles follow each other along the lanes, and have the same masks."""
        problem, dim = self._problem, self._lane_dim
        results = [d for d in self._exact if d not in problem.k]
        *_, inner = ["", *sorted(results, key=self._idle.__contains__)]
        if self._is_staged or inner != dim or dim in problem.m:
            return [1]
        count = self._exact[inner]
        return [n for n in divisors(count) if n <= _LONGEST_RUN] if isinstance(count, int) else [1]

    def _is_one_step(self, tile: Sizes) -> bool:
        return all(tile.get(dim, 1) == size for dim, size in self._problem.k.items())

    def _run(self, tile: Sizes, tiles: int) -> int:
        if not self._is_one_step(tile):
            return 1
        longest = max(1, tiles // (_GROUPS_FOR_EACH_CORE * self._caps.rates.processors))
        return max(n for n in self._runs if n <= longest)

    def _fits_registers(self, tile: Sizes, counts: Sizes) -> bool:
        sums, kept = self._result.elements(tile), min(f.elements(tile) for f in self._operands)
        if self._converts_steps and math.prod(tile.values()) > LONGEST_FLOAT_STEP * sums:
            return False
        moving = [extent for extent in tile.values() if extent > 1]
        if len(moving) == 2 and self._operands[0].elements(tile) == sum(moving) - 1:
            kept = min(kept, sums)  # along one window, each tap is soon done with
        elif self._runs[1:] and self._is_one_step(tile):
            # A row of the window needs one row of taps for each row of results.
            rows, taps = (
                next((n for dim, n in tile.items() if dim in dims and self._sizes[dim] > 1), 1)
                for dims in (self._problem.m, self._problem.k)
            )
            kept = kept * min(rows, taps) // taps if self._problem.n.elements == 1 else kept
        return (sums + kept) * self._sum_registers + _SPARE_REGISTERS <= self._caps.registers

    def _work_clocks(self, tile: Sizes, counts: Sizes, spread: Sizes, steps: int) -> float:
        # A part of the sum that is spread inside one that is not reads thin slices of memory.
        terms = [dim in spread for dim in counts if dim in self._problem.k and counts[dim] > 1]
        clocks = self._tiles_clocks(tile, steps, math.prod(spread.values()))
        clocks *= 1 if self._is_staged else self._costs.slowdown
        return clocks * (1 if terms == sorted(terms, reverse=True) else self._costs.sliced_slowdown)

    def _adding_clocks(self, splits: int, partial_bytes: int) -> float:
        moving = partial_bytes / self._caps.rates.memory_bytes_per_clock
        return self._costs.adding_launch_clocks + self._costs.partial_passes * moving

    def _access_clocks(self, footprint: Footprint, run: int) -> float:
        """For one vector, by how far apart its lanes' elements are."""
        costs, step = self._costs, abs(footprint.strides.get(self._lane_dim or "", 0))
        if self._is_staged and footprint is not self._result:
            is_window = footprint is self._operands[0] and self._lane_dim in self._problem.m
            # A window is not aligned, so this share of its vectors lie in two lines.
            straddling = self._caps.register_bytes / self._caps.cache_line_bytes
            more = costs.straddling_clocks * straddling + costs.staged_stride_clocks * (step == 2)
            return costs.load_clocks + is_window * more
        if self._is_staged and staged_sliding.stages_c(self._problem, self._lane_dim or ""):
            return costs.load_clocks
        if step == 2:
            return costs.strided_clocks
        if step > 1:
            return min(costs.strided_clocks * step, costs.gather_clocks * self._caps.lanes)
        narrow = costs.narrow_clocks * (footprint.element_bytes < 4)
        return costs.load_clocks + costs.masked_clocks * footprint.is_masked / run + narrow

    def _interior_share(self, tile: Sizes) -> float:
        """Of the tiles, those whose windows meet no border."""
        share = 1.0
        for dim, padded in self._borders:
            count = -(-self._sizes[dim] // tile[dim])
            share *= max(0, count - 2 * -(-padded // tile[dim])) / count
        return share

    def _eviction_clocks(self, tile: Sizes, steps: int, loaded: list[int]) -> float:
        """For one step, if a tile's lines crowd each other out of the cache before the next tile
        reads them. Lines that lie 1,024 bytes apart have only a sixteenth of its sets."""
        room_bytes, clocks = traffic.USABLE * self._caps.rates.far_cache_bytes, 0.0
        for index, pitches, line_clocks in self._crowded:
            runs, adjacent, pitch_bytes = 1, 1, _PAGE_BYTES
            for dim, each_bytes in pitches.items():
                if each_bytes < _CROWDING_BYTES:
                    adjacent *= -(-tile[dim] * each_bytes // self._caps.cache_line_bytes)
                elif tile[dim] > 1 or dim in self._problem.k:
                    runs, pitch_bytes = runs * tile[dim], math.gcd(pitch_bytes, each_bytes)
            runs = min(runs, loaded[index])
            if pitch_bytes >= _CROWDING_BYTES and runs * steps * pitch_bytes > room_bytes:
                clocks += min(runs * adjacent, loaded[index]) * line_clocks
        return clocks

    def _tiles_clocks(self, tile: Sizes, steps: int, tiles: int) -> float:
        sums, products = self._result.elements(tile), math.prod(tile.values())
        loaded = [footprint.elements(tile) for footprint in self._operands]
        run = self._run(tile, tiles)
        each = (self._access_clocks(footprint, run) for footprint in self._operands)
        loads = sum(n * clocks for n, clocks in zip(loaded, each, strict=True))
        costs, is_integer = self._costs, factor_type(self._problem).is_integer
        work = products * (costs.integer_product_clocks if is_integer else costs.product_clocks)
        work += self._converts_steps * sums * costs.converting_clocks
        step = max(work, costs.latency_clocks * products / sums, loads)
        step += costs.exposed_loads * loads + costs.step_clocks
        stores = costs.store_loads * sums * self._access_clocks(self._result, run)
        window, by_rows = self._operands[0], self._lane_dim in self._problem.m
        if not (self._is_staged or self._cached[0]):
            near = [dim for dim, n in window.strides.items() if abs(n) < _PAGE_ELEMENTS]
            in_step = tile | dict.fromkeys(near, 1)
            step += costs.stream_clocks * max(0, window.elements(in_step) - _MOST_STREAMS)
            # Each tile comes back to all the planes of its sum, such as channels that lie first.
            planes = {
                d: n for d, n in self._sizes.items() if d in self._problem.k and d not in near
            }
            unfetched = max(0, 1 - _MOST_STREAMS / window.elements(in_step | planes))
            step += by_rows * loaded[0] * unfetched * costs.miss_clocks
        if self._crowded:
            step += self._eviction_clocks(tile, steps, loaded)
        if self._is_streamed and self._lane_dim in self._problem.n:
            # Going over a long row again and again, a line here and there, defeats prefetching.
            stores *= max(
                1, max((tile.get(d, 1) for d in self._problem.m), default=1) / _LONGEST_ROW
            )
        if by_rows and self._result.strides[self._lane_dim or ""] == 1:
            # Each column of results is a stream of its own.
            stores *= (
                1 + math.prod(tile.get(dim, 1) for dim in self._problem.n) * costs.column_share
            )
        elif window.is_masked and not self._is_staged:
            # Each load of a wide window, or of an unknown size, has a test of its own.
            tests = (self._is_general or loaded[0] > 2.5 * sums) * costs.test_clocks * loaded[0]
            step += tests * (1 - self._interior_share(tile)) * max(1, loaded[0] / _MOST_TESTS) / run
        cores = self._caps.rates.processors
        rounds = tiles / cores if self._is_staged else -(-tiles // cores)
        start = costs.staged_tile_clocks if self._is_staged else costs.tile_clocks
        return rounds * (steps * step + stores + start / run)
