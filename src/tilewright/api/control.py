"""The process's settings and counts."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.api import options
from tilewright.api.dispatch import forget_signatures
from tilewright.build_lock import BUILD_LOCK
from tilewright.runtime.tables import COUNTS


class CacheInfo(NamedTuple):
    compiled: int
    loaded: int
    hits: int


def cache_info() -> CacheInfo:
    """This process's counts of kernels `compiled` and `loaded` from disk, and of calls that
    found their kernels ready (`hits`)."""
    return CacheInfo(COUNTS.compiled, COUNTS.loaded, COUNTS.hits)


def set_num_threads(n: int) -> None:
    """Sets how many threads a CPU kernel uses. Kernels are planned for that number."""
    from tilewright.targets.cpu import threads

    with BUILD_LOCK:
        threads.set_num_threads(options.integer("the number of threads", n, 1))
        forget_signatures()


def get_num_threads() -> int:
    """How many threads a CPU kernel uses; by default `OMP_NUM_THREADS`, or the cores allowed."""
    from tilewright.targets.cpu import threads

    return threads.get_num_threads()
