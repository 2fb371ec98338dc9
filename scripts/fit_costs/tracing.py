"""The cost models as one expression of their constants, which a fit can evaluate quickly.

A search takes a tenth of a second, and a fit needs thousands of estimates with their derivatives.
So each search runs once, on constants that remember the arithmetic that is done with them, `max`
and `min` included. What an `if` decides from an estimate stays as it was decided.
"""

import builtins
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
from records import Host, Layer

from tilewright.plan.capabilities import Capabilities
from tilewright.plan.costs import Costs
from tilewright.schedules.assembly import Candidate
from tilewright.schedules.cost.kernels import call_clocks
from tilewright.schedules.select import build_program

_TINY = 1e-30  # keeps a power's derivatives finite at zero
# Each operation's value, and its derivatives by both operands.
_OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "+": (operator.add, lambda a, b: (1, 1)),
    "-": (operator.sub, lambda a, b: (1, -1)),
    "*": (operator.mul, lambda a, b: (b, a)),
    "/": (operator.truediv, lambda a, b: (1 / b, -a / b**2)),
    "**": (operator.pow, lambda a, b: (b * (a + _TINY) ** (b - 1), a**b * np.log(a + _TINY))),
    "max": (np.maximum, lambda a, b: (a >= b, a < b)),
    "min": (np.minimum, lambda a, b: (a <= b, a > b)),
}
_MOST_OPTIONS = 16  # of a `max` or `min`; the rest are taken never to win


class Traced(float):
    """`origin` is an operation and its two operands, or the number of a constant."""

    __slots__ = ("origin",)


def _traced(value: float, origin: object) -> Traced:
    traced = Traced(value)
    traced.origin = origin
    return traced


def _define(name: str, sign: str) -> None:
    compute = _OPERATIONS[sign][0]
    setattr(Traced, f"__{name}__", lambda a, b: _traced(compute(float(a), float(b)), (sign, a, b)))
    setattr(Traced, f"__r{name}__", lambda b, a: _traced(compute(float(a), float(b)), (sign, a, b)))


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**"}.items():
    _define(_name, _sign)


def _tracing(choose: Callable[..., Any]) -> Callable[..., Any]:
    def chosen(*arguments: Any, **keywords: Any) -> Any:
        if keywords:
            return choose(*arguments, **keywords)
        options = arguments if len(arguments) > 1 else list(arguments[0])
        if Traced not in map(type, options):
            return choose(options)
        best, *others = sorted(options, reverse=choose is max)[:_MOST_OPTIONS]
        for other in others:
            best = _traced(choose(best, other), (choose.__name__, best, other))
        return best

    return chosen


@contextmanager
def _traced_extremes() -> Iterator[None]:
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            for choose in (builtins.max, builtins.min) * name.startswith("tilewright.schedules."):
                patch = mock.patch.object(module, choose.__name__, _tracing(choose), create=True)
                patches.enter_context(patch)
        yield


def _estimates(
    host: Host, caps: Capabilities, layer: Layer, measured: Sequence[list[str]]
) -> list[float | None]:
    """In microseconds, for each list of labels; None where one of them is no longer a candidate."""
    steps: list[dict[str, Candidate]] = []

    def noting(candidates: list[Candidate]) -> list[Candidate]:
        steps.append({each.label: each for each in reversed(candidates)})
        return [replace(candidates[0], build=lambda assembly: None, is_whole=False)]

    recipe, sought = layer.recipe(host.target), tuple({x for labels in measured for x in labels})
    build_program(recipe.problem, caps, recipe.constants, shortlist=noting, sought=sought)
    found = [[x.get(label) for x, label in zip(steps, each, strict=False)] for each in measured]
    clocks_per_us = 1000 * caps.rates.clock_ghz
    return [call_clocks(caps, taken) / clocks_per_us if all(taken) else None for taken in found]


class Estimates:
    """Those of many candidates. Operations of one kind and depth are computed together."""

    def __init__(self, costs: Costs) -> None:
        self._document = costs.document
        sections = self._document["sections"]
        self.names = [(section, name) for section in sections for name in sections[section]]
        self.start = np.array([sections[section][name] for section, name in self.names], float)
        self._values, self._depths = list(self.start), [0] * len(self.names)
        self._levels: dict[tuple[int, str], Any] = defaultdict(list)
        self._numbers: dict[object, int] = {}
        self._results: Any = []

    def document(self, constants: Iterable[float]) -> dict[str, Any]:
        sections: dict[str, dict[str, float]] = defaultdict(dict)
        for (section, name), value in zip(self.names, constants, strict=True):
            sections[section][name] = value
        return {**self._document, "sections": dict(sections)}

    def add(self, host: Host, layer: Layer, measured: Sequence[list[str]]) -> list[bool]:
        """Says which of the layer's candidates still exist, and so were added."""
        constants = (_traced(value, number) for number, value in enumerate(self.start))
        caps = replace(host.capabilities(), costs=Costs(self.document(constants)))
        with _traced_extremes():
            estimates = _estimates(host, caps, layer, measured)
        seen: dict[int, int] = {}
        self._results += [self._node(each, seen) for each in estimates if each is not None]
        return [each is not None for each in estimates]

    def _node(self, value: float, seen: dict[int, int]) -> int:
        if id(value) not in seen:
            if not isinstance(value, Traced):
                seen[id(value)] = self._numbered(float(value), value, 0)
            elif isinstance(value.origin, int):
                seen[id(value)] = value.origin
            else:
                sign, a, b = value.origin
                a, b = self._node(a, seen), self._node(b, seen)
                depth, count = 1 + max(self._depths[a], self._depths[b]), len(self._values)
                seen[id(value)] = number = self._numbered((sign, a, b), value, depth)
                self._levels[depth, sign] += [(number, a, b)] * (number == count)
        return seen[id(value)]

    def _numbered(self, key: object, value: float, depth: int) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._values)
            self._values.append(float(value))
            self._depths.append(depth)
        return self._numbers[key]

    def finish(self) -> None:
        """After the last `add`."""
        levels = sorted(self._levels.items())
        self._levels = {key: np.array(nodes).T.copy() for key, nodes in levels if nodes}
        self._values, self._results = np.array(self._values), np.array(self._results)
        self._numbers.clear()

    def at(self, constants: np.ndarray) -> np.ndarray:
        values = self._values
        values[: len(constants)] = constants
        for (_, sign), (nodes, a, b) in self._levels.items():
            values[nodes] = _OPERATIONS[sign][0](values[a], values[b])
        return values[self._results]

    def gradient(self, by_estimates: np.ndarray) -> np.ndarray:
        """A function's derivatives by the constants last given to `at`, from those by estimates."""
        values = self._values
        slopes = np.bincount(self._results, by_estimates, len(values))
        for (_, sign), (nodes, a, b) in reversed(self._levels.items()):
            own, (by_a, by_b) = slopes[nodes], _OPERATIONS[sign][1](values[a], values[b])
            np.add.at(slopes, a, own * by_a)
            np.add.at(slopes, b, own * by_b)
        return slopes[: len(self.names)]
