"""Which dimensions each of a program's values and terms varies along."""

from __future__ import annotations

from tilewright.ir.expr import Expr, Var
from tilewright.tensor.tile import Tile, index_of
from tilewright.tiles import ir


class Dimensions:
    """`extents` has the largest tile along each dimension that some loop cuts."""

    def __init__(self, program: ir.TileProgram) -> None:
        nests = [program.tiles, *(loop.nest for loop in ir.find(program.body, ir.Loop))]
        self.extents = Tile(item for nest in reversed(nests) for item in nest.extents.items())
        self.sizes = Tile(item for nest in reversed(nests) for item in nest.sizes.items())
        self._of: dict[object, frozenset[str]] = {index_of(d): frozenset([d]) for d in self.extents}
        for statement in ir.walk(program.body):
            for each in (*getattr(statement, "loads", ()), statement):
                self.add(each)

    def add(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Load():
                self._of[statement.value] = self.of(statement.source)
            case ir.Start():
                self._of[statement.value] = frozenset(statement.dims)
            case ir.Reduce():
                self._of[statement.value] = self.of(statement.term).difference(statement.dims)
            case ir.Gathered():
                new = (self.of(x) for x in statement.at.values() if isinstance(x, Expr))
                old = self.of(statement.term).difference(statement.at)
                self._of[statement.value] = old.union(*new)
            case ir.Store():
                self._of |= dict.fromkeys(statement.written, self.of(statement.target))
            case ir.Map() | ir.SumOfShares():
                self._of[statement.value] = self.of(statement.term)

    def of(self, operand: ir.Operand) -> frozenset[str]:
        if not isinstance(operand, Expr):
            return frozenset(ir.dims_of(operand))
        return frozenset[str]().union(*(self._of.get(leaf, ()) for leaf in operand.free))

    def values_in(self, term: Expr) -> list[Var]:
        leaves = (x for x in term.free if isinstance(x, Var) and x.name.startswith("%"))
        return sorted((x for x in leaves if x in self._of), key=lambda value: value.name)
