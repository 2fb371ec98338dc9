"""What a tile of the sliding schedule costs a GPU, where each lane has a tile of its own.

The numbers are fitted to an H100's times for depthwise and thin layers, in all three directions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.schedules.assembly import LAUNCH_CLOCKS, memory_clocks, overlapped
from tilewright.schedules.generic.sliding.kernel import SUBGROUPS, Sliding
from tilewright.schedules.generic.sliding.search import Search, Sizes

ISSUES_PER_CLOCK = 4
_SPARE_REGISTERS = 36
_IN_FLIGHT = 40  # registers for loads that have been issued early
_MOST_RESIDENT = 32  # subgroups
_REGISTERS_PER_LOAD = 0.3

_LOAD_ISSUES = 0.2
_MASK_ISSUES = 0.32
_WIDENING_ISSUES = 0.65
_RESULT_ISSUES = 0.9
_STORE_ISSUES = 11.5

# At the first level's port, a load takes the longest of these three.
_LEAST_LOAD_CLOCKS = 1.45
_LINE_CLOCKS = 0.29
_BANK_PASS_CLOCKS = 0.75
_STORED_LINE_CLOCKS = 2.2
_STORED_SECTOR_CLOCKS = 1.65
_FAR_READS = 1.25  # of each byte that the first level does not hold

_STEP_LATENCY_CLOCKS = 410
_ISSUE_LATENCY_CLOCKS = 1.5
_LOAD_LATENCY_CLOCKS = 5.5

_EXPOSED_LIMITS = 0.07  # the share of the other units' time that the busiest does not hide
_EXPOSED_WAITS = 0.46

_OVERLAPPED_LAUNCH_CLOCKS = 1250
_CLOCKS_PER_SPLIT = 6.6
_MOST_SPLITS_IN_TURN = 2048
_PARTIAL_PASSES = 1.3

Lanes = list[tuple[str, int, int]]


@dataclass
class _Work:
    """What one subgroup asks of its processor."""

    issues: float
    messages: int = 0
    port_clocks: float = 0
    cache_clocks: float = 0


def _beside(clocks: tuple[float, ...], exposed: float) -> float:
    return max(clocks) + exposed * (sum(clocks) - max(clocks))


class GpuSearch(Search):
    @cached_property
    def _memory_clocks(self) -> float:
        return memory_clocks(self._caps, self._problem)

    def _registers(self, tile: Sizes) -> int:
        live = self._result.elements(tile) + min(f.elements(tile) for f in self._operands)
        return live * self._sum_registers + _SPARE_REGISTERS

    def _finished(self, config: Sliding, tile: Sizes) -> Sliding:
        each = SUBGROUPS * (self._registers(tile) + _IN_FLIGHT)
        return replace(
            config, resident_groups=max(1, min(self._caps.processor_registers // each, 8))
        )

    def _fits_registers(self, tile: Sizes, counts: Sizes) -> bool:
        most = self._caps.registers * 2 // 3
        # Where messages take their addresses from headers, those take registers too (A11).
        if header_bytes := self._caps.linear.header_bytes_per_slot:
            most -= sum(self._loads(f, tile, counts)[0] for f in self._operands) * header_bytes // 4
        return self._registers(tile) <= most

    def _step(self, tile: Sizes, counts: Sizes, lanes: Lanes) -> _Work:
        caps, work = self._caps, _Work(math.prod(tile.values()) * self._sum_registers)
        for footprint, cached in zip(self._operands, self._cached, strict=True):
            loads, width = self._loads(footprint, tile, counts)
            size, elements = footprint.element_bytes, footprint.elements(tile)
            met = footprint.reach(lanes, width, caps.cache_line_bytes)
            work.messages += loads
            work.issues += loads * (_LOAD_ISSUES + _MASK_ISSUES * footprint.is_masked)
            work.issues += _WIDENING_ISSUES * elements * (size < 4)
            work.port_clocks += loads * max(
                _LEAST_LOAD_CLOCKS,
                _LINE_CLOCKS * met.lines,
                _BANK_PASS_CLOCKS * met.bank_passes,
                width * size / 8,
            )
            far_bytes = (not cached) * met.addresses * elements * size
            work.cache_clocks += _FAR_READS * far_bytes / caps.rates.cache_bytes_per_clock
        return work

    def _ending(self, tile: Sizes, counts: Sizes, lanes: Lanes) -> _Work:
        """A store that fills part of a sector takes as long as one that fills it."""
        caps, (stores, width) = self._caps, self._loads(self._result, tile, counts)
        splits = math.prod(count for dim, _, count in lanes if dim in self._problem.k)
        met = self._result.reach(lanes, width, caps.cache_line_bytes)
        lines, sectors = (stores * min(caps.lanes, n * splits) for n in (met.lines, met.sectors))
        issues = _RESULT_ISSUES * self._result.elements(tile) + _STORE_ISSUES * stores
        return _Work(issues, stores, _STORED_LINE_CLOCKS * lines, _STORED_SECTOR_CLOCKS * sectors)

    def _work_clocks(self, tile: Sizes, counts: Sizes, spread: Sizes, steps: int) -> float:
        caps, lanes, left = self._caps, [], self._caps.lanes
        for dim, count in reversed(spread.items()):
            lanes.append((dim, tile[dim], min(left, count)))
            left = -(-left // count)
        step, ending = self._step(tile, counts, lanes), self._ending(tile, counts, lanes)
        limits = (
            (steps * step.issues + ending.issues) / ISSUES_PER_CLOCK,
            steps * step.port_clocks + ending.port_clocks,
            steps * step.cache_clocks,
            ending.cache_clocks,
        )
        subgroups = math.prod(spread.values()) / caps.lanes / caps.rates.processors
        working = math.ceil(subgroups / SUBGROUPS) * SUBGROUPS * _beside(limits, _EXPOSED_LIMITS)
        registers = self._registers(tile) + _REGISTERS_PER_LOAD * step.messages
        resident = min(_MOST_RESIDENT, caps.processor_registers / registers)
        latency = _ISSUE_LATENCY_CLOCKS * step.issues + _LOAD_LATENCY_CLOCKS * step.messages
        alone = steps * (_STEP_LATENCY_CLOCKS + latency) + 2 * ending.issues
        waiting = max(1, subgroups / resident + 0.5) * alone
        return overlapped(_beside((working, waiting), _EXPOSED_WAITS), self._memory_clocks)

    def _adding_clocks(self, splits: int, partial_bytes: int) -> float:
        moving = _PARTIAL_PASSES * partial_bytes / self._caps.rates.memory_bytes_per_clock
        start = _OVERLAPPED_LAUNCH_CLOCKS if self._caps.overlaps_launches else LAUNCH_CLOCKS
        return start + _CLOCKS_PER_SPLIT * min(splits, _MOST_SPLITS_IN_TURN) + moving
