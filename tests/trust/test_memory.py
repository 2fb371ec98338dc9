"""No stray byte, no byte read before it is written, and no memory that grows.

The fuzzer does much of this on random problems. These are the layers of real networks, cut ragged,
on the schedules that users get, and with the library's own allocations guarded too.
"""

import gc
import itertools
import math
import mmap
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, every_device, on, to_numpy
from tests.cpu.stand_ins import target_named
from tests.trust import fresh
from tilewright.api import dispatch
from tilewright.fuzz.drawing import draw_trial
from tilewright.fuzz.memory import between_unreadable_pages
from tilewright.fuzz.running import run_trial
from tilewright.fuzz.trial import CONVOLUTIONS, Axis, Stored, Trial
from tilewright.runtime import compiling
from tilewright.runtime.arrays import ALIGNMENT_BYTES
from tilewright.runtime.frameworks.numpy import NumpyFramework, numpy_dtype
from tilewright.runtime.launching import Place
from tilewright.targets.host_program import evaluate

slow = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def window(size, taps, stride=1):
    return Axis(size, taps, stride, before=taps // 2, after=taps // 2)


LAYERS = {
    "dense": Trial(batch=2, inputs=35, outputs=37, axes=(window(13, 3), window(19, 3))),
    "whole": Trial(batch=2, inputs=64, outputs=64, axes=(window(16, 3), window(16, 3))),
    "stem": Trial(inputs=3, outputs=21, axes=(window(11, 7, 2), window(17, 7, 2))),
    "depthwise": Trial(batch=2, groups=19, axes=(window(9, 5), window(21, 5))),
    "pointwise": Trial(batch=3, inputs=33, outputs=45, axes=(Axis(67),)),
}
PROBLEMS = {
    **{
        f"{name} {operation}": replace(layer, operation=operation)
        for name, layer in LAYERS.items()
        for operation in CONVOLUTIONS
    },
    "matmul": Trial(operation="matmul", batch=37, inputs=67, outputs=45),
    "vector": Trial(operation="matmul", inputs=259, outputs=131),
    "reduce": Trial(operation="reduce", axes=(Axis(9, role="summed"), Axis(35), Axis(7))),
    "reorder": Trial(operation="reorder", axes=(Axis(3), Axis(35), Axis(19))),
}
TYPES = {"float32": "float32", "bfloat16": "bfloat16", "int8": "int32", "float64": "float64"}
CPUS = ("cpu-avx2", "cpu-avx512", "cpu-avx512-vnni", "cpu-avx512-bf16", "cpu-amx", "cpu-neon-dot")


def cases(targets, types=tuple(TYPES)):
    settings = itertools.product(PROBLEMS.values(), targets, types, ("", "last"), (False, True))
    for number, (trial, target, type_, order, at_end) in enumerate(settings):
        a = Stored(type_, order, at_end=at_end)
        out = replace(a, type=TYPES[type_], order="" if trial.operation == "reorder" else order)
        is_layer = number % 3 == 0
        yield replace(trial, target=target, a=a, b=a, out=out, bias=True, is_layer=is_layer)


def assert_passes(trial, **stand_ins):
    finding = run_trial(trial, **stand_ins)
    assert finding.status == "ok", f"{finding.schedule}: {finding.message}\n{trial.to_json()}"


def guard_allocations(monkeypatch, at_end):
    """A layer's copies and each workspace touch an unreadable page, and start out as NaN."""

    def guarded(size_bytes, alignment=ALIGNMENT_BYTES):
        pages = between_unreadable_pages(size_bytes)
        pages[:] = 0xFF
        return pages[(pages.size - size_bytes) // alignment * alignment * at_end :]

    def allocator(self, shape, strides, type_, device):
        dtype = numpy_dtype(type_)
        memory = guarded(math.prod(shape) * dtype.itemsize)
        array = np.ndarray(shape, dtype, memory, 0, [step * dtype.itemsize for step in strides])
        return lambda: (array, array.ctypes.data)

    def workspaces(spaces, sizes):
        held = [guarded(evaluate(x["size_bytes"], sizes), x["alignment_bytes"]) for x in spaces]
        return held, [memory.ctypes.data for memory in held]

    monkeypatch.setattr(NumpyFramework, "allocator", allocator)
    monkeypatch.setattr(Place, "workspace_allocator", lambda _, *x: partial(workspaces, *x))


# A prime step does not keep time with any one setting.
@pytest.mark.parametrize("trial", list(cases(CPUS))[::211])
def test_arrays_and_workspaces_that_end_at_unreadable_pages(trial, monkeypatch):
    guard_allocations(monkeypatch, trial.a.at_end)
    assert_passes(trial, target=target_named(trial.target))


@slow
@pytest.mark.parametrize("target", CPUS)
def test_every_layer_between_unreadable_pages(target, monkeypatch):
    for trial in cases([target]):
        test_arrays_and_workspaces_that_end_at_unreadable_pages(trial, monkeypatch)


@slow
@pytest.mark.parametrize("seed", range(300))
def test_random_schedules_stay_inside_their_workspaces(seed, monkeypatch):
    guard_allocations(monkeypatch, at_end=seed % 4 > 0)
    assert_passes(draw_trial("cpu", seed))


GPU_CASES = list(cases(["cuda"], ("bfloat16", "float32", "int8")))


@pytest.mark.gpu
@pytest.mark.parametrize("trial", GPU_CASES[::5])
def test_poisoned_margins_on_the_gpu(trial):
    assert_passes(trial)


def runs_for_the_sanitizer():
    for trial in GPU_CASES[::7]:
        assert_passes(trial)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool, tmp_path):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    log = tmp_path / "log"
    wrapper = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--log-file", log]
    # Without PyTorch's pool, each workspace is an allocation whose ends the tool knows.
    process = fresh.start(
        runs_for_the_sanitizer, wrapper=wrapper, PYTORCH_NO_CUDA_MEMORY_CACHING="1"
    )
    status, _, errors = fresh.finish(process)
    if "not supported" in log.read_text().lower():
        pytest.skip("compute-sanitizer does not support this device")
    assert status == 0, log.read_text() + errors


@every_device
def test_sums_that_are_shared_among_processors_give_the_same_bits(device):
    x, grad_y = (on(device, draw((8, 16, 56, 56), seed=seed)) for seed in range(2))
    for call in (
        lambda: tw.conv_backward_weights(grad_y, x, (16, 16, 3, 3), padding=1),
        lambda: tw.reduce(x, (0, 2, 3)),
    ):
        assert len({to_numpy(call()).tobytes() for _ in range(50)}) == 1


def usage(device):
    """Python's blocks, and the mebibytes that the process and the device hold."""
    gc.collect()
    on_device = 0
    if device == "cuda":
        import torch

        on_device = torch.cuda.memory_allocated()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return sys.getallocatedblocks(), resident >> 20, on_device >> 20


def growth(step, count, device, filling=2000):
    """Over `count` steps, after the first have filled the bounded tables."""
    for number in range(filling):
        step(number)
    before = usage(device)
    for number in range(count):
        step(filling + number)
    return [after - first for first, after in zip(before, usage(device), strict=True)]


def repeats_a_call(count, device):
    x, w = on(device, draw((1, 4, 6, 6))), on(device, draw((4, 4, 3, 3)))
    return growth(lambda n: tw.conv(x, w, epilogue=lambda y: y * (n + 0.5)), count, device)


def meets_new_shapes(count, device):
    layer = tw.Conv(on(device, draw((8, 4, 3, 3))), padding=1)
    shapes = list(itertools.product(range(1, 6), [4], range(1, 51), range(1, 51)))
    order = np.random.default_rng(0).permutation(len(shapes))
    return growth(lambda n: layer(on(device, np.ones(shapes[order[n]], "f4"))), count, device)


def compiles_new_kernels(count, device):
    compiling.MAX_BUILDS = dispatch.MAX_SIGNATURES = 8
    return growth(lambda n: tw.reduce(np.ones(n + 1, "f4"), 0), count, device, 200)


@linux_only
@pytest.mark.parametrize(
    ("life", "count", "device"),
    [
        (repeats_a_call, 100_000, "cpu"),
        pytest.param(meets_new_shapes, 10_000, "cpu", marks=slow),
        pytest.param(repeats_a_call, 100_000, "cuda", marks=pytest.mark.gpu),
        pytest.param(meets_new_shapes, 10_000, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_memory_stays_flat(life, count, device):
    blocks, host_mib, device_mib = fresh.run(life, count, device)
    assert blocks < 2000  # what the tables hold at the moment varies by so much
    assert host_mib < 4
    assert device_mib < 4


@slow
@linux_only
def test_a_kernel_that_is_forgotten_is_freed():
    """Each that is kept takes some 60 KiB."""
    assert fresh.run(compiles_new_kernels, 1000, "cpu")[1] < 10
