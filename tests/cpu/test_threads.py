"""Every group runs exactly once: on our pool, on PyTorch's threads, after a fork, and at once.

What a process has loaded decides whose threads are used, so those tests start new processes.
"""

import importlib.util
import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.cpu.kernels import GROUP, OUT, A, B, Machine, addresses, move
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir import values
from tilewright.ir.expr import ZERO, Buffer, size_symbol, variable
from tilewright.ir.kernel import Program
from tilewright.ir.stmt import Action, Alloc, For, Set
from tilewright.ir.types import S32
from tilewright.targets.cpu import cores, threads
from tilewright.targets.cpu.target import CpuTarget

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
needs_torch_openmp = pytest.mark.skipif(
    sys.platform != "linux" or not importlib.util.find_spec("torch"),
    reason="needs PyTorch on Linux",
)


class Census:
    """Counts how often each group has run."""

    def __init__(self):
        machine, count, one = Machine(CpuTarget()), size_symbol("count"), Buffer("one", S32, 1)
        mask = machine.lane < 1
        add = move(Action.ATOMIC_ADD, one.slots, OUT, GROUP * 4, is_block=False, mask=mask)
        start = Set(one.slots[0], values.constant(1, S32))
        # This loop never runs here, but makes even a few groups look worth sharing out.
        ballast = For(variable("turn"), ZERO, count // 100004, ZERO + 1, (start,))
        body = [Alloc(one), start, ballast, add]
        kernel = machine.kernel(body, count, (count,))
        self.run = machine.target.load(Program((A, B, OUT), (kernel, kernel), (count,)))

    def check(self):
        for groups in (1, 2, 3, 7, 100, 100003) * 5:
            visits = np.zeros(groups + 1, np.int32)
            self.run(addresses(visits, visits, visits), (groups,))
            assert (visits[:-1] == 2).all()
            assert visits[-1] == 0

    def check_from_many_threads(self):
        with ThreadPoolExecutor(4) as callers:
            for call in [callers.submit(self.check) for _ in range(8)]:
                call.result()

    def check_in_child(self):
        child = os.fork()
        if child == 0:
            status = 1
            try:
                self.check()
                status = 0 if threads._process.pool else 2
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0


def output_of(script: str, **environment: str) -> str:
    preamble = "from tests.cpu.test_threads import Census, threads\n"
    result = subprocess.run(
        [sys.executable, "-c", preamble + script],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.fixture
def _restores_count():
    before = threads.get_num_threads()
    yield
    threads.set_num_threads(before)


@pytest.mark.usefixtures("_restores_count")
def test_any_count_runs_each_group_once_and_shows_in_the_table():
    census = Census()
    for count in (1, 5, 2):
        threads.set_num_threads(count)
        census.check()
        assert CpuTarget().capabilities.rates.processors == threads.get_num_threads() == count


@pytest.mark.parametrize(
    ("count", "error"), [(0, ArgumentError), (10**6, ArgumentError), (2.0, ArgumentTypeError)]
)
def test_a_bad_count_is_refused(count, error):
    with pytest.raises(error, match="thread count"):
        threads.set_num_threads(count)


@pytest.mark.parametrize(("setting", "count"), [("3", 3), ("4,2", 4), ("", 7), ("many", 7)])
def test_the_default_honours_the_environment(monkeypatch, setting, count):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(threads.cores, "usable_cores", lambda: 7)
    monkeypatch.setattr(threads._process, "threads", 0)
    assert threads.get_num_threads() == count


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_the_default_honours_the_affinity_mask():
    script = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
print(threads.get_num_threads())
"""
    assert output_of(script, OMP_NUM_THREADS="") == "1"


@needs_fork
def test_our_pool_serves_many_callers_and_a_forked_child():
    script = """
census = Census()
census.check_from_many_threads()
census.check_in_child()
census.check()
print(threads._process.pool is not None)
"""
    assert output_of(script, OMP_NUM_THREADS="3") == "True"


@needs_torch_openmp
def test_openmp_takes_over_when_torch_comes_and_is_left_behind_by_a_fork():
    script = """
census = Census()
census.check()
import torch
torch.ones(1 << 20).sum()
threads._process.pool = None
census.check()
census.check_from_many_threads()
census.check_in_child()
print(threads._process.pool is None)
"""
    assert output_of(script, OMP_NUM_THREADS="2") == "True"


@needs_torch_openmp
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "close"}, {"OMP_PLACES": "threads"}])
def test_binding_openmp_narrows_neither_the_count_nor_our_own_threads(binding):
    script = """
import os, torch
from pathlib import Path
torch.ones(1 << 20).sum()
print(len(os.sched_getaffinity(0)), threads.get_num_threads())
before = set(Path("/proc/self/task").iterdir())
threads._process.is_forked = True  # which takes our own pool
threads.set_num_threads(2)
Census().check()
(worker,) = set(Path("/proc/self/task").iterdir()) - before
print(len(os.sched_getaffinity(0)), len(os.sched_getaffinity(int(worker.name))))
"""
    with cores.unbound():
        got = output_of(script, OMP_NUM_THREADS="", **binding).split()
    assert list(map(int, got)) == [1, cores.usable_cores(), 1, len(cores.allowed_processors())]


PRELOADED_RUNTIME = """
int regions;
int omp_get_thread_num(void) { return 0; }
void GOMP_parallel(void (*task)(void *), void *job, unsigned threads, unsigned flags) {
  regions++;
  task(job);
}
"""


@needs_torch_openmp
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_preloaded_runtime_replaces_pytorchs_own(tmp_path):
    """As Intel's does for PyTorch itself. A second team of spinning threads would starve it."""
    library = tmp_path / "libiomp5.so"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(build, input=PRELOADED_RUNTIME, text=True, check=True)
    script = """
import ctypes, torch
regions = ctypes.c_int.in_dll(ctypes.CDLL(None), "regions")
regions.value = 0
Census().check()
print(regions.value > 0)
"""
    assert output_of(script, OMP_NUM_THREADS="2", LD_PRELOAD=str(library)) == "True"


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("membership", "kind", "root", "quotas", "expected"),
    [
        ("0::/", V2, "/", {".": 2.5}, 2.5),
        ("0::/pod/box", V2, "/", {"pod": 3, "pod/box": None}, 3),
        ("0::/pod/box", V2, "/", {"pod": 6, "pod/box": 4, "other": 1}, 4),
        ("0::/../elsewhere", V2, "/", {".": 7}, 7),
        ("0::/user", V2, "/", {"user": None}, math.inf),
        ("5:cpuset:/jobs\n4:cpu,cpuacct:/pod/box\n0::/", V1, "/", {"pod": 5, "pod/box": None}, 5),
        ("4:cpu,cpuacct:/docker/a1", V1, "/docker/a1", {".": 0.5}, 0.5),
        ("4:cpu:/docker/a1/step", V1, "/docker/a1", {".": 8, "step": 1.5}, 1.5),
        ("", V1, "/", {".": 1}, math.inf),
    ],
)
def test_the_tightest_quota_of_any_enclosing_group_counts(
    tmp_path, membership, kind, root, quotas, expected
):
    mount = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(
        f"21 1 8:1 / / rw - ext4 /dev/sda1 rw\n33 21 0:28 {root} {mount} rw shared:9 - {kind}\n"
    )
    for name, limit in quotas.items():
        (mount / name).mkdir(parents=True, exist_ok=True)
        microseconds = limit and int(limit * 20000)
        if kind is V2:
            (mount / name / "cpu.max").write_text(f"{microseconds or 'max'} 20000\n")
        else:
            (mount / name / "cpu.cfs_quota_us").write_text(f"{microseconds or -1}\n")
            (mount / name / "cpu.cfs_period_us").write_text("20000\n")
    assert cores.quota_cores(tmp_path) == expected


def test_a_part_of_a_core_still_gets_a_thread(monkeypatch):
    monkeypatch.setattr(cores, "quota_cores", lambda: 0.2)
    assert cores.usable_cores() == 1
