"""Compiling many recipes at once, in worker processes that share the disk cache.

Whatever a worker fails to compile is left for `build`, which then raises its error.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import TilewrightError
from tilewright.runtime.arrays import HOST, Device
from tilewright.runtime.compiling import build, is_built
from tilewright.runtime.machines import Machine, machine_for
from tilewright.runtime.recipes import Recipe
from tilewright.runtime.tuning_file import labels_for
from tilewright.runtime.worker_pool import WorkerPool

MAX_PROCESSES = 16
_RECIPES_FOR_A_PROCESS = 3  # fewer do not repay its start
_QUIET_SECONDS = 2


def compile_side_by_side(recipes: Iterable[Recipe], device: Device, processes: int) -> None:
    """Returns when they are compiled. This process is one of the `processes`."""
    machine = machine_for(None, device, to_run=True)
    missing = [
        x for x in dict.fromkeys(recipes) if not is_built(x, machine, labels_for(x, machine))
    ]
    # Without what they have cached, which does not pickle.
    jobs = [(replace(recipe), processor_of(device)) for recipe in missing]
    count = min(processes, MAX_PROCESSES, len(jobs) // _RECIPES_FOR_A_PROCESS)
    with WorkerPool(_compile_in_worker, jobs, count - 1, is_quiet=True) as pool:
        own = (_compile(recipe, machine) for recipe, _ in pool.take())  # type: ignore[func-returns-value]
        _await(itertools.chain(own, pool.results()), lambda: len(jobs) - pool.waiting, len(jobs))


def _await(steps: Iterator[object], begun: Callable[[], int], total: int) -> None:
    """On a terminal, a bar shows a wait that is getting long."""
    start = time.monotonic()
    for _ in steps:
        if time.monotonic() - start > _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            with Progress(console=Console(stderr=True), transient=True) as progress:
                bar = progress.add_task("tilewright is compiling", total=total, completed=begun())
                for _ in steps:
                    progress.update(bar, completed=begun())


def _compile(recipe: Recipe, machine: Machine) -> None:
    with BUILD_LOCK, contextlib.suppress(TilewrightError):
        build(recipe, machine, labels_for(recipe, machine))


def processor_of(device: Device) -> Any:
    """A CPU's number of threads, or a GPU without its context, which a worker has no use for."""
    from tilewright.targets.cpu.threads import get_num_threads
    from tilewright.targets.cuda.driver import open_device

    if device == HOST:
        return get_num_threads()
    return replace(open_device(device.number), context=None)


def workers_machine(processor: Any) -> Machine:
    from tilewright.targets.cpu.threads import set_num_threads
    from tilewright.targets.cuda.target import CudaTarget

    if isinstance(processor, int):
        set_num_threads(processor)
        return machine_for(None, HOST, to_run=True)
    target = CudaTarget(device=processor)
    return Machine(target, processor, target, follows_tuning=True)


def _compile_in_worker(job: tuple[Recipe, Any]) -> None:
    recipe, processor = job
    _compile(recipe, workers_machine(processor))
