"""Compile, check and time one task."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilewright as tw
from tilewright.api.tune import CANDIDATES, is_tuned
from tilewright.bench.arrays import Array, each_of, to_float64
from tilewright.bench.attention_check import AttentionExpectation
from tilewright.bench.calls import Call, Expectation, call_for, forward_of
from tilewright.bench.devices import Device, device_for
from tilewright.bench.outcome import Outcome
from tilewright.bench.timing import Contender, Timing, time_side_by_side
from tilewright.problems.tasks import Task
from tilewright.runtime.tuning_file import Tuning

_LAYERS = {"conv": "Conv", "conv_transpose": "ConvTranspose", "matmul": "Matmul"}


@dataclass(frozen=True)
class Attempt:
    """Our first call on a problem: how it went, and how to make it again."""

    outcome: Outcome
    contender: Contender
    result: Array

    def timed(self, timing: Timing) -> Outcome:
        """The outcome with its time, provided that the timed calls gave the checked result."""
        pairs = zip(each_of(timing.result), each_of(self.result), strict=True)
        if any((to_float64(later) != to_float64(first)).any() for later, first in pairs):
            return replace(self.outcome, status="wrong", message="a later call gave other bits")
        return replace(self.outcome, seconds=timing.seconds)


def inputs_for(task: Task, target: str, device: Device) -> list[Array]:
    """Random ones. For attention's backward pass, `result` and `lse` come from our forward pass."""
    arrays = device.random_inputs(call_for(task))
    if task.direction == "bwd":
        forward = call_for(forward_of(task))
        run = _bound(forward, forward.keywords(target, device.dtype_named))
        arrays[4:6] = run(*arrays[1:4], *arrays[6:])
    return arrays


def expectation_for(call: Call, arrays: Sequence[Array]) -> Expectation | AttentionExpectation:
    return (AttentionExpectation if call.is_attention else Expectation)(call, arrays)


def attempt(
    call: Call,
    arrays: Sequence[Array],
    expectation: Expectation | AttentionExpectation,
    target: str,
    device: Device,
    *,
    prepacked: bool = False,
    schedule: str | None = None,
) -> Attempt:
    """Make the call once, through a layer if `prepacked`, and judge its result.

    `schedule` is the name of the call's schedule, if that is known already.
    """
    keywords = call.keywords(target, device.dtype_named)
    device.synchronize()
    start = time.perf_counter()
    layer = layer_for(call, arrays, **keywords) if prepacked else None
    operands = call.operands(arrays)
    if layer:
        contender = Contender(
            _with_new_out(_on_input(layer, call, operands), call, device), arrays[:1]
        )
    else:
        contender = Contender(_with_new_out(_bound(call, keywords), call, device), arrays)
    result = contender()
    device.synchronize()
    seconds = time.perf_counter() - start
    out = operands | ({"out": result} if call.needs_out else {})
    if layer:
        schedule = tw.explain(layer, call.first_argument(arrays[0]), **out).schedule
    elif schedule is None:
        schedule = tw.explain(call.operation, *call.arguments(arrays), **keywords, **out).schedule
    outcome = Outcome.from_verdict(expectation.judge(result), schedule, seconds)
    return Attempt(outcome, contender, result)


def has_layer(call: Call) -> bool:
    return call.function in _LAYERS and (
        call.function != "matmul" or len(call.inputs[1].shape) == 2
    )


def layer_for(call: Call, arrays: Sequence[Array], **keywords: Any) -> Callable[..., Array]:
    layer: Callable[..., Array] = getattr(tw, _LAYERS[call.function])(
        *call.arguments(arrays)[1:], **keywords
    )
    return layer


def tune_call(
    call: Call,
    arrays: Sequence[Array],
    target: str,
    device: Device,
    *,
    prepacked: bool,
    again: bool,
    candidates: int = CANDIDATES,
) -> Tuning | None:
    """None if the tuning file has the call already, and it is not to be searched `again`."""
    operation, arguments = call.operation, call.arguments(arrays)
    keywords = call.keywords(target, device.dtype_named)
    if prepacked:
        operation, arguments, keywords = layer_for(call, arrays, **keywords), arguments[:1], {}
    keywords |= call.operands(arrays)
    if call.needs_out:
        keywords["out"] = device.empty(call.result)
    if not again and is_tuned(operation, *arguments, **keywords):
        return None
    return tw.tune(operation, *arguments, candidates=candidates, **keywords)


def run_task(task: Task, target: str, timed: bool) -> Outcome:
    """Never raises for the task's own trouble, so that the rest of a batch still runs."""
    device = device_for(target)
    try:
        outcome = _run(task, target, device, timed)
    except Exception as error:
        outcome = Outcome.from_exception(error)
    with contextlib.suppress(RuntimeError):  # a faulted context, which the outcome reports
        device.release_memory()
    return outcome


def _run(task: Task, target: str, device: Device, timed: bool) -> Outcome:
    call, arrays = call_for(task), inputs_for(task, target, device)
    first = attempt(call, arrays, expectation_for(call, arrays), target, device)
    if not timed or first.outcome.status != "ok":
        return first.outcome
    (timing,) = time_side_by_side([first.contender], device, call.size_bytes)
    return first.timed(timing)


def _bound(call: Call, keywords: dict[str, object]) -> Callable[..., Array]:
    operation = call.operation
    if not (call.takes_result_shape or call.operand_count or call.zero_point):
        return partial(operation, **keywords)
    return lambda *arrays, **out: operation(
        *call.arguments(arrays), **call.operands(arrays), **keywords, **out
    )


def _on_input(
    layer: Callable[..., Array], call: Call, operands: dict[str, Any]
) -> Callable[..., Array]:
    if not (operands or call.zero_point):
        return layer
    return lambda x, **out: layer(call.first_argument(x), **operands, **out)


def _with_new_out(
    function: Callable[..., Array], call: Call, device: Device
) -> Callable[..., Array]:
    """A peer allocates each result, so we do too: timing then rotates both sides' outputs."""
    if not call.needs_out:
        return function
    return lambda *arrays: function(*arrays, out=device.empty(call.result))
