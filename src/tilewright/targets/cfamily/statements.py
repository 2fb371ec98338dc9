"""Scopes and assignments as C. Every other statement is the dialect's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import groupby

from tilewright.ir import stmt as s
from tilewright.ir.expr import Expr
from tilewright.ir.types import S64, Space
from tilewright.ir.walk import statements_of
from tilewright.targets.cfamily.expressions import ExpressionPrinter, is_wide

# A longer loop is already unrolled as far as its schedule wants.
_UNROLLABLE_STATEMENTS = 24


def indented(lines: Iterable[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


class StatementPrinter(ABC):
    def __init__(self, expressions: ExpressionPrinter) -> None:
        self.expressions = expressions

    def text(self, node: Expr) -> str:
        return self.expressions.text(node)

    @abstractmethod
    def instructions(self, run: list[s.Stmt]) -> Iterable[str]:
        """Neighbouring statements of one class, so that a dialect can print them as one."""

    def assignments(self, run: list[s.Set]) -> Iterable[str]:
        return (f"{self.text(stmt.slot)} = {self.text(stmt.value)};" for stmt in run)

    def _scope(self, head: str, body: s.Block) -> Iterator[str]:
        yield f"{head} {{"
        yield from indented(self.lines(body))
        yield "}"

    def _loop(self, loop: s.For) -> Iterator[str]:
        index, stop = self.text(loop.index), f"{self.text(loop.index)}stop"
        wide = is_wide(loop.stop + loop.step) or is_wide(loop.start)
        type_ = self.expressions.type_names[S64.name] if wide else "int"
        inside = statements_of(loop.body)
        waits = any(isinstance(stmt, s.AwaitMbarrier | s.Barrier) for stmt in inside)
        if waits or len(inside) > _UNROLLABLE_STATEMENTS:
            yield "#pragma unroll 1"
        start = f"{type_} {index} = {self.text(loop.start)}, {stop} = {self.text(loop.stop)}"
        head = f"for ({start}; {index} < {stop}; {index} += {self.text(loop.step)})"
        yield from self._scope(head, loop.body)

    def _structure(self, stmt: s.Stmt) -> Iterator[str]:
        match stmt:
            case s.Let(var, value):
                yield f"{self.expressions.type_of(var)} {self.text(var)} = {self.text(value)};"
            case s.Alloc(buffer) if buffer.space is Space.REGISTER:
                yield self.expressions.declaration(buffer)
            case s.For():
                yield from self._loop(stmt)
            case s.While(condition, body):
                yield from self._scope(f"while ({self.text(condition)})", body)
            case s.If(condition, body, otherwise):
                yield from self._scope(f"if ({self.text(condition)})", body)
                yield from self._scope("else", otherwise) if otherwise else ()

    def lines(self, block: s.Block) -> Iterator[str]:
        for kind, group in groupby(block, type):
            run = list(group)
            if kind is s.Set:
                yield from self.assignments([stmt for stmt in run if isinstance(stmt, s.Set)])
            elif kind in (s.Let, s.Alloc, s.For, s.While, s.If):
                yield from (line for stmt in run for line in self._structure(stmt))
            else:
                yield from self.instructions(run)
