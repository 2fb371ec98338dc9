"""PyTorch's symbolic sizes as index expressions.

Sums and products carry over. Any other part, such as a convolution's `(s - 1) // 2`, becomes a
variable of its own, whose value is worked out for each call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from tilewright.graph.ops import maps
from tilewright.graph.ops.sizes import size_variable
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Function, Index, Var
from tilewright.ir.types import F64

_ON_FLOATS: dict[str, Callable[..., Expr]] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "FloatTrueDiv": operator.truediv,
    "IntTrueDiv": operator.truediv,
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": partial(values.unary, Function.SQRT),
}


class Unsupported(Exception):
    """An operator is left to PyTorch, for this reason."""


def function_of(symbols: Sequence[sympy.Symbol], terms: Sequence[Any]) -> Callable[..., Any]:
    """It takes the symbols' values, and returns the terms' in a tuple."""
    printed = "".join(f"{PythonPrinter().doprint(sympy.sympify(term))}, " for term in terms)
    function: Callable[..., Any] = eval(  # as Dynamo evaluates its guards
        f"lambda {', '.join(map(str, symbols))}: ({printed})", dict(SYMPY_INTERP)
    )
    return function


class Sizes:
    """For calls like one whose symbols have these `examples`, or for only that call if
    `is_fixed`."""

    def __init__(self, examples: Mapping[sympy.Symbol, int], is_fixed: bool) -> None:
        self.examples, self._is_fixed = examples, is_fixed
        self.variables: dict[Var, sympy.Expr] = {}
        self._atoms: dict[sympy.Expr, Index] = {}
        self._indices: dict[sympy.Expr, Index] = {}

    def example_of(self, term: sympy.Expr) -> Any:
        if not term.free_symbols <= self.examples.keys():
            raise Unsupported("a size depends on data")
        return function_of([*self.examples], [term])(*self.examples.values())[0]

    def index(self, size: int | torch.SymInt) -> Index:
        if isinstance(size, int):
            return size
        term = size.node.expr
        if self._is_fixed or term.is_number:
            return int(term if term.is_number else self.example_of(term))
        if term not in self._indices:
            self._indices[term] = arith.plain(self._converted(term, size.node.shape_env))
        return self._indices[term]

    def number(self, x: torch.SymFloat | torch.SymBool) -> Any:
        """A Python number, or a float64 expression of sizes."""
        term = x.node.expr
        if self._is_fixed or not term.free_symbols:
            return self.example_of(term)
        return self._real(term, x.node.shape_env)

    def _real(self, term: sympy.Expr, facts: Any) -> Expr:
        if term.is_number:
            return values.constant(float(term), F64)
        if getattr(term, "is_integer", False):
            return maps.number(self._converted(term, facts), F64)
        if (function := _ON_FLOATS.get(type(term).__name__)) is None:
            raise Unsupported("a number depends on the sizes")
        return function(*(self._real(part, facts) for part in term.args))

    def _converted(self, term: sympy.Expr, facts: Any) -> Index:
        if term.is_Integer:
            return int(term)
        if term in self._atoms:
            return self._atoms[term]
        shift, atom = term.as_coeff_Add()
        if atom.is_Add or atom.is_Mul or (atom.is_Pow and atom.exp.is_Integer and atom.exp > 0):
            if not all(number.is_Integer for number in term.atoms(sympy.Rational)):
                raise Unsupported("a size is a fraction")
            parts = [atom.base] * int(atom.exp) if atom.is_Pow else atom.args
            each = [self._converted(part, facts) for part in parts]
            return (sum(each) if atom.is_Add else arith.product(each)) + int(shift)
        if atom not in self._atoms:
            # With its shift, so that a size is one variable and not a sum.
            own = atom if atom.is_Symbol else term
            self._atoms[atom] = self._variable(own, facts) - int(own - atom)
        return self._atoms[atom] + int(shift)

    def _variable(self, term: sympy.Expr, facts: Any) -> Var:
        low = int(max(1, facts.bound_sympy(term).lower))
        variable = size_variable(f"size{len(self.variables)}", int(self.example_of(term)), low)
        self.variables[variable] = term
        return variable

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return function_of([*self.examples], [*self.variables.values()])

    def values_for(self, symbols: Sequence[int]) -> tuple[int, ...] | None:
        """Those of the variables, or None if such a call is out of their range."""
        if self._is_fixed:
            return () if [*symbols] == [*self.examples.values()] else None
        found = tuple(map(int, self._function(*symbols)))
        pairs = zip(self.variables, found, strict=True)
        return found if all(x.low <= value <= x.high for x, value in pairs) else None
