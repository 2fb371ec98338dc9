"""Timing several contenders side by side. They take turns, so a noisy spell hits them all."""

import ctypes
import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tilewright as tw
from tilewright.bench.arrays import Array
from tilewright.bench.devices import Cuda, Device, OpenCl, has_torch

_BLOCK_SECONDS = 0.025
_HOST_ROUNDS = 9
_GRAPH_ROUNDS = 7
_FEWEST_ROUNDS = 3
# Slow contenders stop early: their times vary little, and would dominate a suite's run.
_HOST_BUDGET_SECONDS = 1.0
_GRAPH_BUDGET_SECONDS = 0.1

_ROTATED_BYTES = 125e6  # two and a half times an H100's L2
_MOST_BUFFER_SETS = 64
_FEWEST_CALLS_PER_GRAPH = 8


@dataclass(frozen=True)
class Contender:
    """A function that allocates and returns its result, and the arrays to call it on.

    `setup`, which is not timed, may turn those arrays into the function's arguments.
    """

    function: Callable[..., Array]
    arrays: Sequence[Array]
    setup: Callable[..., Sequence[Any]] = lambda *arrays: arrays

    def __call__(self) -> Array:
        return self.function(*self.setup(*self.arrays))


@dataclass(frozen=True)
class Timing:
    seconds: float
    result: Array  # of a call that was timed, so that it can be checked


def time_side_by_side(
    contenders: Sequence[Contender], device: Device, size_bytes: int
) -> list[Timing]:
    """The time of one call of each. `size_bytes` is what a call reads and writes."""
    if isinstance(device, Cuda):
        sets = min(_MOST_BUFFER_SETS, math.ceil(_ROTATED_BYTES / size_bytes))
        graphs = [_Graph(contender, sets) for contender in contenders]
        samples = _take_turns([g.replay for g in graphs], _GRAPH_ROUNDS, _GRAPH_BUDGET_SECONDS)
        return [
            Timing(statistics.median(times), graph.results[0])
            for graph, times in zip(graphs, samples, strict=True)
        ]
    blocks = [_Enqueued(c, device) if isinstance(device, OpenCl) else _Block(c) for c in contenders]
    samples = _take_turns([block.run for block in blocks], _HOST_ROUNDS, _HOST_BUDGET_SECONDS)
    return [Timing(min(times), block.result) for block, times in zip(blocks, samples, strict=True)]


def pin_threads() -> int:
    """Set this process up for CPU timing, and return the number of threads that everyone gets.

    Unpinned OpenMP regions can stall for milliseconds, and fresh pages for each result would time
    the kernel's page faults. OpenMP reads its settings once, so call this before importing PyTorch.
    """
    threads: int = tw.get_num_threads()
    if has_torch() and "torch" not in sys.modules:
        os.environ.setdefault("OMP_PROC_BIND", "true")
        import torch

        torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from <malloc.h>
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
    return threads


def _take_turns(
    samplers: Sequence[Callable[[], float]], rounds: int, seconds_each: float
) -> list[list[float]]:
    samples: list[list[float]] = [[] for _ in samplers]
    deadline = time.perf_counter() + seconds_each * len(samplers)
    for finished in range(rounds):
        if finished >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for times, sampler in zip(samples, samplers, strict=True):
            times.append(sampler())
    return samples


class _Block:
    """Calls on the host, back to back with warm caches."""

    def __init__(self, contender: Contender) -> None:
        self._function, self._arguments = contender.function, contender.setup(*contender.arrays)
        self.result = self._function(*self._arguments)

    def run(self) -> float:
        function, arrays = self._function, self._arguments
        times = []
        now = time.perf_counter()
        deadline = now + _BLOCK_SECONDS
        while now < deadline:
            start = now
            self.result = function(*arrays)
            now = time.perf_counter()
            times.append(now - start)
        return statistics.median(times)


class _Enqueued(_Block):
    """Calls that only enqueue their work, back to back and waited for together."""

    def __init__(self, contender: Contender, device: Device) -> None:
        super().__init__(contender)
        self._device, self._calls = device, 1

    def run(self) -> float:
        self._device.synchronize()
        start = time.perf_counter()
        for _ in range(self._calls):
            self.result = self._function(*self._arguments)
        self._device.synchronize()
        seconds = (time.perf_counter() - start) / self._calls
        self._calls = math.ceil(_BLOCK_SECONDS / seconds)
        return seconds


class _Graph:
    """Calls captured in a CUDA graph, rotating over enough buffers that L2 never holds the next."""

    def __init__(self, contender: Contender, sets: int) -> None:
        import torch

        copies = ([array.clone() for array in contender.arrays] for _ in range(sets - 1))
        self._arrays = [contender.arrays, *copies]
        self._calls = max(sets, _FEWEST_CALLS_PER_GRAPH)
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._graph = torch.cuda.CUDAGraph()
        # Holding on to each set's result makes the allocator rotate the outputs as well.
        self.results: list[Array] = [None] * sets
        # Autograd runs a backward pass on the stream of its forward pass, which `setup` may run.
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._inputs = [contender.setup(*arrays) for arrays in self._arrays]
            for _ in range(2):  # compiling and cuDNN's search cannot be captured
                contender.function(*self._inputs[0])
        with torch.cuda.graph(self._graph, stream=stream):
            for call in range(self._calls):
                self.results[call % sets] = contender.function(*self._inputs[call % sets])

    def replay(self) -> float:
        """An untimed replay goes first, or the device would sit idle while the host launches."""
        start, end = self._events
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e-3 / self._calls
