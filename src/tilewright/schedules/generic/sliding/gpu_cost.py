"""What a tile of the sliding schedule costs a GPU, where each lane has a tile of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tilewright.schedules.cost.kernels import (
    beside,
    memory_clocks,
    overlapped,
)
from tilewright.schedules.generic.sliding.kernel import SUBGROUPS, Sliding
from tilewright.schedules.generic.sliding.search import Search, Sizes

ISSUES_PER_CLOCK = 4
_SPARE_REGISTERS = 36
_IN_FLIGHT = 40  # registers for loads that have been issued early
_MOST_RESIDENT = 32  # subgroups
_MOST_SPLITS_IN_TURN = 2048

Lanes = list[tuple[str, int, int]]


class GpuSlidingCosts(NamedTuple):
    """Issues are a subgroup's instructions, beside its multiply-adds."""

    slowdown: float
    registers_per_load: float
    load_issues: float
    mask_issues: float
    widening_issues: float
    result_issues: float
    store_issues: float
    least_load_clocks: float  # at the first level's port, a load takes the longest of these three
    line_clocks: float
    bank_pass_clocks: float
    stored_line_clocks: float
    stored_sector_clocks: float
    far_reads: float  # of each byte that the first level does not hold
    step_latency_clocks: float
    issue_latency_clocks: float
    load_latency_clocks: float
    ending_latency_clocks: float  # for each issue after the last step
    tail_waves: float
    exposed_limits: float  # the share of the other units' time that the busiest does not hide
    exposed_waits: float
    adding_launch_clocks: float  # of the kernel that adds partial sums
    clocks_per_split: float
    partial_passes: float
    half_word_issues: float  # more, for a load that fills less than a register
    float8_issues: float  # more, to widen a float8
    spill_elements: float  # the most that a step can load and not spill registers
    spill_slowdown: float  # more, for twice as many


@dataclass
class _Work:
    """What one subgroup asks of its processor."""

    issues: float
    messages: int = 0
    port_clocks: float = 0
    cache_clocks: float = 0


class GpuSearch(Search):
    @cached_property
    def _costs(self) -> GpuSlidingCosts:
        return self._caps.costs[GpuSlidingCosts]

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
        # Where messages take their addresses from headers, those take registers too.
        if header_bytes := self._caps.linear.header_bytes_per_slot:
            most -= sum(self._loads(f, tile, counts)[0] for f in self._operands) * header_bytes // 4
        return self._registers(tile) <= most

    def _step(self, tile: Sizes, counts: Sizes, lanes: Lanes) -> _Work:
        costs = self._costs
        caps, work = self._caps, _Work(math.prod(tile.values()) * self._sum_registers)
        views = self._problem.a, self._problem.b
        for view, footprint, cached in zip(views, self._operands, self._cached, strict=True):
            loads, width = self._loads(footprint, tile, counts)
            size, elements = footprint.element_bytes, footprint.elements(tile)
            met = footprint.reach(lanes, width, caps.cache_line_bytes)
            work.messages += loads
            work.issues += loads * (costs.load_issues + costs.mask_issues * footprint.is_masked)
            work.issues += costs.widening_issues * elements * (size < 4)
            work.issues += costs.half_word_issues * loads * (width * size < 4)
            if size == 1 and not view.type.is_integer:
                work.issues += costs.float8_issues * elements
            work.port_clocks += loads * max(
                costs.least_load_clocks,
                costs.line_clocks * met.lines,
                costs.bank_pass_clocks * met.bank_passes,
                width * size / 8,
            )
            far_bytes = (not cached) * met.addresses * elements * size
            work.cache_clocks += costs.far_reads * far_bytes / caps.rates.cache_bytes_per_clock
        return work

    def _ending(self, tile: Sizes, counts: Sizes, lanes: Lanes) -> _Work:
        """A store that fills part of a sector takes as long as one that fills it."""
        caps, (stores, width) = self._caps, self._loads(self._result, tile, counts)
        splits = math.prod(count for dim, _, count in lanes if dim in self._problem.k)
        met = self._result.reach(lanes, width, caps.cache_line_bytes)
        lines, sectors = (stores * min(caps.lanes, n * splits) for n in (met.lines, met.sectors))
        costs = self._costs
        issues = costs.result_issues * self._result.elements(tile) + costs.store_issues * stores
        return _Work(
            issues, stores, costs.stored_line_clocks * lines, costs.stored_sector_clocks * sectors
        )

    def _work_clocks(self, tile: Sizes, counts: Sizes, spread: Sizes, steps: int) -> float:
        caps, lanes, left = self._caps, [], self._caps.lanes
        for dim, count in reversed(spread.items()):
            lanes.append((dim, tile[dim], min(left, count)))
            left = -(-left // count)
        costs = self._costs
        step, ending = self._step(tile, counts, lanes), self._ending(tile, counts, lanes)
        limits = (
            (steps * step.issues + ending.issues) / ISSUES_PER_CLOCK,
            steps * step.port_clocks + ending.port_clocks,
            steps * step.cache_clocks,
            ending.cache_clocks,
        )
        subgroups = math.prod(spread.values()) / caps.lanes / caps.rates.processors
        working = (
            math.ceil(subgroups / SUBGROUPS) * SUBGROUPS * beside(limits, costs.exposed_limits)
        )
        registers = self._registers(tile) + costs.registers_per_load * step.messages
        resident = min(_MOST_RESIDENT, caps.processor_registers / registers)
        latency = (
            costs.issue_latency_clocks * step.issues + costs.load_latency_clocks * step.messages
        )
        alone = steps * (costs.step_latency_clocks + latency)
        alone += costs.ending_latency_clocks * ending.issues
        waiting = max(1, subgroups / resident + costs.tail_waves) * alone
        work = beside((working, waiting), costs.exposed_waits) * costs.slowdown
        loaded = sum(footprint.elements(tile) for footprint in self._operands)
        work *= 1 + costs.spill_slowdown * max(0, loaded / costs.spill_elements - 1)
        return overlapped(caps, work, self._memory_clocks)

    def _adding_clocks(self, splits: int, partial_bytes: int) -> float:
        costs = self._costs
        moving = costs.partial_passes * partial_bytes / self._caps.rates.memory_bytes_per_clock
        in_turn = costs.clocks_per_split * min(splits, _MOST_SPLITS_IN_TURN)
        return costs.adding_launch_clocks + in_turn + moving
