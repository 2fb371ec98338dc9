"""Index arithmetic. What depends on the lane alone is worked out here, to a constant vector.

Sums and products may wrap at the width of their result, which the bounds say is wide enough.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from tilewright.ir import magic
from tilewright.ir.expr import COMPARISONS, Binary, Const, Expr, Op
from tilewright.targets.cpu.representation import element_holding, index_element
from tilewright.targets.cpu.ssa import FunctionWriter, Value, constant, constants, known_lanes

_MEANINGS: dict[Op, Callable[[int, int], int]] = {
    Op.DIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.MIN: min,
    Op.MAX: max,
    Op.XOR: operator.xor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.WITHIN: lambda x, limit: 0 <= x < limit,
    Op.DIV_MAGIC: magic.divide,
}
_PREDICATES = {Op.LT: "slt", Op.LE: "sle", Op.EQ: "eq", Op.NE: "ne", Op.WITHIN: "ult"}


class Term(NamedTuple):
    atom: Expr
    value: Value
    factor: int


class Parts(NamedTuple):
    """A sum, split by when its terms are known. `known` has one entry, or one for each lane."""

    known: tuple[int, ...]
    uniform: Value | None
    varying: list[Term]


def fold(meaning: Callable[..., int], operands: Sequence[Value]) -> list[int] | None:
    """Each lane's result, if all the operands are constants."""
    lanes = max(x.lanes for x in operands)
    columns = [column for x in operands if (column := known_lanes(x, lanes))]
    return list(map(meaning, *columns)) if len(columns) == len(operands) else None


class Indices:
    def __init__(self, code: FunctionWriter) -> None:
        self.code = code

    def of(self, node: Expr, numbers: Sequence[int]) -> Value:
        return constants(numbers, element_holding(node, len(set(numbers))))

    def split(self, terms: Iterable[Term], offset: int) -> Parts:
        known: tuple[int, ...] = (offset,)
        uniform, varying = [], []
        for term in terms:
            lanes = max(len(known), term.value.lanes)
            if numbers := known_lanes(term.value, lanes):
                pairs = zip(known * (lanes // len(known)), numbers, strict=True)
                known = tuple(total + number * term.factor for total, number in pairs)
            elif term.value.lanes == 1:
                uniform.append(term)
            else:
                varying.append(term)
        return Parts(known, self._total(uniform, "i64") if uniform else None, varying)

    def _total(self, terms: Iterable[Term], element: str) -> Value:
        scaled = []
        for _, value, factor in terms:
            x = self.code.resize(value, element)
            scaled.append(x if factor == 1 else self.code.binary("mul", x, factor))
        return self._add(scaled)

    def _add(self, addends: Sequence[Value]) -> Value:
        return reduce(lambda a, b: self.code.binary("add", a, b), addends)

    def varying_total(self, terms: Sequence[Term]) -> Value:
        """As narrow as these terms alone allow."""
        ends = [sorted((t.atom.low * t.factor, t.atom.high * t.factor)) for t in terms]
        low, high = map(sum, zip(*ends, strict=True))
        return self._total(terms, index_element(terms[0].value.lanes, low, high))

    def sum(self, node: Expr, terms: Sequence[Term], offset: int) -> Value:
        known, uniform, varying = self.split(terms, offset)
        if uniform is None and not varying:
            return self.of(node, known)
        element = element_holding(node, varying[0].value.lanes if varying else len(set(known)))
        addends = [self.code.resize(uniform, element)] if uniform else []
        if varying:
            addends.append(self._total(varying, element))
        # The constant comes last, so that neighbouring offsets share all the rest.
        return self._add([*addends, constants(known, element)] if any(known) else addends)

    def product(self, node: Expr, factors: Sequence[Value]) -> Value:
        if numbers := fold(lambda *column: math.prod(column), factors):
            return self.of(node, numbers)
        element = element_holding(node, max(x.lanes for x in factors))
        resized = [self.code.resize(x, element) for x in sorted(factors, key=lambda x: x.lanes)]
        return reduce(lambda a, b: self.code.binary("mul", a, b), resized)

    def binary(self, node: Binary, a: Value, b: Value) -> Value:
        code, op = self.code, node.op
        if numbers := fold(_MEANINGS[op], (a, b)):
            return self.of(node, numbers)
        lanes = max(a.lanes, b.lanes)
        low, high = min(node.left.low, node.right.low), max(node.left.high, node.right.high)
        element = "i64" if op is Op.DIV_MAGIC else index_element(lanes, low, high)
        a, b = code.resize(a, element), code.resize(b, element)
        if op in COMPARISONS:
            return code.compare(_PREDICATES[op], a, b)
        if op is Op.DIV_MAGIC:
            multiplier = code.intrinsic("umax", code.binary("and", b, 0xFFFFFFFF), 1)
            scaled = code.binary("mul", code.binary("and", a, 0xFFFFFFFF), multiplier)
            result = code.binary("lshr", scaled, code.binary("lshr", b, 32))
        elif op in (Op.DIV, Op.MOD):
            result = self._divide(node, a, b)
        elif op is Op.XOR:
            result = code.binary("xor", a, b)
        else:
            result = code.intrinsic("smin" if op is Op.MIN else "smax", a, b)
        return code.resize(result, element_holding(node, lanes))

    def _divide(self, node: Binary, a: Value, b: Value) -> Value:
        code = self.code
        if isinstance(node.right, Const) and (divisor := int(node.right)).bit_count() == 1:
            if node.op is Op.MOD:
                return code.binary("and", a, divisor - 1)
            return code.binary("ashr", a, divisor.bit_length() - 1)
        if node.left.low >= 0:
            quotient = code.binary("udiv", a, b)
        else:  # a // b is ~(~a // b), and one of a and ~a is not negative
            sign = code.binary("ashr", a, constant(a.bits - 1, a.element))
            quotient = code.binary("xor", code.binary("udiv", code.binary("xor", a, sign), b), sign)
        if node.op is Op.DIV:
            return quotient
        return code.binary("sub", a, code.binary("mul", quotient, b))
