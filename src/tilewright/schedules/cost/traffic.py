"""What moving data costs a CPU's cores. Rates are bytes a clock for each core, while all work."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import distance, significant

USABLE = 0.8  # of a cache
# Of the time to fetch constant weights that would fit in a core's cache. They stay there when one
# layer is timed alone, and never in a network.
COLD_SHARE = 0.5
_SHARED_CACHES = 12  # times a core's own: what can be counted on, beside other programs


class TrafficCosts(NamedTuple):
    """Where data comes from, and how fast."""

    own_rate: float  # from a core's own caches
    shared_rate: float  # from the shared cache
    all_cores_rate: float  # the shared cache's limit, for all cores together
    memory_rate: float
    fresh_share: float  # of the rate, for what another core has just written
    activation_gain: float  # beside those rates, as the hardware prefetches
    weight_gain: float  # likewise, for weights that are read where they lie
    partial_passes: float  # over the partial sums of a split-K
    launch_clocks: float
    thread_clocks: float  # more, for each thread that a launch wakes
    exposed_share: float  # of the shorter of arithmetic and traffic


def far_rate(caps: Capabilities, size_bytes: float = 0) -> float:
    """From beyond a core's own caches, for arrays of this size."""
    rates, costs = caps.rates, caps.costs[TrafficCosts]
    shared = min(costs.shared_rate, costs.all_cores_rate / rates.processors)
    is_cached = size_bytes <= _SHARED_CACHES * rates.far_cache_bytes * max(2, rates.processors)
    return shared if is_cached else min(shared, costs.memory_rate)


def fresh_rate(caps: Capabilities) -> float:
    """For a workspace that one kernel writes, and the next reads on other cores."""
    return caps.costs[TrafficCosts].fresh_share * far_rate(caps)


def activation_rate(caps: Capabilities, problem: Contraction) -> float:
    """Arrays that the cores' own caches hold between them are taken to be there already."""
    size_bytes = problem.a.touched_bytes + problem.c.touched_bytes
    fits = size_bytes <= USABLE * caps.rates.far_cache_bytes * caps.rates.processors
    costs = caps.costs[TrafficCosts]
    return costs.own_rate if fits else costs.activation_gain * far_rate(caps, size_bytes)


def weight_rate(caps: Capabilities, problem: Contraction) -> float:
    return caps.costs[TrafficCosts].weight_gain * far_rate(caps, problem.b.touched_bytes)


def activation_clocks(caps: Capabilities, problem: Contraction) -> float:
    size_bytes = problem.a.touched_bytes + problem.c.touched_bytes
    return size_bytes / activation_rate(caps, problem) / caps.rates.processors


def weight_clocks(caps: Capabilities, problem: Contraction) -> float:
    """Of reading `b` once, if it is too large to stay in the cores' caches."""
    share = problem.b.touched_bytes / caps.rates.processors
    is_warm = share <= USABLE * caps.rates.far_cache_bytes
    return 0 if is_warm else share / far_rate(caps, problem.b.touched_bytes)


def inner_batch(caps: Capabilities, problem: Contraction, weight_bytes: float) -> list[str]:
    """Groups and phases that lie within a position, as channels do. If their weights fit in the
    cache together, they take turns on each block of rows, and do not each sweep the whole array."""
    if weight_bytes > caps.rates.far_cache_bytes / 2:
        return []
    pitch = min((distance(problem.c, dim) for dim in significant(problem.m)), default=0)
    return [dim for dim in significant(problem.batch) if distance(problem.c, dim) < pitch]


def launch_clocks(caps: Capabilities) -> float:
    """Of waking the threads for one more kernel, and waiting for the last of them."""
    costs = caps.costs[TrafficCosts]
    return costs.launch_clocks + costs.thread_clocks * caps.rates.processors


def adding_clocks(caps: Capabilities, partial_bytes: float) -> float:
    """Of the kernel that adds the partial sums of a split-K."""
    moved_bytes = caps.costs[TrafficCosts].partial_passes * partial_bytes / caps.rates.processors
    return launch_clocks(caps) + moved_bytes / fresh_rate(caps)


def beside(caps: Capabilities, work: float, traffic: float) -> float:
    return max(work, traffic) + caps.costs[TrafficCosts].exposed_share * min(work, traffic)
