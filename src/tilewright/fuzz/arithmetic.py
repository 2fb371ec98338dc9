"""Trials of one expression, on every pair of its operands' edge values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

import tilewright as tw
from tilewright import lang
from tilewright.bench.arrays import float_limits, is_integer, numpy_dtype
from tilewright.fuzz import expressions
from tilewright.fuzz.expressions import BITWISE, CLOSED, COMPARISONS, OPERATORS, UNARY
from tilewright.fuzz.memory import Placed
from tilewright.fuzz.trial import Axis, Stored, Trial

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")
_WHOLE_NUMBERS = (0, 1, -1, 2, 3, -7, 8, 63, 64, 255, 100000, 2**24 + 1, 2**31, -(2**63), 2**64 - 1)
_FLOAT_NUMBERS = (
    "0.5",
    "-0.0",
    "0.3",
    "=0.3",
    "-2.5",
    "11.0",
    "127.5",
    "16777216.5",
    "=0.6",
    "0.6",
)
_SIZE = 40


def edge_values(name: str, count: int, seed: int) -> Any:
    """Of a type, in a fixed order, and then random ones of every size."""
    chance, dtype = np.random.default_rng([seed, count]), numpy_dtype(name)
    if name == "bool":
        return chance.random(count) < 0.5
    if is_integer(name):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = [
            0,
            1,
            -1,
            low,
            high,
            low + 1,
            high - 1,
            2,
            -2,
            3,
            -3,
            7,
            31,
            32,
            39,
            63,
            64,
            -64,
            128,
        ]
        edges += [2**24 + 1, -(2**24) - 3, 2**31, 2**53 + 1, -(2**53) - 1]
        drawn = chance.integers(low, high, count, endpoint=True) >> chance.integers(
            0, 8 * dtype.itemsize, count
        )
        return np.array([*(x for x in edges if low <= x <= high), *drawn][:count], dtype)
    limits = float_limits(name)
    sizes = [
        0,
        1,
        math.inf,
        0.5,
        2,
        3,
        0.3,
        2.5,
        float(limits.max),
        float(limits.smallest_subnormal),
    ]
    others = [math.nan, 0.6, 0.6 + 1e-12, 1 + float(limits.eps), 2.0**24, 2.0**31, 1e10, 11]
    spread = chance.standard_normal(count) * 10 ** chance.choice(
        [0, 0, 1, 2, -3, 7, 20], count
    ).astype(float)
    values = np.array([*(sign * x for x in sizes for sign in (1.0, -1.0)), *others, *spread])
    with np.errstate(over="ignore"):
        return expressions.rounded(values[:count], name)


def drawn(trial: Trial, chance: Random) -> Trial:
    """The machine of this trial, with an expression and its types."""
    name = chance.choice(OPERATORS)
    whole = ("bool", *INTEGERS, "int32", "int64")
    types = whole if name in BITWISE or chance.random() < 0.3 else (*whole, *FLOATS, *FLOATS[2:])
    a, b = chance.choice(types), chance.choice(types)
    are_whole = a in whole and b in whole

    def number(for_operator: str, may_be_float: bool) -> str:
        if may_be_float and for_operator not in BITWISE and chance.random() < 0.5:
            return chance.choice(_FLOAT_NUMBERS[: 6 if for_operator == "pow" else None])
        return str(chance.choice(_WHOLE_NUMBERS[:7] if for_operator == "pow" else _WHOLE_NUMBERS))

    def expression(own: str, depth: int, is_last: bool) -> str:
        first = "a"
        if depth and are_whole and own != "pow":
            first = expression(
                chance.choice((*CLOSED, *BITWISE, *COMPARISONS[:1])), depth - 1, False
            )
        second = "b" if chance.random() < 0.65 else number(own, is_last)
        operands = [first] if own in UNARY else chance.sample([first, second], 2)
        return " ".join([own, *operands])

    return replace(
        trial,
        operation="arithmetic",
        axes=(Axis(_SIZE), Axis(_SIZE)),
        option="lang" if a == "bool" or chance.random() < 0.4 else "",
        a=Stored(a),
        b=Stored(b),
        out=Stored(
            chance.choice((*INTEGERS, *FLOATS, *["int32", "int64", "float32", "float64"] * 2))
        ),
        epilogue=expression(name, chance.choice((0, 0, 1, 1, 2)), is_last=True),
    )


@lang.kernel
def calculate(a: Any, b: Any, texts: Sequence[str], out: Any) -> None:
    """`out[n, i, j]` is expression `n` of `a[i]` and `b[j]`."""
    i, j = lang.dims(i=a.shape[0], j=b.shape[0])
    for tile in lang.tiles(i, j, i=1):
        x, y = lang.load(a[i][tile]), lang.load(b[j][tile])
        for n, text in enumerate(texts):
            lang.store(out[n, i, j][tile], expressions.traced(text, x, y))


def violation(trial: Trial, target: Any, device: str | None) -> str | None:
    shape, _ = trial.shapes()
    in_kernel, text = trial.option == "lang", trial.epilogue
    a = edge_values(trial.a.type, shape[0], trial.values)[:, None]
    b = edge_values(trial.b.type, shape[1], trial.values + 1)
    x = Placed(trial.a, shape[:1] if in_kernel else shape, device)
    y, out = Placed(trial.b, shape[1:], device), Placed(trial.out, (1,) * in_kernel + shape, device)
    x.fill(a[:, 0] if in_kernel else a)
    y.fill(b)
    if in_kernel:
        calculate(x.argument, y.argument, (text,), out.argument, target=target)
    else:
        tw.reorder(
            x.argument,
            "ab",
            epilogue=lambda p, q: expressions.traced(text, p, q),
            operands=(y.argument,),
            out=out.argument,
            target=target,
        )
    widening = (trial.a.type, trial.out.type, trial.b.type if in_kernel else "")
    real = "float64" if "float64" in widening else "float32"
    return expressions.violation(text, a, b, out.values().reshape(shape).copy(), real)
