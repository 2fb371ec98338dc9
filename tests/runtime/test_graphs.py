"""The memory that a captured CUDA graph uses lasts as long as the graph, and no longer."""

import contextlib
import ctypes
import gc
import itertools
import threading
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, to_numpy, to_torch
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.runtime.graphs import keep_for_graph
from tilewright.runtime.launching import runner
from tilewright.targets.cuda import capture

_NUMBERS = itertools.count(10**9)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture
def graphs(monkeypatch):
    """A driver whose `begin(stream)` starts a capture, and gives a function that ends the graph."""
    driver, capturing, destructors = (
        mock.Mock(CUhostFn=ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
        {},
        {},
    )
    driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE = 1
    driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
    driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE = 1
    driver.cuStreamIsCapturing = lambda stream: (0, stream in capturing)
    driver.cuStreamGetCaptureInfo = lambda stream: (0, 1, capturing[stream], capturing[stream], [])
    driver.cuUserObjectCreate = lambda pointer, destroy, *_: (0, (destroy, [pointer]))

    def retain(graph, token, *_):
        destructors[graph].append(token)
        return (0,)

    def begin(stream):
        number = capturing[stream] = next(_NUMBERS)
        destructors[number] = []

        def destroy():
            del capturing[stream]
            for function, arguments in destructors[number]:
                threading.Thread(target=function, args=arguments).start()

        return destroy

    driver.cuGraphRetainUserObject = retain
    monkeypatch.setattr(capture, "cuda", lambda: driver)
    return SimpleNamespace(begin=begin)


def kept_on(stream):
    keep_for_graph(stream, array := np.ones(3))
    return weakref.ref(array)


def test_each_graph_keeps_its_own_objects_until_it_is_destroyed(graphs):
    assert kept_on(11)() is None
    destroy_first, destroy_second = graphs.begin(11), graphs.begin(12)
    first, also_first, second = kept_on(11), kept_on(11), kept_on(12)
    assert all(kept() is not None for kept in (first, also_first, second))
    destroy_first()
    assert eventually(lambda: first() is None and also_first() is None)
    assert second() is not None
    destroy_second()
    assert eventually(lambda: second() is None)


@pytest.mark.parametrize("is_reserved", [False, True])
def test_a_captured_call_leaves_the_graph_its_weights_and_unreserved_memory(graphs, is_reserved):
    made = []

    def allocate(address):
        made.append(weakref.ref(array := np.ones(5)))
        return array, address

    framework = SimpleNamespace(name="library", is_reserved_for_graph=lambda array: is_reserved)
    weights, destroy = np.ones(7), graphs.begin(13)
    allocators = (lambda: allocate(64), lambda: allocate([128]))
    runner(mock.Mock(), lambda: 13, *allocators, None, [], [], framework, weights)([], [], None)
    weights = weakref.ref(weights)
    assert weights() is not None
    assert [array() is None for array in made] == [is_reserved] * 2
    destroy()
    assert eventually(lambda: all(array() is None for array in (weights, *made)))


X, W = draw((12, 40, 26, 26), "float16"), draw((40, 40, 3, 3), "float16") / 16


def steps(x, w, layer, same_w):
    """Results of calls with a workspace, an unnamed result, packed weights, perhaps a copy."""
    gradient = tw.conv_backward_weights(x, x, W.shape, padding=1, out_dtype="float32")
    return gradient, layer(tw.conv(x, w, padding=1)), tw.conv(x, same_w, padding=1)


def assert_steps(results, x):
    once = reference.conv(x, W, padding=1)
    twice = reference.conv(results[2], W, padding=1)
    gradient = reference.conv_backward_weights(x, x, W.shape, padding=1)
    for got, want in zip(results, (gradient, twice, once), strict=True):
        assert_close(got, want)


SIZES = [2**power + 512 * step for power in range(9, 22) for step in range(6)]


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("kind", ["pool", "stream-ordered", "dlpack"])
def test_a_cupy_capture_survives_later_allocations(kind, warm):
    cupy = pytest.importorskip("cupy")
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        x, w = cupy.asarray(X), cupy.asarray(W)
        layer, given = tw.Conv(w, padding=1), Foreign(w) if kind == "dlpack" else w
        if warm:
            steps(x, given, layer, w)
        allocator = cupy.cuda.malloc_async if kind == "stream-ordered" else pool.malloc
        outs = [cupy.empty(s, t) for s, t in ((W.shape, "f"), (X.shape, "e"), (X.shape, "e"))]
        stream.begin_capture()
        with cupy.cuda.using_allocator(allocator):
            for out, result in zip(outs, steps(x, given, layer, w), strict=True):
                out[...] = result
            del result
        graph = stream.end_capture()
        del layer
        before = pool.used_bytes()
        later = [cupy.full(size, 7, np.uint8) for size in SIZES]
        x *= 2
        for _ in range(2):
            graph.launch(stream)
        assert_steps([out.get() for out in outs], X * 2)
        assert all((array == 7).all() for array in later)
        del graph, later
        assert eventually(lambda: pool.used_bytes() < before - W.nbytes // 2)


@pytest.mark.gpu
@pytest.mark.parametrize("capturer", ["torch", "cupy"])
def test_a_capture_of_tensors_survives_later_allocations(capturer):
    import torch

    x, w, stream = to_torch(X, "cuda"), to_torch(W, "cuda"), torch.cuda.Stream()
    negated = torch._neg_view(-w)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), contextlib.ExitStack() as capturing:
        layer = tw.Conv(w, padding=1)
        steps(x, w, layer, negated)
        gc.collect()
        before = torch.cuda.memory_allocated()
        if capturer == "torch":
            capturing.enter_context(
                torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream)
            )
            results = steps(x, w, layer, negated)
            capturing.close()
            # The graph's pool has the rest: `torch.compile` insists that nothing else stays in it.
            held = torch.cuda.memory_allocated() - before
            assert held < sum(result.nbytes for result in results) + W.nbytes // 2
        else:
            other = pytest.importorskip("cupy").cuda.ExternalStream(stream.cuda_stream)
            other.begin_capture()
            results = steps(x, w, layer, negated)
            graph = other.end_capture()
        del layer
        later = [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in SIZES]
        x *= 2
        graph.replay() if capturer == "torch" else graph.launch(other)
        assert_steps([to_numpy(result) for result in results], X * 2)
        assert all((array == 7).all() for array in later)
        del graph, later, results
        assert eventually(lambda: torch.cuda.memory_allocated() < before)
