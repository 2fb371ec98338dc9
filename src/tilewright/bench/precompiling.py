"""Compiling a suite's kernels side by side into the disk cache, before any of them is timed."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tilewright as tw
from tilewright.api.named_calls import named_call
from tilewright.bench.calls import call_for, forward_of
from tilewright.build_lock import BUILD_LOCK
from tilewright.problems.tasks import Task
from tilewright.runtime.arrays import Device
from tilewright.runtime.side_by_side import MAX_PROCESSES, processor_of, workers_machine
from tilewright.runtime.worker_pool import WorkerPool

_TIMEOUT_SECONDS = 600


def precompile(tasks: Sequence[Task], target: str, processes: int) -> dict[Task, str]:
    """The untuned schedule of each task that compiled, since finding it again would take as long.

    Whatever fails here is compiled, and reported, at its first call. The workers hold no arrays,
    so they need neither PyTorch nor a context on the GPU.
    """
    jobs = [*tasks, *(forward_of(task) for task in tasks if task.direction == "bwd")]
    count = min(processes, MAX_PROCESSES, len(jobs))
    if target not in ("cpu", "cuda") or count < 2:
        return {}
    compile_one = partial(_compiled, processor_of(Device(target)))
    with WorkerPool(
        compile_one, dict.fromkeys(jobs), count, timeout_seconds=_TIMEOUT_SECONDS, is_quiet=True
    ) as pool:
        return {task: name for task, name in pool.results() if isinstance(name, str)}


def _compiled(processor: Any, task: Task) -> str | None:
    call, machine = call_for(task), replace(workers_machine(processor), follows_tuning=False)
    with contextlib.suppress(Exception):
        arguments, keywords = call.on_placeholders(machine)
        stated = named_call(
            "bench", call.operation, arguments, keywords | {"target": machine.target}, False
        )
        with BUILD_LOCK:
            stated.dispatcher.families.serve(stated.recipe, machine)
        return tw.explain(call.operation, *arguments, **keywords).schedule
    return None
