"""`tilewright explain` and `tilewright emit`: a kernel's plan and source, with no device."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.bench.arrays import numpy_dtype
from tilewright.bench.calls import call_for
from tilewright.cli import options
from tilewright.errors import ArgumentError
from tilewright.problems.batch import Task
from tilewright.runtime.arrays import Placeholder


def explain(
    problem: options.Problem,
    deconv: options.Deconv = False,
    direction: options.Direction = "fwd",
    types: options.Types = "f32",
    layout: options.Layout = None,
    batch_size: options.BatchSize = "0",
    target: options.Target = "cpu",
    passes: Annotated[bool, typer.Option("--passes", help="Add the IR after each pass.")] = False,
) -> None:
    """Show a problem's schedule, access plans and requirements."""
    tasks = options.options_from(deconv, direction, types, layout, batch_size).tasks(problem)
    for task in tasks:
        explanation = _explanation(task, target)
        if len(tasks) > 1:
            print(f"== {task.direction}, {task.types}, {task.layout}, x {task.case.x_shape}")
        print(explanation)
        if passes:
            print(explanation.passes)


def emit(
    problem: options.Problem,
    target: options.Target,
    deconv: options.Deconv = False,
    direction: options.Direction = "fwd",
    types: options.Types = "f32",
    layout: options.Layout = None,
    batch_size: options.BatchSize = "0",
    path: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="PATH", help="Write here, not to standard output."),
    ] = None,
) -> None:
    """Print a problem's kernel source. Needs no such device."""
    tasks = options.options_from(deconv, direction, types, layout, batch_size).tasks(problem)
    if len(tasks) > 1:
        raise ArgumentError("emit writes one kernel: give one direction, type, layout and batch")
    source = _explanation(tasks[0], target).source.rstrip("\n")
    if path is None:
        print(source)
        return
    try:
        path.write_text(source + "\n", encoding="utf-8")
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


def _explanation(task: Task, target: str) -> Any:
    call = call_for(task)
    arrays = [Placeholder(array.shape, array.dtype, array.strides) for array in call.inputs]
    keywords = call.keywords(target, numpy_dtype)
    if call.needs_out:
        keywords["out"] = Placeholder(call.result.shape, call.result.dtype, call.result.strides)
    return tw.explain(call.operation, *call.arguments(arrays), **keywords)
