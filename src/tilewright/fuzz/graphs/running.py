"""Runs a drawn graph as a plan, at several values of its sizes, and judges results and memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from tilewright.bench.outcome import Outcome
from tilewright.build_lock import BUILD_LOCK
from tilewright.fuzz.graphs.drawing import Drawn
from tilewright.fuzz.graphs.meaning import ROUNDING, Meaning
from tilewright.fuzz.graphs.trial import GraphTrial
from tilewright.fuzz.memory import Placed
from tilewright.fuzz.running import Finding
from tilewright.fuzz.trial import Stored
from tilewright.graph.nodes import Node
from tilewright.graph.partition.cutting import cut
from tilewright.graph.partition.launches import Buffer, Placement, Role, span, stored_type
from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import BOOL, Kind
from tilewright.runtime.arrays import HOST, Device
from tilewright.runtime.frameworks.numpy import NUMPY, address_of, numpy_dtype
from tilewright.runtime.launching import Place
from tilewright.runtime.plans import Arguments, Plan

_NOISY_RUNS, _MARGIN = 3, 16
_UNTOUCHED = 77  # fills the gaps between a result's elements


def run_trial(trial: GraphTrial) -> Finding:
    drawn = Drawn(trial)
    try:
        violation = _Run(trial, drawn).violation()
        outcome = Outcome("wrong" if violation else "ok", violation)
    except Exception as error:
        outcome = Outcome.from_exception(error)
    story = " + ".join(drawn.story)
    return Finding(outcome.status, outcome.message, story, reached=sorted({*drawn.story}))


class _Tensor:
    """A node's elements, in guarded memory of their own."""

    def __init__(self, node: Node, at: Placement, meaning: Meaning, device: str | None) -> None:
        self.shape, self._strides = meaning.numbers(node.shape), meaning.numbers(at.strides)
        self._span, type_ = int(span(self.shape, self._strides)), stored_type(node.type)
        stored = Stored(type_.numpy_name, at_end=at.buffer.alignment_bytes == type_.bytes)
        self.placed, self._dtype = Placed(stored, (self._span,), device), numpy_dtype(type_)
        array = self.placed.argument
        self.address: int = array.data_ptr() if device else address_of(array)

    def _within(self, flat: Any) -> Any:
        steps = [step * flat.itemsize for step in self._strides]
        return np.ndarray(self.shape, flat.dtype, flat, 0, steps)

    def fill(self, values: Any) -> None:
        flat = np.full(self._span, _UNTOUCHED, self._dtype)
        self._within(flat)[...] = values
        self.placed.fill(flat)

    def values(self) -> Any:
        return self._within(self.placed.values().copy()).astype(np.float64)

    def damage(self, is_result: bool) -> str | None:
        flat = self.placed.values().copy()
        self._within(flat)[...] = _UNTOUCHED
        return self.placed.damage(is_result) if (flat == _UNTOUCHED).all() else "lost its gaps"


class _Run:
    def __init__(self, trial: GraphTrial, drawn: Drawn) -> None:
        self._drawn, self._chance = drawn, Random(f"memory {trial.graph}")
        self._device, place = None, Place(NUMPY, HOST)
        if trial.target.startswith("cuda"):
            from tilewright.runtime.frameworks.torch import TORCH

            self._device, place = "cuda", Place(TORCH, Device("cuda", 0))
        self._given = {x: self._placement(x, self._role(x)) for x in drawn.inputs}
        self._results = [(x, self._placement(x, Role.RESULT)) for x in drawn.results]
        buffers = [at.buffer for _, at in (*self._given.items(), *self._results)]
        launches, _ = cut(self._given, self._results, not trial.target.startswith("cpu"))
        with BUILD_LOCK:
            self._plan = Plan(launches, Arguments(buffers, drawn.sizes), place, trial.target)

    def _role(self, x: Node) -> Role:
        is_fixed = all(isinstance(size, int) for size in x.shape)
        return Role.FROZEN if is_fixed and self._chance.random() < 0.4 else Role.ARGUMENT

    def _placement(self, x: Node, role: Role) -> Placement:
        """Mostly dense and aligned, in one of the usual orders."""
        chance, axes = self._chance, list(range(x.rank))
        order = chance.choice(
            [axes, axes, axes[:1] + axes[2:] + axes[1:2], chance.sample(axes, x.rank)]
        )
        strides: list[Index] = [0] * x.rank
        step: Index = 1
        gap = chance.choice([0] * 6 + [1, 8])
        for axis in reversed(order):
            strides[axis], step, gap = step, arith.plain(step * x.shape[axis] + gap), 0
        element_bytes = stored_type(x.type).bytes
        alignment = element_bytes if chance.random() < 0.2 else 16
        return Placement(
            Buffer(role, span(x.shape, strides) * element_bytes, alignment), (*strides,)
        )

    def violation(self) -> str | None:
        sizes = self._drawn.sizes
        examples = [x.example or 1 for x in sizes]
        others = [self._chance.choice([x.low, self._chance.randint(x.low, 40)]) for x in sizes]
        for each in dict.fromkeys(map(tuple, (examples, others))):
            if self._plan.layout(each) is None:  # its owner would then compile another plan
                continue
            if found := self._violation_at(dict(zip(sizes, each, strict=True))):
                return f"{found}, at sizes {each}" if each else found
        return None

    @np.errstate(all="ignore")
    def _violation_at(self, sizes: Mapping[Expr, int]) -> str | None:
        meaning, chance = Meaning(sizes), np.random.default_rng(self._chance.randrange(2**32))
        inputs, results = (
            [_Tensor(x, at, meaning, self._device) for x, at in each]
            for each in (self._given.items(), self._results)
        )
        for x, tensor in zip(self._given, inputs, strict=True):
            tensor.fill(_values(x, tensor.shape, chance))
        for tensor in results:
            tensor.fill(_UNTOUCHED)
        given = {x: tensor.values() for x, tensor in zip(self._given, inputs, strict=True)}
        addresses = [tensor.address for tensor in (*inputs, *results)]
        with BUILD_LOCK:
            constants = self._plan.constants(addresses, None)
        self._plan([*addresses, *(x.address for x in constants)], (*sizes.values(),))
        for kind, tensors in (("input", inputs), ("result", results)):
            for number, tensor in enumerate(tensors):
                if damage := tensor.damage(tensors is results):
                    return f"{kind} {number} {damage}"
        nodes = self._drawn.results
        runs = [meaning, *[Meaning(sizes, chance)] * _NOISY_RUNS]
        for number, (want, *noisy) in enumerate(
            zip(*(x.of(nodes, given) for x in runs), strict=True)
        ):
            if found := _disagreement(nodes[number], results[number].values(), want, noisy):
                return f"result {number}, {nodes[number]}, {found}"
        return None


def _values(x: Node, shape: tuple[int, ...], chance: np.random.Generator) -> Any:
    """Some of the integers are out of any axis's range."""
    if x.type.kind is Kind.FLOAT:
        return chance.standard_normal(shape)
    low = 0 if x.type is BOOL else max(-4, x.type.limits[0])
    return chance.integers(low, 2 if x.type is BOOL else 12, shape)


def _disagreement(node: Node, got: Any, want: Any, noisy: Sequence[Any]) -> str | None:
    noise = max(np.abs(each - want).max() for each in noisy)
    is_right = np.abs(got - want) <= _MARGIN * noise + 2 * ROUNDING[node.type] * np.abs(want)
    if is_right.all():
        return None
    at = tuple(map(int, np.argwhere(~is_right)[0]))
    return f"has {got[at]:.6g} for {want[at]:.6g} at {at}, and {(~is_right).sum()} wrong in all"
