"""Runs `tilewright bench cpu` in each way that docs/speed-cpu.md reports, and prints its tables.

    python scripts/time_cpu.py --results results f32 bf16 int8

All cores compile first, so that a large machine spends its time on timing. A run whose file is
among the results already is not made again.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.bench.calls import call_for
from tilewright.bench.devices import Host
from tilewright.bench.peers import QUANTISED
from tilewright.bench.runner import has_layer, layer_for
from tilewright.bench.suite import load_suite
from tilewright.problems.tasks import Task
from tilewright.runtime.worker_pool import WorkerPool

Document = dict[str, Any]

ONLY_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


class Run(NamedTuple):
    options: tuple[str, ...] = ()
    types: str = "f32"
    direction: str = "fwd"
    target: str = "cpu"


RUNS = {
    "f32": Run(),
    "onnxruntime": Run(("--also", "onnxruntime")),
    "avx2": Run(target="cpu-avx2"),
    "unpacked": Run(("--unpacked",)),
    "bwd_d": Run(direction="bwd_d"),
    "bwd_w": Run(direction="bwd_w"),
    "bf16": Run(types="bf16"),
    "int8": Run(types=QUANTISED),
    "tuned": Run(("--tuned",)),
}


def compile_call(job: tuple[Run, Task]) -> None:
    """Into the disk cache. Whatever fails here fails again in the run, which reports it."""
    run, task = job
    call, device = call_for(task), Host()
    arrays = [device.empty(operand) for operand in call.inputs]
    for array in arrays:
        array[...] = 0
    keywords = call.keywords(run.target, device.dtype_named)
    out = {"out": device.empty(call.result)} if call.needs_out else {}
    if task.direction == "fwd" and has_layer(call) and "--unpacked" not in run.options:
        layer_for(call, arrays, **keywords)(arrays[0], **out)
    else:
        call.operation(*call.arguments(arrays), **keywords, **out)


def compile_runs(runs: list[Run], suite: str) -> None:
    jobs = [
        (run, Task(entry.case, run.direction, run.types, layout))
        for run in runs
        for entry in load_suite(suite)
        for layout in ("last", "first")
        if run.direction == "fwd" or entry.case.op != "matmul"
    ]
    with WorkerPool(compile_call, jobs, tw.get_num_threads(), is_quiet=True) as pool:
        list(pool.results())


def measure(run: Run, suite: str, path: Path) -> None:
    command = [sys.executable, "-m", "tilewright", "bench", suite, "--json", *run.options]
    command += ["--dt", run.types, "--dir", run.direction, "--target", run.target]
    environment = os.environ | (ONLY_AVX2 if run.target == "cpu-avx2" else {})
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    if not done.stdout:
        sys.exit(done.returncode)
    path.write_bytes(done.stdout)


def best_speedups(document: Document) -> dict[str, float]:
    """The peer's better time over ours."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for result in document["results"]:
        if result["speedup"]:
            pairs.setdefault(result["name"], []).append((result["peer_seconds"], result["seconds"]))
    return {name: min(p for p, _ in own) / min(t for _, t in own) for name, own in pairs.items()}


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    print()
    for row in (heading, ["---", *["---:"] * (len(heading) - 1)], *rows):
        print("|", " | ".join(row), "|")


def print_tables(documents: dict[str, Document]) -> None:
    speedups = {name: best_speedups(document) for name, document in documents.items()}
    rows = []
    for name, document in documents.items():
        last = document["means"][-1]["family"]
        means = {mean["layout"]: mean for mean in document["means"] if mean["family"] == last}
        figures = [means[layout]["speedup"] for layout in ("best", "last", "first")]
        figures += [min(speedups[name].values(), default=None)]
        figures += [means["best"][key] for key in ("second_speedup", "gain_from_tuning")]
        rows.append([name, *(f"{x:.2f}" if x else "" for x in figures)])
    print_table(["Run", "Best", "Last", "First", "Worst", "Over second", "Tuning's gain"], rows)
    problems = dict.fromkeys(problem for each in speedups.values() for problem in each)
    rows = [[p, *(f"{s[p]:.2f}" if p in s else "" for s in speedups.values())] for p in problems]
    print_table(["Problem", *speedups], rows)
    if document := documents.get("onnxruntime") or documents.get("f32"):
        print_times(document)


def print_times(document: Document) -> None:
    results = {(r["name"], r["layout"]): r for r in document["results"] if r["seconds"]}
    rows = []
    for name in dict.fromkeys(name for name, _ in results):
        last, first = (results.get((name, layout), {}) for layout in ("last", "first"))
        ours, either = [last.get("seconds"), first.get("seconds")], last or first
        times = [*ours, either["peer_seconds"], either["second_peer_seconds"]]
        rows.append([name, *(f"{t * 1e6:.0f}" if t else "" for t in times)])
    print_table(["Problem", "Last", "First", "oneDNN", "ONNX Runtime"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--results", type=Path, required=True, help="a folder for each run's JSON")
    parser.add_argument("--suite", default="cpu", help="or a file of problems")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    paths = {name: options.results / f"{name}.json" for name in options.runs}
    missing = [name for name, path in paths.items() if not path.exists()]
    compile_runs([RUNS[name] for name in missing], options.suite)
    for name in missing:
        measure(RUNS[name], options.suite, paths[name])
    documents = {name: json.loads(path.read_bytes()) for name, path in paths.items()}
    faults = []
    for name, document in documents.items():
        print(
            name, *(document[key] for key in ("device", "threads", "peers", "roofline")), sep="; "
        )
        faults += [f"{name}: {r['name']}" for r in document["results"] if r["status"] != "ok"]
    print_tables(documents)
    sys.exit(f"not right: {', '.join(faults)}" if faults else 0)


if __name__ == "__main__":
    main()
