"""Inputs that normal random numbers never are: equal, sparse, or of a very wide range."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from tilewright.fuzz.trial import Trial

_SHARE = 0.2  # of the trials that can take a pattern
_WIDE_TYPES = {"float64", "float32", "bfloat16"}  # the others have too little range


def _one_side(shape: tuple[int, ...], chance: np.random.Generator) -> Any:
    """The elements before some place on one axis, or those after it."""
    axis = chance.integers(len(shape))
    positions = np.indices(shape, sparse=True)[axis]
    return (positions < chance.integers(shape[axis])) ^ bool(chance.integers(2))


def _outliers(x: Any, chance: np.random.Generator) -> Any:
    x.flat[chance.integers(x.size, size=2)] = 1e10
    return x


def _scales(x: Any, chance: np.random.Generator) -> Any:
    """For each channel, or each column."""
    axis = min(1, x.ndim - 1)
    return x * 10 ** chance.uniform(-6, 6, [n if i == axis else 1 for i, n in enumerate(x.shape)])


# Each changes an array of normal numbers that is not empty.
PATTERNS: dict[str, Callable[[Any, np.random.Generator], Any]] = {
    "equal": lambda x, chance: np.full_like(x, chance.uniform(0.1, 2)),
    "fill": lambda x, chance: np.where(_one_side(x.shape, chance), -1e9, x),
    "zeros": lambda x, chance: np.where(_one_side(x.shape, chance), 0, x),
    "sparse": lambda x, chance: x * (chance.random(x.shape) < chance.choice([0.05, 0.5, 0.95])),
    "outliers": _outliers,
    "scales": _scales,
}


def with_patterns(trial: Trial, chance: Random) -> Trial:
    """Now and then. Such a trial has no epilogue, so that its sums can be judged one by one."""
    if not {trial.a.type, trial.b.type, trial.out.type} <= _WIDE_TYPES or chance.random() > _SHARE:
        return trial
    first = chance.choice(list(PATTERNS))
    second = first if first == "equal" else chance.choice(["", "", *PATTERNS])
    a, b = chance.sample([first, second], 2)
    a_stored, b_stored = replace(trial.a, pattern=a), replace(trial.b, pattern=b)
    return replace(trial, a=a_stored, b=b_stored, epilogue="", operand="")
