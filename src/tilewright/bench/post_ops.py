"""oneDNN's post-ops, as an epilogue and as its float64 reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.arrays import Array, library_of
from tilewright.problems.attributes import PostOp

# Each takes the functions to compute with, the value, the operand if it has one, and parameters.
_MEANINGS: dict[str, Callable[..., Any]] = {
    "relu": lambda f, y, slope: f.leaky_relu(y, slope) if slope else f.relu(y),
    "tanh": lambda f, y: f.tanh(y),
    "logistic": lambda f, y: f.sigmoid(y),
    "gelu_erf": lambda f, y: f.gelu(y, "none"),
    "gelu_tanh": lambda f, y: f.gelu(y, "tanh"),
    "abs": lambda f, y: f.abs(y),
    "square": lambda f, y: y * y,
    "elu": lambda f, y, alpha: f.where(y > 0, y, alpha * (f.exp(y) - 1)),
    "swish": lambda f, y, alpha: y * f.sigmoid(alpha * y),
    "linear": lambda f, y, alpha, beta: alpha * y + beta,
    "clip": lambda f, y, low, high: f.clip(y, low, high),
    "hardsigmoid": lambda f, y, alpha, beta: f.clip(alpha * y + beta, 0.0, 1.0),
    "hardswish": lambda f, y, alpha, beta: y * f.clip(alpha * y + beta, 0.0, 1.0),
    "sum": lambda f, y, other, scale: y + (other if scale == 1 else scale * other),
    "add": lambda f, y, other: y + other,
    "sub": lambda f, y, other: y - other,
    "mul": lambda f, y, other: y * other,
    "max": lambda f, y, other: f.maximum(y, other),
    "min": lambda f, y, other: f.minimum(y, other),
}


def _in_float64(library: Any) -> SimpleNamespace:
    """tilewright's functions, for the arrays of NumPy or PyTorch."""
    erf = getattr(library, "erf", np.vectorize(math.erf))

    def gelu(y: Array, approximate: str) -> Array:
        if approximate == "tanh":
            return y / 2 * (1 + library.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
        return y / 2 * (1 + erf(y / math.sqrt(2)))

    same = ("tanh", "exp", "abs", "clip", "where", "maximum", "minimum")
    return SimpleNamespace(
        **{name: getattr(library, name) for name in same},
        relu=lambda y: library.clip(y, 0, None),
        leaky_relu=lambda y, slope: library.where(y < 0, slope * y, y),
        sigmoid=lambda y: 1 / (1 + library.exp(-y)),
        gelu=gelu,
    )


@dataclass(frozen=True)
class Chain:
    """Called, it is the epilogue."""

    steps: tuple[PostOp, ...]

    def __call__(self, y: Any, *operands: Any) -> Any:
        return self._apply(tw, y, operands)

    @np.errstate(over="ignore")
    def reference(self, y: Array, operands: Sequence[Array]) -> Array:
        return self._apply(_in_float64(library_of(y)), y, operands)

    def _apply(self, functions: Any, y: Any, operands: Sequence[Any]) -> Any:
        unused = iter(operands)
        for step in self.steps:
            operand = [next(unused)] if step.operand_type else []
            y = _MEANINGS[step.name](functions, y, *operand, *step.parameters)
        return y
