"""Makes a trial's call through the public functions, and judges all that it did to memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.arrays import Array, is_integer
from tilewright.bench.contract import check
from tilewright.bench.outcome import Outcome
from tilewright.fuzz import arithmetic, meaning
from tilewright.fuzz.arguments import Arguments
from tilewright.fuzz.attention import running as attention
from tilewright.fuzz.steering import Steering, named_target
from tilewright.fuzz.trial import ATTENTIONS, CONVOLUTIONS, PRODUCTS, Shape, Stored, Trial
from tilewright.runtime.arrays import Device
from tilewright.runtime.machines import Machine
from tilewright.targets.base import Target

_LAYERS: dict[str, Any] = {"conv": tw.Conv, "conv_transpose": tw.ConvTranspose, "matmul": tw.Matmul}
_MOST_THREADS = 3
_FEW_RESULTS = 64  # fewer are too noisy a measure of the terms that cancelled in them


@dataclass(frozen=True)
class Finding(Outcome):
    """With the kinds of schedule and of access plan that were available, and that ran."""

    available: Sequence[str] = ()
    reached: Sequence[str] = ()


def run_trial(trial: Trial, target: Target | None = None, device: str | None = None) -> Finding:
    """`target` stands in for the trial's, and `device` names one of PyTorch's for the arrays."""
    if trial.target.startswith("cuda") and not (trial.interpreted or target):
        target, device = named_target(trial.target, Device("cuda", 0)), "cuda"
    steering = Steering(trial, target or named_target(trial.target))
    threads = tw.get_num_threads()
    try:
        tw.set_num_threads(min(trial.processors or threads, _MOST_THREADS))
        if trial.operation == "arithmetic":
            violation = arithmetic.violation(trial, steering.machine, device)
        elif trial.operation in ATTENTIONS:
            violation = attention.Run(trial, steering.machine, device).violation()
        elif trial.has_layer:
            violation = _Run(trial, steering.machine, device).violation(trial.calls)
        else:
            runs = (_Run(call, steering.machine, device).violation([call]) for call in trial.calls)
            violation = next(filter(None, runs), None)
        outcome = Outcome("wrong" if violation else "ok", violation)
    except Exception as error:
        outcome = Outcome.from_exception(error)
    finally:
        tw.set_num_threads(threads)
    available, reached = sorted(steering.available), sorted(steering.reached)
    schedule = " + ".join(steering.labels)
    return Finding(outcome.status, outcome.message, schedule, available=available, reached=reached)


class _Run:
    def __init__(self, trial: Trial, machine: Machine, device: str | None) -> None:
        self._trial, self._arguments = trial, Arguments(trial, device)
        shapes = trial.shapes()
        self._b = self._bias = None, 0
        if trial.operation in PRODUCTS:
            self._b = self._arguments.input("b", trial.b, shapes[1])
        if trial.bias and trial.operation in _LAYERS:
            is_whole = trial.out.type == "int32"
            is_narrow = "8" in trial.a.type
            type_ = "int32" if is_whole else "float32" if is_narrow else trial.a.type
            shape = self._per_channel(shapes[-1])
            bias, values = self._arguments.random("bias", Stored(type_, at_end=True), shape[:1])
            self._bias = bias, values.reshape(shape)
        self._call = self._prepared_call(machine)

    def _per_channel(self, shape: Shape) -> Shape:
        if self._trial.operation in CONVOLUTIONS:
            return shape[1], *[1] * len(self._trial.axes)
        return shape[-1:]

    def _prepared_call(self, machine: Machine) -> Callable[..., Array]:
        """It takes the first input, `operands` and `out`."""
        trial, operation = self._trial, self._trial.operation
        keywords: dict[str, Any] = {"target": machine, "precision": "tf32" if trial.tf32 else None}
        if formula := meaning.EPILOGUES.get(trial.epilogue):
            keywords["epilogue"] = lambda y, z=None: formula(tw, y, z)
        if operation in CONVOLUTIONS:
            keywords |= meaning.window(trial)
        if operation == "conv":
            keywords["padding_mode"] = trial.option or "zeros"
        elif operation == "conv_transpose":
            keywords["output_padding"] = tuple(axis.leftover for axis in trial.axes)
        later: tuple[Any, ...] = self._b[0], self._bias[0]
        if trial.has_layer:
            spatial = range(2, 2 + len(trial.axes))
            varying = (-2,) if operation == "matmul" else (0, *spatial)
            layer: Callable[..., Array] = _LAYERS[operation](
                *later, dynamic=varying if trial.is_general else (), **keywords
            )
            return layer
        if operation == "reduce":
            later = meaning.summed_axes(trial), trial.option or "sum"
        elif operation == "reorder":
            later = ("abcdefgh"[: len(trial.axes)],)
        elif operation not in _LAYERS:
            later = self._b[0], trial.shapes()[-1]
        function = partial(getattr(tw, operation), **keywords)
        return lambda a, **rest: function(a, *later, **rest)

    def violation(self, calls: Sequence[Trial]) -> str | None:
        return next(filter(None, map(self._violation_of, calls)), None)

    @np.errstate(all="ignore")
    def _violation_of(self, trial: Trial) -> str | None:
        arguments, shapes = self._arguments, trial.shapes()
        a, a_values = arguments.input("a", trial.a, shapes[0])
        arguments.place("out", trial.out, shapes[-1])
        operand, z = arguments.operand(shapes[-1], self._per_channel(shapes[-1]))
        out, operands = arguments.placed["out"], () if operand is None else (operand,)
        self._call(a, operands=operands, out=out.argument)
        got = out.values().copy()
        if damage := arguments.damage("out"):
            return damage

        y = meaning.sums(trial, a_values, self._b[1])
        may_skip = trial.target.startswith("cuda") and trial.operation in CONVOLUTIONS
        if may_skip and (skipped := np.isnan(y) & ~np.isnan(got.astype(float))).any():
            y = np.where(skipped, meaning.sums_without_padding(trial, a_values, self._b[1]), y)
        y = y + self._bias[1]
        want = y if not trial.epilogue else meaning.EPILOGUES[trial.epilogue](meaning.NUMPY, y, z)
        want = np.broadcast_to(want, shapes[-1])
        scale = np.nan_to_num(abs(y), posinf=0) + abs(z) + abs(self._bias[1])
        is_uneven = trial.a.repeats or trial.b.repeats or trial.b.scale.isdigit()
        is_strict = bool(trial.a.pattern or trial.b.pattern) and not trial.epilogue
        if (
            is_strict
        ):  # what is not finite has contaminated its outputs, or was skipped with padding
            sizes = (np.nan_to_num(abs(x), posinf=0) for x in (a_values, self._b[1]))
            scale = meaning.sums(trial, *sizes) + abs(self._bias[1])
        elif is_uneven or np.unique(scale).size < _FEW_RESULTS:
            terms = meaning.sums(trial, abs(a_values), abs(self._b[1]))
            scale = scale + np.nan_to_num(terms, posinf=0)
        is_coarse = trial.tf32 or (trial.operation in PRODUCTS and "float8" in trial.a.type)
        magnitudes = None if is_integer(trial.out.type) else np.maximum(scale, abs(want))
        verdict = check(got, want, magnitudes=magnitudes, coarse_products=is_coarse, each=is_strict)
        if not verdict.ok or trial.interpreted or operand is out.argument:
            return verdict.violation
        self._call(a, operands=operands, out=out.argument)
        return None if out.values().tobytes() == got.tobytes() else "a second call gave other bits"
