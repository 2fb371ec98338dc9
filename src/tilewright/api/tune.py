"""Choosing a call's schedule by timing, in place of the cost model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.api import options
from tilewright.api.named_calls import named_call
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError
from tilewright.problems.operations import Searched
from tilewright.runtime import tuning_file
from tilewright.runtime.tuning_file import Tuning

CANDIDATES = 32


def tune(
    operation: Callable[..., Any], /, *args: Any, candidates: int = CANDIDATES, **kwargs: Any
) -> Tuning:
    """Times schedules for `operation(*args, **kwargs)`, and keeps the best in the tuning file.

    From then on that call uses it, in any process. `operation` is a function that multiplies, a
    layer, or a kernel of `tilewright.lang`. No argument is written to. Each result is checked
    against the untuned one on these arguments, so they should hold real or random values. An
    interrupted search keeps its best.

    Args:
        candidates: How many schedules to try, where there are that many.

    Returns:
        What was found: `.schedules`, `.microseconds`, `.untuned_microseconds` and `.candidates`.
    """
    count = options.integer("candidates", candidates, 1)
    with BUILD_LOCK:
        from tilewright.api.search import search  # with all of the compiler

        own = getattr(operation, "_trial_call", None)  # a kernel of `tilewright.lang` has one
        call = own(args, kwargs) if own else named_call("tune", operation, args, kwargs, True)
        steps = call.recipe.problem.steps
    machine = call.binding.machine
    if machine.native is None:
        name = call.binding.common.target or call.binding.device
        raise ArgumentError(f"target {name} cannot be tuned: only the cpu and cuda targets can")
    if not any(isinstance(step, Searched) for step in steps):
        raise ArgumentError("this call multiplies nothing, so it has no schedules to choose among")
    tuning_file.store()  # a file that cannot take the result is better found now
    return search(call, machine.native, count)


def is_tuned(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Whether the tuning file has an entry for the call."""
    with BUILD_LOCK:
        call = named_call("is_tuned", operation, args, kwargs, to_run=False)
        return bool(tuning_file.labels_for(call.recipe, call.binding.machine))
