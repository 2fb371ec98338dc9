"""Tasks in worker processes, where a crash or a hang costs one task and not the batch.

`concurrent.futures` will not do: one dead worker breaks its whole pool, and it cannot stop a
worker that hangs.
"""

import contextlib
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

from tilewright.bench.outcome import Outcome
from tilewright.targets.cpu.cores import unbound

Task = TypeVar("Task")
Runner = Callable[[Task], Outcome]


def run_in_workers(
    runner: Runner[Task], tasks: Sequence[Task], *, jobs: int, threads: int, timeout_seconds: float
) -> Generator[tuple[Task, Outcome], None, None]:
    """Each task with its outcome, as they finish. `runner` must be picklable.

    The workers share `threads` between them.
    """
    waiting = deque(tasks)
    busy: list[_Worker[Task]] = []
    at_once = max(1, min(jobs, len(tasks)))
    threads_each = max(1, threads // at_once)
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(_Worker(runner, threads_each, timeout_seconds, at_once == 1))
                busy[-1].start(waiting.popleft())
            patience = min(worker.deadline for worker in busy) - time.monotonic()
            wait([worker.connection for worker in busy], max(0.0, patience))
            for worker in list(busy):
                task, outcome = worker.task, worker.outcome()
                if outcome is None:
                    continue
                # A failure may have ruined the CUDA context, and a wrong kernel any memory.
                if waiting and outcome.status in ("ok", "refused"):
                    worker.start(waiting.popleft())
                else:
                    worker.stop()
                    busy.remove(worker)
                yield task, outcome
    finally:
        for worker in busy:
            worker.stop()


class _Worker(Generic[Task]):
    task: Task
    deadline: float

    def __init__(
        self, runner: Runner[Task], threads: int, timeout_seconds: float, is_alone: bool
    ) -> None:
        # Neither CUDA nor OpenMP survives a fork.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._timeout_seconds = timeout_seconds
        self._process = context.Process(target=_serve, args=(runner, theirs), daemon=True)
        # Thread pools read this as they load, before any code of ours runs in the worker.
        settings = {"OMP_NUM_THREADS": str(threads)}
        if not is_alone:  # each would bind its threads to the same first cores
            settings |= {"OMP_PROC_BIND": "false", "KMP_AFFINITY": "none"}
        with _environment(settings), unbound():
            self._process.start()
        theirs.close()

    def start(self, task: Task) -> None:
        self.task, self.deadline = task, time.monotonic() + self._timeout_seconds
        with contextlib.suppress(ConnectionError):  # it has died, which `outcome` will report
            self.connection.send(task)

    def outcome(self) -> Outcome | None:
        """What became of the task, or None while it is still running."""
        if not self.connection.poll():
            if time.monotonic() < self.deadline:
                return None
            return Outcome("failed", f"no answer within {self._timeout_seconds:g} s")
        try:
            outcome: Outcome = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Outcome("failed", f"the worker died: {cause}")
        return outcome

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(previous)


def _serve(runner: Runner[Task], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers itself
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            connection.send(runner(connection.recv()))
