"""Sums over the keys that stay in a thread's cache, and shrink when a higher score turns up."""

from __future__ import annotations

from tilewright.builder.long_sums import MOST_PLAIN_BLOCKS, rounded_away
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Var
from tilewright.schedules.cpu.attention.blocks import Matrix, scratch
from tilewright.schedules.cpu.attention.scoring import BlockScoring
from tilewright.tensor.tile import Tile


class RunningSums:
    """Where there may be many blocks of keys, each sum has a carry, with what it rounded away."""

    def __init__(self, scoring: BlockScoring, name: str, sizes: Tile) -> None:
        self._scoring, matrix = scoring, Matrix(scoring.views.real, sizes)
        longest = max(scoring.block_terms, MOST_PLAIN_BLOCKS * scoring.block.extent("j"))
        is_long = arith.as_index(scoring.views.keys).high > longest
        self.staged = scratch(scoring.t, name, matrix)
        self._carry = scratch(scoring.t, "carry", matrix) if is_long else None

    def read(self) -> Var:
        return self._scoring.read(self.staged)

    def clear(self) -> None:
        for each in filter(None, (self.staged, self._carry)):
            self._scoring.t.store(each, values.constant(0, self._scoring.views.real))

    def add(self, shrinking: Expr, term: Expr) -> None:
        t = self._scoring.t
        if not self._carry:
            t.store(self.staged, values.fma(self.read(), shrinking, term))
            return
        part = t.map(values.fma(self._scoring.read(self._carry), shrinking, term))
        shrunk = t.map(self.read() * shrinking)
        t.store(self._carry, rounded_away(shrunk, part, shrunk + part))
        t.store(self.staged, shrunk + part)
