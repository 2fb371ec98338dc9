"""Checked and timed tasks in worker processes, which share the machine's threads."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from tilewright.bench.outcome import Outcome
from tilewright.runtime.worker_pool import Failure, WorkerPool

Task = TypeVar("Task")


def run_in_workers(
    runner: Callable[[Task], Outcome],
    tasks: Sequence[Task],
    *,
    jobs: int,
    threads: int,
    timeout_seconds: float,
) -> Generator[tuple[Task, Outcome], None, None]:
    """Each task with its outcome, as they finish. A crash or a hang is a `failed` outcome."""
    at_once = max(1, min(jobs, len(tasks)))
    environment = {"OMP_NUM_THREADS": str(max(1, threads // at_once))}
    if at_once > 1:  # each would bind its threads to the same first cores
        environment |= {"OMP_PROC_BIND": "false", "KMP_AFFINITY": "none"}
    with WorkerPool(
        runner,
        tasks,
        jobs,
        environment=environment,
        timeout_seconds=timeout_seconds,
        # A failure may have ruined the CUDA context, and a wrong kernel any memory.
        is_reusable=lambda outcome: outcome.status in ("ok", "refused"),
    ) as pool:
        for task, result in pool.results():
            yield task, Outcome("failed", result.reason) if isinstance(result, Failure) else result
