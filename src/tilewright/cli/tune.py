"""`tilewright tune`: search schedules, and keep the best in the tuning file."""

from typing import Annotated

import typer

from tilewright.api.tune import CANDIDATES
from tilewright.bench.calls import call_for
from tilewright.bench.devices import device_for
from tilewright.bench.runner import attempt, expectation_for, has_layer, inputs_for, tune_call
from tilewright.cli import options, output
from tilewright.errors import ArgumentError
from tilewright.runtime import tuning_file


def tune(
    problems: options.Problems = None,
    batch: options.Batches = None,
    deconv: options.Deconv = False,
    direction: options.Direction = "fwd",
    types: options.Types = "f32",
    layout: options.Layout = None,
    batch_size: options.BatchSize = "0",
    target: options.Target = "cpu",
    layer: Annotated[
        bool,
        typer.Option("--layer", help="Tune tw.Conv and the like, whose weights are packed once."),
    ] = False,
    candidates: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many schedules to try for each problem.")
    ] = CANDIDATES,
    again: Annotated[
        bool, typer.Option("--again", help="Also search what the tuning file has already.")
    ] = False,
) -> int:
    """Time schedules for each problem, and keep the fastest for later calls.

    Each winner is checked against float64. An interrupted run keeps what it has found.
    """
    defaults = options.options_from(deconv, direction, types, layout, batch_size)
    given = options.read_problems(problems, batch, defaults)
    tasks = list(dict.fromkeys(given.tasks))
    if not target.startswith(("cpu", "cuda")):
        raise ArgumentError(f"target {target} cannot be tuned: only the cpu and cuda targets can")
    if layer and (odd := next((t for t in tasks if not has_layer(call_for(t))), None)):
        raise ArgumentError(f"--layer: {odd.case.name} ({odd.direction}) has no fixed weights")
    tuning_file.store()
    device = device_for(target)
    print(f"{target} on {device.name}, into {tuning_file.path()}")
    names = output.left_aligned("problem", (task.case.name for task in tasks))
    times = ("untuned us", ">10"), ("tuned us", ">10")
    table = output.Table(
        [names, ("dir", "<5"), ("layout", "<6"), ("tried", ">5"), *times, ("", "")]
    )
    outcomes = []
    for task in tasks:
        call = call_for(task)
        arrays = inputs_for(task, target, device)
        found = tune_call(
            call, arrays, target, device, prepacked=layer, again=again, candidates=candidates
        )
        cells = ["-", "-", "-", "tuned already"]
        if found:
            first = attempt(
                call, arrays, expectation_for(call, arrays), target, device, prepacked=layer
            )
            outcomes.append(first.outcome)
            is_right = first.outcome.status == "ok"
            cells = [
                str(found.candidates),
                f"{found.untuned_microseconds:.1f}",
                f"{found.microseconds:.1f}",
                " + ".join(found.schedules) if is_right else output.remark(first.outcome),
            ]
        table.add(task.case.name, task.direction, task.layout, *cells)
    return output.exit_status(outcomes, bool(given.refusals))
