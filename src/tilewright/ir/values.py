"""Typed constructors for expressions of every type. Ill-typed ones are refused here."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import (
    COMPARISONS,
    FALSE,
    TRUE,
    Advance,
    Binary,
    Bitcast,
    Broadcast,
    Cast,
    Const,
    Expr,
    Fma,
    Function,
    Index,
    LoadedIndex,
    Op,
    Operand,
    Select,
    Shuffle,
    Unary,
)
from tilewright.ir.types import BOOL, F32, INDEX, U64, Kind, Space, Type

_NUMERIC = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX}) | (COMPARISONS - {Op.WITHIN})
_LOGICAL = frozenset({Op.AND, Op.OR, Op.XOR})
_ALLOWED = {
    Kind.BOOL: _LOGICAL,
    Kind.SIGNED: _NUMERIC | _LOGICAL | {Op.SHL, Op.SHR, Op.QUOTIENT},
    Kind.UNSIGNED: _NUMERIC | _LOGICAL | {Op.SHL, Op.SHR},
    Kind.FLOAT: _NUMERIC | {Op.DIV, Op.FMOD, Op.POW},
}


def constant(value: float, type_: Type) -> Const:
    """A float constant keeps its Python value; targets round it to the type."""
    if type_.kind is Kind.INDEX and type(value) is int:
        return arith.number(value)
    if type_.kind is Kind.FLOAT:
        return Const(float(value), type_.scalar)
    if type_.kind is Kind.BOOL:
        return TRUE if value else FALSE
    fits = type_.kind is Kind.INDEX or type_.limits[0] <= value <= type_.limits[1]
    if not type_.is_integer or not fits or value != int(value):
        raise KernelError(f"{value} is not a value of type {type_}")
    return Const(int(value), type_.scalar)


def _alike(what: str, *operands: Operand) -> list[Expr]:
    """The operands as expressions of one type; Python numbers take the type of the others."""
    types = [x.type for x in operands if isinstance(x, Expr)]
    if types and types.count(types[0]) == len(operands):
        return [*operands]  # type: ignore[list-item]
    if len({t.name for t in types}) > 1 or len({t.lanes for t in types} - {1}) > 1:
        raise KernelError(f"{what} cannot mix {' and '.join(map(str, types))}")
    untyped = F32 if any(isinstance(x, float) for x in operands) else INDEX
    common = types[0] if types else untyped
    return [x if isinstance(x, Expr) else constant(x, common) for x in operands]


@lru_cache(maxsize=4096)  # planning asks for the same few again and again
def _index_binary(op: Op, a: Expr, b: Expr) -> Expr:
    match op:
        case Op.ADD | Op.SUB:
            return arith.weighted_sum([(a, 1), (b, 1 if op is Op.ADD else -1)])
        case Op.MUL:
            return arith.multiply(a, b)
        case Op.DIV:
            return arith.divide(a, b)
        case Op.MOD:
            return arith.remainder(a, b)
        case Op.MIN | Op.MAX:
            return arith.extreme(op, a, b)
        case Op.XOR:
            return arith.xor(a, b)
        case Op.LT | Op.LE:
            return arith.less(a, b if op is Op.LT else arith.add(b, 1))
        case Op.EQ | Op.NE:
            return arith.equal(a, b) if op is Op.EQ else unary(Function.NOT, arith.equal(a, b))
        case Op.WITHIN:
            return arith.within(a, b)
        case Op.DIV_MAGIC:
            return Binary(op, a, b)
    raise KernelError(f"{op.value} is not defined for an index")


def all_of(conditions: Iterable[Expr]) -> Expr:
    return arith.connect(Op.AND, conditions)


def _as_index(x: Operand) -> Expr | None:
    if type(x) is int:
        return arith.number(x)
    return x if isinstance(x, Expr) and x.type.kind is Kind.INDEX else None


def binary(op: Op, left: Operand, right: Operand) -> Expr:
    if (a := _as_index(left)) is not None and (b := _as_index(right)) is not None:
        if a.type is b.type or INDEX in (a.type, b.type):
            return _index_binary(op, a, b)
    elif isinstance(left, Expr) and left.type.kind is Kind.POINTER and op is Op.ADD:
        return advance(left, _alike(op.value, right)[0])
    a, b = _alike(op.value, left, right)
    kind = a.type.kind
    if kind is Kind.INDEX:
        return _index_binary(op, a, b)
    if op not in _ALLOWED.get(kind, ()) or (kind is not Kind.BOOL and a.type.bits < 32):
        raise KernelError(f"{op.value} is not defined for {a.type}")
    if kind is Kind.BOOL and op is not Op.XOR:
        return arith.connect(op, (a, b))
    return Binary(op, a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    return binary(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return binary(Op.MAX, a, b)


def equal(a: Operand, b: Operand) -> Expr:
    return binary(Op.EQ, a, b)


def unary(function: Function, x: Expr) -> Expr:
    if function is Function.ANY:
        if x.type.kind is not Kind.BOOL:
            raise KernelError(f"any needs a condition, not {x.type}")
        return x if x.type.lanes == 1 else Unary(function, x)
    if function is Function.NOT and x.type.kind is Kind.BOOL:
        if isinstance(x, Const):
            return constant(not x.value, BOOL)
        if isinstance(x, Binary) and x.op is Op.LT and x.left.type.kind is Kind.INDEX:
            return binary(Op.LE, x.right, x.left)
        return x.operand if isinstance(x, Unary) and x.function is function else Unary(function, x)
    if x.type.is_integer and function in (Function.NEG, Function.ABS):
        negated = binary(Op.SUB, 0, x)
        return negated if function is Function.NEG else maximum(x, negated)
    if function is Function.NOT or x.type.kind is not Kind.FLOAT or x.type.bits < 32:
        raise KernelError(f"{function.value} is not defined for {x.type}")
    return Unary(function, x)


def fma(left: Operand, right: Operand, addend: Operand) -> Expr:
    a, b, c = _alike("fma", left, right, addend)
    if a.type.kind is Kind.FLOAT and a.type.bits >= 32:
        return Fma(a, b, c)
    return binary(Op.ADD, binary(Op.MUL, a, b), c)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    if condition.type.kind is not Kind.BOOL:
        raise KernelError(f"select needs a boolean condition, not {condition.type}")
    a, b = _alike("select", if_true, if_false)
    if len({x.type.lanes for x in (condition, a, b)} - {1}) > 1:
        raise KernelError(f"select cannot mix {condition.type}, {a.type} and {b.type}")
    if isinstance(condition, Const) or a is b:
        return a if a is b or condition else b
    return Select(condition, a, b)


def cast(x: Expr, target: Type) -> Expr:
    source, target = x.type.scalar, target.scalar
    if source is target:
        return x
    if Kind.POINTER in (source.kind, target.kind) and INDEX not in (source, target):
        raise KernelError(f"{source} cannot be converted to {target}")
    if isinstance(x, Advance):
        return binary(Op.ADD, cast(x.pointer, target), x.offset_bytes)
    if isinstance(x, Const) and x.value in (0, 1) and str(x.value) != "-0.0":
        return Cast(x, target) if target.kind is Kind.POINTER else constant(x.value, target)
    return Cast(x, target)


def bitcast(x: Expr, target: Type) -> Expr:
    sized = (Kind.SIGNED, Kind.UNSIGNED, Kind.FLOAT)
    if x.type.bits != target.bits or x.type.kind not in sized or target.kind not in sized:
        raise KernelError(f"the bits of {x.type} cannot be read as {target}")
    return x if x.type.scalar is target.scalar else Bitcast(x, target.scalar)


def broadcast(x: Expr, lanes: int) -> Expr:
    if x.type.lanes not in (1, lanes):
        raise KernelError(f"{x.type} cannot be broadcast to {lanes} lanes")
    return x if x.type.lanes == lanes else Broadcast(x, lanes)


def shuffle(x: Expr, source: Index) -> Expr:
    lane = arith.as_index(source)
    if x.type.lanes == 1:
        return x
    if lane.low < 0 or lane.high >= x.type.lanes:
        raise KernelError(f"shuffle source {lane} is not known to be one of {x.type.lanes} lanes")
    return Shuffle(x, lane)


def loaded_index(pointer: Expr, offset_bytes: Index, element: Type) -> Expr:
    if pointer.type.space is not Space.GLOBAL:
        raise KernelError(f"an index can be loaded only from global memory, not from {pointer}")
    if element.kind not in (Kind.SIGNED, Kind.UNSIGNED) or element.bits < 8 or element is U64:
        raise KernelError(f"an index must be an integer that fits int64, not {element.numpy_name}")
    return LoadedIndex(pointer, arith.as_index(offset_bytes), element)


def advance(pointer: Expr, offset_bytes: Index) -> Expr:
    if pointer.type.kind is not Kind.POINTER:
        raise KernelError(f"expected a pointer, but {pointer} is {pointer.type}")
    offset = arith.as_index(offset_bytes)
    if isinstance(pointer, Advance):
        return advance(pointer.pointer, arith.add(pointer.offset_bytes, offset))
    return pointer if offset == 0 else Advance(pointer, offset)
