import os
import signal
import subprocess
import sys
import threading

import pytest

from tilewright.bench.outcome import Outcome
from tilewright.bench.workers import run_in_workers
from tilewright.runtime.worker_pool import Failure, WorkerPool


def behave_as_named(name):
    print("this is no reply")
    if name == "dies":
        signal.raise_signal(signal.SIGKILL)
    if name == "hangs":
        threading.Event().wait()
    status = "wrong" if name == "wrong" else "ok"
    return Outcome(status, f"{os.getpid()} {os.environ['OMP_NUM_THREADS']}")


def start(names, jobs, timeout_seconds=600):
    return run_in_workers(
        behave_as_named, names, jobs=jobs, threads=6, timeout_seconds=timeout_seconds
    )


@pytest.fixture
def processes(monkeypatch):
    """Those that the test starts."""
    started, popen = [], subprocess.Popen

    def noting(*arguments, **keywords):
        started.append(popen(*arguments, **keywords))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", noting)
    return started


def test_workers_are_reused_and_share_the_threads(processes):
    assert [outcome.message.split()[1] for _, outcome in start("abcde", jobs=2)] == ["3"] * 5
    assert len(processes) == 2


def test_a_worker_is_replaced_after_a_wrong_result():
    first, wrong, last = (outcome.message for _, outcome in start(["a", "wrong", "b"], jobs=1))
    assert first == wrong != last


def test_a_death_costs_only_its_own_task():
    outcomes = [outcome for _, outcome in start(["before", "dies", "after"], jobs=1)]
    assert [outcome.status for outcome in outcomes] == ["ok", "failed", "ok"]
    assert outcomes[1].message.startswith("the worker died: Killed")


def test_a_hang_is_a_failure_and_its_worker_is_stopped(processes):
    ((_, outcome),) = start(["hangs"], jobs=1, timeout_seconds=0.5)
    assert outcome == Outcome("failed", "no answer within 0.5 s")
    assert [process.returncode for process in processes] == [-signal.SIGKILL]


def test_stopping_early_leaves_no_worker_behind(processes):
    outcomes = start(["quick", "hangs"], jobs=2)
    assert next(outcomes)[0] == "quick"
    outcomes.close()
    assert {process.returncode for process in processes} == {-signal.SIGKILL}


@pytest.mark.parametrize("count", [0, 2])
def test_each_task_is_done_once_by_the_caller_or_by_a_worker(count):
    with WorkerPool(abs, range(-50, 0), count) as pool:
        done = [next(pool.results())[1]] if count else []
        done += [abs(task) for task in pool.take()]
        done += [result for _, result in pool.results()]
    assert sorted(done) == list(range(1, 51))


def test_workers_that_cannot_start_fail_their_tasks(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with WorkerPool(abs, [1, 2, 3], 2) as pool:
        results = dict(pool.results())
    assert sorted(results) == [1, 2, 3]
    assert all(isinstance(each, Failure) and "missing" in each.reason for each in results.values())


SCRIPT = """
import sys, typing
from tilewright.runtime.worker_pool import WorkerPool

print("imported", file=sys.stderr)

class Doubled(typing.NamedTuple):
    value: int

def double(x):
    return Doubled(2 * x)

if __name__ == "__main__":
    with WorkerPool(eval(sys.argv[1]), [-4], 1) as pool:
        print(*pool.results())
"""


@pytest.mark.parametrize(
    ("function", "result", "imports"), [("abs", "4", 1), ("double", "Doubled(value=-8)", 2)]
)
def test_a_worker_imports_the_script_only_for_what_it_defines(tmp_path, function, result, imports):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, script, function]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == (f"(-4, {result})\n", "imported\n" * imports)
