"""Times whole networks through each of tilewright's routes into PyTorch, beside PyTorch's own.

    python scripts/time_models.py --device cuda --jobs 16 --results results.jsonl

Trials compile side by side, each with empty caches. While one is timed the others are stopped.
Given the same results again, it runs only the trials that are missing there, or that failed.
It needs timm, transformers and diffusers, and on a CPU onnx, onnxruntime and openvino.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np
from model_trials import MODES, RUNTIMES, Trial, serve
from networks import NETWORKS, USUAL

from tilewright.report.roofline import Row, draw_speeds

CPU_MODES = {
    "inference": ("eager", *RUNTIMES, "frozen", "compile"),
    "training": ("eager", "compile"),
}
GPU_MODES = {
    "inference": ("peer", "compile", "frozen", "eager"),
    "training": ("peer", "compile", "optimize", "eager"),
}
COMPARISONS = [
    (ours, peer)
    for ours in ("compile", "frozen", "optimize", "int8", "int4")
    for peer in ("peer", "autotuned", "runtimes", "eager")
]

Record = dict[str, Any]


def trials_of(options: argparse.Namespace) -> list[Trial]:
    if options.device == "cpu":  # in one process, so that the modes can take turns
        return [
            Trial(name, task, tuple(options.modes or CPU_MODES[task]), "cpu", options.bfloat16)
            for task in options.tasks or ["inference"]
            for name in options.networks
            if NETWORKS[name].cpu and (task == "inference" or NETWORKS[name].trains)
        ]
    trials = [
        Trial(name, task, (mode,), "cuda", True)
        for task in options.tasks or GPU_MODES
        for mode in options.modes or GPU_MODES[task]
        for name in options.networks
        if task == "inference" or (NETWORKS[name].trains and mode != "frozen")
    ]
    # Inductor's compiles are the slow ones, so they start first.
    return sorted(trials, key=lambda trial: trial.modes[0] not in ("autotuned", "peer", "compile"))


def is_done(trial: Trial, records: list[Record]) -> bool:
    done = {r["mode"] for r in records if (r["network"], r["task"]) == (trial.network, trial.task)}
    return done.issuperset(trial.modes)


def send_signal(process: Any, number: signal.Signals) -> None:
    """To the process, and to its compilers once it has a group of its own."""
    for send in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            send(process.pid, number)


def run(trials: list[Trial], jobs: int, deadline: float, caches: Path) -> Iterator[Record]:
    # After a fork our CPU kernels keep off OpenMP, and would share the cores with its idle threads.
    on_cpu = any(trial.device == "cpu" for trial in trials)
    context = multiprocessing.get_context("spawn" if on_cpu else "forkserver")
    context.set_forkserver_preload(["torch"])  # importing Inductor starts CUDA, which no fork keeps
    cores = len(os.sched_getaffinity(0))
    threads = min(cores, max(1, (1 if on_cpu else 3) * cores // jobs))
    running: dict[Connection, tuple[Any, Trial]] = {}
    pauses: list[tuple[float, float]] = []
    try:
        while (trials or running) and time.monotonic() < deadline:
            while trials and len(running) < jobs:
                ours, theirs = context.Pipe()
                arguments = trials[0], threads, caches / str(len(trials)), theirs
                (process := context.Process(target=serve, args=arguments)).start()
                running[ours] = process, trials.pop(0)
                theirs.close()
            for connection in wait(list(running), 1):
                (process, trial), started = running.pop(connection), time.monotonic()
                try:
                    machine, found = time_alone(connection, [p for p, _ in running.values()])
                except EOFError:
                    machine, found = "", {mode: {"failed": True} for mode in trial.modes}
                finally:
                    pauses.append((started, time.monotonic()))
                    send_signal(process, signal.SIGKILL)
                    process.join()  # freeing its memory would slow the next trial's launches
                for mode, record in found.items():
                    if not record.get("failed"):
                        start, end = record.pop("started"), record.pop("finished")
                        stopped = sum(b - a for a, b in pauses if start < a < end)
                        record["first_call_seconds"] = end - start - stopped
                    place = {"network": trial.network, "task": trial.task}
                    yield {**place, "mode": mode, "machine": machine, **record}
    finally:
        for process, _ in running.values():
            send_signal(process, signal.SIGKILL)


def time_alone(connection: Connection, others: list[Any]) -> tuple[str, dict[str, Record]]:
    machine = connection.recv()
    try:
        for process in others:
            send_signal(process, signal.SIGSTOP)
        connection.send("go")
        return machine, connection.recv()
    finally:
        for process in others:
            send_signal(process, signal.SIGCONT)


def error_of(record: Record, truth: list[float]) -> float:
    return float(np.linalg.norm(np.subtract(record["sample"], truth)) / np.linalg.norm(truth))


def summarise(records: list[Record]) -> bool:
    """Prints tables, and returns whether every mode ran and agreed with eager float32."""
    rows: dict[tuple[str, str], dict[str, Record]] = {}
    for record in records:
        row = rows.setdefault((record["task"], record["network"]), {})
        if not record.get("failed"):
            row[record["mode"]] = record
    faults = [f"{r['network']} {r['task']} {r['mode']} failed" for r in records if r.get("failed")]
    for (task, name), row in rows.items():
        if truth := row.get("eager", {}).get("truth"):
            limit = max(3 * error_of(row["eager"], truth), 1e-4)
            errors = {mode: error_of(record, truth) for mode, record in row.items()}
            faults += (
                f"{name} {task} {m} is off by {e:.2g}" for m, e in errors.items() if not e <= limit
            )
    fields = {"graph_seconds": 1e3, "seconds": 1e3, "first_call_seconds": 1, "peak_bytes": 1e-6}
    for task in sorted({task for task, _ in rows}):
        own = {name: row for (its_task, name), row in sorted(rows.items()) if its_task == task}
        for field, scale in fields.items():
            table = {
                name: {
                    mode: record[field] * scale for mode, record in row.items() if field in record
                }
                for name, row in own.items()
            }
            if any(table.values()):
                unit = {1e3: "ms", 1: "s", 1e-6: "MB"}[scale]
                print(f"\n{task}, {re.sub('seconds|bytes', unit, field)}\n")
                print_table(table, COMPARISONS if scale > 1 else [])
    print(*faults, sep="\n", file=sys.stderr)
    return not faults


def print_table(table: dict[str, dict[str, float]], comparisons: list[tuple[str, str]]) -> None:
    modes = [mode for mode in (*MODES, *RUNTIMES) if any(mode in row for row in table.values())]
    print("| Model |", " | ".join(modes), "|\n| --- |" + " ---: |" * len(modes))
    for name, row in table.items():
        print(f"| {name} |", " | ".join(f"{row[m]:.2f}" if m in row else "" for m in modes), "|")
    for row in table.values():
        if times := [row[mode] for mode in RUNTIMES if mode in row]:
            row["runtimes"] = min(times)
    for ours, peer in comparisons:
        if gains := [row[peer] / row[ours] for row in table.values() if {ours, peer} <= set(row)]:
            mean = statistics.geometric_mean(gains)
            print(f"{ours} over {peer}: {mean:.2f}, at least {min(gains):.2f}, of {len(gains)}")


def plot(records: list[Record]) -> str:
    """The GPU's times from CUDA graphs, as speeds over the peer's."""
    times = {(r["network"], r["task"], r["mode"]): r.get("graph_seconds") for r in records}
    rows = []
    for task, ours in (("inference", "frozen"), ("training", "compile")):
        modes = {"tilewright": ours, "torch.compile": "peer", "eager": "eager"}
        for name in NETWORKS:
            own = {key: x for key, mode in modes.items() if (x := times.get((name, task, mode)))}
            if len(own) == len(modes):
                rows.append(Row(f"{name}, {task}", own["torch.compile"], own))
    return draw_speeds(records[0]["machine"], "Speed in bfloat16. Further right is faster.", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=USUAL)
    parser.add_argument("--modes", nargs="+", choices=[*MODES, *RUNTIMES])
    parser.add_argument("--bfloat16", action="store_true", help="on a CPU, in place of float32")
    parser.add_argument("--tasks", nargs="+", choices=GPU_MODES, help="a CPU's is inference")
    parser.add_argument("--jobs", type=int, default=1, help="trials that compile at once")
    parser.add_argument("--limit", type=float, default=float("inf"), help="seconds in all")
    parser.add_argument("--results", type=Path, help="a file that gets each record as it comes")
    parser.add_argument("--plot", type=Path, help="an SVG file, for a GPU")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    path, deadline = options.results or Path(os.devnull), time.monotonic() + options.limit
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    records = [record for record in map(json.loads, lines) if not record.get("failed")]
    trials = [trial for trial in trials_of(options) if not is_done(trial, records)]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches,
        path.open("a", encoding="utf-8") as results,
    ):
        for record in run(list(trials), options.jobs, deadline, Path(caches)):
            records.append(record)
            print(json.dumps(record), file=results, flush=True)
            print(record["network"], record["task"], record["mode"], file=sys.stderr, flush=True)
    is_right = summarise(records)
    if options.plot and records:
        options.plot.write_text(plot(records), "utf-8")
    if left := sum(not is_done(trial, records) for trial in trials):
        sys.exit(f"{left} trials did not fit in --limit")
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
