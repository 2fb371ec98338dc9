"""Working out small tensors while importing, so that shape arithmetic needs no kernel.

An operator has one rule, which makes nodes. Where those are small and read only weights and sizes,
they are evaluated here, to numbers or to expressions of the sizes. So `Reshape(x, Concat(Gather(
Shape(x), 0), -1))` is a view whose first size is the batch's own variable.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from tilewright.graph.nodes import Join, Map, Node, Reduce, View, computed, operand, position
from tilewright.graph.ops import maps
from tilewright.ir import arith, values
from tilewright.ir.expr import (
    COMPARISONS,
    Binary,
    Cast,
    Const,
    Expr,
    Function,
    Op,
    Product,
    Select,
    Sum,
    Unary,
    Var,
)
from tilewright.ir.types import BOOL, INDEX, S64, Kind, Type
from tilewright.onnx.sizes import Sizes
from tilewright.onnx.source import Initializer
from tilewright.runtime.frameworks.numpy import numpy_dtype

Element: TypeAlias = Any  # a Python number, or an index expression for a whole one that varies

MOST_ELEMENTS = 64
_EXACT = 2**24  # up to which float32 holds every whole number

_ON_NUMBERS: dict[Op, Callable[[Any, Any], Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: lambda a, b: a / b if isinstance(a, float) else a // b,
    Op.MOD: operator.mod,
    Op.QUOTIENT: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    Op.POW: math.pow,
    Op.MIN: lambda a, b: math.nan if a != a or b != b else min(a, b),
    Op.MAX: lambda a, b: math.nan if a != a or b != b else max(a, b),
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.WITHIN: lambda a, b: 0 <= a < b,
}
_FUNCTIONS: dict[Function, Callable[[Any], Any]] = {
    Function.NOT: operator.not_,
    Function.NEG: operator.neg,
    Function.ABS: abs,
    Function.ROUND: np.rint,
    Function.SQRT: math.sqrt,
}


class _Unknown(Exception):
    """A kernel has to compute it."""


def _is_small(x: Node) -> bool:
    return all(isinstance(n, int) for n in x.shape) and int(x.elements) <= MOST_ELEMENTS


def _points(shape: Sequence[Any]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def _typed(value: Element, type_: Type) -> Element:
    """Rounded or wrapped, as a kernel's arithmetic would."""
    if isinstance(value, Expr) or type_ is INDEX:
        return value
    if type_ is BOOL:
        return bool(value)
    if type_.kind is Kind.FLOAT:
        with np.errstate(all="ignore"):
            return float(numpy_dtype(type_).type(value))
    low, high = type_.limits
    return (value - low) % (high - low + 1) + low


class Known:
    """`elements` has each node's in row-major order, or None."""

    def __init__(self, sizes: Sizes, elements: Mapping[Node, list[Element] | None]) -> None:
        self._sizes, self.elements = sizes, dict(elements)

    def of(self, x: Node) -> list[Element] | None:
        if x not in self.elements:
            self.elements[x] = None
            if _is_small(x) and all(self.of(each) is not None for each in x.inputs):
                try:
                    self.elements[x] = self._computed(x)
                except (_Unknown, ArithmeticError, ValueError):
                    return None
        return self.elements[x]

    def uniform(self, x: Node) -> Const | None:
        """The number that all its elements are, if that is known."""
        if isinstance(x, Map) and isinstance(x.term, Const):
            return x.term
        first, *rest = self.of(x) or [None]
        if first is None or isinstance(first, Expr) or any(repr(y) != repr(first) for y in rest):
            return None
        return values.constant(first, computed(x.type))

    def node_of(self, elements: list[Element], shape: Sequence[int], type_: Type) -> Node:
        """A node that has these elements, and reads no other."""
        wide, flat = computed(type_), arith.as_index(0)
        if not any(isinstance(x, Expr) for x in elements):
            made: Node = Initializer.of(np.array(elements, numpy_dtype(type_)).reshape(shape))
        else:
            for axis, size in enumerate(shape):
                flat = flat * size + position(axis)
            term, *others = (
                maps.converted(maps.number(x, S64), wide)
                if isinstance(x, Expr)
                else values.constant(x, wide)
                for x in elements
            )
            for number, other in enumerate(others, 1):
                term = values.select(arith.equal(flat, number), other, term)
            made = maps.mapped(lambda: term, type=type_, shape=shape)
        self.elements[made] = elements
        return made

    def _computed(self, x: Node) -> list[Element]:
        if isinstance(x, Initializer):
            return x.array.ravel().tolist()
        if isinstance(x, View) and x.is_reshape:
            return self.elements[x.inputs[0]] or []
        return [_typed(self._element(x, at), x.type) for at in _points(x.shape)]

    def _at(self, x: Node, indices: Sequence[Element]) -> Element:
        flat = 0
        for index, size in zip(indices, x.shape, strict=True):
            flat = flat * int(size) + self._sizes.pinned(index)
        return (self.elements[x] or [])[flat]

    def _element(self, x: Node, at: tuple[int, ...]) -> Element:
        given: dict[Expr, Element] = {position(axis): index for axis, index in enumerate(at)}
        match x:
            case Map():
                given |= {operand(n, y.type): self._at(y, at) for n, y in enumerate(x.inputs)}
                return self._value(x.term, given)
            case View():
                lookups = enumerate(x.inputs[1:], 1)
                given |= {operand(n, INDEX): self._at(y, at) for n, y in lookups}
                if all(self._value(arith.within(*bound), given) for bound in x.bounds):
                    return self._at(x.inputs[0], [self._value(i, given) for i in x.indices])
                return x.fill
            case Join():
                part = max(n for n, start in enumerate(x.starts) if int(start) <= at[x.axis])
                inside = [*at]
                inside[x.axis] -= int(x.starts[part])
                return self._at(x.inputs[part], inside)
            case Reduce():
                op = {"sum": Op.ADD, "max": Op.MAX, "min": Op.MIN}[x.combine.value]
                terms = (self._at(x.inputs[0], (*at, *rest)) for rest in _points(x.reduced))
                return reduce(lambda a, b: self._binary(op, a, b, x.type), terms)
        raise _Unknown

    def _value(self, x: Expr, given: dict[Expr, Element]) -> Element:
        if isinstance(x, Const):
            return _typed(x.value, x.type)
        if x not in given:
            value = self._evaluated(x, given)
            given[x] = _typed(arith.plain(value), x.type)
        return given[x]

    def _evaluated(self, x: Expr, given: dict[Expr, Element]) -> Element:
        if isinstance(x, Select):
            return self._value(x.if_true if self._value(x.condition, given) else x.if_false, given)
        parts = [self._value(part, given) for part in x.operands]
        match x:
            case Var():
                return x
            case Sum(terms, constant):
                return sum(part * n for part, (_, n) in zip(parts, terms, strict=True)) + constant
            case Product():
                return arith.product(parts)
            case Binary(op):
                return self._binary(op, parts[0], parts[1], x.left.type)
            case Cast(_, type_):
                return self._cast(parts[0], type_)
            case Unary(Function.ROUND) if isinstance(parts[0], Expr):
                return parts[0]
            case Unary(function) if function in _FUNCTIONS:
                if function is Function.NEG or not isinstance(parts[0], Expr):
                    return _FUNCTIONS[function](parts[0])
        raise _Unknown

    def _cast(self, value: Element, type_: Type) -> Element:
        if isinstance(value, Expr):
            return self._fitting(value, type_)
        if type_.is_integer:
            low, high = type_.limits
            return min(max(round(value), low), high)
        return value

    def _fitting(self, size: Expr, type_: Type) -> Expr:
        """An expression is never rounded and never wraps."""
        limit = _EXACT if type_.kind is Kind.FLOAT else type_.limits[1]
        if type_.bits < 32 or not self._sizes.holds((size < limit) & (size > -limit)):
            raise _Unknown
        return size

    def _binary(self, op: Op, a: Element, b: Element, type_: Type) -> Element:
        if not (isinstance(a, Expr) or isinstance(b, Expr)):
            if op not in _ON_NUMBERS:
                raise _Unknown
            return _ON_NUMBERS[op](a, b)
        if any(isinstance(x, float) and not x.is_integer() for x in (a, b)):
            raise _Unknown
        left, right = (arith.as_index(x) for x in (a, b))
        holds = self._sizes.holds
        if op in COMPARISONS:
            return holds(values.binary(op, left, right))
        if op in (Op.MIN, Op.MAX):
            return a if holds(left <= right) == (op is Op.MIN) else b
        if op in (Op.ADD, Op.SUB, Op.MUL):
            result = values.binary(op, left, right)
        elif op in (Op.DIV, Op.MOD, Op.QUOTIENT) and holds(right > 0):
            divisor = self._sizes.extent(right)
            if type_.kind is Kind.FLOAT and left % divisor != 0:
                raise _Unknown
            if op is Op.QUOTIENT and holds(left < 0):
                return arith.plain(-(-left // divisor))
            result = left % divisor if op is Op.MOD else left // divisor
        else:
            raise _Unknown
        return arith.plain(result if type_ is INDEX else self._fitting(result, type_))
