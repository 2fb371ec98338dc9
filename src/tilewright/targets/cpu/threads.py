"""How many threads run a kernel, whose they are, and the staging memory that each one gets."""

from __future__ import annotations

import ctypes
import operator
import os
import sys
import threading

import numpy as np

from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.arith import round_up
from tilewright.targets.cpu import cores, openmp
from tilewright.targets.cpu.dealing import PROGRESS_BYTES, Team
from tilewright.targets.cpu.pool import MAX_THREADS, Pool

_PAGE_BYTES = 4096


class _Process:
    def __init__(self) -> None:
        self.threads = 0  # until it is set or first asked for
        self.pool: Pool | None = None
        self.is_forked = False

    def forget_parent(self) -> None:
        self.pool, self.is_forked = None, True
        _caller.teams.clear()

    def runtime(self, threads: int) -> tuple[int, int, int]:
        """A team's `fork`, `thread_number` and `pool`."""
        if threads == 1:
            return 0, 0, 0
        if not self.is_forked and (shared := openmp.find_loaded()):
            return shared.parallel, shared.thread_number, 0
        if (pool := self.pool) is None or pool.threads < threads:
            with BUILD_LOCK, cores.unbound():
                pool = self.pool = self.pool or Pool()
                pool.grow(threads)
        return pool.fork, 0, pool.address


class PackedTeam:
    """Owns its memory: an exiting interpreter frees a daemon thread's locals while it runs."""

    def __init__(self, team: Team, memory: object) -> None:
        self._words, self._memory = (ctypes.c_uint64 * len(team))(*team), memory
        self.address = ctypes.addressof(self._words)


def yielding_function() -> int:
    """The address of the system's function that lets another thread have this one's core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Caller(threading.local):
    """Each Python thread has memory of its own for its teams, so that calls can overlap."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)
        self.staging_bytes = 0
        self.teams: dict[tuple[int, bool], PackedTeam] = {}

    def form_team(self, threads: int, staging_bytes: int) -> PackedTeam:
        progress_bytes = round_up(threads * PROGRESS_BYTES, _PAGE_BYTES)
        stride = round_up(max(staging_bytes, self.staging_bytes), _PAGE_BYTES)
        needed = _PAGE_BYTES + progress_bytes + threads * stride
        if needed > self.memory.size or stride > self.staging_bytes:
            self.teams.clear()
            self.memory, self.staging_bytes = np.empty(needed, np.uint8), stride
        start = round_up(self.memory.ctypes.data, _PAGE_BYTES)
        memory = start, start + progress_bytes, stride
        team = Team(threads, *_process.runtime(threads), yielding_function(), *memory)
        return PackedTeam(team, self.memory)


_process, _caller = _Process(), _Caller()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.forget_parent)


def _default_threads() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = int(outermost) if outermost.isdecimal() else 0
    return min(asked or cores.usable_cores(), MAX_THREADS)


def get_num_threads() -> int:
    """How many threads run a CPU kernel.

    The default is `OMP_NUM_THREADS`, or else the number of cores in the affinity mask, within
    the quota of the process's control groups.
    """
    if not _process.threads:
        _process.threads = _default_threads()
    return _process.threads


def set_num_threads(count: int) -> None:
    """Sets how many threads run a CPU kernel, for the whole process."""
    try:
        count = operator.index(count)
    except TypeError:
        raise ArgumentTypeError(f"the thread count must be an integer, not {count!r}") from None
    if not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"the thread count must be from 1 to {MAX_THREADS}, not {count}")
    _process.threads = count


def packed_team(may_share: bool, staging_bytes: int) -> PackedTeam:
    """The team for the calling thread's next launch, to be held until that returns.

    It has every thread even for a few groups, because libgomp ends those that a team leaves out.
    """
    threads = (_process.threads or get_num_threads()) if may_share else 1
    key = threads, openmp.TORCH_EXTENSION in sys.modules
    team = _caller.teams.get(key)
    if team is None or staging_bytes > _caller.staging_bytes:
        team = _caller.form_team(threads, staging_bytes)
        _caller.teams[key] = team
    return team
