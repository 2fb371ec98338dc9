"""Sums that stay in a thread's cache, and may shrink whenever a term is added."""

from __future__ import annotations

from tilewright.builder.long_sums import rounded_away
from tilewright.ir import values
from tilewright.ir.expr import Expr, Var
from tilewright.schedules.cpu.attention.blocks import Matrix, scratch
from tilewright.schedules.cpu.attention.scoring import BlockScoring
from tilewright.tensor.tile import Tile


class RunningSums:
    """If they are long, each has a carry, with what it has rounded away."""

    def __init__(self, scoring: BlockScoring, name: str, sizes: Tile, is_long: bool) -> None:
        self._scoring, matrix = scoring, Matrix(scoring.views.real, sizes)
        self.staged = scratch(scoring.t, name, matrix)
        self._carry = scratch(scoring.t, "carry", matrix) if is_long else None

    def read(self) -> Var:
        return self._scoring.read(self.staged)

    def clear(self) -> None:
        for each in filter(None, (self.staged, self._carry)):
            self._scoring.t.store(each, values.constant(0, self._scoring.views.real))

    def add(self, shrinking: Expr | float, term: Expr) -> None:
        t = self._scoring.t
        if not self._carry:
            t.store(self.staged, values.fma(self.read(), shrinking, term))
            return
        part = t.map(values.fma(self._scoring.read(self._carry), shrinking, term))
        shrunk = t.map(self.read() * shrinking)
        t.store(self._carry, rounded_away(shrunk, part, shrunk + part))
        t.store(self.staged, shrunk + part)
