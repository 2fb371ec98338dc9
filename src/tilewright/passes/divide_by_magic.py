"""Divides by run-time sizes with a multiplication and a shift.

The host computes each divisor's magic and passes it as a parameter. Quotients and
remainders are bound to variables, which keep the bounds that the new arithmetic would hide.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.ir import arith
from tilewright.ir.expr import Binary, Const, Expr, Op, Var, variable
from tilewright.ir.kernel import Derived, Kernel
from tilewright.ir.magic import DIVIDEND_LIMIT
from tilewright.ir.rewrite import rebuild
from tilewright.ir.stmt import Block, Let, Stmt, While
from tilewright.ir.types import INDEX
from tilewright.ir.walk import map_blocks, map_expressions
from tilewright.passes.analysis import Names, reads_registers


def divide_by_magic(kernel: Kernel) -> Kernel:
    sizes = {p for p in kernel.parameters if p.type is INDEX} - {d.var for d in kernel.derived}
    if not sizes:
        return kernel
    divider = _Divider(sizes, Names.of(kernel))
    body = divider.visit_block(kernel.body, {})
    added = tuple(Derived(var, divisor, is_magic=True) for divisor, var in divider.magics.items())
    parameters = (*kernel.parameters, *divider.magics.values())
    return replace(kernel, body=body, parameters=parameters, derived=kernel.derived + added)


def _magic_name(divisor: Expr) -> str:
    match divisor:
        case Var(name):
            return f"{name}_magic"
        case Binary(Op.DIV, rounded, Const(c)) if isinstance(size := rounded - (c - 1), Var):
            return f"{size.name}_divup_{c}_magic"
    return "divisor_magic"


class _Divider:
    def __init__(self, sizes: set[Var], names: Names) -> None:
        self._sizes = sizes
        self._names = names
        self.magics: dict[Expr, Var] = {}

    def visit_block(self, block: Block, outer: dict[Expr, Expr]) -> Block:
        known = dict(outer)
        result: list[Stmt] = []
        for stmt in block:
            if not isinstance(stmt, While):  # its condition has no place for a `Let`
                stmt = self._visit_statement(stmt, known, result)
            result.append(map_blocks(stmt, partial(self.visit_block, outer=known)))
        return tuple(result)

    def _visit_statement(self, stmt: Stmt, known: dict[Expr, Expr], lets: list[Stmt]) -> Stmt:
        passing: dict[Expr, Expr] = {}  # what reads a register is known for this statement only

        def visit(node: Expr) -> Expr:
            if self._sizes.isdisjoint(node.free):
                return node
            done = passing if reads_registers(node) else known
            if node not in done:
                done[node] = rewrite(node)
            return done[node]

        def rewrite(node: Expr) -> Expr:
            if not (isinstance(node, Binary) and self._divides_by_sizes(node)):
                return rebuild(node, [visit(operand) for operand in node.operands])
            x, divisor = node.operands
            if node.op is Op.DIV:
                stem, value = "quotient", self._quotient(visit(x), divisor)
            else:
                stem, value = "remainder", visit(x) - visit(arith.divide(x, divisor)) * divisor
            var = self._names.variable_for(stem, node)
            lets.append(Let(var, value))
            return var

        return map_expressions(stmt, visit)

    def _divides_by_sizes(self, node: Binary) -> bool:
        x, divisor = node.operands
        return (
            node.op in (Op.DIV, Op.MOD)
            and node.type.scalar is INDEX
            and bool(divisor.free)
            and divisor.free <= self._sizes
            and 0 <= x.low <= x.high < DIVIDEND_LIMIT
        )

    def _quotient(self, x: Expr, divisor: Expr) -> Expr:
        if divisor not in self.magics:
            self.magics[divisor] = variable(self._names.fresh(_magic_name(divisor)), low=0)
        return Binary(Op.DIV_MAGIC, x, self.magics[divisor])
