"""What moving data costs a CPU's cores. Rates are bytes a clock for each core, while all work."""

from __future__ import annotations

from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import distance, significant
from tilewright.schedules.assembly import tensor_bytes

USABLE = 0.8  # of a cache
_OWN_RATE = 24
_SHARED_RATE, _ALL_CORES_RATE = 12, 88
_MEMORY_RATE = 5
_SHARED_CACHES = 12  # times a core's own: what can be counted on, beside other programs


def far_rate(caps: Capabilities, size_bytes: float = 0) -> float:
    """From beyond a core's own caches, for arrays of this size."""
    rates = caps.rates
    shared = min(_SHARED_RATE, _ALL_CORES_RATE / rates.processors)
    is_cached = size_bytes <= _SHARED_CACHES * rates.far_cache_bytes * max(2, rates.processors)
    return shared if is_cached else min(shared, _MEMORY_RATE)


def fresh_rate(caps: Capabilities) -> float:
    """For a workspace that one kernel writes, and the next reads on other cores."""
    return 0.6 * far_rate(caps)


def activation_rate(caps: Capabilities, problem: Contraction) -> float:
    """Arrays that the cores' own caches hold between them are taken to be there already."""
    size_bytes = tensor_bytes(problem.a) + tensor_bytes(problem.c)
    fits = size_bytes <= USABLE * caps.rates.far_cache_bytes * caps.rates.processors
    return _OWN_RATE if fits else 1.5 * far_rate(caps, size_bytes)


def activation_clocks(caps: Capabilities, problem: Contraction) -> float:
    size_bytes = tensor_bytes(problem.a) + tensor_bytes(problem.c)
    return size_bytes / activation_rate(caps, problem) / caps.rates.processors


def weight_clocks(caps: Capabilities, problem: Contraction) -> float:
    """Of reading `b` once, if it is too large to stay in the cores' caches."""
    share = tensor_bytes(problem.b) / caps.rates.processors
    is_warm = share <= USABLE * caps.rates.far_cache_bytes
    return 0 if is_warm else share / far_rate(caps, tensor_bytes(problem.b))


def inner_batch(caps: Capabilities, problem: Contraction, weight_bytes: float) -> list[str]:
    """Groups and phases that lie within a position, as channels do. If their weights fit in the
    cache together, they take turns on each block of rows, and do not each sweep the whole array."""
    if weight_bytes > caps.rates.far_cache_bytes / 2:
        return []
    pitch = min((distance(problem.c, dim) for dim in significant(problem.m)), default=0)
    return [dim for dim in significant(problem.batch) if distance(problem.c, dim) < pitch]


def launch_clocks(caps: Capabilities) -> float:
    """Of waking the team for one more kernel, and waiting for its last thread."""
    return 2000 + 600 * caps.rates.processors


def beside(work: float, traffic: float) -> float:
    return max(work, traffic) + 0.3 * min(work, traffic)
