"""What the tuner needs of the host's memory and clock."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable

_SAMPLE_SECONDS = 0.02


class Cpu:
    rotated_bytes = 0  # it is timed with warm caches

    def fill(self, address: int, byte: int, size_bytes: int) -> None:
        ctypes.memset(address, byte, size_bytes)

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        ctypes.memmove(destination, source, size_bytes)

    read = copy

    def seconds(self, launch: Callable[[int], None]) -> float:
        """The least of several times: noise only ever adds."""
        times: list[float] = []
        deadline = (now := time.perf_counter()) + _SAMPLE_SECONDS
        while now < deadline:
            start = now
            launch(0)
            now = time.perf_counter()
            times.append(now - start)
        return min(times)
