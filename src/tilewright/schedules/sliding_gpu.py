"""What a tile of the sliding schedule costs a GPU, where each lane has a tile of its own."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.schedules.sliding import SUBGROUPS, Sliding
from tilewright.schedules.sliding_search import Search, Sizes

ISSUES_PER_CLOCK = 4
_LATENCY_CLOCKS = 500
_SPARE_REGISTERS = 36
_IN_FLIGHT = 40  # registers for loads that have been issued early


class GpuSearch(Search):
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

    def _work_clocks(self, tile: Sizes, counts: Sizes, spread: Sizes, steps: int) -> float:
        caps, lanes, left = self._caps, [], self._caps.lanes
        for dim, count in reversed(spread.items()):
            lanes.append((dim, tile[dim], min(left, count)))
            left = -(-left // count)
        issues, lines, far_bytes = math.prod(tile.values()) * self._sum_registers + 8.0, 0.0, 0.0
        for footprint, cached in zip(self._operands, self._cached, strict=True):
            (loads, width), elements = (
                self._loads(footprint, tile, counts),
                footprint.elements(tile),
            )
            touched, addresses = footprint.spread(lanes, caps.cache_line_bytes)
            issues += loads * (1.5 + 2 * footprint.is_masked) + elements * (
                footprint.element_bytes < 4
            )
            lines += loads * max(touched, width * footprint.element_bytes / 8)
            far_bytes += (not cached) * addresses * elements * footprint.element_bytes
        stores = self._loads(self._result, tile, counts)[0]
        store_lines = 2 * stores * self._result.spread(lanes, caps.cache_line_bytes)[0]
        once = 80 + 2 * self._result.elements(tile) + 3 * stores
        limits = (
            (steps * issues + once) / ISSUES_PER_CLOCK,
            steps * lines + store_lines,
            steps * far_bytes / caps.rates.cache_bytes_per_clock,
        )
        subgroups = math.prod(spread.values()) / caps.lanes / caps.rates.processors
        resident = min(32, caps.processor_registers // (self._registers(tile) + _IN_FLIGHT))
        waiting = math.ceil(subgroups / resident) * (steps * (_LATENCY_CLOCKS + issues) + 2 * once)
        working = (
            math.ceil(subgroups / SUBGROUPS) * SUBGROUPS * (0.85 * max(limits) + 0.15 * sum(limits))
        )
        return max(working, waiting) + 0.25 * min(working, waiting)
