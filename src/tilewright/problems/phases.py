"""Splitting a transposed convolution's axis so that no inserted zero is multiplied.

Input `i` and tap `k` add to output `i*stride + k*dilation - before`. With stride 2 and three taps,
even outputs get only taps 0 and 2, and odd ones only tap 1: each of these phases is an ordinary
convolution with a shorter filter. Phases with as many taps as each other form a run, which one
contraction does at once. An axis has at most two runs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.problems.geometry import Slide


@dataclass(frozen=True)
class Run:
    """Consecutive phases that have the same number of taps.

    Phase `f` starts at tap `first_tap + f`, and its position 0 at input `shift + slope*f`.
    """

    phases: int
    taps: int
    positions: Index
    first_tap: int
    shift: int
    slope: int


class PhasedAxis:
    """One spatial axis of a transposed convolution, split into runs of phases.

    The stride, dilation, padding and filter size are constants; the output's size may not be.
    """

    def __init__(self, slide: Slide, taps: Index, outputs: Index) -> None:
        self._stride, self._dilation = int(slide.stride), int(slide.dilation)
        self._before, self._taps, self._outputs = int(slide.before), int(taps), outputs
        self._common = math.gcd(self._stride, self._dilation)
        # Taps this far apart reach the same outputs, from inputs `_gap` apart.
        self._period = self._stride // self._common
        self._gap = self._dilation // self._common

    @property
    def runs(self) -> list[Run]:
        taps, longer = divmod(self._taps, self._period)
        spans = ((0, longer, taps + 1), (longer, self._period - longer, taps))
        runs = [self._run(*span) for span in spans if span[1] and span[2]]
        return [run for run in runs if arith.as_index(run.positions).high > 0]

    def _run(self, first_tap: int, phases: int, taps: int) -> Run:
        """Each phase's start is rounded down to a line, so that the views stay linear."""
        reaches = [(first_tap + f) * self._dilation - self._before for f in range(phases)]

        def with_slope(slope: int) -> Run:
            shift = min(-(reach // self._stride) - slope * f for f, reach in enumerate(reaches))
            lowest = min((shift + slope * f) * self._stride + r for f, r in enumerate(reaches))
            positions = arith.ceil_div(self._outputs - lowest, self._stride)
            if isinstance(positions, Expr) and positions.low < 1 <= positions.high:
                positions = values.maximum(positions, 1)  # an output may be too short for the run
            return Run(phases, taps, positions, first_tap, shift, slope)

        gentle = -(self._dilation // self._stride)
        candidates = map(with_slope, (gentle, gentle - 1))
        return min(candidates, key=lambda run: arith.as_index(run.positions).high)

    def input(self, run: Run, phase: Index, position: Index, tap: Index) -> Index:
        return position - tap * self._gap + run.shift + run.slope * phase

    def filter(self, run: Run, phase: Index, tap: Index) -> Index:
        return run.first_tap + phase + tap * self._period

    def output(self, run: Run, phase: Index, position: Index) -> Index:
        source, tap = self.input(run, phase, position, 0), self.filter(run, phase, 0)
        return source * self._stride + tap * self._dilation - self._before

    @property
    def has_gaps(self) -> bool:
        """Whether some phases have no tap."""
        return self._common > 1 or self._taps < self._period

    def miss(self, output: Expr) -> Expr:
        """Zero for an output in a phase that has taps, and positive for any other."""
        reach = output + self._before
        first_tap = reach // self._common * pow(self._gap, -1, self._period) % self._period
        return reach % self._common + values.maximum(first_tap - (self._taps - 1), 0)
