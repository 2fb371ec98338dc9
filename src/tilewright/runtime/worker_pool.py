"""A pool of worker processes, in which a crash or a hang costs one task and not the batch.

    with WorkerPool(square, [1, 2, 3], processes=2) as pool:
        for task, result in pool.results():
            ...

A worker is this module, run as a program. It reads pickled tasks from its standard input, and a
thread of the parent feeds it. The standard pools will not do: one dead worker breaks them, they
cannot stop one that hangs, and they either fork, which neither CUDA nor OpenMP survives, or run the
user's script again.
"""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from typing import IO, Any, Generic, Self, TypeVar

from tilewright.targets.cpu.cores import unbind

Task = TypeVar("Task")
Result = TypeVar("Result")

_GREETING = b"tilewright worker\n"  # what comes before it was printed while Python started


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a task whose worker died or did not answer."""

    reason: str


class WorkerPool(Generic[Task, Result]):
    """Applies `function` to each task. The function, the tasks and the results must be picklable.

    `environment` is added to the workers'. A worker is replaced after a result for which
    `is_reusable` is false. If `is_quiet`, what workers print is dropped; otherwise it goes to
    standard error. Leaving the `with` block kills them.
    """

    def __init__(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        processes: int,
        *,
        environment: Mapping[str, str] | None = None,
        timeout_seconds: float | None = None,
        is_reusable: Callable[[Result], bool] = lambda _: True,
        is_quiet: bool = False,
    ) -> None:
        self._waiting = deque(tasks)
        self._unanswered = len(self._waiting)
        self._answers: SimpleQueue[tuple[Task, Result | Failure]] = SimpleQueue()
        self._function = pickle.dumps(function)
        search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._environment = {**os.environ, **search_path, **(environment or {})}
        self._timeout_seconds, self._is_reusable = timeout_seconds, is_reusable
        self._is_quiet = is_quiet
        self._lock = threading.Lock()  # so that no worker starts while the pool closes
        self._workers: set[_Worker] = set()
        count = min(processes, self._unanswered)
        self._feeders = [threading.Thread(target=self._feed, daemon=True) for _ in range(count)]

    def __enter__(self) -> Self:
        atexit.register(self._close)  # for a block in a generator that is never finished
        for feeder in self._feeders:
            feeder.start()
        return self

    def __exit__(self, *_: object) -> None:
        atexit.unregister(self._close)
        self._close()

    @property
    def waiting(self) -> int:
        """How many tasks no one has begun."""
        return len(self._waiting)

    def take(self) -> Iterator[Task]:
        """Tasks that no worker has begun, for a caller that does a share of them itself."""
        for task in self._drained():
            self._unanswered -= 1
            yield task

    def results(self) -> Iterator[tuple[Task, Result | Failure]]:
        """Each of the workers' tasks with its result, as they finish."""
        while self._unanswered:
            self._unanswered -= 1
            yield self._answers.get()

    def _close(self) -> None:
        with self._lock:
            self._waiting.clear()
            for worker in self._workers:
                worker.kill()
        for feeder in self._feeders:
            if feeder.is_alive():
                feeder.join()

    def _drained(self) -> Iterator[Task]:
        with contextlib.suppress(IndexError):
            while True:
                yield self._waiting.popleft()

    def _feed(self) -> None:
        unbind()  # OpenMP may have pinned the caller to one core, which a worker would inherit
        while self._waiting:
            begun: list[Task] = []
            try:
                self._use_one_worker(begun)
            except Exception as error:
                # A worker that cannot start costs a task too, or this would never end.
                for task in begun or islice(self._drained(), 1):
                    self._answers.put((task, Failure(str(error))))

    def _use_one_worker(self, begun: list[Task]) -> None:
        """It gets a task only once it is ready, so that none waits for a slow start."""
        with self._lock:
            if not self._waiting:
                return
            worker = _Worker(self._environment, self._timeout_seconds, self._is_quiet)
            self._workers.add(worker)
        try:
            worker.load(self._function)
            for task in self._drained():
                begun.append(task)
                result = worker.ask(task)
                self._answers.put((begun.pop(), result))
                if not self._is_reusable(result):
                    return
        finally:
            with self._lock:
                self._workers.remove(worker)
            worker.close()


class _Worker:
    """The parent's end of one process. It raises `ChildProcessError` where no answer comes."""

    def __init__(
        self, environment: Mapping[str, str], timeout_seconds: float | None, is_quiet: bool
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if is_quiet else None,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._timeout_seconds, self._has_timed_out = timeout_seconds, False

    def load(self, function: bytes) -> None:
        with self._watched():
            _send(getattr(sys.modules["__main__"], "__file__", None), self._requests)
            _send(function, self._requests)
            if not any(line.endswith(_GREETING) for line in self._replies):
                raise EOFError
            pickle.load(self._replies)

    def ask(self, task: object) -> Any:
        with self._watched():
            _send(task, self._requests)
            return _Unpickler(self._replies).load()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._process:  # its pipes are closed, and it is reaped
            self.kill()

    def _time_out(self) -> None:
        self._has_timed_out = True
        self.kill()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        timer = threading.Timer(self._timeout_seconds or 0, self._time_out)
        if self._timeout_seconds is not None:
            timer.start()
        try:
            yield
        except (EOFError, BrokenPipeError):
            code = self._process.wait()
            if self._has_timed_out:
                raise ChildProcessError(f"no answer within {self._timeout_seconds:g} s") from None
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ChildProcessError(f"the worker died: {cause}") from None
        finally:
            timer.cancel()


def _send(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


class _Unpickler(pickle.Unpickler):
    """Imports the parent's script, as `multiprocessing` does, but only if a pickle refers to it."""

    def __init__(self, pipe: IO[bytes], script: str | None = None) -> None:
        super().__init__(pipe)
        self._script = script

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__" and self._script:
            from multiprocessing.spawn import import_main_path

            import_main_path(self._script)
        return super().find_class("__main__" if module == "__mp_main__" else module, name)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers itself
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a task prints must not mix with the replies
    replies.write(_GREETING)
    script = pickle.load(requests)
    function = _Unpickler(io.BytesIO(pickle.load(requests)), script).load()
    _send("ready", replies)
    while requests.peek(1):  # until the parent has gone
        result = function(_Unpickler(requests, script).load())
        sys.stdout.flush()
        _send(result, replies)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        _serve()
