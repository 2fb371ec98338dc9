"""Checking an ONNX model against another engine, and timing it beside the installed peers."""

from __future__ import annotations

import contextlib
import importlib.util
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.bench.engines import (
    OURS,
    PEER_PACKAGES,
    REFERENCE,
    RUNTIME,
    Engine,
    EngineFailure,
    Job,
)
from tilewright.errors import ArgumentError
from tilewright.onnx.operators import RULES
from tilewright.onnx.source import Source, TensorInfo, quoted

_IMAGE_SIDE, _LENGTH = 224, 128  # of dynamic axes that are given no size
_ROUNDS = 5
_PAUSE_SECONDS = 0.25  # for the last engine's threads to stop spinning
# Of the norm of an output's error over that of the output.
_TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
# One activation that rounds the other way changes many in the next layer, so two right engines
# end about as far apart as each is from the model in floats.
_ROUNDED_TOLERANCE = 0.3
_ROUNDING_OPERATORS = ("QuantizeLinear", "QLinear", "DynamicQuantize", "MatMulNBits")


def shapes_for(
    inputs: Sequence[TensorInfo], given: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    """A named axis has the size that any given shape has for it. Others get usual sizes."""
    named: dict[str | None, int] = {}
    for info in (x for x in inputs if x.name in given):
        named |= {
            x: n
            for x, n in zip(info.shape or (), given[info.name], strict=False)
            if isinstance(x, str)
        }

    def shape_of(info: TensorInfo) -> tuple[int, ...]:
        if info.shape is None:
            raise ArgumentError(f"the file gives {quoted(info.name)} no shape: give it a --shape")
        usual = [1, *[_IMAGE_SIDE if len(info.shape) > 3 else _LENGTH] * len(info.shape)]
        pairs = zip(info.shape, usual, strict=False)
        return tuple(x if isinstance(x, int) else named.get(x, n) for x, n in pairs)

    return {x.name: (*given[x.name],) if x.name in given else shape_of(x) for x in inputs}


def random_input(info: TensorInfo, shape: Sequence[int], seed: int) -> Any:
    """Integers are 0 or 1, which suits tokens, their types and masks alike, and each row starts
    with 1. Bytes take all their values."""
    generator = np.random.default_rng(seed)
    if info.dtype.kind not in "biu":
        return np.asarray(generator.standard_normal(shape, np.float32)).astype(info.dtype)
    if info.dtype.kind != "b" and info.dtype.itemsize == 1:
        return np.asarray(generator.integers(0, 256, shape)).astype(info.dtype)
    array = np.asarray(generator.integers(0, 2, shape))
    array[(..., slice(1)) if shape else ()] = 1
    return array.astype(info.dtype)


def relative_error(results: Sequence[Any], expected: Sequence[Any]) -> float | None:
    """That of the worst output, by norms. None if shapes differ, or values that are not finite."""
    errors = [0.0]
    for pair in zip(results, expected, strict=True):
        ours, theirs = (np.asarray(x).astype(np.float64) for x in pair)
        if ours.shape != theirs.shape:
            return None
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return None
        difference, whole = (
            np.linalg.norm(ours[finite] - theirs[finite]),
            np.linalg.norm(theirs[finite]),
        )
        errors.append(float(difference / (whole or 1)))
    return max(errors)


@dataclass
class Measurement:
    """`status` is ok, wrong, unchecked or failed. `first_seconds` are to the first result."""

    engine: str
    status: str = "ok"
    message: str = ""
    relative_error: float | None = None
    first_seconds: float | None = None
    seconds: float | None = None
    peak_bytes: int | None = None


def installed_peers() -> list[str]:
    return [name for name, package in PEER_PACKAGES.items() if importlib.util.find_spec(package)]


def _tolerance(source: Source, job: Job) -> float:
    operators = {x.operator for x in source.main.all_operations()}
    if job.weights or any(word in name for name in operators for word in _ROUNDING_OPERATORS):
        return _ROUNDED_TOLERANCE
    types = {job.dtype, *(x.array.dtype.name for x in source.main.weights.values())}
    return max(_TOLERANCES.get(name, 0) for name in types)


def _judge(
    found: Measurement, results: Sequence[Any], expected: Any, source: Source, job: Job
) -> None:
    """`expected` is the reference's results, or why it has none."""
    if isinstance(expected, str):
        found.status, found.message = "unchecked", expected
        return
    found.relative_error = error = relative_error(results, expected)
    if error is not None and error <= _tolerance(source, job):
        return
    if any(RULES[x.operator].draws for x in source.main.all_operations()):
        found.status, found.message = "unchecked", "the model draws random numbers"
    else:
        found.status = "wrong"
        found.message = "an output differs in its shape, infinities or NaNs" * (error is None)


def reference_name() -> str:
    return RUNTIME if RUNTIME in installed_peers() else REFERENCE


def _expected(job: Job) -> Any:
    with Engine(reference_name(), job) as engine:
        try:
            return engine.first().results
        except EngineFailure as failure:
            return f"{engine.name} cannot run it: {str(failure)[:200]}"


def measure(source: Source, job: Job, peers: Sequence[str], is_timed: bool) -> list[Measurement]:
    """Ours is the first. Beside peers it has compiled already, and starts from the disk cache."""
    if peers:
        with Engine(OURS, job) as compiler:
            compiler.first()
    found, results = [Measurement(name) for name in (OURS, *peers)], {}
    with contextlib.ExitStack() as stack:
        running = []
        for each in found:
            engine = stack.enter_context(Engine(each.engine, job))
            try:
                results[each.engine], each.first_seconds = engine.first()
                running.append((each, engine))
            except EngineFailure as failure:
                each.status, each.message = "failed", str(failure)[:200]
        expected = results[RUNTIME] if RUNTIME in results else _expected(job)
        for each, _ in running:
            _judge(each, results[each.engine], expected, source, job)
        for each, engine in running * _ROUNDS * is_timed:
            time.sleep(_PAUSE_SECONDS * bool(peers))
            seconds, each.peak_bytes = engine.turn()
            each.seconds = min(seconds, each.seconds or seconds)
    return found
