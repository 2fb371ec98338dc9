import multiprocessing
import os
import signal
import threading

from tilewright.bench.outcome import Outcome
from tilewright.bench.workers import run_in_workers
from tilewright.problems.tasks import Options


def behave_as_named(task):
    if task.case.name == "dies":
        signal.raise_signal(signal.SIGKILL)
    if task.case.name == "hangs":
        threading.Event().wait()
    return Outcome("ok", f"{os.getpid()} {os.environ['OMP_NUM_THREADS']}")


def start(names, jobs, timeout_seconds=600):
    tasks = [task for name in names for task in Options().tasks(f"2x2:2x2n{name}")]
    return run_in_workers(
        behave_as_named, tasks, jobs=jobs, threads=6, timeout_seconds=timeout_seconds
    )


def test_workers_are_reused_and_share_the_threads():
    reports = [outcome.message.split() for _, outcome in start("abcde", jobs=2)]
    assert [threads for _, threads in reports] == ["3"] * 5
    assert len({process for process, _ in reports}) == 2


def test_a_death_costs_only_its_own_task():
    outcomes = [outcome for _, outcome in start(["before", "dies", "after"], jobs=1)]
    assert [outcome.status for outcome in outcomes] == ["ok", "failed", "ok"]
    assert outcomes[1].message.startswith("the worker died: Killed")


def test_a_hang_is_a_failure_and_its_worker_is_stopped():
    ((_, outcome),) = start(["hangs"], jobs=1, timeout_seconds=0.5)
    assert outcome == Outcome("failed", "no answer within 0.5 s")
    assert not multiprocessing.active_children()


def test_stopping_early_leaves_no_worker_behind():
    outcomes = start(["quick", "hangs"], jobs=2)
    assert next(outcomes)[0].case.name == "quick"
    outcomes.close()
    assert not multiprocessing.active_children()
