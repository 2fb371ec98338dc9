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
    threads_each = max(1, threads // max(1, min(jobs, len(tasks))))
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                busy.append(_Worker(runner, threads_each, timeout_seconds))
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

    def __init__(self, runner: Runner[Task], threads: int, timeout_seconds: float) -> None:
        # Neither CUDA nor OpenMP survives a fork.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._timeout_seconds = timeout_seconds
        self._process = context.Process(target=_serve, args=(runner, theirs), daemon=True)
        # Thread pools read this as they load, before any code of ours runs in the worker.
        with _environment("OMP_NUM_THREADS", str(threads)):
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
def _environment(name: str, value: str) -> Iterator[None]:
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous


def _serve(runner: Runner[Task], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers itself
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            connection.send(runner(connection.recv()))
