"""Compile, check and time one task."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tilewright as tw
from tilewright.bench.arrays import Array, to_float64
from tilewright.bench.calls import Call, Expectation, call_for
from tilewright.bench.devices import Device, device_for
from tilewright.bench.outcome import Outcome
from tilewright.bench.timing import Contender, Timing, time_side_by_side
from tilewright.problems.batch import Task

_LAYERS = {"conv": "Conv", "conv_transpose": "ConvTranspose", "matmul": "Matmul"}


@dataclass(frozen=True)
class Attempt:
    """Our first call on a problem: how it went, and how to make it again."""

    outcome: Outcome
    contender: Contender
    result: Array

    def timed(self, timing: Timing) -> Outcome:
        """The outcome with its time, provided that the timed calls gave the checked result."""
        if (to_float64(timing.result) != to_float64(self.result)).any():
            return replace(self.outcome, status="wrong", message="a later call gave other bits")
        return replace(self.outcome, seconds=timing.seconds)


def attempt(
    call: Call,
    arrays: Sequence[Array],
    expectation: Expectation,
    target: str,
    device: Device,
    *,
    prepacked: bool = False,
) -> Attempt:
    """Make the call once, through a layer if `prepacked`, and judge its result."""
    keywords = call.keywords(target, device.dtype_named)
    device.synchronize()
    start = time.perf_counter()
    if prepacked:
        layer = getattr(tw, _LAYERS[call.function])(*arrays[1:], **keywords)
        contender = Contender(layer, arrays[:1])
    else:
        contender = Contender(_bound(call, keywords), arrays)
    result = contender()
    device.synchronize()
    seconds = time.perf_counter() - start
    if prepacked:
        explanation = tw.explain(contender.function, *contender.arrays)
    else:
        explanation = tw.explain(call.operation, *call.arguments(arrays), **keywords)
    outcome = Outcome.from_verdict(expectation.judge(result), explanation.schedule, seconds)
    return Attempt(outcome, contender, result)


def run_task(task: Task, target: str, timed: bool) -> Outcome:
    """Never raises for the task's own trouble, so that the rest of a batch still runs."""
    device = device_for(target)
    try:
        outcome = _run(call_for(task), target, device, timed)
    except Exception as error:
        outcome = Outcome.from_exception(error)
    with contextlib.suppress(RuntimeError):  # a faulted context, which the outcome reports
        device.release_memory()
    return outcome


def _run(call: Call, target: str, device: Device, timed: bool) -> Outcome:
    arrays = device.random_inputs(call)
    first = attempt(call, arrays, Expectation(call, arrays), target, device)
    if not timed or first.outcome.status != "ok":
        return first.outcome
    (timing,) = time_side_by_side([first.contender], device, call.size_bytes)
    return first.timed(timing)


def _bound(call: Call, keywords: dict[str, object]) -> Callable[..., Array]:
    operation = call.operation
    return lambda *arrays: operation(*call.arguments(arrays), **keywords)
