"""Expressions as C. A dialect supplies its type names and what C has no operator for.

A lane is a thread here, so per-lane and uniform values print alike. Floats narrower than 32 bits
are held as their bits. An index takes 32 bits wherever its bounds allow.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from tilewright.ir import expr as e
from tilewright.ir.expr import Buffer, Expr, Op
from tilewright.ir.types import F32, F64, S32, S64, U32, U64, UNSIGNED_OF_BITS, Kind, Type

_INT_RANGE = range(-(2**31) + 1, 2**31)


def is_wide(value: Expr | Buffer) -> bool:
    return value.low not in _INT_RANGE or value.high not in _INT_RANGE


def _needs_wide(node: Expr) -> bool:
    """Whether any step of working the node out may pass 32 bits."""
    if isinstance(node, e.Sum):
        reach = sum(abs(c) * max(1, atom.high, -atom.low) for atom, c in node.terms)
        return reach + abs(node.constant) not in _INT_RANGE
    indices = [x for x in (node, *node.operands) if x.type.kind is Kind.INDEX]
    return any(map(is_wide, indices))


class ExpressionPrinter(ABC):
    type_names: Mapping[str, str]

    @abstractmethod
    def call(self, node: e.Unary | e.Binary | e.Fma | e.Shuffle, operands: list[str]) -> str:
        """A float function, minimum or maximum, a fused multiply-add, or a shuffle."""

    @abstractmethod
    def convert(self, text: str, source: Type, target: Type) -> str: ...

    @abstractmethod
    def reinterpret(self, text: str, source: Type, target: Type) -> str: ...

    @abstractmethod
    def address_of(self, buffer: Buffer) -> str: ...

    def type_of(self, value: Expr | Buffer) -> str:
        if value.type.kind is Kind.INDEX:
            return self.type_names[(S64 if is_wide(value) else S32).name]
        return self.type_names[value.type.name]

    def name_of(self, leaf: e.Var | Buffer) -> str:
        """The suffix keeps a name clear of the language's own."""
        return f"{leaf.name}_"

    def declaration(self, buffer: Buffer) -> str:
        return f"{self.type_of(buffer)} {self.name_of(buffer)}[{buffer.count}];"

    def _as(self, type_: Type, text: str) -> str:
        return f"({self.type_names[type_.name]})({text})"

    def _index(self, node: Expr, wide: bool) -> str:
        text = self.text(node)
        return self._as(S64, text) if wide and not is_wide(node) else text

    def _constant(self, node: e.Const) -> str:
        type_, value = node.type, node.value
        if type_.kind is Kind.BOOL:
            return "true" if value else "false"
        if type_.kind is Kind.INDEX:
            return f"({value})" if value < 0 else str(value)
        if type_.is_integer:
            return self._as(type_, f"{int(value) % 2**type_.bits:#x}U")
        if type_.bits < 32:
            exact = self._constant(e.Const(value, F64))
            return "0" if str(value) == "0.0" else self.convert(exact, F64, type_)
        with np.errstate(over="ignore"):
            rounded = np.array(value, type_.numpy_name)
        if math.isfinite(rounded):
            return f"({float(rounded)!r}{'f' * (type_ is F32)})"
        bits = UNSIGNED_OF_BITS[type_.bits]
        return self.reinterpret(f"{int(rounded.view(bits.numpy_name)):#x}U", bits, type_)

    def _index_operation(self, node: Expr) -> str:
        wide = _needs_wide(node)
        signed, unsigned = (S64, U64) if wide else (S32, U32)
        if isinstance(node, e.Sum):
            parts = [self._index(x, wide) + (f" * {c}" if c != 1 else "") for x, c in node.terms]
            text = " + ".join(parts + [str(node.constant)] * bool(node.constant))
        elif isinstance(node, e.Product):
            text = " * ".join(self._index(factor, wide) for factor in node.factors)
        else:
            assert isinstance(node, e.Binary)
            a, b = (self._index(side, wide) for side in node.operands)
            divides = node.op in (Op.DIV, Op.MOD)
            if node.op is Op.WITHIN:
                return f"({self._as(unsigned, a)} < {self._as(unsigned, b)})"
            if node.op is Op.DIV_MAGIC:
                multiplier = f"max({self._as(U32, b)}, 1U)"
                text = self._as(S64, f"{self._as(U64, a)} * {multiplier} >> ({b} >> 32)")
            elif node.op in (Op.MIN, Op.MAX):
                text = f"{node.op.value}({self._as(signed, a)}, {self._as(signed, b)})"
            elif divides and node.left.low >= 0:
                text = self._as(signed, f"{self._as(unsigned, a)} {node.op.value} {b}")
            elif node.op is Op.DIV:
                text = f"{a} / {b} - ({a} % {b} < 0)"
            elif node.op is Op.MOD:
                text = f"{a} % {b} + ({a} % {b} < 0 ? {b} : 0)"
            else:
                text = f"{a} {node.op.value} {b}"
        narrows = wide and node.type.kind is Kind.INDEX and not is_wide(node)
        return self._as(S32, text) if narrows else f"({text})"

    def _binary(self, node: e.Binary) -> str:
        kind, (a, b) = node.left.type.kind, map(self.text, node.operands)
        if node.op in (Op.MIN, Op.MAX):
            return self.call(node, [a, b]) if kind is Kind.FLOAT else f"{node.op.value}({a}, {b})"
        if node.op in (Op.FMOD, Op.POW):
            return self.call(node, [a, b])
        if node.op is Op.QUOTIENT:
            return f"({a} / {b})"
        if kind is Kind.SIGNED and node.op in (Op.ADD, Op.SUB, Op.MUL, Op.SHL):
            wrapping = UNSIGNED_OF_BITS[node.type.bits]
            return self._as(node.type, f"{self._as(wrapping, a)} {node.op.value} {b}")
        return f"({a} {node.op.value} {b})"

    def _cast(self, node: e.Cast) -> str:
        operand, target = node.operand, node.target
        source = operand.type.scalar
        if Kind.POINTER in (source.kind, target.kind) or (
            target.kind is Kind.INDEX and source.is_integer
        ):
            return f"({self.type_of(node)})({self.text(operand)})"
        source, target = (S64 if t.kind is Kind.INDEX else t for t in (source, target))
        return self.convert(self.text(operand), source, target)

    def text(self, node: Expr) -> str:
        match node:
            case e.Const():
                return self._constant(node)
            case e.Var():
                return self.name_of(node)
            case e.Slot(buffer, position):
                return f"{self.name_of(buffer)}[{position}]"
            case e.Sum() | e.Product():
                return self._index_operation(node)
            case e.Binary(_, left):
                is_index = left.type.kind is Kind.INDEX
                return self._index_operation(node) if is_index else self._binary(node)
            case e.Unary(e.Function.NOT | e.Function.NEG as function, operand):
                return f"({'!' if function is e.Function.NOT else '-'}{self.text(operand)})"
            case e.Unary() | e.Fma() | e.Shuffle():
                return self.call(node, [self.text(operand) for operand in node.operands])
            case e.Select():
                condition, a, b = map(self.text, node.operands)
                return f"({self.type_of(node)})({condition} ? {a} : {b})"
            case e.Cast():
                return self._cast(node)
            case e.Bitcast(operand, target):
                return self.reinterpret(self.text(operand), operand.type.scalar, target)
            case e.Broadcast(operand):
                return self.text(operand)
            case e.Address(buffer):
                return self.address_of(buffer)
            case e.Advance(pointer, offset):
                return f"({self.text(pointer)} + {self.text(offset)})"
            case e.LoadedIndex(pointer, offset, element):
                typed = self.type_names[pointer.type.name].replace(
                    "char", self.type_names[element.name]
                )
                address = f"{self.text(pointer)} + {self.text(offset)}"
                return f"({self.type_of(node)})(*({typed})({address}))"
        raise AssertionError(f"{type(node).__name__} has no C form")
