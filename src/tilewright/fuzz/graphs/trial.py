"""One case of a whole graph, as plain data."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from random import Random

from tilewright.errors import ArgumentError

WORD = "graph"  # the `--schedule` that asks for them
_MOST_STEPS = 14


@dataclass(frozen=True)
class GraphTrial:
    """`graph` is the seed. A step that is left out stands for its first operand."""

    target: str
    graph: int
    steps: tuple[int, ...]

    @staticmethod
    def drawn(target: str, seed: int) -> GraphTrial:
        return GraphTrial(target, seed, (*range(Random(seed).randint(2, _MOST_STEPS)),))

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> GraphTrial | None:
        """None if it is no case of this kind."""
        try:
            given = json.loads(text)
        except (ValueError, RecursionError):
            return None
        match given:
            case {"target": str(target), "graph": int(seed), "steps": [*steps]} if steps and all(
                step in range(_MOST_STEPS) for step in steps
            ):
                return GraphTrial(target, seed, tuple(map(int, steps)))
            case {"graph": _}:
                raise ArgumentError("a graph's case needs a target, a seed and a list of steps")
        return None

    def shrunk(
        self, first_failing: Callable[[Sequence[GraphTrial]], GraphTrial | None]
    ) -> GraphTrial:
        """Without the steps that its fault does not need."""
        steps = self.steps
        fewer = (steps[:n] + steps[n + 1 :] for n in reversed(range(len(steps))))
        found = first_failing([replace(self, steps=each) for each in fewer if each])
        return found.shrunk(first_failing) if found else self
