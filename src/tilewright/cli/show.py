"""`tilewright explain` and `tilewright emit`: a kernel's plan and source, with no device."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.bench.calls import call_for
from tilewright.cli import options
from tilewright.errors import ArgumentError
from tilewright.problems.tasks import Task


def explain(
    context: typer.Context,
    problem: options.Problem,
    deconv: options.Deconv = False,
    direction: options.Direction = "fwd",
    types: options.Types = "f32",
    layout: options.Layout = None,
    batch_size: options.BatchSize = "0",
    target: options.Target = "cpu",
    passes: Annotated[bool, typer.Option("--passes", help="Add the IR after each pass.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write one page with pictures, passes and source."),
    ] = None,
    shapes: options.Shapes = None,
    arrays: options.Arrays = None,
    weights: options.Weights = None,
) -> None:
    """Show a problem's schedule, access plans and requirements, or a model's kernels."""
    if file := options.model_among(context, problem):
        from tilewright.cli import models

        request = models.Request(file, shapes, arrays, types, weights)
        if not target.startswith(("cpu", "cuda")):
            raise ArgumentError("a model's kernels are timed, so it needs a cpu or cuda target")
        models.explain(request, target, html)
        return
    defaults = options.options_from(deconv, direction, types, layout, batch_size)
    tasks = options.read_problems(problem, None, defaults).tasks
    if html is not None and len(tasks) > 1:
        raise ArgumentError("--html shows one plan: give one direction, type, layout and batch")
    for task in tasks:
        explanation = _explanation(task, target)
        if html is not None:
            from tilewright.export.files import write_all

            write_all({html: explanation.html(" ".join(problem)).encode(errors="replace")})
        if len(tasks) > 1:
            print(f"== {task.direction}, {task.types}, {task.layout}, x {task.case.x_shape}")
        print(explanation)
        if passes:
            print(explanation.passes)


def emit(
    context: typer.Context,
    problem: options.Problem,
    target: options.Target,
    deconv: options.Deconv = False,
    direction: options.Direction = "fwd",
    types: options.Types = "f32",
    layout: options.Layout = None,
    batch_size: options.BatchSize = "0",
    path: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="PATH", help="Write PATH.h and PATH.o, .cu or .cl."),
    ] = None,
    shapes: options.Shapes = None,
    arrays: options.Arrays = None,
    weights: options.Weights = None,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Keep a model's dynamic axes as C parameters.")
    ] = False,
) -> None:
    """Print a kernel's source, or export it or a model for C. Needs no such device."""
    if file := options.model_among(context, problem):
        from tilewright.cli import models

        request = models.Request(file, shapes, arrays, types, weights)
        models.emit(request, target, path, dynamic)
        return
    defaults = options.options_from(deconv, direction, types, layout, batch_size)
    tasks = options.read_problems(problem, None, defaults).tasks
    if len(tasks) > 1:
        raise ArgumentError("emit writes one kernel: give one direction, type, layout and batch")
    explanation = _explanation(tasks[0], target)
    if path is None:
        print(explanation.source.rstrip("\n"))
    else:
        print(*explanation.export(path, " ".join(problem)), sep="\n")


def _explanation(task: Task, target: str) -> Any:
    call = call_for(task)
    arguments, keywords = call.on_placeholders(target)
    return tw.explain(call.operation, *arguments, **keywords)
