"""`tilewright run`: compile, check and time problems."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

import tilewright as tw
from tilewright.bench.devices import device_for, is_simulated
from tilewright.bench.journal import Journal
from tilewright.bench.outcome import Outcome
from tilewright.bench.runner import run_task
from tilewright.bench.workers import run_in_workers
from tilewright.cli import options, output
from tilewright.errors import ArgumentError
from tilewright.problems.tasks import Task


def run(
    context: typer.Context,
    problems: options.Problems = None,
    batch: options.Batches = None,
    deconv: options.Deconv = False,
    direction: options.Direction = "fwd",
    types: options.Types = "f32",
    layout: options.Layout = None,
    batch_size: options.BatchSize = "0",
    target: options.Target = "cpu",
    check_only: Annotated[bool, typer.Option("--check-only", help="Do not time.")] = False,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Worker processes. By default one, or one a core for a batch that is not timed.",
        ),
    ] = None,
    timeout: Annotated[
        int,
        typer.Option(
            metavar="SECONDS", min=1, max=10**6, help="How long a worker may take over a problem."
        ),
    ] = 600,
    resume: options.Resume = None,
    shapes: options.Shapes = None,
    arrays: options.Arrays = None,
    weights: options.Weights = None,
    as_json: options.Json = False,
) -> int:
    """Compile problems, check them against float64, and time them.

    --dir, --dt, --layout and --mb take comma-separated lists, and every combination runs. They are
    the values that a batch file starts from; options in the file replace them.

    A model is checked against ONNX Runtime, or ONNX's reference if that is not installed.
    """
    if file := options.model_among(context, problems):
        from tilewright.cli import models

        request = models.Request(file, shapes, arrays, types, weights)
        return models.measure(request, "run", target, not check_only, as_json)
    defaults = options.options_from(deconv, direction, types, layout, batch_size)
    given = options.read_problems(problems, batch, defaults)
    tasks = given.tasks
    device_name = device_for(target).name
    timed = not check_only and not is_simulated(target)
    if jobs is None and batch:  # a batch always has workers, so that it outlives a crash
        jobs = 1 if timed else tw.get_num_threads()
    journal = Journal(resume, target) if resume else None

    outcomes: dict[Task, Outcome] = {}
    if journal:
        outcomes = {t: earlier for t in tasks if (earlier := journal.passed(t, timed=timed))}
    resumed = sum(task in outcomes for task in tasks)
    remaining = [task for task in dict.fromkeys(tasks) if task not in outcomes]
    if timed and jobs and jobs > 1:
        output.complain("note: the workers share the machine, so these times are not reliable")

    table = None
    with output.progress_bar("Running", len(remaining)) as advance:
        for task, outcome in _outcomes(remaining, target, timed, jobs, timeout):
            if len(tasks) == 1 and outcome.status == "refused":
                raise ArgumentError(outcome.message)
            outcomes[task] = outcome
            if journal:
                journal.record(task, outcome)
            if not as_json:
                table = table or _start_table(remaining, f"{target} on {device_name}")
                _add_row(table, task, outcome)
            advance()

    counts = Counter(outcomes[task].status for task in tasks)
    if as_json:
        results = [_record(task, outcomes[task]) for task in tasks]
        output.print_json(
            "run",
            {
                "target": target,
                "device": device_name,
                "counts": counts,
                "skipped_lines": +given.skipped,
                "results": results,
            },
        )
    else:
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(summary + (f" ({resumed} from the journal)" if resumed else ""))
    return output.exit_status(outcomes.values(), bool(given.refusals))


def _outcomes(
    tasks: Sequence[Task], target: str, timed: bool, jobs: int | None, timeout_seconds: int
) -> Iterator[tuple[Task, Outcome]]:
    runner = partial(run_task, target=target, timed=timed)
    if jobs is None:
        return ((task, runner(task)) for task in tasks)
    return run_in_workers(
        runner, tasks, jobs=jobs, threads=tw.get_num_threads(), timeout_seconds=timeout_seconds
    )


def _start_table(tasks: Sequence[Task], heading: str) -> output.Table:
    print(heading)
    return output.Table(
        [
            output.left_aligned("problem", (task.case.name for task in tasks)),
            output.left_aligned("batch", (_batch_size(task) for task in tasks)),
            ("dir", "<5"),
            output.left_aligned("type", (task.types for task in tasks)),
            ("layout", "<6"),
            ("error", ">7"),
            ("compile s", ">9"),
            ("time us", ">10"),
            ("GFLOP/s", ">9"),
            ("schedule", ""),
        ]
    )


def _add_row(table: output.Table, task: Task, outcome: Outcome) -> None:
    table.add(
        task.case.name,
        _batch_size(task),
        "fwd_b" if task.bias else task.direction,
        task.types,
        task.layout,
        output.number(outcome.relative_error, ".1e"),
        output.number(outcome.first_call_seconds, ".2f"),
        output.number(outcome.seconds, ".1f", 1e6),
        output.number(task.flops / outcome.seconds if outcome.seconds else None, ".1f", 1e-9),
        output.remark(outcome) + _extras(task),
    )


def _extras(task: Task) -> str:
    """What the task has besides its columns."""
    words = ["transposed x"] * task.transposes_x + ["zero point"] * bool(task.zero_point)
    words += map(str, task.post_ops)
    return f" with {', '.join(words)}" if words else ""


def _batch_size(task: Task) -> str:
    return "-" if task.case.op == "matmul" else str(task.case.x_shape[0])


def _record(task: Task, outcome: Outcome) -> dict[str, object]:
    fields = asdict(task)
    fields["post_ops"] = list(map(str, task.post_ops))
    return {**fields.pop("case"), "flops": task.flops, **fields, **asdict(outcome)}
