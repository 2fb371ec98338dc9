"""The variables that stand for sizes which change from call to call."""

from __future__ import annotations

from tilewright.ir.expr import MAX_SIZE, Var
from tilewright.ir.types import INDEX

_GROWTH, _LEAST_HIGH = 8, 1024  # kernels serve sizes up to so many times those first seen


def size_variable(name: str, example: int, low: int = 1) -> Var:
    """Kernels are chosen for the `example`, and serve a range around it."""
    high = min(max(_GROWTH * example, _LEAST_HIGH), max(MAX_SIZE, example))
    return Var(name, INDEX, (min(example, low), high, 1), example)
