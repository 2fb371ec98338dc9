"""What a trial's call should give, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.bench import reference
from tilewright.fuzz.trial import TRANSPOSES, Trial

# Each takes the functions to use, the sum and an operand. None magnifies an error in the sum.
EPILOGUES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "relu": lambda f, y, _: f.relu(y),
    "residual": lambda f, y, z: f.relu(y + z),
    "where": lambda f, y, z: f.where(z > 0, y, z),
    "maximum": lambda f, y, z: f.maximum(y, z),
    "affine": lambda f, y, z: y * 0.0078125 + z,
    "clip": lambda f, y, _: f.clip(y, -1.5, 6.0),
    "gelu": lambda f, y, _: f.gelu(y),
    "silu": lambda f, y, z: f.silu(y) - z,
    "tanh": lambda f, y, _: f.tanh(y * 0.125),
}
EXACT_EPILOGUES = ("relu", "residual", "where", "maximum")  # integers stay integers
WITHOUT_OPERAND = ("relu", "clip", "gelu", "tanh")

NUMPY = SimpleNamespace(
    relu=lambda y: np.maximum(y, 0),
    where=np.where,
    maximum=np.maximum,
    clip=np.clip,
    gelu=lambda y: y * (0.5 + 0.5 * np.vectorize(math.erf, otypes=[float])(y / math.sqrt(2))),
    silu=lambda y: y / (1 + np.exp(-y)),
    tanh=np.tanh,
)
_PADDINGS: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def window(trial: Trial) -> dict[str, Any]:
    """The keywords that the four convolutions share."""
    return {
        "stride": tuple(axis.stride for axis in trial.axes),
        "padding": tuple((axis.before, axis.after) for axis in trial.axes),
        "dilation": tuple(axis.dilation for axis in trial.axes),
        "groups": trial.groups,
    }


def summed_axes(trial: Trial) -> tuple[int, ...]:
    return tuple(i for i, axis in enumerate(trial.axes) if axis.role == "summed")


def sums(trial: Trial, a: Any, b: Any = None) -> Any:
    """Before the bias and the epilogue."""
    if trial.operation == "reorder":
        return a
    if trial.operation == "reduce":
        return np.asarray(getattr(np, trial.option or "sum")(a, summed_axes(trial)))
    if trial.operation == "matmul":
        return np.asarray(reference.matmul(a, b))
    shape, keywords = trial.shapes()[-1], window(trial)
    if not (a.size and b.size):
        return np.zeros(shape)
    if trial.operation in TRANSPOSES:
        return reference.conv_backward_data(a, b, shape, **keywords)
    if trial.operation == "conv_backward_weights":
        return reference.conv_backward_weights(a, b, shape, **keywords)
    if trial.option:
        ends = keywords["padding"]
        widths = [(0, 0), (0, 0), *((max(low, 0), max(high, 0)) for low, high in ends)]
        a = np.pad(a, widths, _PADDINGS[trial.option])
        keywords["padding"] = [(min(low, 0), min(high, 0)) for low, high in ends]
    return reference.conv(a, b, **keywords)


def sums_without_padding(trial: Trial, a: Any, b: Any) -> Any:
    """As `sums`, except that a NaN or an infinity makes no term where it meets padding."""
    order = -1 if trial.operation == "conv_backward_weights" else 1
    x, w = (a, b)[::order]

    def product(*factors: Any) -> Any:
        return sums(trial, *(each.astype(float) for each in factors[::order]))

    # The stand-in for an infinite weight keeps the sign of an infinite input.
    total = product(x, np.where(np.isfinite(w), w, np.copysign(1e-300, w)))
    for special, meetings in (
        (np.inf, [(x > 0, w == np.inf), (x < 0, w == -np.inf)]),
        (-np.inf, [(x < 0, w == np.inf), (x > 0, w == -np.inf)]),
        (np.nan, [(x == 0, np.isinf(w)), (np.ones_like(x), np.isnan(w))]),
    ):
        total = total + np.where(sum(product(*pair) for pair in meetings) > 0, special, 0)
    return total
