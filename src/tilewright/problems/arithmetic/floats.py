"""Float operations that are more than one IR node. Operands have one type, float32 or float64."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from tilewright.ir import values
from tilewright.ir.expr import Expr, Function, Op
from tilewright.ir.gelu import gelu
from tilewright.ir.types import SIGNED_OF_BITS

_exp, _tanh, _erf = (partial(values.unary, f) for f in (Function.EXP, Function.TANH, Function.ERF))


def _gelu_tanh(x: Expr) -> Expr:
    return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _zero_like(x: Expr) -> Expr:
    """With the sign of `x`."""
    bits = SIGNED_OF_BITS[x.type.bits]
    return values.bitcast(values.bitcast(x, bits) & bits.limits[0], x.type)


def with_sign_of_power(power: Expr, base: Expr, is_odd: Expr) -> Expr:
    """For an exponent that may have become even when it was rounded to a float."""
    is_negative = is_odd & (values.bitcast(base, SIGNED_OF_BITS[base.type.bits]) < 0)
    return values.select(is_negative, -values.unary(Function.ABS, power), power)


def _truncated_remainder(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """C's remainder, and whether its sign is not the divisor's."""
    rest = values.binary(Op.FMOD, a, b)
    return rest, ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def remainder(a: Expr, b: Expr) -> Expr:
    rest, is_over = _truncated_remainder(a, b)
    return values.select(
        values.equal(rest, 0), _zero_like(b), values.select(is_over, rest + b, rest)
    )


def floor_divide(a: Expr, b: Expr) -> Expr:
    """Goes by the exact remainder, since `a / b` may round up to a whole number."""
    rest, is_over = _truncated_remainder(a, b)
    truncated = (a - rest) / b
    nearly = values.select(is_over, truncated - 1, truncated)
    whole = values.unary(Function.ROUND, nearly)
    whole = values.select(values.equal(whole - nearly, 0.5), whole - 1, whole)  # ties go down
    signed = values.select(values.equal(nearly, 0), _zero_like(a / b), whole)
    return values.select(values.equal(b, 0), a / b, signed)


def if_finite(error: Expr) -> Expr:
    """An infinite value has lost nothing, though the difference that measures it is NaN."""
    return values.select(values.unary(Function.ABS, error) < math.inf, error, 0)


def blocked_sum(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, Expr]:
    """One side or both are a total and its latest block. A new term joins the block."""
    (total, block), other = (a, b) if len(a) == 2 else (b, a)
    if len(other) == 1:
        return total, block + other[0]
    new = total + other[0]
    share = new - total
    lost = (total - (new - share)) + (other[0] - share)
    return new, block + other[1] + if_finite(lost)


def blocked_product(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Likewise. What rounding takes from the total goes to the block."""
    (total, block), other = (a, b) if len(a) == 2 else (b, a)
    factor = reduce(operator.add, other)
    product = total * factor
    # An infinite factor would make a NaN of a total or a block that is still zero.
    is_finite = values.unary(Function.ABS, factor) < math.inf
    rest = values.fma(block, factor, if_finite(values.fma(total, factor, -product)))
    return values.select(is_finite, product, 0), values.select(
        is_finite, rest, (total + block) * factor
    )


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "sqrt": partial(values.unary, Function.SQRT),
    "exp": _exp,
    "log": partial(values.unary, Function.LOG),
    "sin": partial(values.unary, Function.SIN),
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "silu": lambda x: x / (1 + _exp(-x)),
    "gelu": gelu,
    "gelu_tanh": _gelu_tanh,
}
