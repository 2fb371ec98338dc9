"""Derivatives, whichever framework asks for them: of traced values, and of the convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from tilewright.api import functions as fn
from tilewright.api.tracing import Value

Slope: TypeAlias = Value | float

# For an operation on `a` and `b` whose result has the gradient `g`: the calls that give the
# gradients of `a` and of `b`. All have the same stride, padding, dilation and groups.
CONVOLUTION_GRADIENTS = {
    "conv": (("conv_backward_data", "g", "b"), ("conv_backward_weights", "g", "a")),
    "conv_transpose": (("conv", "g", "b"), ("conv_backward_weights", "a", "g")),
    "conv_backward_data": (("conv", "g", "b"), ("conv_backward_weights", "a", "g")),
    "conv_backward_weights": (("conv", "b", "g"), ("conv_backward_data", "a", "g")),
}

_ROOT_HALF, _ROOT_2_OVER_PI, _GELU_CUBE = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh_slope(x: Value) -> Value:
    tanh = fn.tanh(_ROOT_2_OVER_PI * (x + _GELU_CUBE * x**3))
    inner = _ROOT_2_OVER_PI * (1 + 3 * _GELU_CUBE * x * x)
    return 0.5 * (1 + tanh + x * (1 - tanh * tanh) * inner)


def _share(wins: Value, ties: Value) -> Value:
    return fn.where(wins, 1.0, fn.where(ties, 0.5, 0.0))


# The derivatives of a result `y` by each operand. Any other operation is flat, or has no floats.
_SLOPES: dict[str, Callable[..., tuple[Slope, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1.0 / b, -y / b),
    "mod": lambda y, a, b: (1.0, -(a // b)),
    "pow": lambda y, a, b: (b * a ** (b - 1.0), y * fn.log(a)),
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: (2 * _share(x > 0, x == 0) - 1,),
    "minimum": lambda y, a, b: (_share(a < b, a == b), _share(b < a, a == b)),
    "maximum": lambda y, a, b: (_share(a > b, a == b), _share(b > a, a == b)),
    "relu": lambda y, x: (fn.where(y > 0, 1.0, 0.0),),
    "leaky_relu": lambda y, x, slope: (fn.where(x > 0, 1.0, slope), fn.minimum(x, 0.0)),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "log": lambda y, x: (1.0 / x,),
    "sin": lambda y, x: (1 - 2 * fn.sin(0.5 * x) ** 2,),
    "tanh": lambda y, x: (1 - y * y,),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * fn.exp(-x * x),),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "silu": lambda y, x: (y + fn.sigmoid(x) * (1 - y),),
    "gelu": lambda y, x: (
        0.5 * (1 + fn.erf(x * _ROOT_HALF) + _ROOT_2_OVER_PI * x * fn.exp(-0.5 * x * x)),
    ),
    "gelu_tanh": lambda y, x: (_gelu_tanh_slope(x),),
}


def derivative(y: Value, by: Value, known: dict[int, Slope | None]) -> Slope | None:
    """None where `y` does not depend on `by`. `known` gathers those of the parts of `y`."""
    if y is by:
        return 1.0
    if id(y) in known or not (y._name in _SLOPES or y._name == "where"):
        return known.get(id(y))
    inner = [derivative(x, by, known) for x in y._fields]
    total: Slope | None = None
    if y._name == "where" and any(x is not None for x in inner[1:]):
        total = fn.where(y._fields[0], *(0.0 if x is None else x for x in inner[1:]))
    elif y._name != "where" and any(x is not None for x in inner):
        for slope, x in zip(_SLOPES[y._name](y, *y._fields), inner, strict=True):
            if x is not None:
                term = slope * x
                total = term if total is None else term + total
    known[id(y)] = total
    return total
