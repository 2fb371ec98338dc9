"""Compiles layers side by side, and times them in one process, which a fault may cost its life."""

import argparse
import hashlib
import itertools
import multiprocessing
import pickle
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import drawing
import records
from compiling import Compiled, compiled
from records import Host, Layer
from timing import microseconds

from tilewright.errors import ArgumentError
from tilewright.plan.costs import Costs

_PROCESSES = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
_PATIENCE_SECONDS = 20
_HOST_BATCH = 4  # problems for each process, between two spells of timing on a CPU


def _built(
    host: Host, constants: dict[str, Costs], count: int, folder: Path | None, layer: Layer
) -> tuple[Layer, list[Compiled]]:
    key = repr((host, [each.document for each in constants.values()], count, layer))
    file = folder and folder / hashlib.sha256(key.encode()).hexdigest()
    if file and file.exists():
        return pickle.loads(file.read_bytes())
    try:
        built = compiled(host, constants, count, layer)
    except Exception as error:
        print(f"{layer} did not compile: {error!r}", file=sys.stderr)
        return layer, []
    if file:
        file.write_bytes(pickle.dumps(built))
    return built


def _all_built(
    host: Host, layers: list[Layer], options: argparse.Namespace, deadline: float
) -> Iterator[tuple[Layer, list[Compiled]]]:
    """A GPU is timed while the rest compiles. On a CPU, nothing compiles while a result is out."""
    constants = {records.OWN: host.capabilities().costs} | {x.stem: Costs(x) for x in options.also}
    build = partial(_built, host, constants, options.candidates, options.builds)
    size = _HOST_BATCH * options.jobs if host.is_cpu else max(1, len(layers))
    with _PROCESSES.Pool(options.jobs) as pool:
        for start in range(0, len(layers), size):
            results = pool.imap_unordered(build, layers[start : start + size])
            for result in list(results) if host.is_cpu else results:
                yield result
                if time.monotonic() > deadline:
                    return


def measure(options: argparse.Namespace) -> None:
    deadline = time.monotonic() + options.seconds
    host = Host.here(options.target, options.suite)
    if not options.file.exists():
        records.start(options.file, host)
    earlier, done = records.read(options.file)
    if earlier != host:
        raise ArgumentError(f"{options.file} has the times of another machine, target or suite")
    if options.builds:
        options.builds.mkdir(parents=True, exist_ok=True)
    draw = drawing.drawn_attention if options.attention else drawing.drawn
    layers = itertools.islice(draw(host, options.seed), options.problems)
    if options.suite:
        layers = drawing.of_suite(host, options.suite, options.types, options.dir.split(","))
    timer = _PROCESSES.Pool(1)
    try:
        wanted = [layer for layer in layers if layer not in done]
        for layer, candidates in _all_built(host, wanted, options, deadline):
            if options.compile_only or not candidates:
                continue
            try:
                job = timer.apply_async(microseconds, (host, layer, candidates))
                times = job.get(_PATIENCE_SECONDS)
            except Exception as error:
                print(f"{layer} did not run: {error!r}", file=sys.stderr)
                timer.terminate()
                timer = _PROCESSES.Pool(1)
                continue
            entries = [
                {"labels": each.labels, "us": round(us, 3), "chosen_by": each.chosen_by}
                for each, us in zip(candidates, times, strict=True)
            ]
            records.append(options.file, layer, entries)
    finally:
        timer.terminate()
