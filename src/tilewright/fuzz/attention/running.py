"""Makes a trial's call of attention or of its gradients, and judges its results and its memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.arrays import Array, each_of, library_of, numpy_dtype, type_name
from tilewright.bench.attention_check import GRADIENT_ROUNDINGS
from tilewright.bench.attention_reference import Expected
from tilewright.bench.contract import check, l2_bound
from tilewright.fuzz.arguments import Arguments
from tilewright.fuzz.attention.meaning import IDS, SCORES, Meaning, Place, scale_of
from tilewright.fuzz.choices import FLOAT8
from tilewright.fuzz.meaning import EPILOGUES, NUMPY
from tilewright.fuzz.trial import Shape, Stored, Trial
from tilewright.runtime.machines import Machine

_Wanted = dict[str, tuple[str, Expected]]  # each result's name, type and value, in their order


class Run:
    def __init__(self, trial: Trial, machine: Machine, device: str | None) -> None:
        self._trial, self._own = trial, trial.attention
        self._arguments = Arguments(trial, device)
        self._usual = "float32" if trial.a.type in FLOAT8 else trial.a.type
        self._real = "float64" if trial.a.type == "float64" else "float32"
        self._is_coarse = trial.tf32 or trial.a.type in FLOAT8
        self._given = SimpleNamespace(mask=None, lengths=None, table=None, ids=None)
        self._keywords: dict[str, Any] = self._options() | {"target": machine}
        q_shape, k_shape, v_shape, self._shape = trial.shapes()
        q, self._given.q = self._arguments.random("q", trial.a, q_shape)
        v = replace(self._own.v, type=trial.a.type)
        self._inputs = q, self._cache("k", trial.b, k_shape), self._cache("v", v, v_shape)
        self._meaning = Meaning(trial, self._given)

    def _place(self, name: str, stored: Stored, values: Any) -> Array:
        placed = self._arguments.place(name, stored, values.shape, values)
        held = placed.values()
        setattr(self._given, name, held if held.dtype.kind in "bi" else held.astype(np.float64))
        return placed.argument

    def _options(self) -> dict[str, Any]:
        trial, own = self._trial, self._own
        *batch, heads, queries, keys = trial.scores_shape
        options: dict[str, Any] = {
            "causal": "end" if own.causal == "end" else bool(own.causal),
            "window": tuple(None if x < 0 else x for x in (own.before, own.after)),
            "scale": scale_of(trial) if own.scale else None,
            "precision": "tf32" if trial.tf32 else None,
            "out_dtype": None if trial.out.type == self._usual or own.has_out else trial.out.type,
        }
        if own.lengths:
            chance = self._arguments.chance("lengths")
            shape = batch[chance.integers(2) :] if chance.random() < 0.2 else batch
            edges = chance.choice([-1, 0, 1, keys, keys + 5], shape)
            lengths = np.where(
                chance.random(shape) < 0.3, edges, chance.integers(keys + 1, size=shape)
            )
            options["key_lengths"] = self._place(
                "lengths", Stored(own.lengths, at_end=True), lengths
            )
        if own.mask_type:
            options["mask"] = self._place(
                "mask", replace(own.mask, type=own.mask_type), self._mask()
            )
        if score := SCORES.get(own.score):
            chance, numbers = (
                self._arguments.chance("score"),
                Place(math.prod(batch), heads, queries, keys),
            )
            table = np.asarray(chance.standard_normal(score.shape(numbers)))
            ids = chance.integers(IDS, size=(numbers.batch, queries + keys))
            options["score"] = score.traced(tw)
            options["score_operands"] = (
                self._place("table", Stored(self._real, at_end=trial.a.at_end), table),
                self._place("ids", Stored("int32", at_end=trial.b.at_end), ids),
            )
        return options

    def _mask(self) -> Any:
        own, chance = self._own, self._arguments.chance("mask")
        pairs = zip(self._trial.scores_shape[::-1], own.mask_axes[::-1], strict=False)
        shape = tuple(size if digit == "1" else 1 for size, digit in pairs)[::-1]
        seen = chance.random(shape) < (0.6 if own.mask_form == "scattered" else 1)
        if own.mask_form == "ends" and shape:
            seen = np.arange(shape[-1]) < chance.integers(shape[-1] + 1, size=(*shape[:-1], 1))
        if own.mask_type == "bool":
            return np.asarray(seen)
        return np.where(seen, chance.standard_normal(shape), -np.inf)

    def _cache(self, name: str, stored: Stored, shape: Shape) -> Array:
        """Keys or values, with NaN where no sequence that shares them may look."""
        values = self._arguments.chance(name).standard_normal(shape)
        if (lengths := self._given.lengths) is not None:
            is_shared = stored.repeats or shape[:-3] != self._trial.scores_shape[:-3]
            ends = lengths.max(initial=0) if is_shared else lengths[..., None, None, None]
            values = np.where(np.arange(shape[-2])[:, None] < ends, values, np.nan)
        return self._place(name, stored, values)

    @np.errstate(all="ignore")
    def violation(self) -> str | None:
        trial, is_forward = self._trial, self._trial.operation == "attention"
        call, wanted = self._forward() if is_forward else self._backward()
        results = self._results(call)
        if damage := self._arguments.damage("out"):
            return damage
        for got, (name, (type_, want)) in zip(results, wanted.items(), strict=True):
            if got.dtype.name != type_:
                return f"{name} is {got.dtype.name}, not {type_}"
            verdict = check(
                got, want.values, magnitudes=want.magnitudes, coarse_products=self._is_coarse
            )
            if not verdict.ok:
                return f"{name}: {verdict.violation}"
        if trial.interpreted or trial.operand == "out":
            return None
        pairs = zip(results, self._results(call), strict=True)
        is_repeated = all(first.tobytes() == second.tobytes() for first, second in pairs)
        return None if is_repeated else "a second call gave other bits"

    def _results(self, call: Callable[[], Any]) -> list[Any]:
        results = list(each_of(call()))
        if out := self._arguments.placed.get("out"):
            results[0] = out.values().copy()
        return list(map(_on_host, results))

    def _forward(self) -> tuple[Callable[[], Any], _Wanted]:
        trial, own, (y, magnitudes) = self._trial, self._own, self._meaning.result
        keywords: dict[str, Any] = self._keywords | {"return_lse": own.returns_lse}
        if own.has_out:
            self._arguments.place("out", trial.out, self._shape)
        operand, z = self._arguments.operand(self._shape, self._shape[-1:])
        if out := self._arguments.placed.get("out"):
            keywords["out"] = out.argument
        if formula := EPILOGUES.get(trial.epilogue):
            keywords["epilogue"] = lambda y, z=None: formula(tw, y, z)
            keywords["operands"] = () if operand is None else (operand,)
            y = formula(NUMPY, y, z)
        wanted = {
            "the result": (trial.out.type, Expected(y, np.maximum(magnitudes + abs(z), abs(y))))
        }
        if own.returns_lse:
            wanted["lse"] = self._real, self._meaning.lse
        return partial(tw.attention, *self._inputs, **keywords), wanted

    def _backward(self) -> tuple[Callable[[], Any], _Wanted]:
        """Its `result` and `lse` are the reference's, so a fault is this pass's own."""
        trial, own = self._trial, self._own
        grad, values = self._arguments.random(
            "grad", replace(own.grad, type=trial.a.type), self._shape
        )
        rounded = self._usual if trial.out.type in FLOAT8 else trial.out.type
        result = self._place(
            "result", replace(trial.out, type=rounded), self._meaning.result.values
        )
        lse = self._place(
            "lse", Stored(self._real, at_end=trial.a.at_end), self._meaning.lse.values
        )
        wanted, wrt = {}, []
        for name, gradient in self._meaning.gradients(values).items():
            type_ = {"mask": own.mask_type, "table": self._real}.get(name, trial.out.type)
            if name in ("mask", "table"):
                if not own.has_further_gradients:
                    continue
                wrt.append(0 if name == "table" else name)
            # A wider gradient is no more exact than the result that it is computed from.
            coarser = l2_bound(rounded, self._is_coarse) / l2_bound(type_, self._is_coarse)
            magnitudes = gradient.magnitudes * GRADIENT_ROUNDINGS * max(1, coarser)
            wanted[f"grad_{name}"] = type_, Expected(gradient.values, magnitudes)
        arguments = grad, *self._inputs, result, lse
        return partial(tw.attention_backward, *arguments, wrt=wrt, **self._keywords), wanted


def _on_host(array: Array) -> Any:
    if library_of(array) is np:
        return array
    return array.double().cpu().numpy().astype(numpy_dtype(type_name(array)))
