"""What any kernel costs beside its own work: its launch, and its arrays' way through memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import contiguous_run, distance, significant
from tilewright.schedules.assembly import SECTOR_BYTES, Candidate
from tilewright.schedules.cost import traffic
from tilewright.tensor.view import View


class KernelCosts(NamedTuple):
    """A pass is the time of an array's bytes at the full rate of memory."""

    launch_clocks: float  # before the first result and after the last
    memory_passes: float  # over each array
    sliver_passes: float  # over a result whose sectors are written in parts
    exposed_share: float  # of the shorter of arithmetic and memory traffic


def bytes_clocks(caps: Capabilities, views: Sequence[View]) -> float:
    """Of what the views touch, at the full rate of memory."""
    return sum(x.touched_bytes for x in views) / caps.rates.memory_bytes_per_clock


def memory_clocks(caps: Capabilities, problem: Contraction, also: Sequence[View] = ()) -> float:
    views = problem.a, problem.b, problem.c, *problem.operands, *also
    return caps.costs[KernelCosts].memory_passes * bytes_clocks(caps, views)


def sliver_clocks(caps: Capabilities, problem: Contraction) -> float:
    """What it adds if the batch's products each write their own part of the result's sectors."""
    c = problem.c
    run = typical(contiguous_run(c, problem.m | problem.n).elements)
    shared = any(distance(c, dim) == run for dim in significant(problem.batch))
    passes = caps.costs[KernelCosts].sliver_passes * (shared and run * c.type.bytes < SECTOR_BYTES)
    return passes * c.touched_bytes / caps.rates.memory_bytes_per_clock


def beside(clocks: tuple[float, ...], exposed_share: float) -> float:
    """For units that work at once: the busiest one's time, and a share of the others'."""
    longest = max(clocks)
    return longest + exposed_share * (sum(clocks) - longest)


def overlapped(caps: Capabilities, work: float, memory: float) -> float:
    """A whole kernel's clocks: arithmetic and memory traffic overlap, but never perfectly."""
    costs = caps.costs[KernelCosts]
    return costs.launch_clocks + max(work, memory) + costs.exposed_share * min(work, memory)


def pass_clocks(caps: Capabilities, views: Sequence[View]) -> float:
    """Of a kernel that only goes through these."""
    return overlapped(caps, 0, bytes_clocks(caps, views))


def call_clocks(caps: Capabilities, taken: Sequence[Candidate]) -> float:
    """Of a whole call, from the candidates of its steps. A CPU's leave the first launch out."""
    clocks, step = traffic.launch_clocks(caps) if caps.stages_in_cache else 0.0, 0
    while step < len(taken):
        clocks += taken[step].clocks
        step += 1 + taken[step].charged_steps
    return clocks
