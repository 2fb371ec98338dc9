"""`tilewright fuzz`: random calls by random schedules, checked against float64."""

import contextlib
import shlex
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.bench.devices import device_for
from tilewright.bench.journal import Journal
from tilewright.bench.outcome import Outcome
from tilewright.bench.workers import run_in_workers
from tilewright.cli import options, output
from tilewright.fuzz.graphs.trial import WORD, GraphTrial
from tilewright.fuzz.trial import Trial

_SHRUNK_FAULTS = 3
_TIMEOUT_SECONDS = 600

_Case = Trial | GraphTrial


@dataclass(frozen=True)
class _Entry:
    """A trial as the journal names it."""

    case: str


def fuzz(
    target: options.Target = "cpu",
    cases: Annotated[int, typer.Option(metavar="N", min=1, max=10**6, help="How many.")] = 200,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="The first case's seed.")] = 0,
    schedule: Annotated[
        str,
        typer.Option(
            metavar="WORD",
            help="Prefer schedules with this word, such as winograd. With attention or graph, "
            "draw only those.",
        ),
    ] = "",
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Worker processes; by default one a core."),
    ] = None,
    resume: options.Resume = None,
    replay: Annotated[
        str | None, typer.Option(metavar="CASE", help="Run only this case, as a fault prints it.")
    ] = None,
    shrink: Annotated[bool, typer.Option(help="Shrink the first faults.")] = True,
) -> int:
    """Check random operations, shapes, strides, types, epilogues and schedules against float64."""
    from tilewright.fuzz.drawing import draw_trial
    from tilewright.fuzz.running import Finding

    jobs = jobs or tw.get_num_threads()
    if replay is None:
        print(f"{target} on {device_for(target).name}")
        trials: list[_Case] = [
            GraphTrial.drawn(target, n) if schedule == WORD else draw_trial(target, n, schedule)
            for n in range(seed, seed + cases)
        ]
    else:
        trials = [GraphTrial.from_json(replay) or Trial.from_json(replay)]
    journal = Journal(resume, target, Finding) if resume else None
    outcomes: dict[_Case, Outcome] = {}
    if journal:
        passed = ((x, journal.passed(_Entry(x.to_json()), timed=False)) for x in trials)
        outcomes = {trial: outcome for trial, outcome in passed if outcome}
    resumed, remaining = len(outcomes), [trial for trial in trials if trial not in outcomes]

    with output.progress_bar("Fuzzing", len(remaining)) as advance:
        for trial, outcome in _run(remaining, jobs):
            outcomes[trial] = outcome
            if journal:
                journal.record(_Entry(trial.to_json()), outcome)
            if outcome.status != "ok":
                _report(trial, outcome)
            advance()

    faults = [trial for trial in trials if outcomes[trial].status != "ok"]
    for trial in faults[: _SHRUNK_FAULTS * shrink]:
        print("shrinking...", flush=True)
        _report(*_shrunk(trial, outcomes[trial], jobs))
    findings = [outcome for outcome in outcomes.values() if isinstance(outcome, Finding)]
    reached = Counter(kind for finding in findings for kind in finding.reached)
    missed = {kind for finding in findings for kind in finding.available} - set(reached)
    print("reached:", ", ".join(f"{kind} {reached[kind]}" for kind in sorted(reached)) or "nothing")
    print("not reached:", ", ".join(sorted(missed)) or "nothing that was available")
    from_journal = f" ({resumed} from the journal)" if resumed else ""
    print(f"{len(trials) - len(faults)} ok{from_journal}, {len(faults)} faults")
    return output.WRONG_RESULT if faults else 0


def _outcome(trial: _Case) -> Outcome:
    from tilewright.fuzz.graphs import running as graphs
    from tilewright.fuzz.running import run_trial

    return graphs.run_trial(trial) if isinstance(trial, GraphTrial) else run_trial(trial)


def _run(trials: Sequence[_Case], jobs: int) -> Generator[tuple[_Case, Outcome], None, None]:
    return run_in_workers(_outcome, trials, jobs=jobs, threads=1, timeout_seconds=_TIMEOUT_SECONDS)


def _report(trial: _Case, outcome: Outcome) -> None:
    print(output.one_line(output.remark(outcome)))
    print(f"  tilewright fuzz --replay {shlex.quote(trial.to_json())}", flush=True)


def _shrunk(trial: _Case, outcome: Outcome, jobs: int) -> tuple[_Case, Outcome]:
    from tilewright.fuzz.shrinking import shrink

    def kind(each: Outcome) -> tuple[str, str]:
        return each.status, "" if each.status == "wrong" else str(each.message).partition(":")[0]

    def first_failing(trials: Sequence[_Case]) -> Any:
        with contextlib.closing(_run(trials, jobs)) as results:
            for simpler, result in results:
                if kind(result) == kind(outcome):
                    latest[:] = [result]
                    return simpler
        return None

    latest = [outcome]
    if isinstance(trial, GraphTrial):
        return trial.shrunk(first_failing), latest[0]
    return shrink(trial, first_failing), latest[0]
