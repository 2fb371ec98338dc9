"""An epilogue as data, and its translation to IR.

A formula is a tuple of instructions, each of which refers to earlier ones by position; the last
gives the result. `lambda y, skip: tw.relu(y + 0.5 * skip)` is

    (("input", 0), ("number", 0), ("input", 1), ("mul", 1, 2), ("add", 0, 3), ("relu", 4))

It is cheap to make and to hash, and the 0.5 is not in it. Integers stay integers, and so exact,
until they meet a float or a function that needs one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilewright.ir import values
from tilewright.ir.expr import Const, Expr, Function, Op
from tilewright.ir.types import BF16, F16, F32, F64, S32, S64, U32, Kind, Type

Formula: TypeAlias = tuple[tuple[Any, ...], ...]


def convert(x: Expr, type_: Type) -> Expr:
    """To a type that has arithmetic."""
    if isinstance(x, Const):
        return values.constant(x.value, type_)
    if x.type.kind is Kind.BOOL:
        return values.select(x, values.constant(1, type_), values.constant(0, type_))
    if type_ is F64 and x.type.bits < 32:
        x = values.cast(x, F32)
    return values.cast(x, type_)


def promote(operands: Sequence[Expr], real: Type) -> list[Expr]:
    """The operands in one type: `real` if any is a float, else an integer that holds them all."""
    types = {x.type.scalar for x in operands}
    if any(type_.kind is Kind.FLOAT for type_ in types):
        common = real
    else:
        common = S64 if types & {S64, U32} else S32
    return [convert(x, common) for x in operands]


def _truth(x: Expr, real: Type) -> Expr:
    return x if x.type.kind is Kind.BOOL else values.binary(Op.NE, promote([x], real)[0], 0)


def _function(function: Function) -> Callable[[Expr], Expr]:
    return lambda x: values.unary(function, x)


_exp, _tanh, _erf = map(_function, (Function.EXP, Function.TANH, Function.ERF))


def _round(x: Expr) -> Expr:
    return x if x.type.is_integer else values.unary(Function.ROUND, x)


def _floor(x: Expr) -> Expr:
    nearest = _round(x)
    return values.select(x < nearest, nearest - 1, nearest)


def _gelu_tanh(x: Expr) -> Expr:
    return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


_ON_NUMBERS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "eq": values.equal,
    "ne": lambda a, b: values.binary(Op.NE, a, b),
    "minimum": values.minimum,
    "maximum": values.maximum,
    "abs": _function(Function.ABS),
    "round": _round,
    "relu": lambda x: values.maximum(x, 0),
    "leaky_relu": lambda x, slope: values.select(x < 0, x * slope, x),
}
_ON_REALS: dict[str, Callable[..., Expr]] = {
    "div": operator.truediv,
    "floor": _floor,
    "sqrt": _function(Function.SQRT),
    "exp": _exp,
    "log": _function(Function.LOG),
    "sin": _function(Function.SIN),
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "silu": lambda x: x / (1 + _exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
}
_ON_TRUTHS: dict[str, Callable[..., Expr]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
# Casts down and up again, which the PyTorch routes ask for.
_ROUNDINGS = {f"to_{type_.numpy_name}": type_ for type_ in (BF16, F16, F32)}


def _apply(name: str, operands: Sequence[Expr], real: Type) -> Expr:
    if name in _ON_NUMBERS:
        return _ON_NUMBERS[name](*promote(operands, real))
    if name in _ON_REALS:
        return _ON_REALS[name](*(convert(x, real) for x in operands))
    if name in _ON_TRUTHS:
        return _ON_TRUTHS[name](*(_truth(x, real) for x in operands))
    if name in _ROUNDINGS:
        return convert(values.cast(operands[0], _ROUNDINGS[name]), real)
    assert name == "where", name
    return values.select(_truth(operands[0], real), *promote(operands[1:], real))


def evaluate(formula: Formula, inputs: Sequence[Expr], numbers: Sequence[Expr], real: Type) -> Expr:
    """The formula's value, with floats computed in the type `real`."""
    done: list[Expr] = []
    for name, *fields in formula:
        if name == "input":
            done.append(inputs[fields[0]])
        elif name == "number":
            done.append(numbers[fields[0]])
        elif name == "integer":
            low, high = S32.limits
            done.append(values.constant(fields[0], S32 if low <= fields[0] <= high else S64))
        else:
            done.append(_apply(name, [done[position] for position in fields], real))
    return convert(done[-1], S32) if done[-1].type.kind is Kind.BOOL else done[-1]
