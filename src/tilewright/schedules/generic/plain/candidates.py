"""The plain schedule's one candidate for a contraction, and its estimated time."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import distance, significant
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cost import traffic
from tilewright.schedules.cost.kernels import (
    KernelCosts,
    memory_clocks,
    overlapped,
)
from tilewright.schedules.generic.plain.kernel import NAME, add_sum, split_count, sum_tiling


class PlainCosts(NamedTuple):
    """A round is one product in each lane of a subgroup."""

    round_clocks: float
    gather_clocks: float  # more, for an operand that is gathered; on a CPU, for each lane
    masked_slowdown: float
    narrow_slowdown: float  # for elements of under four bytes
    step_latency_clocks: float


def _clocks(caps: Capabilities, step: Contraction) -> float:
    """Each product costs two loads and their addresses; a gather costs more."""
    tiling, costs, on_cpu = sum_tiling(caps, step), caps.costs[PlainCosts], caps.stages_in_cache
    along, length = "k" if tiling.tile["k"] != 1 else "n", typical(step.k.elements)
    inner = list(significant(tiling.groups[along]))[-1:]
    jumps = [distance(view, dim) for view in (step.a, step.b) for dim in inner]
    gathers = sum(min(1, n / caps.lanes if on_cpu else 1) for n in jumps if n > 1)
    results = significant(tiling.groups["m"] | tiling.groups["n"])
    if along == "n" and len(results) > 1 and not on_cpu:
        # Lanes that a short dimension leaves over go along the next one, and so meet more lines.
        *_, outer, last = results
        more_rows = max(0, caps.lanes // typical(results[last]) - 1)
        pitches = (distance(view, outer) * view.type.bytes for view in (step.a, step.b))
        gathers += more_rows * sum(min(1, pitch / caps.cache_line_bytes) for pitch in pitches)
    run = typical(tiling.groups[along].elements)
    busy = min(caps.lanes, run) if on_cpu else caps.lanes
    rounds = typical((step.batch | step.m | step.n).elements) * length / busy
    each = costs.round_clocks + gathers * costs.gather_clocks * (caps.lanes if on_cpu else 1)
    clocks = rounds * each / caps.rates.processors
    is_ragged = on_cpu and along == "k" and run % caps.lanes
    clocks *= costs.masked_slowdown if step.a.indexing.masks or is_ragged else 1
    clocks *= costs.narrow_slowdown if step.a.type.bytes < 4 else 1
    if on_cpu:
        far = traffic.activation_clocks(caps, step) + traffic.weight_clocks(caps, step)
        return traffic.beside(caps, clocks, far)
    # A GPU subgroup waits for each step's loads.
    splits = split_count(caps, tiling, length)
    steps = length / tiling.tile.extent("k") / splits
    work = max(clocks, steps * costs.step_latency_clocks)
    # Its loads wait in turn at the start and in the epilogue too, so it is no quicker to launch.
    launches = caps.costs[KernelCosts].launch_clocks * min(splits, 2)
    return launches + overlapped(caps, work, memory_clocks(caps, step))


def candidates(assembly: Assembly, step: Contraction, to_beat: float) -> list[Candidate]:
    return [Candidate(NAME, (NAME,), _clocks(assembly.caps, step), partial(add_sum, step=step))]
