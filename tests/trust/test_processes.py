"""Threads, forks, signals and caches that fail: each ends in the right result or a clear error."""

import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw
from tests.trust import fresh, lives
from tests.trust.fresh import posix_only
from tilewright.api.dispatch import forget_signatures
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.build_lock import BUILD_LOCK
from tilewright.runtime import compiling, tuning_file
from tilewright.targets.cpu.target import CpuTarget


def files(folder):
    return sorted(path.suffix for path in folder.glob("kernels/*/*"))


def test_eight_threads_compile_and_call_from_a_cold_start():
    compiled = fresh.run(lives.eight_threads, OMP_NUM_THREADS="3")
    # None was compiled twice.
    assert fresh.run(lives.counts_after, 20, 21, 22, 23, OMP_NUM_THREADS="3") == [0, compiled]


def test_one_layer_serves_eight_threads_while_its_table_turns_over():
    w = draw((4, 3, 3))
    layer, threads = tw.Conv(w, dynamic=(2,)), tw.get_num_threads()
    x = draw((1, 3, 400))
    want = reference.conv(x, w)

    def work(number):
        for size in range(400 - number, 3, -8):
            assert_close(layer(x[..., :size].copy()), want[..., : size - 2])
            if number == 0:
                tw.set_num_threads(threads)  # which empties every table

    layer(x)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_process_exits_cleanly_while_a_daemon_thread_is_in_a_kernel():
    assert fresh.run(lives.exits_while_a_daemon_calls)


@posix_only
def test_a_child_that_is_forked_in_another_threads_compile_can_compile():
    statuses = fresh.run(lives.forks_while_another_thread_compiles)
    assert set(statuses) == {0}


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_workers_of_a_data_loader(context):
    pytest.importorskip("torch")
    assert fresh.run(lives.loads_data, context) == [[0], [144], [288], [432]]


@pytest.mark.parametrize("count", [2, pytest.param(16, marks=pytest.mark.slow)])
def test_processes_share_a_cold_cache(count, cache_folder):
    processes = [fresh.start(lives.counts_after, 20) for _ in range(count)]
    (kernels,) = {sum(fresh.result_of(process)) for process in processes}
    assert files(cache_folder) == [".kernel"]
    assert fresh.run(lives.counts_after, 20) == [0, kernels]


@posix_only
def test_a_kill_in_the_middle_of_a_write_leaves_nothing_that_is_read(cache_folder):
    assert fresh.finish(fresh.start(lives.writes_limited_files, True))[0] == -signal.SIGXFSZ
    assert files(cache_folder) == [".unfinished"]
    assert fresh.run(lives.counts_after, 20)[1] == 0
    assert files(cache_folder) == [".kernel", ".unfinished"]


@posix_only
def test_a_full_disk_costs_one_warning_and_is_left_clean(cache_folder):
    (warning,) = fresh.run(lives.writes_limited_files, False)
    assert f"cannot keep kernels in {cache_folder}" in warning
    assert files(cache_folder) == []


def test_a_read_only_cache_is_still_read(monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def restart():
        monkeypatch.setattr(compiling, "_BUILDS", {})
        forget_signatures()

    a = draw((3, 3))
    restart()
    tw.matmul(a, a)
    restart()
    for name in ("mkdir", "open", "replace", "unlink", "utime"):
        monkeypatch.setattr(os, name, refuse)
    before = tw.cache_info().loaded
    assert_close(tw.matmul(a, a), reference.matmul(a, a))
    assert tw.cache_info().loaded > before
    with pytest.warns(RuntimeWarning, match="Read-only"):
        assert_close(tw.matmul(a[:2], a), reference.matmul(a[:2], a))
    with pytest.raises(tw.ArgumentError, match=r"cannot write .*tuning\.json"):
        tw.tune(tw.matmul, a, a)


def test_a_cache_in_the_home_of_nobody_is_no_error(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "~no-such-user/cache")
    assert tw.reduce(np.ones(1013, np.float32), 0) == 1013


# The first is between two modules that import each other, and the second in a callback, from which
# Python raises nothing.
_PLACES = [(1, "ir/values.py"), (3000, "weakref.py"), (20, "llvmlite/binding/ffi.py")]
_MORE_PLACES = [(1, "runtime/disk.py"), (1, "cpu/pool.py"), (3, "cpu/threads.py")]
_MORE_PLACES += [(int(1.5**n), ".py") for n in range(8, 30)]
_MORE_PLACES += [(n, "llvmlite/binding/ffi.py") for n in range(1, 1000, 37)]


@posix_only
@pytest.mark.parametrize("places", [_PLACES, pytest.param(_MORE_PLACES, marks=pytest.mark.slow)])
def test_ctrl_c_in_a_first_call_is_raised_and_spoils_nothing(places):
    process = fresh.start(lives.interrupts, places)
    assert fresh.finish(process) == (0, f"{[0] * len(places)}\n", "")


@pytest.fixture
def ctrl_c():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait(ctrl_c):
    sent = []

    def compile_for_ever():
        with BUILD_LOCK, BUILD_LOCK:
            while True:
                sent.append(ctrl_c())

    with pytest.raises(KeyboardInterrupt):
        compile_for_ever()
    assert len(sent) == 1


def test_ctrl_c_in_a_compile_leaves_out_untouched(ctrl_c, monkeypatch):
    a, out, source = draw((3, 41)), np.zeros((3, 3), np.float32), CpuTarget.source
    with monkeypatch.context() as patch:
        patch.setattr(CpuTarget, "source", lambda *given: ctrl_c() or source(*given))
        with pytest.raises(KeyboardInterrupt):
            tw.matmul(a, a.T, out=out)
    assert not out.any()
    assert_close(tw.matmul(a, a.T, out=out), reference.matmul(a, a.T))


def test_ctrl_c_stops_a_tuning_run_after_the_candidate_in_hand(ctrl_c, monkeypatch):
    a, source, emitted = draw((48, 48)), CpuTarget.source, []
    threads = threading.active_count()
    with monkeypatch.context() as patch:
        patch.setattr(
            CpuTarget, "source", lambda *given: emitted.append(ctrl_c()) or source(*given)
        )
        with pytest.raises(KeyboardInterrupt):
            tw.tune(tw.matmul, a, a)
    assert (len(emitted), threading.active_count()) == (1, threads)
    assert tuning_file.read(tuning_file.path()) == {}
    assert tw.tune(tw.matmul, a, a, candidates=1).candidates == 1
