"""Questions that several passes ask of a block. A leaf is a variable or a buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from tilewright.ir import arith
from tilewright.ir.expr import Buffer, Expr, Var
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import (
    Alloc,
    Block,
    CopyAsync,
    Descriptor,
    For,
    Let,
    MoveMatrices,
    Multiply,
    Send,
    Send2D,
    Stmt,
    While,
)
from tilewright.ir.walk import expressions_of, statements_of

Leaf: TypeAlias = Var | Buffer
Loop: TypeAlias = For | While
Message: TypeAlias = Send | Send2D | MoveMatrices | CopyAsync  # these have a pointer and an offset


def defined_by(stmt: Stmt) -> Leaf | None:
    if isinstance(stmt, Let):
        return stmt.var
    if isinstance(stmt, Alloc):
        return stmt.buffer
    return stmt.index if isinstance(stmt, For) else None


def written_in(block: Block) -> set[Buffer]:
    return {slot.buffer for stmt in statements_of(block) for slot in stmt.written}


def varying_in(loop: Stmt) -> set[Leaf]:
    """An expression is invariant in the loop if it has none of these."""
    defined = {leaf for stmt in statements_of((loop,)) if (leaf := defined_by(stmt)) is not None}
    return defined | written_in((loop,))


def mentioned_in(block: Block) -> set[Leaf]:
    leaves: set[Leaf] = set()
    for stmt in statements_of(block):
        for expr in expressions_of(stmt):
            leaves |= expr.free
    return leaves


def reads_registers(expr: Expr) -> bool:
    return any(isinstance(leaf, Buffer) for leaf in expr.free)


def has_loop(block: Block) -> bool:
    return any(isinstance(stmt, Loop) for stmt in statements_of(block))


def is_asynchronous_multiply(stmt: Stmt) -> bool:
    return isinstance(stmt, Multiply) and isinstance(stmt.b, Descriptor)


def nodes_in(block: Block) -> set[Expr]:
    """Every distinct expression, in no order."""
    seen: set[Expr] = set()
    level = {expr for stmt in statements_of(block) for expr in expressions_of(stmt)}
    while level:
        seen |= level
        level = {operand for node in level for operand in node.operands} - seen
    return seen


def split_terms(index: Expr, chosen: Callable[[Expr], bool]) -> tuple[Expr, Expr]:
    """The terms whose atoms are chosen, and the others with the constant."""
    terms, constant = arith.terms_of(index)
    first = {atom: terms.pop(atom) for atom in list(terms) if chosen(atom)}
    return arith.from_terms(first), arith.from_terms(terms, constant)


def split_invariant(index: Expr, varying: set[Leaf]) -> tuple[Expr, Expr]:
    """The terms that are invariant and uniform, and the others with the constant."""
    return split_terms(index, lambda atom: atom.type.lanes == 1 and varying.isdisjoint(atom.free))


def inputs_of(kernel: Kernel) -> tuple[Var, ...]:
    return (*kernel.parameters, kernel.group, kernel.subgroup, kernel.lane)


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[Leaf]) -> None:
        self._taken = {leaf.name for leaf in taken}
        self._counts: dict[str, int] = {}

    @classmethod
    def of(cls, kernel: Kernel) -> Names:
        defined = map(defined_by, statements_of(kernel.body))
        return cls([*inputs_of(kernel), *(leaf for leaf in defined if leaf is not None)])

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}{self._counts[stem]}"
        self._taken.add(name)
        return name

    def variable_for(self, stem: str, value: Expr) -> Var:
        """A new variable of which all is known that is known of the value."""
        return Var(self.fresh(stem), value.type, (value.low, value.high, value.multiple), None)
