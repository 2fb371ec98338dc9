"""Mbarriers: barriers in staging memory, with phases and byte counts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.targets.interpreter.clocks import FINISHED
from tilewright.targets.interpreter.fault import require
from tilewright.targets.interpreter.values import Array


class Mbarrier:
    """One mbarrier's phase, with the arrivals and bytes that it still expects.

    A phase that has asynchronous work ends as late as it can: when a subgroup waits for it.
    """

    def __init__(self, agent: int, clock: Array) -> None:
        self.agent = agent
        self.ticket = 1  # of the current phase; it goes on counting if the mbarrier is set up again
        self.released = clock  # what the phases that have ended make known
        self._gathered = clock.copy()
        self.loads_in_flight = 0
        self.set_up(1, (0, 0))

    def set_up(self, arrivals: int, stamp: tuple[int, int]) -> None:
        require(not self.loads_in_flight, "sets up an mbarrier that has TMA loads in flight")
        self.stamp = stamp
        self.parity = 0
        self._arrivals = arrivals
        self._begin_phase()

    def _begin_phase(self) -> None:
        self._missing = self._arrivals
        self._announced_bytes = self._issued_bytes = self.loads_in_flight = 0
        self._landings: list[Callable[[], None]] = []

    def arrive(
        self,
        count: int,
        clock: Array,
        expect_bytes: int = 0,
        landing: Callable[[], None] | None = None,
    ) -> None:
        require(count <= self._missing, "arrives at an mbarrier whose phase has all its arrivals")
        self._missing -= count
        self._announced_bytes += expect_bytes
        np.maximum(self._gathered, clock, out=self._gathered)
        if landing:
            self._landings.append(landing)
        if not self._landings:
            self._try_to_end_phase()

    def add_load(self, size_bytes: int, landing: Callable[[], None]) -> None:
        self._issued_bytes += size_bytes
        self.loads_in_flight += 1
        self._landings.append(landing)

    def _try_to_end_phase(self) -> None:
        if self._missing or self._issued_bytes < self._announced_bytes:
            return
        counts = f"{self._issued_bytes} bytes but announced {self._announced_bytes}"
        require(self._issued_bytes == self._announced_bytes, f"the mbarrier's phase loads {counts}")
        for land in self._landings:
            land()
        self._gathered[FINISHED, self.agent] = self.ticket
        self.released = self._gathered.copy()
        self.ticket += 1
        self.parity ^= 1
        self._begin_phase()

    def can_pass(self, parity: int) -> bool:
        complete = not self._missing and self._issued_bytes >= self._announced_bytes
        return self.parity != parity or complete

    def pass_phase(self, parity: int) -> None:
        if self.parity == parity:
            self._try_to_end_phase()

    def __str__(self) -> str:
        missing_bytes = self._announced_bytes - self._issued_bytes
        return f"an mbarrier that lacks {self._missing} arrivals and {missing_bytes} bytes"
