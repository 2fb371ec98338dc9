"""Sizes as expressions, and the guards under which a compiled graph serves other sizes.

A call *observes* numbers: its inputs' sizes, and then any that depend on data. Each is pinned to
its value, or is a variable. Sums and products of variables are sizes as they stand. Any other size,
such as a convolution's `(h - 1) // 2 + 1`, becomes a further variable that the host works out.

Whatever the importer has to decide about sizes, it decides for the call in hand, and keeps as a
guard. A later call that fails one is imported again.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from random import Random

from tilewright.errors import ArgumentError
from tilewright.export.graphs import Axis, Sizing
from tilewright.graph.indices import divisions
from tilewright.graph.ops.sizes import size_variable
from tilewright.ir import arith
from tilewright.ir.expr import MAX_SIZE, Binary, Const, Expr, Index, Op, Var
from tilewright.ir.rewrite import rewriter
from tilewright.targets.host_program import Term, evaluate, renamed
from tilewright.targets.hosting import term_of

_PROBES, _PROBE_RANGE = 8, (2000, 9000)


class Sizes:
    """If it `is_fixed`, every number is pinned."""

    def __init__(self, is_fixed: bool) -> None:
        self.is_fixed = is_fixed
        self.variables: list[Var] = []
        self._observed: list[tuple[float] | Var] = []
        self._derived: dict[Var, Term] = {}
        self._guards: dict[Expr, tuple[Term, bool]] = {}
        self._named: dict[tuple[str | None, float], Var] = {}
        self._values: dict[str, int] = {}
        # The variables' values in some made-up calls. Two formulas that agree in all of those are
        # taken for one size, under a guard, as exporters write a size in more ways than one.
        self._probes: list[dict[str, int]] = [{} for _ in range(_PROBES)]
        self._by_probes: dict[tuple[int, ...], Var] = {}

    def forked(self) -> Sizes:
        other = copy.copy(self)
        vars(other).update((name, copy.copy(value)) for name, value in vars(self).items())
        other._probes = [*map(dict, self._probes)]
        return other

    @property
    def observed_count(self) -> int:
        return len(self._observed)

    def observe(self, number: float, varies: bool = True, name: str | None = None) -> float | Expr:
        """The call's next number. Equal ones with one `name` are one variable."""
        if self.is_fixed or not (varies and type(number) is int and 0 < number <= MAX_SIZE):
            self._observed.append((number,))  # a tuple, in which a NaN equals itself
            return number
        variable = self._named.get((name, number))
        if variable is None:
            draw = Random(len(self.variables)).randrange
            variable = self._variable(number, [draw(*_PROBE_RANGE) for _ in self._probes])
        if name:
            self._named[name, number] = variable
        self._observed.append(variable)
        return variable

    def _variable(self, value: int, probed: Sequence[int]) -> Var:
        # An example of 1 would hide the axis from the choice of layouts and kernels.
        variable = size_variable(f"size{len(self.variables)}", max(value, 2))
        self.variables.append(variable)
        self._values[variable.name] = value
        for probe, number in zip(self._probes, probed, strict=True):
            probe[variable.name] = max(number, 1)  # it may become a divisor
        self._by_probes.setdefault(tuple(x - probed[0] for x in probed), variable)
        return variable

    def value(self, size: Index) -> int:
        """In the call in hand. It adds no guard."""
        return evaluate(term_of(size), self._values) if isinstance(size, Expr) else size

    def holds(self, condition: Expr | bool) -> bool:
        if isinstance(condition, bool | Const):
            return bool(condition)
        if condition not in self._guards:
            self._guards[condition] = term_of(condition), bool(self.value(condition))
        return self._guards[condition][1]

    def are_equal(self, a: Index, b: Index) -> bool:
        return a == b or self.holds(arith.equal(a, b))

    def pinned(self, size: Index) -> int:
        self.are_equal(size, value := self.value(size))
        return value

    def extent(self, size: Index) -> Index:
        """As the size of an axis, which is a constant or known to be positive."""
        if self.value(size) < 0:
            raise ArgumentError(f"an axis would have size {self.value(size)}")
        if isinstance(size, int | Const) or self.value(size) == 0:
            return self.pinned(size)
        if isinstance(size, Var):
            return size
        size = rewriter(self._named_division)(size)
        if isinstance(known := self._recognised(size), Var):
            return known
        if size.low >= 1 and not divisions([size]):
            return arith.plain(size)
        variable = self._variable(self.value(size), self._probed(size))
        self._derived[variable] = term_of(size)
        return variable

    def _probed(self, size: Expr) -> list[int]:
        term = term_of(size)
        return [evaluate(term, probe) for probe in self._probes]

    def _named_division(self, x: Expr) -> Expr:
        is_division = isinstance(x, Binary) and x.op is Op.DIV
        return known if is_division and (known := self._recognised(x)) is not None else x

    def _recognised(self, size: Expr) -> Expr | None:
        """As a variable plus a constant, if it is that."""
        probed = self._probed(size)
        variable = self._by_probes.get(tuple(x - probed[0] for x in probed))
        if variable is None:
            return None
        known = variable + (probed[0] - self._probes[0][variable.name])
        return known if self.are_equal(known, size) else None

    def sizing(self) -> Sizing:
        """For an export, which takes each observed variable as a parameter, by its name."""
        names = {x: name for (name, _), x in self._named.items()}
        axes, terms = dict[str, Axis](), dict[str, Term]()
        for x in self.variables:
            if x in self._derived:
                terms[x.name] = renamed(self._derived[x], terms)
            else:
                name = names.get(x) or "an axis with no name"
                terms[x.name] = name = f"{name} ({x.name})" if name in axes else name
                axes[name] = Axis(self._values[x.name])
        facts = [term if holds else ["not", term] for term, holds in self._guards.values()]
        variables = {x: terms[x.name] for x in self.variables}
        return Sizing(axes, variables, [renamed(fact, terms) for fact in facts])

    def axis_or_number(self, position: int) -> str | float:
        """What an export knows the call's number at that position as."""
        x = self._observed[position]
        return str(self.sizing().variables[x]) if isinstance(x, Var) else x[0]

    def values_for(self, numbers: Sequence[float]) -> tuple[int, ...] | None:
        """Those of the variables in a call that observed these, or None if a guard fails."""
        found: dict[str, int] = {}
        for expected, number in zip(self._observed, numbers, strict=True):
            if not isinstance(expected, Var):
                if expected != (number,):
                    return None
            elif found.setdefault(expected.name, int(number)) != number:
                return None
        for x in self.variables:
            if x in self._derived:
                found[x.name] = evaluate(self._derived[x], found)
            if not x.low <= found[x.name] <= x.high:
                return None
        if any(bool(evaluate(term, found)) != outcome for term, outcome in self._guards.values()):
            return None
        return tuple(found[x.name] for x in self.variables)
