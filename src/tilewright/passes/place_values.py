"""Computes each value once, in the outermost scope where it is invariant.

    for i:                                      for i:
      for j:                                      v = 64*i + base
        load(base + 64*i + 4*j + 16)    ->        for j:
        load(base + 64*i + 4*j + 32)                v1 = 4*j + v
                                                    load(v1 + 16); load(v1 + 32)

A first walk numbers the values and gives each a depth: that of its deepest operand, but never less
than that of the branch it is in. A register is as deep as its last write, or as the loop that will
write it again, and a write forgets every value that read it. A second walk names the values that
are shared or needed deeper down, and leaves the others inline.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tilewright.ir import arith, values
from tilewright.ir.expr import Advance, Binary, Const, Expr, Op, Product, Sum, Var
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import rebuild
from tilewright.ir.stmt import Alloc, Block, For, If, Let, Stmt, While
from tilewright.ir.types import Kind
from tilewright.ir.walk import blocks_of, expressions_of, map_blocks, map_expressions, statements_of
from tilewright.passes.analysis import Leaf, Names, defined_by, inputs_of, split_terms, written_in

_DEEPEST_NESTING = 64  # C compilers and the interpreter recurse through an expression


def place_values(kernel: Kernel) -> Kernel:
    others = (defined_by(stmt) for stmt in statements_of(kernel.body) if not isinstance(stmt, Let))
    names = Names([*inputs_of(kernel), *(leaf for leaf in others if leaf is not None)])
    return replace(kernel, body=_write(_Numbering().visit_block(kernel.body, floor=0), names))


@dataclass(slots=True, eq=False)
class _Value:
    node: Expr
    operands: Sequence[_Value]
    depth: int
    is_regrouped: bool = False  # the operands are the node's two parts, and not its own operands
    is_inline: bool = False  # written out wherever it is used
    is_used: bool = False
    stem: str = ""  # of its name, if it needs one
    var: Var | None = None
    nesting: int = 0  # of what is written inline

    def use(self, depth: int) -> None:
        if self.is_inline:
            for operand in self.operands:
                operand.use(depth)
        elif self.is_used or depth > self.depth:
            self.stem = self.stem or "v"
        self.is_used = True

    def expression(self) -> Expr:
        if self.var is not None:
            return self.var
        node = self.node
        if not self.operands:
            return node
        operands = [operand.expression() for operand in self.operands]
        if isinstance(node, Var):  # a `Let` that the kernel already had
            return operands[0]
        if operands == [operand.node for operand in self.operands]:
            return node
        if isinstance(node, Binary):  # already simplified, and an `AND` must keep its grouping
            return Binary(node.op, *operands)
        if self.is_regrouped:
            return values.binary(Op.MUL if isinstance(node, Product) else Op.ADD, *operands)
        return rebuild(node, operands)


@dataclass(slots=True)
class _Statement:
    stmt: Stmt
    roots: dict[Expr, _Value]
    scopes: list[_Scope]


@dataclass
class _Scope:
    floor: int  # the depth of the innermost branch, which no value leaves
    items: list[_Value | _Statement] = field(default_factory=list)


class _Numbering:
    def __init__(self) -> None:
        self._scopes: list[_Scope] = []
        self._known: dict[Expr, _Value] = {}
        self._depths: dict[Leaf, int] = {}
        self._readers: defaultdict[Leaf, list[Expr]] = defaultdict(list)

    def visit_block(self, block: Block, floor: int) -> _Scope:
        self._scopes.append(_Scope(floor))
        for stmt in block:
            if isinstance(stmt, Let):
                self._visit_let(stmt)
            else:
                self._visit_statement(stmt)
        return self._close()

    def _close(self) -> _Scope:
        scope = self._scopes.pop()
        for item in scope.items:
            if isinstance(item, _Value):
                self._known.pop(item.node, None)
        return scope

    def _change(self, leaves: Iterable[Leaf], depth: int) -> None:
        for leaf in leaves:
            self._depths[leaf] = depth
            for node in self._readers.pop(leaf, ()):
                self._known.pop(node, None)

    def _visit_let(self, let: Let) -> None:
        operand = self._value(let.value)
        self._change([let.var], self._depth(operand))
        self._remember(self._add(_Value(let.var, [operand], 0, stem=let.var.name)))

    def _visit_statement(self, stmt: Stmt) -> None:
        depth, scope = len(self._scopes) - 1, self._scopes[-1]
        blocks = blocks_of(stmt)
        written = written_in((stmt,)) if blocks else {slot.buffer for slot in stmt.written}
        roots = self._while_roots(stmt, written) if isinstance(stmt, While) else self._roots(stmt)
        if isinstance(stmt, For):
            self._change([stmt.index, *written], depth + 1)
        elif isinstance(stmt, Alloc):
            self._change([stmt.buffer], depth)
        floor = depth + 1 if isinstance(stmt, If) else scope.floor
        inner = [self.visit_block(block, floor) for block in blocks]
        self._change(written, depth)
        scope.items.append(_Statement(stmt, roots, inner))

    def _roots(self, stmt: Stmt) -> dict[Expr, _Value]:
        roots = {}
        for expr in expressions_of(stmt):
            if expr.operands or isinstance(expr, Var):
                roots[expr] = self._value(expr)
                roots[expr].use(len(self._scopes) - 1)
        return roots

    def _while_roots(self, loop: While, written: Iterable[Leaf]) -> dict[Expr, _Value]:
        """The condition gets a scope that is never written, so what varies in it stays inline."""
        self._change(written, len(self._scopes))
        self._scopes.append(_Scope(self._scopes[-1].floor))
        roots = self._roots(loop)
        self._close()
        return roots

    def _depth(self, value: _Value) -> int:
        return max(value.depth, self._scopes[-1].floor)

    def _value(self, node: Expr) -> _Value:
        if (known := self._known.get(node)) is not None:
            return known
        if not node.operands:
            depth = self._depths.get(next(iter(node.free)), 0) if node.free else 0
            return self._remember(_Value(node, (), depth, is_inline=True))
        parts = self._regroup(node)
        operands = [self._value(operand) for operand in parts or node.operands]
        value = _Value(node, operands, 0, is_regrouped=parts is not None)
        if parts is not None and isinstance(parts[1], Const):
            value.is_inline = True  # the constant can become a displacement
        elif parts is not None and isinstance(parts[0], Sum) and parts[0].type is not node.type:
            operands[0].use(0)  # a second use names it, or it would merge with the per-lane terms
        elif not node.free and isinstance(node.operands[0], Const) and len(operands) == 1:
            value.is_inline = True
        return self._remember(self._add(value))

    def _add(self, value: _Value) -> _Value:
        """Puts the value before the statement that its scope has reached."""
        value.depth = max(self._scopes[-1].floor, *[operand.depth for operand in value.operands])
        if not value.is_inline:
            for operand in value.operands:
                operand.use(value.depth)
            value.nesting = 1 + max(0 if x.stem else x.nesting for x in value.operands)
            if value.nesting > _DEEPEST_NESTING:
                value.stem = "v"
        self._scopes[value.depth].items.append(value)
        return value

    def _remember(self, value: _Value) -> _Value:
        self._known[value.node] = value
        for leaf in value.node.free:
            self._readers[leaf].append(value.node)
        return value

    def _regroup(self, node: Expr) -> tuple[Expr, Expr] | None:
        """An associative node as what can be computed earlier, and the rest."""
        if isinstance(node, Sum):
            if node.constant:
                return arith.from_terms(dict(node.terms)), arith.as_index(node.constant)
            if early := self._earlier(node.operands):
                return split_terms(node, early.__contains__)
        elif isinstance(node, Advance):
            terms, constant = arith.terms_of(node.offset_bytes)
            if constant:
                return node.pointer + arith.from_terms(terms), arith.as_index(constant)
            early = self._earlier([node.pointer, *terms])
            if node.pointer in early:
                outer, inner = split_terms(node.offset_bytes, early.__contains__)
                return node.pointer + outer, inner
        elif isinstance(node, Product):
            if early := self._earlier(node.factors):
                return arith.monomial(early), arith.monomial(_without(node.factors, early))
        elif isinstance(node, Binary) and node.op is Op.AND and node.type.kind is Kind.BOOL:
            tests = arith.split_on(Op.AND, node)
            if early := self._earlier(tests):
                return values.all_of(early), values.all_of(_without(tests, early))
        return None

    def _earlier(self, parts: Sequence[Expr]) -> list[Expr]:
        """The uniform parts if only some are, and otherwise all but the deepest."""
        uniform = [part for part in parts if part.type.lanes == 1]
        if 0 < len(uniform) < len(parts):
            return uniform
        depths = [self._depth(self._value(part)) for part in parts]
        return [part for part, depth in zip(parts, depths, strict=True) if depth < max(depths)]


def _without(parts: Sequence[Expr], removed: list[Expr]) -> list[Expr]:
    return [part for part in parts if part not in removed]


def _write(scope: _Scope, names: Names) -> Block:
    block: list[Stmt] = []
    for item in scope.items:
        if isinstance(item, _Statement):
            block.append(_write_statement(item, names))
        elif item.stem and item.is_used:
            value = item.expression()
            item.var = names.variable_for(item.stem, item.node)
            block.append(Let(item.var, value))
    return tuple(block)


def _write_statement(item: _Statement, names: Names) -> Stmt:
    stmt = item.stmt
    new = {expr: value.expression() for expr, value in item.roots.items()}
    if any(after is not before for before, after in new.items()):
        stmt = map_expressions(stmt, lambda expr: new.get(expr, expr))
    scopes = iter(item.scopes)
    return map_blocks(stmt, lambda _: _write(next(scopes), names))
