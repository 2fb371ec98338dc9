"""Functions of single elements, comparisons and conversions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilewright.graph.nodes import Map, Matmul, NarrowMatmul, Node, Softmax, View, computed
from tilewright.graph.ops import functions, maps, views
from tilewright.graph.ops.functions import absolute, exp, log, log1p, sqrt
from tilewright.ir import values
from tilewright.ir.expr import Const, Expr, Op
from tilewright.ir.types import BOOL, F32, F64, S32, Type
from tilewright.onnx.rules import Call, floats, require, rule
from tilewright.onnx.source import TYPES
from tilewright.problems.arithmetic.floats import FUNCTIONS
from tilewright.problems.arithmetic.numbers import convert


def common_type(*inputs: Node) -> Type:
    """Floats differ only where `dtype=` has narrowed some, and the narrowest then wins."""
    types = {x.type for x in inputs}
    names = " and ".join(sorted(x.numpy_name for x in types))
    require(len(types) == 1 or {*map(computed, types)} == {F32}, f"its inputs mix {names}")
    return min(types, key=lambda type_: (type_.bits, type_.name))


def elementwise(
    call: Call, function: Callable[..., Expr], *inputs: Node, type: Type | None = None
) -> Node:
    """The inputs broadcast. Without a `type`, they and the result have the same.

    A scalar that is known goes into the term, for the graph's rewrites to see. A result of one
    element is cheap either way, and layers that differ only in such a factor then share a kernel.
    """
    type_, shape = type or common_type(*inputs), call.joint_shape(*(x.shape for x in inputs))
    own = [call.stretching(x, shape) for x in inputs]
    is_scalar = all(n == 1 for n in shape)
    numbers = [
        None if is_scalar or not (x.elements == 1 or isinstance(x, Map)) else call.known.uniform(x)
        for x in inputs
    ]

    def term(*elements: Expr) -> Expr:
        pending = iter(elements)
        result = function(*(next(pending) if x is None else x for x in numbers))
        return maps.wrapped(result, type_) if type_.is_integer else result

    tensors = (x for x, number in zip(own, numbers, strict=True) if number is None)
    return maps.mapped(term, *tensors, type=type_, shape=shape)


def _softplus(x: Expr) -> Expr:
    return values.maximum(x, 0) + log1p(exp(-absolute(x)))


def _odd(x: Expr, of_magnitude: Expr) -> Expr:
    return values.select(x < 0, -of_magnitude, of_magnitude)


def _sinh(x: Expr) -> Expr:
    grown = functions.expm1(absolute(x))
    return _odd(x, 0.5 * (grown + 1 / (1 + 1 / grown)))


def _asinh(x: Expr) -> Expr:
    a = absolute(x)
    near = log1p(a + a * a / (1 + sqrt(1 + a * a)))
    return _odd(x, values.select(a < 2**28, near, log(a) + math.log(2)))


def _acosh(x: Expr) -> Expr:
    return values.select(x < 2**28, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)), log(x) + math.log(2))


def _atan(x: Expr) -> Expr:
    """By its series, at a quarter of an angle of up to 45 degrees."""
    a = absolute(x)
    small = values.select(a > 1, 1 / a, a)
    for _ in range(2):
        small = small / (1 + sqrt(1 + small * small))
    series: Expr = values.constant(0, x.type)
    for n in reversed(range(12 if x.type is F64 else 5)):
        series = values.fma(series, -small * small, 4 / (2 * n + 1))
    return _odd(x, values.select(a > 1, math.pi / 2 - small * series, small * series))


_OF_FLOATS: dict[str, Callable[[Expr], Expr]] = {
    **{name: FUNCTIONS[name.lower()] for name in ("Sqrt", "Exp", "Log", "Sin", "Tanh", "Erf")},
    "Sigmoid": FUNCTIONS["sigmoid"],
    "Cos": functions.cos,
    "Tan": lambda x: functions.sin(x) / functions.cos(x),
    "Atan": _atan,
    "Asin": lambda x: _atan(x / sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: 2 * _atan(sqrt((1 - x) / (1 + x))),
    "Sinh": _sinh,
    "Cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "Expm1": functions.expm1,
    "Log1p": log1p,
    "Reciprocal": lambda x: 1 / x,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + absolute(x)),
    "HardSwish": functions.hardswish,
}
_STEPS: dict[str, Callable[[Expr], Expr]] = {
    "Floor": maps.floor,
    "Ceil": functions.ceil,
    "Round": functions.rounded,
}
_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "Abs": absolute,
    "Neg": operator.neg,
    "Sign": lambda x: values.select(values.equal(x, x), functions.sign(x), x),
    "Relu": lambda x: values.maximum(x, 0),
    "Not": operator.invert,
    "BitwiseNot": lambda x: -1 - x,
}
_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Sub": operator.sub,
    "Mul": operator.mul,
    "And BitwiseAnd": operator.and_,
    "Or BitwiseOr": operator.or_,
    "Xor BitwiseXor": operator.xor,
    "PRelu": functions.leaky_relu,
}
_VARIADIC: dict[str, Callable[..., Expr]] = {
    "Sum": lambda *x: reduce(operator.add, x),
    "Mean": lambda *x: reduce(operator.add, x) / len(x),
    "Max": lambda *x: reduce(values.maximum, x),
    "Min": lambda *x: reduce(values.minimum, x),
}


def _of_floats(function: Callable[[Expr], Expr], call: Call, x: Node) -> Node:
    return elementwise(call, function, floats(x))


def _step(function: Callable[[Expr], Expr], call: Call, x: Node) -> Node:
    return elementwise(call, lambda value: function(maps.as_stored(value, x.type)), floats(x))


def _plain(function: Callable[..., Expr], call: Call, *inputs: Node) -> Node:
    return elementwise(call, function, *inputs)


for _name, _function in _OF_FLOATS.items():
    rule(_name)(partial(_of_floats, _function))
for _name, _function in _STEPS.items():
    rule(_name)(partial(_step, _function))
for _name, _any in (_UNARY | _BINARY | _VARIADIC).items():
    rule(_name)(partial(_plain, _any))


@rule("Add")
def add(call: Call, a: Node, b: Node) -> Node:
    """A linear layer's bias is added while its rows are still one axis, where Q, K and V merge."""
    for rows, bias in ((a, b), (b, a)):
        is_linear = (
            isinstance(rows, View)
            and rows.is_reshape
            and isinstance(rows.inputs[0], Matmul | NarrowMatmul)
        )
        if is_linear and bias.shape == rows.shape[-1:] == rows.inputs[0].shape[1:]:
            return views.reshape(elementwise(call, operator.add, rows.inputs[0], bias), rows.shape)
    return elementwise(call, operator.add, a, b)


def _divisor(call: Call, b: Node) -> Node:
    if b.type.is_integer and not call.known.uniform(b):
        call.faults.append(maps.mapped(lambda value: values.equal(value, 0), b))
    return b


@rule("Div")
def _divide(call: Call, a: Node, b: Node) -> Node:
    function = functions.quotient if a.type.is_integer else operator.truediv
    return elementwise(call, function, a, _divisor(call, b))


@rule("Mod")
def _remainder(call: Call, a: Node, b: Node, *, fmod: int = 0) -> Node:
    def term(x: Expr, y: Expr) -> Expr:
        x, y = maps.as_stored(x, a.type), y if isinstance(y, Const) else maps.as_stored(y, b.type)
        if not fmod:
            return functions.floored(x, y)[1]
        return (
            x - functions.quotient(x, y) * y if a.type.is_integer else values.binary(Op.FMOD, x, y)
        )

    return elementwise(call, term, a, _divisor(call, b))


def _whole_power(x: Expr, exponent: Expr) -> Expr:
    """By squaring, which is exact. Only 1 and -1 have powers that fit beyond the last step."""
    result, count = values.constant(1, x.type), values.maximum(exponent, 0)
    total: Expr = result
    square = x
    for bit in range(6):
        total = values.select(values.equal(count & (1 << bit), 0), total, total * square)
        square = square * square
    of_unit = values.select(values.equal(exponent & 1, 0), result, x)
    inside = values.select((exponent < 0) | (exponent > 63), 0, total)
    return values.select(values.equal(absolute(x), 1), of_unit, inside)


@rule("Pow")
def _power(call: Call, x: Node, exponent: Node) -> Node:
    def term(base: Expr, power: Expr) -> Expr:
        if x.type.is_integer and exponent.type.is_integer:
            return _whole_power(base, power)
        if x.type.is_integer:
            return maps.converted(functions.power(convert(base, F64), convert(power, F64)), x.type)
        return functions.power(base, convert(power, base.type))

    return elementwise(call, term, x, exponent, type=x.type)


def _compare(op: Op, is_swapped: bool, call: Call, a: Node, b: Node) -> Node:
    def test(*sides: Expr) -> Expr:
        exact = [
            convert(x, S32) if x.type is BOOL else maps.as_stored(x, node.type)
            for x, node in zip(sides, (a, b), strict=True)
        ]
        return values.binary(op, *(exact[::-1] if is_swapped else exact))

    common_type(a, b)
    return elementwise(call, test, a, b, type=BOOL)


for _name, _op in {"Less": Op.LT, "LessOrEqual": Op.LE, "Equal": Op.EQ}.items():
    rule(_name)(partial(_compare, _op, False))
for _name, _op in {"Greater": Op.LT, "GreaterOrEqual": Op.LE}.items():
    rule(_name)(partial(_compare, _op, True))


@rule("IsNaN")
def _is_nan(call: Call, x: Node) -> Node:
    made = elementwise(call, lambda value: ~values.equal(value, value), floats(x), type=BOOL)
    call.memo.nan_tests[made] = x
    return made


@rule("IsInf")
def _is_infinite(
    call: Call, x: Node, *, detect_negative: int = 1, detect_positive: int = 1
) -> Node:
    ends = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)

    def test(value: Expr) -> Expr:
        return ~values.all_of(~values.equal(maps.as_stored(value, x.type), end) for end in ends)

    return elementwise(call, test, floats(x), type=BOOL)


@rule("Where")
def _where(call: Call, condition: Node, a: Node, b: Node) -> Node:
    require(condition.type is BOOL, "its condition must be boolean")
    result = elementwise(call, functions.choose, condition, a, b, type=common_type(a, b))
    if not (isinstance(b, Softmax) and result.shape == b.shape and call.known.uniform(a) == 0):
        return result
    # Attention gives zeros for a query that sees no key. PyTorch's exporters write that in the
    # first of these ways, and ONNX's own function in the second.
    if call.memo.nan_tests.get(condition) is b:
        assert isinstance(result, Map)
        return replace(b, inputs=result.inputs, term=result.term, hides_rows=True)
    if condition.shape[-1:] == (1,):
        call.memo.hidden_rows[result] = condition, b
    return result


@rule("Clip")
def _clip(call: Call, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    def term(value: Expr, *ends: Expr) -> Expr:
        return functions.clamp(value, ends[0] if low else None, ends[-1] if high else None)

    return elementwise(call, term, x, *filter(None, (low, high)))


@rule("LeakyRelu")
def _leaky_relu(call: Call, x: Node, *, alpha: float = 0.01) -> Node:
    return _of_floats(partial(functions.leaky_relu, negative_slope=alpha), call, x)


@rule("Elu")
def _elu(call: Call, x: Node, *, alpha: float = 1) -> Node:
    return _of_floats(partial(functions.elu, alpha=alpha), call, x)


@rule("Selu")
def _selu(call: Call, x: Node, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Node:
    return _of_floats(partial(functions.elu, alpha=alpha, scale=gamma), call, x)


@rule("HardSigmoid")
def _hard_sigmoid(call: Call, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return _of_floats(lambda value: functions.clamp(value * alpha + beta, 0, 1), call, x)


@rule("ThresholdedRelu")
def _thresholded_relu(call: Call, x: Node, *, alpha: float = 1) -> Node:
    return _step(lambda value: values.select(value > alpha, value, 0), call, x)


@rule("Shrink")
def _shrink(call: Call, x: Node, *, bias: float = 0, lambd: float = 0.5) -> Node:
    def term(value: Expr) -> Expr:
        return values.select(
            absolute(value) > lambd, value - _odd(value, values.constant(bias, value.type)), 0
        )

    return _step(term, call, x)


@rule("Gelu", only={"approximate": ("none", "tanh")})
def gelu(call: Call, x: Node, *, approximate: str = "none") -> Node:
    return _of_floats(partial(functions.gelu, approximate=approximate), call, x)


@rule("Cast")
def _cast(call: Call, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    """The last two attributes are for 8-bit floats."""
    return maps.cast(x, TYPES[to])


@rule("CastLike")
def _cast_like(call: Call, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "") -> Node:
    is_narrowed = x.type is F32 and like.type is call.options.narrow
    return x if is_narrowed else maps.cast(x, like.type)


@rule("Identity")
def _identity(call: Call, x: Any) -> Any:
    return x


@rule("Dropout", constants="ratio training_mode")
def _dropout(
    call: Call, x: Node, ratio: Any = None, training_mode: Any = None, *, seed: int = 0
) -> tuple[Node, Node]:
    require(not any(training_mode or ()) or ratio == [0], "training mode is not supported")
    return x, maps.filled(True, BOOL, x.shape)
