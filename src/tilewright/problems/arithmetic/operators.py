"""Each operation of a formula, on each kind of value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilewright.errors import ArgumentTypeError
from tilewright.ir import values
from tilewright.ir.expr import Expr, Function, Op
from tilewright.ir.types import BF16, BOOL, F16, F32, F64, S64, Kind, Type
from tilewright.problems.arithmetic import floats, integers, limbs
from tilewright.problems.arithmetic.numbers import (
    Condition,
    Float,
    Integer,
    Number,
    Origin,
    convert,
)
from tilewright.problems.arithmetic.promotion import (
    Precision,
    float_type,
    is_python_number,
    to_float,
    to_rough_float,
)

COMPARISONS = {"lt": Op.LT, "le": Op.LE, "eq": Op.EQ, "ne": Op.NE}
# Casts down and up again, which the PyTorch routes ask for.
_ROUNDINGS = {f"to_{type_.numpy_name}": type_ for type_ in (BF16, F16, F32)}
_BIT_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "not": "~", "lshift": "<<", "rshift": ">>"}

_ON_CONDITIONS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("and", "mul", "minimum"), operator.and_),
    **dict.fromkeys(("or", "maximum"), operator.or_),
    "xor": operator.xor,
    "not": operator.invert,
    "abs": lambda x: x,
}
_ON_INTEGERS: dict[str, Callable[..., Integer]] = {
    "add": integers.add,
    "sub": integers.subtract,
    "mul": integers.multiply,
    "neg": integers.negate,
    "lshift": integers.shift_left,
}
# Their results never leave the type of their operands.
_WITHIN_INTEGER_TYPE: dict[str, Callable[..., Integer]] = {
    "floordiv": lambda a, b: integers.divide(a, b)[0],
    "mod": lambda a, b: integers.divide(a, b)[1],
    "and": partial(integers.bitwise, Op.AND),
    "or": partial(integers.bitwise, Op.OR),
    "xor": partial(integers.bitwise, Op.XOR),
    "not": integers.invert,
    "rshift": integers.shift_right,
    "minimum": integers.minimum,
    "maximum": integers.maximum,
    "abs": integers.absolute,
    "round": lambda x: x,
}
_SCALING: dict[str, Callable[..., Expr]] = {
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": partial(values.binary, Op.POW),
    **floats.FUNCTIONS,
}
# They give one of their operands, but for its sign.
_PICKING: dict[str, Callable[..., Expr]] = {
    "neg": operator.neg,
    "abs": partial(values.unary, Function.ABS),
    "minimum": values.minimum,
    "maximum": values.maximum,
}
_OTHERS_ON_FLOATS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "floordiv": floats.floor_divide,
    "mod": floats.remainder,
    "round": partial(values.unary, Function.ROUND),
}


def apply(name: str, operands: Sequence[Number], precision: Precision) -> Number:
    if name == "relu":
        return apply("maximum", [*operands, integers.literal(0)], precision)
    if name == "leaky_relu":
        x, zero = operands[0], integers.literal(0)
        is_negative = _compare(Op.LT, x, zero, precision.real)
        return _where(is_negative, apply("mul", operands, precision), x, precision)
    if name == "where":
        return _where(truth(operands[0]), operands[1], operands[2], precision)
    if name in COMPARISONS:
        return Condition((_compare(COMPARISONS[name], operands[0], operands[1], precision.real),))
    if name in _ROUNDINGS:
        rounded = values.cast(to_store(operands[0], _ROUNDINGS[name], precision), _ROUNDINGS[name])
        return Float((convert(rounded, F32),))
    if name in _ON_CONDITIONS and all(isinstance(x, Condition) for x in operands):
        return Condition((_ON_CONDITIONS[name](*(x.parts[0] for x in operands)),))
    if not any(isinstance(x, Float) for x in operands):
        if name in _ON_INTEGERS:
            return _ON_INTEGERS[name](*map(as_integer, operands))
        if name in _WITHIN_INTEGER_TYPE:
            return _with_type_of(_WITHIN_INTEGER_TYPE[name](*map(as_integer, operands)), operands)
        if name == "pow":
            return _integer_power(*map(as_integer, operands), precision=precision)
    if name in _BIT_SYMBOLS:
        raise ArgumentTypeError(
            f"{_BIT_SYMBOLS[name]} takes integers and comparisons, but was given a float: "
            "to test a float, compare it, as in (x != 0)"
        )
    return _on_floats(name, operands, precision)


def with_bias(total: Number, bias: Number, precision: Precision) -> Number:
    """A bias is one more term of the sum, so a float one may round an integer sum."""
    is_float = isinstance(total, Float) or isinstance(bias, Float)
    if is_float and float_type((total, bias), precision, scales=True)[0] is F32:
        return Float((to_float(total, F32) + to_float(bias, F32),))
    return apply("add", (total, bias), precision)


def as_integer(x: Number) -> Integer:
    assert not isinstance(x, Float)
    return x if isinstance(x, Integer) else integers.of_condition(x.parts[0])


def truth(x: Number) -> Expr:
    return x.parts[0] if isinstance(x, Condition) else _compare(Op.NE, x, integers.literal(0), F32)


def _with_type_of(result: Integer, operands: Sequence[Number]) -> Integer:
    """It has an unsigned type if its operands have, apart from the Python ints that fit it."""
    typed = [x.unsigned_max for x in operands if isinstance(x, Integer) and not x.is_literal]
    most = max(typed) if typed and all(typed) else 0
    fits = all(0 <= x.low <= most for x in operands if isinstance(x, Integer) and x.is_literal)
    return replace(result, unsigned_max=most * fits)


def _compare(op: Op, a: Number, b: Number, real: Type) -> Expr:
    if not (isinstance(a, Float) or isinstance(b, Float)):
        return integers.compare(op, as_integer(a), as_integer(b))
    for x, other in ((a, b), (b, a)):
        # As in NumPy, a Python number is rounded to the type of the float that it is compared with.
        is_typed = isinstance(x, Float) and x.origin is Origin.ARRAY
        if is_typed and is_python_number(other) and x.parts[0].type.bits >= 16:
            own = x.parts[0].type.scalar
            wide = F64 if own is F64 else F32
            rounded = convert(values.cast(to_float(other, wide), own), wide)
            sides = (to_float(x, wide), rounded)
            return values.binary(op, *(sides if x is a else sides[::-1]))
    type_, _ = float_type((a, b), Precision(real, exact=True), scales=False)
    return values.binary(op, to_float(a, type_), to_float(b, type_))


def _where(condition: Expr, a: Number, b: Number, precision: Precision) -> Number:
    if isinstance(a, Condition) and isinstance(b, Condition):
        return Condition(((condition & a.parts[0]) | (~condition & b.parts[0]),))
    if not (isinstance(a, Float) or isinstance(b, Float)):
        return _with_type_of(integers.select(condition, as_integer(a), as_integer(b)), (a, b))
    choose = partial(values.select, condition)
    # The condition takes part, since a choice between two Python numbers is no Python number.
    result = _picked(choose, (a, b), *float_type((a, b, Condition(())), precision, scales=False))
    if not (is_blocked(a) or is_blocked(b)):
        return result
    sides = ((*_float_parts(x, result.type), 0)[:2] for x in (a, b))
    return Float(tuple(map(choose, *sides)), result.origin)


def _picked(
    function: Callable[..., Expr], operands: Sequence[Number], type_: Type, origin: Origin
) -> Float:
    rough = function(*map(to_rough_float, operands)) if origin is Origin.INTEGERS else None
    return Float((function(*(to_float(x, type_) for x in operands)),), origin, rough)


def _on_floats(name: str, operands: Sequence[Number], precision: Precision) -> Float:
    type_, origin = float_type(operands, precision, scales=name in _SCALING)
    if name in _PICKING:
        return _picked(_PICKING[name], operands, type_, origin)
    is_rough = type_ is F32 and name in _SCALING
    alike = [to_rough_float(x) if is_rough else to_float(x, type_) for x in operands]
    result = (_SCALING.get(name) or _OTHERS_ON_FLOATS[name])(*alike)
    exponent = operands[-1]
    if name == "pow" and is_rough and isinstance(exponent, Integer) and not exponent.is_literal:
        result = floats.with_sign_of_power(result, alike[0], _is_odd(exponent))
    if name not in ("add", "sub", "mul") or not any(map(is_blocked, operands)):
        return Float((result,), origin)
    a, b = (_float_parts(x, type_) for x in operands)
    if name == "mul":
        return Float(floats.blocked_product(a, b), origin)
    return Float(floats.blocked_sum(a, b if name == "add" else [-x for x in b]), origin)


def _is_odd(x: Integer) -> Expr:
    return ~values.equal(x.parts[0] & 1, 0)


def is_blocked(x: Number) -> bool:
    """Whether it is a running sum of two parts."""
    return isinstance(x, Float) and len(x.parts) == 2


def _float_parts(x: Number, type_: Type) -> list[Expr]:
    return [convert(part, type_) for part in x.parts] if is_blocked(x) else [to_float(x, type_)]


def _integer_power(base: Integer, exponent: Integer, *, precision: Precision) -> Number:
    """A float where the exponent may be negative, or the power has no useful bound."""
    if (exact := integers.power(base, exponent)) is not None:
        return exact
    # Past 2,048 any power is 0, 1 or infinite, so only the exponent's parity matters.
    odd = integers.of_condition(_is_odd(exponent))
    ends = (integers.add(odd, integers.literal(end)) for end in (-2048, 2048))
    exponent = integers.minimum(integers.maximum(exponent, next(ends)), next(ends))
    type_, origin = float_type((base, exponent), precision, scales=True)
    estimate = values.binary(Op.POW, to_float(base, type_), to_float(exponent, type_))
    if type_ is F32:
        return Float((estimate,), origin)
    # The library's power may be an ulp or two off. Repeated squaring is exact wherever it fits.
    count = convert(exponent.parts[0], S64)
    square = integers.parts_within(integers.saturated(base, S64), *S64.limits)[0]
    whole: Expr = values.constant(1, S64)
    for bit in range(6):
        whole = values.select(values.equal(count & 1 << bit, 0), whole, whole * square)
        square = square * square
    gap = values.unary(Function.ABS, estimate - values.cast(whole, F64))
    fits = (count >= 0) & (count < 64) & (gap < 2.0**62)
    return Float(
        (values.select(fits, values.cast(whole, F64), estimate),), origin, None, (fits, whole)
    )


def to_store(x: Number, type_: Type, precision: Precision) -> Expr:
    """One expression, whose cast to `type_` is `x` rounded once, or saturated."""
    if isinstance(x, Condition) or type_ is BOOL:
        return integers.of_condition(truth(x)).parts[0]
    if isinstance(x, Integer):
        if len(x.parts) == 1:
            return x.parts[0]
        if type_.kind is Kind.FLOAT:
            return limbs.to_float64(x.parts, to_odd=type_ is not F64)
        return integers.saturated(x, S64).parts[0]
    if x.whole is not None and type_ is S64:
        return values.select(*x.whole, values.cast(x.parts[0], S64))
    is_loose = not precision.exact and type_ is not F64
    if x.origin in (Origin.PYTHON, Origin.NUMPY) and is_loose:
        return convert(x.parts[0], F32)
    return x.parts[0] if x.rough is None or not is_loose else x.rough
