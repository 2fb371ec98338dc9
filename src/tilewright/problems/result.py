"""Where an operation's values go, and what happens to each on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.ir.expr import Expr, Var
from tilewright.ir.types import F32, F64, Type
from tilewright.problems.access import Access
from tilewright.problems.formula import Formula, evaluate, promote
from tilewright.problems.operations import Elementwise, unchanged
from tilewright.problems.stored import Stored
from tilewright.tensor.view import View


@dataclass(frozen=True)
class Result:
    """`output = formula(value + bias, *operands)`; the bias and the operands broadcast."""

    output: Stored
    bias: Stored | None = None
    operands: tuple[Stored, ...] = ()
    formula: Formula | None = None
    numbers: tuple[Var, ...] = ()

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
        """The type of the epilogue's floats."""
        return F64 if F64 in (value_type, self.output.type) else F32

    def epilogue(self, value_type: Type) -> Elementwise:
        """A function of the value and of `inputs`."""
        if self.bias is None and self.formula is None:
            return unchanged
        real = self.real_type(value_type)

        def finish(value: Expr, *loaded: Expr) -> Expr:
            if self.bias is not None:
                total, bias = promote([value, loaded[0]], real)
                value, loaded = total + bias, loaded[1:]
            if self.formula is None:
                return value
            return evaluate(self.formula, [value, *loaded], self.numbers, real)

        return finish
