"""Where an operation's values go, and what happens to each on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.ir.expr import Expr, Var, variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F32, F64, S32, Type
from tilewright.problems.access import Access
from tilewright.problems.arithmetic.numbers import convert, element
from tilewright.problems.arithmetic.operators import to_store, with_bias
from tilewright.problems.arithmetic.promotion import Precision
from tilewright.problems.formula import (
    Formula,
    evaluate,
    exact_inputs,
    exact_positions,
    needs_float64,
    shows_float32,
)
from tilewright.problems.operations import Elementwise, unchanged
from tilewright.problems.stored import Stored
from tilewright.tensor.view import View

_SAME: Formula = (("input", 0),)


def epilogue_input(number: int, type_: Type) -> Var:
    """In a `Result.term`: the value is number 0, and the operands follow."""
    return variable(f"input{number}", type_)


@dataclass(frozen=True)
class Result:
    """`output = formula(value + bias, *operands)`; the bias and the operands broadcast.

    A graph, whose types are settled already, gives a `term` in place of a bias and a formula. Its
    value may have a `narrow` type, whose bound on error is then enough for a wider output.
    """

    output: Stored
    bias: Stored | None = None
    operands: tuple[Stored, ...] = ()
    formula: Formula | None = None
    numbers: tuple[Var, ...] = ()
    booleans: frozenset[int] = frozenset()  # the operands whose bytes are bools
    term: Expr | None = None
    narrow: Type | None = None

    @property
    def inputs(self) -> tuple[Stored, ...]:
        return self.operands if self.bias is None else (self.bias, *self.operands)

    def arranged(self, order: Sequence[int | None]) -> Result:
        """With the axes of the output, and of all that broadcasts against it, rearranged."""

        def arrange(tensor: Stored) -> Stored:
            return tensor.with_rank(self.output.rank).arranged(order)

        return replace(
            self,
            output=arrange(self.output),
            bias=self.bias and arrange(self.bias),
            operands=tuple(map(arrange, self.operands)),
        )

    def input_views(self, access: Access) -> tuple[View, ...]:
        return tuple(map(access.broadcast_view, self.inputs))

    def real_type(self, value_type: Type) -> Type:
        """The type in which a sum is scaled or averaged, ahead of the epilogue."""
        is_whole = value_type.is_integer and shows_float32(self.output.type)
        return F64 if is_whole else self._least_float(value_type)

    def _least_float(self, value_type: Type) -> Type:
        return F64 if F64 in (value_type, self.output.type) else F32

    def epilogue(self, value_type: Type, largest: int | None = None) -> Elementwise:
        """A function of the value and of `inputs`. `largest` bounds an integer value's size."""
        if (term := self.term) is not None:
            own = next((x for x in (S32, F64) if epilogue_input(0, x) in term.free), F32)
            types = [own, *(x.type for x in self.operands)]
            leaves = [epilogue_input(number, type_) for number, type_ in enumerate(types)]
            return lambda value, *loaded: substitute(
                term, dict(zip(leaves, (convert(value, types[0]), *loaded), strict=True))
            )
        if self.bias is None and self.formula is None:
            return unchanged
        real, stored, steps = self._least_float(value_type), self.output.type, self.formula or _SAME
        is_exact = shows_float32(stored)
        exact = exact_positions(steps, is_exact, stored.is_integer and not is_exact)

        def finish(value: Expr, *loaded: Expr) -> Expr:
            total = element(value, largest=largest)
            if self.bias is not None:
                precision = Precision(real, 0 in exact_inputs(steps, exact))
                total, loaded = with_bias(total, element(loaded[0]), precision), loaded[1:]
            inputs = [total, *(element(x, i in self.booleans) for i, x in enumerate(loaded))]
            result = evaluate(steps, inputs.__getitem__, self.numbers, real, exact)
            return to_store(result, stored, Precision(real, is_exact))

        return finish

    def takes_float64_numbers(self, value_type: Type) -> bool:
        """Whether the epilogue would lose anything if `numbers` were float32."""
        types = [value_type, *(x.type for x in self.inputs)]
        elements = [variable(f"element{i}", type_) for i, type_ in enumerate(types)]
        return needs_float64(self.numbers, [self.epilogue(value_type)(*elements)])
