"""PyTorch's symbolic sizes, and its guards on them, as terms that an export can compute in C."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import sympy

from tilewright.errors import ArgumentError
from tilewright.export.graphs import Axis
from tilewright.ir.expr import MAX_SIZE
from tilewright.targets.host_program import Term


def _chain(operator: str) -> Callable[..., Term]:
    return lambda *terms: reduce(lambda a, b: [operator, a, b], terms)


_FORMS: dict[str, Callable[..., Term]] = {
    "Add": _chain("+"),
    "Mul": _chain("*"),
    "FloorDiv": _chain("/"),
    "CleanDiv": _chain("/"),
    "Mod": _chain("%"),
    "PythonMod": _chain("%"),
    "Max": _chain("max"),
    "Min": _chain("min"),
    "And": _chain("&"),
    "Or": _chain("|"),
    "Not": lambda a: ["not", a],
    "BooleanTrue": lambda: 1,
    "Equality": _chain("=="),
    "Unequality": lambda a, b: ["not", ["==", a, b]],
    "StrictLessThan": _chain("<"),
    "StrictGreaterThan": lambda a, b: ["<", b, a],
    "LessThan": lambda a, b: ["not", ["<", b, a]],
    "GreaterThan": lambda a, b: ["not", ["<", a, b]],
}


def term_for(x: Any, names: Mapping[sympy.Symbol, str]) -> Term:
    if x.is_Integer:
        return int(x)
    if x in names:
        return names[x]
    if x.is_Pow and x.exp.is_Integer and x.exp > 0:
        return ["*", *[term_for(x.base, names)] * int(x.exp)]
    if (form := _FORMS.get(type(x).__name__)) is None:
        raise ArgumentError(
            f"an export cannot compute {x} from the sizes: compile the model with fixed sizes"
        )
    return form(*(term_for(part, names) for part in x.args))


def axis_for(shape_env: Any, symbol: sympy.Symbol, example: int) -> Axis:
    known = shape_env.var_to_range[symbol]
    return Axis(example, int(max(known.lower, -MAX_SIZE)), int(min(known.upper, MAX_SIZE)))


def guards_of(shape_env: Any, names: Mapping[sympy.Symbol, str]) -> Iterator[Term]:
    """What tracing assumed of these symbols, such as the way that a branch on a size went."""
    for guard in shape_env.guards:
        if not (fact := shape_env.replace(guard.expr)).free_symbols.isdisjoint(names):
            yield term_for(fact, names)
