"""ATen's functions of single elements, its conversions, and the tensors that it makes.

Steps keep float32 between them where eager PyTorch would round to 16 bits. They do round where that
is the point: before a comparison or a step function, and at a cast that the model makes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright.graph.nodes import Map, Node, Product, computed, position
from tilewright.graph.ops import functions, maps, views
from tilewright.graph.ops.functions import times
from tilewright.graph.ops.maps import converted, floor, mapped, truncated
from tilewright.ir import values
from tilewright.ir.expr import Const, Expr, Op
from tilewright.ir.types import BOOL, F32, F64, INDEX, S64, Kind, Type
from tilewright.problems.arithmetic import floats
from tilewright.problems.arithmetic.numbers import convert
from tilewright.torch.aten.rules import TYPES, Call, rule
from tilewright.torch.aten.sizes import Unsupported

_DTYPES = {type_: dtype for dtype, type_ in TYPES.items()}


def scalar(x: Any, type_: Type, is_exact: bool = False) -> Expr:
    """A Python number or a size, as an element that is computed like those of this type."""
    wide = computed(type_)
    if isinstance(x, Expr):
        return converted(maps.number(x, S64) if x.type is INDEX else x, type_ if is_exact else wide)
    if isinstance(x, complex) or (type_.is_integer and not type_.limits[0] <= x <= type_.limits[1]):
        raise Unsupported(f"{x} is not a value of type {type_.numpy_name}")
    if type_.kind is Kind.FLOAT:
        dtype = _DTYPES[type_ if is_exact else wide]
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            x = torch.tensor(x, dtype=torch.float64, device="cpu").to(dtype).item()
    return values.constant(int(x) if type_.is_integer else x, wide)


def elementwise(
    call: Call, function: Callable[..., Expr], args: Any, common: Type, is_exact: bool = False
) -> Node:
    """The arguments, tensors and numbers alike, reach the function in the `common` type."""
    tensors = [x for x in args if isinstance(x, Node)]

    def term(*elements: Expr) -> Expr:
        pending, given = iter(elements), list[Any]()
        for x in args:
            if not isinstance(x, Node):
                given.append(x if x is None or isinstance(x, str) else scalar(x, common, is_exact))
            elif is_exact or common.kind is not Kind.FLOAT:
                own = maps.as_stored(next(pending), x.type)
                given.append(own if x.type is common else converted(own, common))
            else:
                given.append(convert(next(pending), computed(common)))
        result = function(*given)
        return maps.wrapped(result, call.type) if call.type.is_integer else result

    return mapped(term, *tensors, type=call.type, shape=call.shape)


def _table(table: dict[str, Callable[..., Expr]], is_exact: bool = False) -> None:
    """Each function takes the operator's arguments, by their names too, in the result's type."""

    def translate(function: Callable[..., Expr], call: Call, *args: Any, **keywords: Any) -> Node:
        def by_position(*given: Any) -> Expr:
            return function(
                *given[: len(args)], **dict(zip(keywords, given[len(args) :], strict=True))
            )

        return elementwise(call, by_position, (*args, *keywords.values()), call.type, is_exact)

    for names, function in table.items():
        rule(names)(partial(translate, function))


def _is_float(x: Expr) -> bool:
    return x.type.kind is Kind.FLOAT


def _add(a: Expr, b: Expr, alpha: Any = 1) -> Expr:
    return a | (b if alpha == 1 else b & alpha) if a.type is BOOL else a + times(b, alpha)


def _divisor(b: Expr) -> Expr:
    if not _is_float(b) and (not isinstance(b, Const) or b.value < 1):
        raise Unsupported("an integer divisor could be zero")
    return b


def _floored(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return functions.floored(a, _divisor(b))


def _quotient(a: Expr, b: Expr) -> Expr:
    return truncated(a / b) if _is_float(a) else functions.quotient(a, _divisor(b))


def _stepping(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(x) if _is_float(x) else x


_table(
    {
        "add.Tensor,Scalar": _add,
        "sub.Tensor,Scalar": lambda a, b, alpha=1: a - times(b, alpha),
        "rsub.Tensor,Scalar": lambda a, b, alpha=1: b - times(a, alpha),
        "mul.Tensor,Scalar": lambda a, b: a & b if a.type is BOOL else a * b,
        "neg": operator.neg,
        "abs": functions.absolute,
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / functions.sqrt(x),
        "pow.Tensor_Scalar,Tensor_Tensor,Scalar": functions.power,
        **{name: floats.FUNCTIONS[name] for name in ("sqrt", "exp", "log", "sin", "tanh", "erf")},
        **{name: floats.FUNCTIONS[name] for name in ("sigmoid", "silu")},
        "cos": functions.cos,
        "expm1": functions.expm1,
        "log1p": functions.log1p,
        "log2": lambda x: functions.log(x) * (1 / math.log(2)),
        "log10": lambda x: functions.log(x) * (1 / math.log(10)),
        "gelu": functions.gelu,
        "relu": lambda x: values.maximum(x, 0),
        "leaky_relu": functions.leaky_relu,
        "elu": functions.elu,
        "hardsigmoid": functions.hardsigmoid,
        "hardswish": functions.hardswish,
        "hardtanh": lambda x, min_val=-1, max_val=1: functions.clamp(x, min_val, max_val),
        "clamp.default,Tensor": functions.clamp,
        "maximum clamp_min.default,Tensor": values.maximum,
        "minimum clamp_max.default,Tensor": values.minimum,
        "bitwise_and.Tensor,Scalar": operator.and_,
        "bitwise_or.Tensor,Scalar": operator.or_,
        "bitwise_xor.Tensor,Scalar": operator.xor,
        "bitwise_not": lambda x: ~x if x.type is BOOL else -1 - x,
    }
)
_table(
    {
        "floor": _stepping(floor),
        "ceil": _stepping(functions.ceil),
        "trunc": _stepping(truncated),
        "round": _stepping(functions.rounded),
        "sign": functions.sign,
        "floor_divide": lambda a, b: _floored(a, b)[0],
        "remainder.Tensor,Scalar": lambda a, b: _floored(a, b)[1],
    },
    is_exact=True,
)


def _activation_gradient(
    function: Callable[..., Expr], call: Call, grad: Node, x: Node, **options: str
) -> Node:
    """Under autocast, a product's rounding moves past the slope, so that fewer bytes are stored."""
    is_widened = isinstance(grad, Map) and grad.only_widens and call.type is F32
    if not (is_widened and isinstance(views.behind(narrow := grad.inputs[0]), Product)):
        return elementwise(call, partial(function, **options), (grad, x), call.type)
    found = elementwise(call, partial(function, **options), (narrow, x), call.type)
    return maps.retyped(replace(found, type=narrow.type), call.type)


rule("gelu_backward")(partial(_activation_gradient, functions.gelu_gradient))
rule("silu_backward")(partial(_activation_gradient, functions.silu_gradient))


@rule("div.Tensor,Scalar,Tensor_mode,Scalar_mode")
def _divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        if call.type.kind is Kind.FLOAT and call.type.bits < 32:
            raise Unsupported("it rounds a 16-bit quotient")
        function = _quotient if rounding_mode == "trunc" else lambda x, y: _floored(x, y)[0]
        return elementwise(call, function, (a, b), call.type, is_exact=True)
    # On a GPU, and only there, PyTorch multiplies by a number's reciprocal.
    if call.device.type == "cuda" and isinstance(b, int | float):
        divisor = scalar(b, call.type)
        if isinstance(divisor, Const) and divisor.value:
            return elementwise(call, operator.mul, (a, 1 / divisor.value), call.type)
    return elementwise(call, operator.truediv, (a, b), call.type)


def _compare(op: Op, is_swapped: bool, call: Call, a: Node, b: Any) -> Node:
    traced = [1 if isinstance(x, torch.SymInt) else x for x in call.traced]
    common = TYPES[torch.result_type(*traced)]

    def test(*sides: Expr) -> Expr:
        wide = [convert(x, F32) if x.type is BOOL else x for x in sides]
        return values.binary(op, *(wide[::-1] if is_swapped else wide))

    return elementwise(call, test, (a, b), common, is_exact=True)


for _name, _op in {"lt": Op.LT, "le": Op.LE, "eq": Op.EQ, "ne": Op.NE}.items():
    rule(f"{_name}.Tensor,Scalar")(partial(_compare, _op, False))
for _name, _op in {"gt": Op.LT, "ge": Op.LE}.items():
    rule(f"{_name}.Tensor,Scalar")(partial(_compare, _op, True))
_table(
    {
        "logical_and": operator.and_,
        "logical_or": operator.or_,
        "logical_xor": operator.xor,
        "logical_not": operator.invert,
    }
)


@rule("isnan")
def _is_nan(call: Call, x: Node) -> Node:
    return _compare(Op.NE, False, replace(call, traced=call.traced * 2), x, x)


@rule("where.self")
def where(call: Call, condition: Node, a: Any, b: Any) -> Node:
    sides = [elementwise(call, lambda x: x, (side,), call.type) for side in (a, b)]

    def choose(holds: Expr, x: Expr, y: Expr) -> Expr:
        return functions.choose(converted(holds, BOOL), x, y)

    return mapped(choose, condition, *sides, type=call.type, shape=call.shape)


@rule("masked_fill.Scalar")
def _masked_fill(call: Call, x: Node, mask: Node, value: Any) -> Node:
    return where(call, mask, filled(call, value), x)


@rule("_to_copy", torch.ops.prims.convert_element_type.default)
def _cast(call: Call, x: Node, *type_: Any, **options: Any) -> Node:
    if options.get("pin_memory"):
        raise Unsupported("it pins memory")
    return maps.cast(x, call.type)


@rule("copy")
def _copy(call: Call, target: Node, x: Node, non_blocking: bool = False) -> Node:
    return views.broadcast(maps.cast(x, call.type), call.shape)


def filled(call: Call, value: Any) -> Node:
    return mapped(lambda: scalar(value, call.type, True), type=call.type, shape=call.shape)


def _filling(value: Callable[..., Any]) -> Callable[..., Node]:
    def translate(call: Call, *args: Any, **options: Any) -> Node:
        if options.get("pin_memory"):
            raise Unsupported("it pins memory")
        return filled(call, value(*args))

    return translate


rule("full full_like new_full scalar_tensor fill.Scalar")(_filling(lambda *args: args[-1]))
rule("ones ones_like new_ones")(_filling(lambda *_: 1))
rule("zeros zeros_like new_zeros")(_filling(lambda *_: 0))
rule("empty.memory_format empty_like new_empty new_empty_strided")(_filling(lambda *_: 0))


@rule("arange.default,start,start_step")
def _arange(call: Call, *ends: Any, **options: Any) -> Node:
    start, _, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    is_whole = not any(isinstance(x, float) or getattr(x, "type", None) is F64 for x in ends)
    if not is_whole and (call.type.kind is not Kind.FLOAT or call.type.bits < 32):
        raise Unsupported("it counts in fractions")

    def term() -> Expr:
        if is_whole:
            return converted(maps.number(start + step * position(0), S64), call.type)
        exact = scalar(start, F64) + scalar(step, F64) * maps.number(position(0), F64)
        return converted(exact, call.type)

    return mapped(term, type=call.type, shape=call.shape)
