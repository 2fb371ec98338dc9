"""Expressions, compiled once to closures over a subgroup."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.ir import expr as e
from tilewright.ir import magic
from tilewright.ir.expr import Expr, Function, Op
from tilewright.ir.kernel import Kernel
from tilewright.ir.types import Type
from tilewright.targets.interpreter.fault import Fault, require
from tilewright.targets.interpreter.global_memory import zeros_address
from tilewright.targets.interpreter.placement import Placement
from tilewright.targets.interpreter.state import Evaluate, Subgroup
from tilewright.targets.interpreter.values import (
    Value,
    bytes_at,
    convert,
    dtype_of,
    is_exact,
    nearest_tf32,
    per_lane,
    require_aligned,
)


def _divide_by_magic(x: Value, number: Value) -> Value:
    inside = np.all((x >= 0) & (x < magic.DIVIDEND_LIMIT))
    require(inside, "a dividend is outside the range of division by a magic number")
    return magic.divide(x, int(number))


def _load_index(subgroup: Subgroup, address: Value, element: Type) -> Value:
    starts = np.atleast_1d(address)
    require_aligned(starts, element.bytes, "a loaded index")
    data = subgroup.group.memory.read(bytes_at(starts, element.bytes))
    loaded = data.view(dtype_of(element)).ravel().astype(np.int64)
    return loaded if np.ndim(address) else int(loaded[0])


def _power(base: Value, exponent: Value) -> Value:
    """NumPy takes a lone exponent of one half for a square root, whose special cases differ."""
    sides = [x.astype(np.float64) for x in np.broadcast_arrays(base, exponent)]
    return np.power(*(x.ravel() for x in sides)).reshape(sides[0].shape).astype(base.dtype)[()]


_OPERATORS: dict[Op, Callable[[Any, Any], Value]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.MOD: operator.mod,
    Op.QUOTIENT: lambda a, b: (a - np.fmod(a, b)) // b,
    Op.FMOD: np.fmod,
    Op.POW: _power,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.WITHIN: lambda x, bound: (x >= 0) & (x < bound),
    Op.DIV_MAGIC: _divide_by_magic,
}
_FUNCTIONS: dict[Function, Callable[[Any], Value]] = {
    Function.NEG: np.negative,
    Function.ABS: np.abs,
    Function.ROUND: np.rint,
    Function.SQRT: np.sqrt,
    Function.EXP: np.exp,
    Function.LOG: np.log,
    Function.SIN: np.sin,
    Function.TANH: np.tanh,
    Function.ERF: np.vectorize(math.erf),
    Function.EXP2: np.exp2,
    Function.RECIPROCAL: np.reciprocal,
    Function.TF32: nearest_tf32,
}


def _operator(node: e.Binary) -> Callable[[Any, Any], Value]:
    if node.op is Op.DIV and node.type.is_integer:
        return operator.floordiv
    if node.op in (Op.MIN, Op.MAX) and is_exact(node.type) and node.type.lanes == 1:
        return min if node.op is Op.MIN else max
    return _OPERATORS[node.op]


def _sum(terms: list[tuple[Evaluate, int]], constant: int) -> Evaluate:
    def evaluate(subgroup: Subgroup) -> Value:
        total = constant
        for term, factor in terms:
            total = total + (term(subgroup) if factor == 1 else term(subgroup) * factor)
        return total

    return evaluate


def _remembered(node: Expr, compute: Evaluate, invariant: bool) -> Evaluate:
    def evaluate(subgroup: Subgroup) -> Value:
        known = subgroup.invariants if invariant else subgroup.shared
        value = known.get(node)
        if value is None:
            value = known[node] = compute(subgroup)
        return value

    return evaluate


class Expressions:
    """Call it to compile an expression of one kernel."""

    def __init__(self, kernel: Kernel, placement: Placement) -> None:
        self.zero_pages: set[int] = set()
        self._placement = placement
        derived = (d.var for d in kernel.derived)
        self._fixed = {kernel.lane, kernel.subgroup, *kernel.parameters, *derived}
        self._compiled: dict[Expr, Evaluate] = {}

    def __call__(self, node: Expr) -> Evaluate:
        if node in self._compiled:
            return self._compiled[node]
        compute = self._compiled[node] = self._compile(node)
        if not node.operands:
            return compute
        # Unless later users of a node share its value, a deep graph takes exponential time.
        invariant = node.free <= self._fixed
        self._compiled[node] = _remembered(node, compute, invariant)
        return self._compiled[node] if invariant else compute

    def _compile_leaf(self, node: Expr) -> Evaluate:
        match node:
            case e.Var():
                return lambda s: s.values[node]
            case e.Slot():
                return lambda s: s.registers.read(node)
            case e.Const(number, type_):
                with np.errstate(all="ignore"):
                    value = number if is_exact(type_) else convert(number, type_)
            case e.Address(buffer):
                require(buffer in self._placement.places, f"{buffer.name} has no address")
                value = self._placement.places[buffer].start
            case e.Zeros(size_bytes):
                self.zero_pages.add(size_bytes)
                value = zeros_address(size_bytes)
        return lambda s: value

    def _compile(self, node: Expr) -> Evaluate:
        if not node.operands:
            return self._compile_leaf(node)
        if isinstance(node, e.Sum):
            # Uniform terms first, while the total is still a Python integer.
            terms = sorted(node.terms, key=lambda term: term[0].type.lanes)
            return _sum([(self(atom), factor) for atom, factor in terms], node.constant)
        parts = [self(operand) for operand in node.operands]
        first, last = parts[0], parts[-1]
        type_, lanes, dtype = node.type, node.type.lanes, dtype_of(node.type)
        match node:
            case e.Product():
                return lambda s: math.prod([part(s) for part in parts])
            case e.Advance():
                return lambda s: first(s) + last(s)
            case e.LoadedIndex():
                return lambda s: _load_index(s, first(s) + last(s), node.element)
            case e.Binary():
                apply = _operator(node)
                return lambda s: apply(first(s), last(s))
            case e.Unary(Function.NOT):
                return lambda s: np.logical_not(first(s))
            case e.Unary(Function.ANY):
                return lambda s: np.any(first(s))
            case e.Unary(function):
                exact = _FUNCTIONS[function]
                return lambda s: exact(first(s).astype(np.float64)).astype(dtype)[()]
            case e.Fma():
                wide = np.float64 if type_.bits == 32 else np.longdouble
                return lambda s: (first(s).astype(wide) * parts[1](s) + last(s)).astype(dtype)
            case e.Select(condition) if condition.type.lanes > 1:
                return lambda s: np.where(first(s), parts[1](s), last(s))
            case e.Select() if lanes > 1:
                return lambda s: per_lane(parts[1](s) if first(s) else last(s), lanes)
            case e.Select():
                return lambda s: parts[1](s) if first(s) else last(s)
            case e.Cast(operand) if is_exact(type_) and is_exact(operand.type):
                return first
            case e.Cast():
                return lambda s: convert(first(s), type_)
            case e.Bitcast():
                return lambda s: np.asarray(first(s)).view(dtype)[()]
            case e.Broadcast():
                return lambda s: per_lane(first(s), lanes)
            case e.Shuffle():
                return lambda s: per_lane(first(s), lanes)[per_lane(last(s), lanes)]
        raise Fault(f"the interpreter does not know the expression {type(node).__name__}")
