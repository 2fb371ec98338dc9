"""A graph's dynamic sizes in C: the parameters, their checks, and the terms that follow."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tilewright.export.c_code import c_term, fact_check, size_check
from tilewright.export.graphs import Sizing
from tilewright.export.interface import size_function
from tilewright.graph.partition.launches import span, stored_type
from tilewright.ir.expr import Index
from tilewright.runtime.graph_runners import Given, Wanted
from tilewright.targets.host_program import Term, renamed
from tilewright.targets.hosting import index_term


class Sizes:
    """A `Sizing` in terms of the C `parameters`, since an axis may have any text for a name."""

    def __init__(self, sizing: Sizing) -> None:
        self._sizing = sizing
        self.names = {axis: f"size{n}" for n, axis in enumerate(sizing.axes)}
        self.parameters = [*self.names.values()]
        self.terms = {x.name: renamed(term, self.names) for x, term in sizing.variables.items()}
        self._bounds = {self.names[x]: (axis.low, axis.high) for x, axis in sizing.axes.items()}
        for x in sizing.variables:
            if isinstance(name := self.terms[x.name], str):
                low, high = self._bounds[name]
                self._bounds[name] = max(low, x.low), min(high, x.high)

    def c(self, term: Term) -> str:
        """Of a term of the variables."""
        return c_term(renamed(term, self.terms))

    def checks(self, requirements: Sequence[Term]) -> list[str]:
        """Bounds come first, so that the later terms cannot overflow."""
        facts: list[Term] = [
            ["within", ["+", -x.low, self.terms[x.name]], x.high - x.low + 1]
            for x in self._sizing.variables
            if not isinstance(self.terms[x.name], str)
        ]
        facts += (renamed(fact, self.names) for fact in self._sizing.facts)
        facts += (renamed(fact, self.terms) for fact in requirements)
        return [*map(self.bounds_check, self.parameters), *dict.fromkeys(map(fact_check, facts))]

    def bounds_check(self, parameter: str, value: str = "") -> str:
        """Of the parameter, or of another value that is to be within its bounds."""
        return size_check(value or parameter, *self._bounds[parameter])

    def counter(self, name: str, x: Given | Wanted) -> str:
        """A C function that gives the bytes of a tensor."""
        size_bytes = span(x.node.shape, x.strides or ()) * stored_type(x.node.type).bytes
        return size_function(name, self.parameters, self.c(index_term(size_bytes)))

    def shown(self, sizes: Sequence[Index]) -> str:
        def own(word: re.Match[str]) -> str:
            return re.sub(r"LL|tilewright_", "", c_term(self.terms.get(word[0], word[0])))

        return "[" + re.sub(r"\w+", own, ", ".join(map(str, sizes))) + "]"

    def description(self) -> Iterator[str]:
        for axis, name in self.names.items():
            (low, high), example = self._bounds[name], self._sizing.axes[axis].example
            yield f"{name}: {axis}, from {low} to {high}, planned for {example}"
