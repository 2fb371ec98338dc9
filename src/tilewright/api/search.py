"""The search behind `tune`."""

from __future__ import annotations

import sys
import warnings

from rich.console import Console
from rich.progress import track

from tilewright.api.dispatch import forget_signatures
from tilewright.api.named_calls import NamedCall
from tilewright.api.trials import Trials
from tilewright.runtime import tuning_file
from tilewright.runtime.candidates import Labels, candidates
from tilewright.runtime.problem_names import name_of
from tilewright.runtime.stages import Build
from tilewright.runtime.tuning_file import Tuning
from tilewright.targets.compiled import NativeTarget

_FINALISTS, _FINAL_ROUNDS = 4, 3
_LEAST_GAIN = 1.02  # anything less is noise, and the cost model's choice stays


def search(call: NamedCall, target: NativeTarget, count: int) -> Tuning:
    """Stores the best so far even if it is interrupted."""
    trials, times = Trials(call), dict[Labels, float]()
    builds: dict[Labels, Build] = {}
    compiled = track(
        candidates(call.recipe, call.binding.machine, target, count),
        "Tuning",
        total=count,
        auto_refresh=False,  # a drawing thread would take time from what is being timed
        console=Console(stderr=True),
        transient=True,
        disable=not (sys.stderr and sys.stderr.isatty()),
    )
    try:
        for labels, build in compiled:
            if (seconds := trials.seconds(build)) is None:
                warnings.warn(
                    f"the schedule {' + '.join(labels)} gave another result than the untuned one "
                    f"and was left out; please report this, with: {name_of(call.recipe)}",
                    RuntimeWarning,
                    stacklevel=3,
                )
            else:
                times[labels], builds[labels] = seconds, build
        # These take turns, so that a noisy spell hits them all.
        fastest = sorted(times, key=times.__getitem__)[:_FINALISTS]
        finalists = dict.fromkeys([next(iter(times)), *fastest])
        for labels in [*finalists] * _FINAL_ROUNDS:
            times[labels] = min(times[labels], trials.seconds(builds[labels]) or times[labels])
    except KeyboardInterrupt:
        if times:
            _keep_best(call, times)
        raise
    return _keep_best(call, times)


def _keep_best(call: NamedCall, times: dict[Labels, float]) -> Tuning:
    untuned, best = next(iter(times)), min(times, key=times.__getitem__)
    if times[best] * _LEAST_GAIN > times[untuned]:
        best = untuned
    tuned_us, untuned_us = (round(times[labels] * 1e6, 2) for labels in (best, untuned))
    kind, name = call.binding.machine.kind, name_of(call.recipe)
    tuning = Tuning(kind, name, best, tuned_us, untuned_us, len(times))
    tuning_file.store(tuning)
    forget_signatures()
    return tuning
