"""The functions that an epilogue may use. Those of one argument are epilogues themselves."""

from __future__ import annotations

from tilewright.api.tracing import Term, Value, as_value, trace_once
from tilewright.errors import ArgumentError


def _apply(name: str, *terms: Term) -> Value:
    return Value(name, tuple(map(as_value, terms)))


def relu(x: Term) -> Value:
    """`max(x, 0)`; NaN stays NaN."""
    return _apply("relu", x)


def leaky_relu(x: Term, negative_slope: Term = 0.01) -> Value:
    """`x`, times `negative_slope` where it is negative."""
    return _apply("leaky_relu", x, negative_slope)


def gelu(x: Term, approximate: str = "none") -> Value:
    """`x` times the normal distribution function at `x`: exact, unless `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return _apply("gelu" if approximate == "none" else "gelu_tanh", x)


def silu(x: Term) -> Value:
    """`x * sigmoid(x)`."""
    return _apply("silu", x)


def sigmoid(x: Term) -> Value:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", x)


def tanh(x: Term) -> Value:
    """The hyperbolic tangent."""
    return _apply("tanh", x)


def exp(x: Term) -> Value:
    """e to the power `x`."""
    return _apply("exp", x)


def log(x: Term) -> Value:
    """The natural logarithm."""
    return _apply("log", x)


def sin(x: Term) -> Value:
    """The sine of `x` radians."""
    return _apply("sin", x)


def erf(x: Term) -> Value:
    """The error function."""
    return _apply("erf", x)


def sqrt(x: Term) -> Value:
    """The square root."""
    return _apply("sqrt", x)


def abs(x: Term) -> Value:
    """The magnitude."""
    return _apply("abs", x)


def round(x: Term) -> Value:
    """The nearest whole number, with ties going to the even one."""
    return _apply("round", x)


def minimum(a: Term, b: Term) -> Value:
    """The lesser of two values, or NaN if either is."""
    return _apply("minimum", a, b)


def maximum(a: Term, b: Term) -> Value:
    """The greater of two values, or NaN if either is."""
    return _apply("maximum", a, b)


def clip(x: Term, low: Term | None = None, high: Term | None = None) -> Value:
    """`x`, limited to `[low, high]`. None leaves that side open."""
    raised = as_value(x) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def where(condition: Term, if_true: Term, if_false: Term) -> Value:
    """`if_true` where `condition` holds or is not zero, and elsewhere `if_false`."""
    return _apply("where", condition, if_true, if_false)


for _unary in (relu, leaky_relu, gelu, silu, sigmoid, tanh, exp, log, sin, erf, sqrt, abs, round):
    trace_once(_unary)
