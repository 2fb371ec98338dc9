"""Times the cost model's best few choices for each problem of a suite, to calibrate that model.

    python scripts/sweep.py cuda 'dense,matmul' --choices 12 --jobs 12 > times.jsonl

Workers compile side by side and then take turns on the device. Every result is checked.
"""

import argparse
import fnmatch
import itertools
import json
import multiprocessing
import os
import re
import sys
import traceback
from dataclasses import replace

import tilewright as tw
from tilewright.bench.calls import Expectation, call_for
from tilewright.bench.devices import Cuda, device_for
from tilewright.bench.suite import load_suite
from tilewright.bench.timing import Contender, time_side_by_side
from tilewright.passes.pipeline import lower_program
from tilewright.problems.tasks import Task
from tilewright.runtime.arrays import Placeholder
from tilewright.schedules.select import build_program

QUIET_SECONDS = 25
TURN = multiprocessing.get_context("fork").Lock()


def contender(call, device, program, executable, inputs):
    """Runs one choice's program, with its own result and workspaces."""
    import torch

    place = "cuda" if isinstance(device, Cuda) else "cpu"
    dtype = getattr(torch, call.result.dtype)

    def run(*arrays):
        out = torch.empty_strided(call.result.shape, call.result.strides, dtype=dtype, device=place)
        sizes = [int(workspace.size_bytes) for workspace in program.workspaces]
        spare = [torch.empty(size, dtype=torch.uint8, device=place) for size in sizes]
        stream = torch.cuda.current_stream().cuda_stream if place == "cuda" else 0
        executable([torch.as_tensor(a).data_ptr() for a in (*arrays, out, *spare)], stream=stream)
        return out if place == "cuda" else out.numpy()

    return Contender(run, inputs)


def taking_turns(choices):
    """The best of each kind of schedule, then the second best, and so on."""
    kinds = {}
    for choice in choices:
        if choice.clocks < 1.8 * choices[0].clocks:
            kinds.setdefault(choice.kind, []).append(choice)
    return [choice for turn in itertools.zip_longest(*kinds.values()) for choice in turn if choice]


def measure(job):
    options, task, ranks = job
    call, device = call_for(task), device_for(options.target)
    shapes = [Placeholder(o.shape, o.dtype, o.strides) for o in call.inputs]
    plan = tw.explain(
        call.operation, *call.arguments(shapes), **call.geometry, target=options.target
    )
    target = plan._machine.target
    if isinstance(device, Cuda):
        target = type(target)(options.target, 0)
    rows, built = [], []
    ambiguous = task.case.op != "matmul" and call.inputs[0].shape[1] == 1
    if ambiguous or task.direction == "bwd_w":  # the result is C-contiguous
        call = replace(call, result=call_for(replace(task, layout="first")).result)
    for rank in ranks:
        row = {"name": task.case.name, "layout": task.layout, "dir": task.direction, "rank": rank}

        def only(choices, rank=rank, row=row):
            matching = taking_turns([c for c in choices if re.search(options.label, c.label)])
            row.update(label=matching[rank].label, clocks=round(matching[rank].clocks))
            return [matching[rank]]

        try:
            program = build_program(plan._recipe.problem, target.capabilities, shortlist=only)
            program = lower_program(program, target.capabilities)
            built.append((row, program, target.load(program)))
        except (IndexError, tw.TilewrightError) as error:
            row["error"] = repr(error)[:200]
        rows.append(row)
    with TURN:
        inputs = device.random_inputs(call)
        expected = Expectation(call, inputs)
        runs = [contender(call, device, program, code, inputs) for _, program, code in built]
        timings = time_side_by_side(runs, device, call.size_bytes) if runs else []
        for (row, _, _), timing in zip(built, timings, strict=True):
            row.update(us=round(timing.seconds * 1e6, 1), ok=expected.judge(timing.result).ok)
        del timings, expected, inputs, runs
        device.release_memory()
    return [row for row in rows if "label" in row]


def measure_or_leave(job):
    """A kernel's fault ruins its process, so the worker makes way for a new one."""
    try:
        return measure(job)
    except Exception:
        print(
            job[1].case.name,
            job[1].direction,
            traceback.format_exc(-2),
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("names", help="globs of names or families, with commas between")
    parser.add_argument("--suite")
    parser.add_argument("--layout", default="last")
    parser.add_argument("--dir", default="fwd")
    parser.add_argument("--dt")
    parser.add_argument("--label", default="", help="only choices whose label has this pattern")
    parser.add_argument("--choices", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    on_gpu = options.target.startswith("cuda")
    jobs = [
        (
            options,
            Task(entry.case, direction, options.dt or ("bf16" if on_gpu else "f32"), layout),
            ranks,
        )
        for entry in load_suite(options.suite or ("gpu" if on_gpu else "cpu"))
        if any(fnmatch.filter([entry.family, entry.case.name], g) for g in options.names.split(","))
        for layout in options.layout.split(",")
        for direction in options.dir.split(",")
        if direction == "fwd" or entry.case.op != "matmul"
        for ranks in [range(i, min(i + 6, options.choices)) for i in range(0, options.choices, 6)]
    ]
    import torch  # noqa: F401 (once, before the workers fork)

    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        results = pool.imap_unordered(measure_or_leave, jobs)
        for _ in jobs:
            rows = results.next(timeout=QUIET_SECONDS)
            sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
