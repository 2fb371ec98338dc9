"""What the processes of `test_processes` do. Importing this loads nothing of the compiler."""

import faulthandler
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tilewright as tw

_HANG_SECONDS = 120


def convolve(size, scale=1):
    """A call that is worth sharing among threads."""
    x = np.arange(size * size, dtype=np.float32).reshape(size, size) % 5 * scale
    y = tw.conv(np.tile(x, (1, 16, 1, 1)), np.ones((16, 16, 3, 3), np.float32), epilogue=tw.relu)
    want = 16 * np.lib.stride_tricks.sliding_window_view(x, (3, 3)).sum((2, 3), np.float64)
    assert np.allclose(y, want, rtol=1e-4)


def counts_after(*sizes):
    for size in sizes:
        convolve(size)
    return tw.cache_info()[:2]


def in_child(function, *arguments):
    """Its exit status."""
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    status = 1
    try:
        signal.alarm(_HANG_SECONDS)
        function(*arguments)
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def eight_threads():
    """From the first import on. Pairs of them compile the same kernel."""
    sys.setswitchinterval(1e-4)
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    together, a = threading.Barrier(8), np.ones((5, 7), np.float32)

    def work(number):
        together.wait()
        if number == 0:
            import tilewright.lang  # noqa: F401
        for turn in range(40):
            convolve(20 + number // 2, scale=number + turn)

    def explain(number):
        together.wait()
        for turn in range(2):
            explanation = tw.explain(tw.matmul, a, a.T)
            assert explanation.html() if (number + turn) % 2 else explanation.source

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
        list(pool.map(explain, range(8)))
    return tw.cache_info().compiled


def forks_while_another_thread_compiles():
    def compile_and_tune():
        convolve(20)
        tw.tune(tw.matmul, *[np.ones((40, 40), np.float32)] * 2, candidates=3)

    def in_new_thread():
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(tw.reduce, np.ones(2**20, np.float32), 0).result() == 2**20

    statuses = []
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        compiling = pool.submit(compile_and_tune)
        while not compiling.done():
            time.sleep(0.05)
            statuses.append(in_child(in_new_thread))
        compiling.result()
    return statuses


def exits_while_a_daemon_calls():
    x, w = np.ones((32, 128, 56, 56), np.float32), np.ones((128, 128, 3, 3), np.float32)
    has_compiled = threading.Event()

    def serve():
        layer = tw.Conv(w, padding=1)
        while layer(x) is not None:
            has_compiled.set()

    threading.Thread(target=serve, daemon=True).start()
    return has_compiled.wait(_HANG_SECONDS)


def _interrupt_at_call(count, module):
    """Sends SIGINT as Python enters so many of its functions in files that end with `module`."""

    def profile(frame, event, _):
        nonlocal count
        if event == "call" and frame.f_code.co_filename.endswith(module):
            count -= 1
            if not count:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)


def _is_interrupted_and_recovers(count, module):
    _interrupt_at_call(count, module)
    try:
        convolve(20)
    except KeyboardInterrupt:
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with ThreadPoolExecutor(1) as pool:
            pool.submit(convolve, 20).result()
    else:
        raise AssertionError("the call was not interrupted")


def interrupts(places):
    """Each in a process that has yet to make its first call."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    statuses, cache = [], os.environ["TILEWRIGHT_CACHE_DIR"]
    for number, place in enumerate(places):
        os.environ["TILEWRIGHT_CACHE_DIR"] = f"{cache}/{number}"
        statuses.append(in_child(_is_interrupted_and_recovers, *place))
    return statuses


def writes_limited_files(dies):
    """The system stops the first write to the cache after 1,000 bytes."""
    import resource

    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if dies else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    with warnings.catch_warnings(record=True, action="always") as caught:
        counts_after(20, 21)
    return [str(warning.message) for warning in caught]


def loads_data(context):
    """After this process has started PyTorch's threads, and run a kernel on them."""
    import torch

    layer = tw.Conv(torch.ones(16, 16, 3, 3))
    assert torch.ones(2**20).sum() == 2**20
    assert (layer(torch.ones(1, 16, 30, 30)).round() == 144).all()
    loader = torch.utils.data.DataLoader(
        _Filtered(layer), None, num_workers=2, multiprocessing_context=context
    )
    return [image.round().unique().tolist() for image in loader]


class _Filtered:
    def __init__(self, layer):
        self._layer = layer

    def __len__(self):
        return 4

    def __getitem__(self, number):
        import torch

        return self._layer(torch.full((1, 16, 30, 30 + number // 2), float(number)))
