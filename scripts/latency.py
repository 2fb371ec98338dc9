"""Measures what users wait for: compiling, restarting, new shapes, and the cost of a call.

    python scripts/latency.py --target cpu
    python scripts/latency.py --target cuda --jobs 12

It starts from an empty cache of its own. Workers make the first calls, and this process, which has
compiled nothing by then, makes them again. Layers are `tw.Conv` and the like, channels last.
"""

import argparse
import fnmatch
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import tilewright as tw
from tilewright.bench.calls import Expectation, call_for
from tilewright.bench.contract import check
from tilewright.bench.devices import device_for, has_torch
from tilewright.bench.runner import has_layer, layer_for
from tilewright.bench.suite import load_suite
from tilewright.bench.timing import Contender, pin_threads, time_side_by_side
from tilewright.problems.descriptor import Case
from tilewright.problems.tasks import Task
from tilewright.runtime import tuning_file
from tilewright.runtime.worker_pool import Failure, WorkerPool

IMPORT_PROBE = """
import time, numpy
start = time.perf_counter()
import tilewright
imported = time.perf_counter()
tilewright.conv
named = time.perf_counter()
tilewright.conv(numpy.ones((1, 4, 8), "f4"), numpy.ones((4, 4, 3), "f4"))
print(imported - start, named - start, time.perf_counter() - named)
"""


def apply(function, task):
    return function(*task[1])


def in_workers(function, argument_lists, jobs=1):
    """The results, in order, from new processes."""
    with WorkerPool(partial(apply, function), enumerate(argument_lists), jobs) as pool:
        results = {number: result for (number, _), result in pool.results()}
    for result in results.values():
        if isinstance(result, Failure):
            sys.exit(f"{function.__name__}: {result.reason}")
    return [results[number] for number in sorted(results)]


def call_of(case, target, layout="last"):
    return call_for(Task(case, types="bf16" if target == "cuda" else "f32", layout=layout))


def convolution(batch, channels, height, width):
    """With 3x3 taps, and a result of the input's shape."""
    shape, ones = (batch, channels, height, width), (1, 1)
    weights = (channels, channels, 3, 3)
    return Case("", "conv", shape, weights, shape, ones, (ones, ones), ones, 1)


def first_call(case, target, general):
    """The layer on its input, the result, and the seconds that its first call took."""
    call, device = call_of(case, target), device_for(target)
    arrays = device.random_inputs(call)
    rank = len(case.x_shape)
    varying = range(rank - 1) if case.op == "matmul" else (0, *range(2, rank))
    layer = layer_for(call, arrays, **call.geometry, dynamic=varying if general else ())
    device.synchronize()
    start = time.perf_counter()
    result = layer(arrays[0])
    device.synchronize()
    return Contender(layer, arrays[:1]), result, time.perf_counter() - start


def cold_seconds(case, target, general):
    seconds = first_call(case, target, general)[2]
    device_for(target).release_memory()
    return seconds


def warm_seconds(case, target):
    """Of the first call, and what it took beyond the second, which neither loads nor packs."""
    call, _, seconds = first_call(case, target, general=False)
    start = time.perf_counter()
    call()
    device_for(target).synchronize()
    return seconds, seconds - (time.perf_counter() - start)


def report_first_calls(cases, target, jobs):
    calls = [(case, target, general) for general in (False, True) for case in cases]
    cold = in_workers(cold_seconds, calls, jobs)
    specialised, general = cold[: len(cases)], cold[len(cases) :]
    print(f"first call, empty cache: median {statistics.median(specialised):.2f} s, ", end="")
    print(f"longest {max(specialised):.2f} s; general kernels {statistics.median(general):.2f} s")
    warm, extra = zip(*(warm_seconds(case, target) for case in cases), strict=True)
    counts = tw.cache_info()
    print(f"first call, second process: median {statistics.median(warm) * 1e3:.1f} ms, ", end="")
    print(f"{statistics.median(extra) * 1e3:.1f} ms more than the next call; ", end="")
    print(f"{counts.compiled} kernels compiled, {counts.loaded} loaded")


def report_import(folder):
    """With bytecode, as an installed package has it: the first run writes that, and the kernel."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", IMPORT_PROBE]
    runs = [subprocess.check_output(command, env=environment).split() for _ in range(3)]
    bare, whole, call = (min(map(float, column)) * 1e3 for column in zip(*runs, strict=True))
    print(f"import after NumPy's: {bare:.1f} ms, and {whole:.0f} ms with the first use of a name")
    print(f"a process's very first CPU call, from the cache but loading LLVM: {call:.0f} ms")


def report_general_kernels(cases, target):
    device, ratios = device_for(target), {}
    for case in cases:
        (own, want, _), (general, got, _) = (first_call(case, target, g) for g in (False, True))
        # Both are rounded, so this is looser than the contract, which the random shapes meet.
        error = check(got, want.double() if target == "cuda" else want.astype(float)).error
        assert error < 1e-2, f"{case.name}: the general kernel is off by {error:.2g}"
        times = time_side_by_side([own, general], device, call_of(case, target).size_bytes)
        ratios[case.name] = times[1].seconds / times[0].seconds
    mean = statistics.geometric_mean(ratios.values())
    worst = ", ".join(f"{n} {ratios[n]:.2f}" for n in sorted(ratios, key=ratios.get)[:-7:-1])
    print(f"general kernel's time over the specialised one's: {mean:.3f} (worst: {worst})")


def kernels_for_random_shapes(target, layout):
    device, chance, layer = device_for(target), random.Random(0), None
    before = tw.cache_info()
    for number in range(200):
        batch, height, width = chance.randint(1, 8), chance.randint(8, 96), chance.randint(8, 96)
        call = call_of(convolution(batch, 64, height, width), target, layout)
        arrays = device.random_inputs(call)
        layer = layer or layer_for(call, arrays, **call.geometry)
        result = layer(arrays[0])
        if number % 20 == 2:
            verdict = Expectation(call, arrays).judge(result)
            assert verdict.ok, f"shape {call.inputs[0].shape}: {verdict.violation}"
    after = tw.cache_info()
    return after.compiled + after.loaded - before.compiled - before.loaded


def report_tiny_call(target):
    import torch

    device, on_gpu = device_for(target), target == "cuda"
    call = call_of(convolution(1, 64 if on_gpu else 4, 4, 4), target)
    x, w = map(torch.as_tensor, device.random_inputs(call))
    layer = tw.Conv(w, padding=1)
    calls = {
        "torch.conv2d": lambda: torch.conv2d(x, w, None, 1, 1),
        "tw.Conv": lambda: layer(x),
        "tw.conv": lambda: tw.conv(x, w, padding=1),
    }
    least = dict.fromkeys(calls, float("inf"))
    for _ in range(30):
        for name, function in calls.items():
            device.synchronize()
            start = time.perf_counter()
            for _ in range(100):  # too few to fill a GPU's queue
                function()
            least[name] = min(least[name], (time.perf_counter() - start) / 100)
    times = ", ".join(f"{name} {seconds * 1e6:.1f} us" for name, seconds in least.items())
    print(
        f"host time of a tiny call: {times}; ratio {least['tw.Conv'] / least['torch.conv2d']:.2f}"
    )


def tuned_plan(case, target, cache):
    os.environ["TILEWRIGHT_CACHE_DIR"] = cache
    before = tw.cache_info().compiled
    call, _, _ = first_call(case, target, general=False)
    return str(tw.explain(call.function, *call.arrays)), tw.cache_info().compiled - before


def report_tuning(target, folder, candidates):
    case = convolution(32 if target == "cuda" else 1, 128, 14, 14)
    call, _, _ = first_call(case, target, general=False)
    found = tw.tune(call.function, *call.arrays, candidates=candidates)
    print(
        f"tuning, {found.candidates} candidates: {found.untuned_microseconds} us untuned, ", end=""
    )
    print(f"{found.microseconds} us with {' + '.join(found.schedules)}")
    folder.mkdir()
    shutil.copy(tuning_file.path(), folder)
    ((plan, compiled),) = in_workers(tuned_plan, [(case, target, str(folder))])
    is_same = plan == str(tw.explain(call.function, *call.arrays)) and "tuning prefers" in plan
    print(f"that file in a fresh cache: {'the same' if is_same else 'ANOTHER'} plan, ", end="")
    print(f"{compiled} kernels compiled")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--name", default="*", help="only the suite's problems that match")
    parser.add_argument("--jobs", type=int, help="by default 1 on a CPU, and up to 12 for a GPU")
    parser.add_argument("--candidates", type=int, default=8, help="for the tuner")
    options = parser.parse_args()
    target, on_gpu = options.target, options.target == "cuda"
    cases = [entry.case for entry in load_suite("gpu" if on_gpu else "cpu")]
    cases = [
        c for c in cases if fnmatch.fnmatch(c.name, options.name) and has_layer(call_of(c, target))
    ]
    if not cases:
        parser.error(f"--name {options.name} matches no problem that has a layer")
    jobs = options.jobs or (min(12, os.cpu_count()) if on_gpu else 1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TILEWRIGHT_CACHE_DIR"] = str(Path(scratch, "cache"))
        report_import(Path(scratch, "bytecode"))
        threads = "" if on_gpu else f", {pin_threads()} threads"
        print(f"{target} on {device_for(target).name}{threads}, {len(cases)} layers")
        report_first_calls(cases, target, jobs)
        if has_torch():
            report_tiny_call(target)
        layouts = [(target, "last"), (target, "first")]
        last, first = in_workers(kernels_for_random_shapes, layouts, jobs)
        print(f"kernels for 200 random shapes: {last} channels last, {first} channels first")
        report_general_kernels(cases, target)
        report_tuning(target, Path(scratch, "fresh"), options.candidates)


if __name__ == "__main__":
    main()
