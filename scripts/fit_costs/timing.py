"""Times compiled candidates as `tilewright bench` would, but on memory that all problems share.

Results are not checked here: the tests and the fuzzer do that for every kind of candidate.
"""

import math
import statistics
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from compiling import Compiled
from records import Host, Layer

from tilewright.bench.arrays import is_integer, numpy_dtype
from tilewright.ir.arith import round_up
from tilewright.targets.cuda.driver import checked, cuda, current, open_device
from tilewright.targets.cuda.measuring import Gpu
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.host_program import evaluate, pointer_names

_RANDOM_BYTES = 2**23
_GAP_BYTES = 4096 + 512  # so that arrays do not all start in the same sets of a cache
_MOST_SETS, _FEWEST_CALLS = 64, 8
_HOST_ROUNDS, _HOST_BLOCK_SECONDS = 6, 0.001


class _Memory:
    """Hands out parts of one allocation, until it is `reset`."""

    def __init__(self, start: int, size_bytes: int, owner: object = None) -> None:
        self.start, self._end, self._owner = start, start + size_bytes, owner
        self.reset()

    def reset(self) -> None:
        self._next = self.start

    def take(self, size_bytes: int) -> int:
        address = round_up(self._next, 512)
        self._next = address + size_bytes + _GAP_BYTES
        if self._next > self._end:
            raise MemoryError("the problem is too large to time")
        return address


@cache
def _memory(is_cpu: bool, dtype: str | None) -> _Memory:
    """Random values of a type, or with none, room for results."""
    dtype = "uint8" if dtype == "bool" else dtype
    size_bytes = (2**28 if is_cpu else 2**30) * (1 if dtype else 16)
    chance, values = np.random.default_rng(0), np.empty(0, np.uint8)
    if dtype:
        count = _RANDOM_BYTES // numpy_dtype(dtype).itemsize
        drawn = chance.integers(0, 100, count) if is_integer(dtype) else chance.normal(size=count)
        values = drawn.astype(numpy_dtype(dtype)).view(np.uint8)
    if is_cpu:
        array = np.resize(values, size_bytes) if dtype else np.empty(size_bytes, np.uint8)
        return _Memory(array.ctypes.data, size_bytes, array)
    with current(open_device(0)):
        start = int(checked(cuda().cuMemAlloc(size_bytes)))
        for offset in range(0, size_bytes, _RANDOM_BYTES) if dtype else ():
            checked(cuda().cuMemcpyHtoD(start + offset, values.ctypes.data, _RANDOM_BYTES))
    return _Memory(start, size_bytes)


def _launcher(host: Host, candidate: Compiled, sets: list[list[int]]) -> Callable[[int], None]:
    """Packs the frozen weights, and gives what launches one call for each set of addresses."""
    target = host.compiler() if host.is_cpu else CudaTarget(host.target, 0)
    addresses = dict(zip(candidate.stages[-1][0]["arrays"], sets[0], strict=False))
    for program, code in candidate.stages:
        for space in program["workspaces"]:
            size_bytes = evaluate(space["size_bytes"], {})
            addresses[space["name"]] = _memory(host.is_cpu, None).take(size_bytes)
        run = target.load_code(program, code).bind(())
        run(pointers := [addresses[name] for name in pointer_names(program)], (), 0)
    calls = [[*own, *pointers[len(own) :]] for own in sets]

    def launch(stream: int) -> None:
        for call in calls:
            run(call, (), stream)

    return launch


@cache
def _gpu() -> Gpu:
    return Gpu(0)


def _block_seconds(launch: Callable[[int], None]) -> float:
    launch(0)  # to warm the caches
    times, deadline = [], (now := time.perf_counter()) + _HOST_BLOCK_SECONDS
    while now < deadline:
        launch(0)
        times.append(-now + (now := time.perf_counter()))
    return statistics.median(times)


def microseconds(host: Host, layer: Layer, candidates: list[Compiled]) -> list[float]:
    call, memory = layer.call, partial(_memory, host.is_cpu)
    arrays = [(memory(x.dtype), x.size_bytes) for x in call.inputs]
    if call.function == "attention_backward":  # its addresses begin as the forward pass's do
        grad, q, k, v, result, lse, *mask = arrays
        arrays = [q, k, v, *mask, grad, result, lse]
    arrays = [*((memory(None), x.size_bytes) for x in call.further_results), *arrays]
    arrays.append((memory(None), call.result.size_bytes))
    for each, _ in arrays:
        each.reset()
    # A GPU's calls rotate over more memory than its cache holds.
    count = 1 if host.is_cpu else min(_MOST_SETS, math.ceil(_gpu().rotated_bytes / call.size_bytes))
    sets = [[each.take(size_bytes) for each, size_bytes in arrays] for _ in range(count)]
    if host.is_cpu:
        launches = [_launcher(host, candidate, sets) for candidate in candidates]
        rounds = [list(map(_block_seconds, launches)) for _ in range(_HOST_ROUNDS)]
        return [min(times) * 1e6 for times in zip(*rounds, strict=True)]
    sets *= math.ceil(_FEWEST_CALLS / count)
    return [_gpu().seconds(_launcher(host, x, sets)) / len(sets) * 1e6 for x in candidates]
