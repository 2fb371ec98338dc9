"""Expressions of an epilogue's operators, and what NumPy and Python's integers make of them.

An expression is written operator first: `mod mul a b 251` is `a * b % 251`. A number that starts
with `=` is a NumPy float64. Nothing here uses the compiler's own rules.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.bench.arrays import float_limits, is_integer, numpy_dtype

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
BITWISE = ("and_", "or_", "xor", "lshift", "rshift", "invert")
# Integers give integers.
CLOSED = (
    *("add", "sub", "mul", "floordiv", "mod", "neg", "abs"),
    *("minimum", "maximum", "where", "round", "relu"),
)
FUNCTIONS = ("sqrt", "exp", "log", "sin", "tanh", "erf", "sigmoid", "silu", "gelu")
OPERATORS = (*COMPARISONS, *BITWISE, *CLOSED, "truediv", "pow", "leaky_relu", *FUNCTIONS)
UNARY = ("invert", "neg", "abs", "round", "relu", *FUNCTIONS)

_erf = np.vectorize(math.erf, otypes=[float])
_NUMPY: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in ("minimum", "maximum", "sqrt", "exp", "log", "sin", "tanh")
    },
    "where": lambda x, y: np.where(x > y, y, x),
    "round": np.rint,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
}
_PYTHON: dict[str, Callable[..., Any]] = {
    "floordiv": lambda x, y: x // y if y else 0,
    "mod": lambda x, y: x % y if y else 0,
    "lshift": lambda x, n: x << n if 0 <= n < 64 else 0,
    "rshift": lambda x, n: x >> n if n >= 0 else -(x < 0),
    "minimum": min,
    "maximum": max,
    "where": min,
    "round": int,
    "relu": partial(max, 0),
    "leaky_relu": lambda x, slope: x * slope if x < 0 else x,
}
_LOGICAL = ("and_", "or_", "xor", "invert", "mul", "minimum", "maximum", "where", "abs")
_WIDENING = ("add", "sub", "mul", "neg", "lshift", "leaky_relu")
_SENSITIVE = ("floordiv", "mod", "sin")


def _walk(text: str, inputs: dict[str, Any], apply: Callable[..., Any]) -> Any:
    def take(words: Iterator[str]) -> Any:
        word = next(words)
        if word in OPERATORS:
            return apply(word, *[take(words) for _ in range(1 if word in UNARY else 2)])
        if word in inputs:
            return inputs[word]
        return np.float64(word[1:]) if word[0] == "=" else float(word) if "." in word else int(word)

    return take(iter(text.split()))


def traced(text: str, a: Any, b: Any) -> Any:
    """On the values of an epilogue or a kernel."""

    def apply(name: str, *operands: Any) -> Any:
        if name == "where":
            return tw.where(operands[0] > operands[1], *operands[::-1])
        return (getattr(tw, name, None) or getattr(operator, name))(*operands)

    return _walk(text, {"a": a, "b": b}, apply)


@dataclass(frozen=True)
class _Known:
    """Integers are Python's, and have a `dtype` until they are widened.

    The last operator's result may be off by `slack`, and by any amount where it `is_free`.
    """

    values: Any
    dtype: Any = None
    slack: Any = None
    is_free: Any = False

    @staticmethod
    def of(array: Any) -> _Known:
        whole = array.dtype.kind in "iu"
        return _Known(array.astype(object) if whole else array, array.dtype)

    @property
    def is_float(self) -> bool:
        return self.values.dtype.kind not in "bO"


def _is_float(x: Any) -> bool:
    return x.is_float if isinstance(x, _Known) else isinstance(x, float)


def _on_integers(name: str, *operands: Any) -> _Known:
    arrays = [x for x in operands if isinstance(x, _Known)]
    values = list(map(_held, operands))
    if name in _LOGICAL and all(x.dtype == bool for x in values):
        return _Known((_NUMPY.get(name) or getattr(operator, name))(*values), np.dtype(bool))
    function = _PYTHON.get(name) or getattr(operator, name)
    result = np.frompyfunc(lambda *x: function(*map(int, x)), len(values), 1)(*values)
    if name in COMPARISONS:
        return _Known(result.astype(bool), np.dtype(bool))
    if name in _WIDENING or any(x.dtype is None for x in arrays):
        return _Known(result)
    dtype = np.result_type(*(x.dtype for x in arrays))
    literals = (x for x in operands if not isinstance(x, _Known))
    if dtype.kind != "u" or not all(0 <= x <= np.iinfo(dtype).max for x in literals):
        return _Known(result)
    return _Known(result % (np.iinfo(dtype).max + 1), dtype)


def _float_type(operands: tuple[Any, ...], real: Any, is_exact: bool) -> Any:
    arrays = [x for x in operands if isinstance(x, _Known)]
    types = [
        np.float32 if x.is_float and x.dtype.itemsize < 4 else x.dtype or np.int64 for x in arrays
    ]
    scalars = [x.dtype for x in operands if isinstance(x, np.float64) and is_exact]
    return np.result_type(real, *types, *scalars) if any(x.is_float for x in arrays) else np.float64


def _held(x: Any) -> Any:
    return np.asarray(x.values if isinstance(x, _Known) else x)


def _compared(name: str, operands: tuple[Any, ...], real: Any) -> Any:
    sides = [_held(x).astype(float) for x in operands]
    for i, (x, other) in enumerate(zip(operands, operands[::-1], strict=True)):
        # A Python number takes the type of the float that it is compared with.
        if type(x) in (int, float) and other.is_float and other.dtype.itemsize > 1:
            sides[i] = sides[i].astype(np.float32 if other.dtype.itemsize < 8 else float)
            sides[i] = rounded(sides[i], other.dtype.name)
    wide = _float_type(operands, real, is_exact=True)
    return getattr(operator, name)(*(x.astype(wide) for x in sides))


def _on_floats(name: str, operands: tuple[Any, ...], real: Any, out: str) -> _Known:
    if name in COMPARISONS:
        return _Known(_compared(name, operands, real), np.dtype(bool))
    is_narrow = numpy_dtype(out).itemsize <= 2 or out == "float32"
    is_exact = not is_narrow or name in _SENSITIVE
    dtype, last = np.dtype(_float_type(operands, real, is_exact)), operands[-1]
    values = [_held(x).astype(float).astype(dtype) for x in operands]
    function = _NUMPY.get(name) or getattr(operator, name)
    if name == "where":
        function, values = np.where, [_compared("gt", operands, real), *values[::-1]]
    slack, is_free = None, False
    if name in ("pow", *FUNCTIONS[1:]):
        result = function(*(np.asarray(x, float) if np.ndim(x) else float(x) for x in values))
        share, tiny = (1e-12, 1e-300) if dtype.itemsize == 8 and is_exact else (1e-5, 1e-36)
        gate = np.minimum(abs(values[0]), 8) / 50 if name == "gelu" else 0
        slack = share * (abs(result) + gate) + tiny
        if name == "pow" and isinstance(last, _Known) and not last.is_float:
            # An exponent of over 53 bits may or may not stay odd.
            is_free = (abs(values[-1]) >= 2**53) & np.signbit(values[0])
    else:
        result = function(*values)
    has_integers = any(isinstance(x, _Known) and not x.is_float for x in operands)
    if has_integers and slack is None and not is_exact:  # float32 may stand in for float64
        number = sum(abs(x) for x in operands if isinstance(x, float) and float(np.float32(x)) != x)
        slack = 2.0**-22 * (abs(result) + number * (name in ("add", "sub"))) + 1e-44
    sizes = (
        abs(x.values.astype(float)) for x in operands if isinstance(x, _Known) and not x.is_float
    )
    if np.any(is_long := sum(size > 2**63 for size in sizes)):  # it may be rounded twice
        slack = np.where(is_long, 2.0**-50 * abs(result), 0) + (0 if slack is None else slack)
        is_free |= (is_long > 0) & (name in _SENSITIVE)
    return _Known(result, dtype, slack, is_free)


def _integer_power(base: Any, exponent: Any, out: str) -> _Known:
    def power(x: int, n: int) -> Any:
        n = max(-1100 + n % 2, min(n, 1100 + n % 2))
        if n < 0:
            return math.copysign(1 / abs(x) ** -n, x ** (n % 2)) if x else math.inf
        return x**n if abs(x**n) < 2**1024 else math.inf if x**n > 0 else -math.inf

    exact = np.frompyfunc(lambda x, n: power(int(x), int(n)), 2, 1)(_held(base), _held(exponent))
    if is_integer(out):  # a half may be taken to either side
        return _Known(exact, None, np.where(abs(exact) == 0.5, 1e-6, 0))
    share, tiny = (1e-12, 1e-300) if out == "float64" else (1e-5, 1e-36)
    near = exact.astype(float)
    return _Known(near, near.dtype, share * abs(near) + tiny)


def _to_odd(x: Any, bits: int) -> float:
    """Cut to so many bits, with the last set if any was lost, so that it can be rounded again."""
    if isinstance(x, float):
        if not math.isfinite(x) or not x:
            return x
        fraction, exponent = math.frexp(x)
        return math.ldexp(_to_odd(int(fraction * 2**53), bits), exponent - 53)
    dropped = max(0, abs(x).bit_length() - bits)
    kept = abs(x) >> dropped | (abs(x) % (1 << dropped) != 0)
    return math.copysign(math.ldexp(kept, dropped), x)


def rounded(values: Any, name: str) -> Any:
    """As a store rounds them: once, to nearest even, with integers and float8 saturating."""
    dtype = numpy_dtype(name)
    own = np.asarray(values.astype(float) if values.dtype.kind not in "bO" else values + 0).astype(
        object
    )
    if is_integer(name):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        whole = np.frompyfunc(lambda x: round(max(low, min(x, high))) if x == x else 0, 1, 1)
        return np.asarray(whole(own)).astype(dtype)
    if dtype.itemsize < 8:
        own = np.frompyfunc(partial(_to_odd, bits=53 if name == "float32" else 16), 1, 1)(own)
    largest = float(float_limits(name).max) if dtype.itemsize == 1 else math.inf
    return np.clip(np.asarray(own).astype(float), -largest, largest).astype(dtype)


@np.errstate(all="ignore")
def violation(text: str, a: Any, b: Any, got: Any, real: str) -> str | None:
    """What is wrong with `got`, as the expression's value. No float is narrower than `real`."""
    out = got.dtype.name

    def apply(name: str, *operands: Any) -> _Known:
        if not any(map(_is_float, operands)):
            if name == "pow":
                return _integer_power(operands[0], operands[1], out)
            if name not in ("truediv", *FUNCTIONS):
                return _on_integers(name, *operands)
        return _on_floats(name, operands, real, out)

    want = _walk(text, {"a": _Known.of(a), "b": _Known.of(b)}, apply)
    ends, is_free = [want.values] * 2, want.is_free
    if want.slack is not None and want.is_float:
        slack = np.where(np.isfinite(want.values), want.slack, 0)
        ends = [(want.values + side * slack).astype(want.dtype) for side in (-1, 1)]
    elif want.slack is not None:
        ends = [
            np.where(want.slack != 0, want.values + side * 1e-6, want.values) for side in (-1, 1)
        ]
    elif want.values.dtype == object and not is_integer(out):
        # An integer of over 64 bits may be rounded twice.
        spread = np.where(abs(want.values) > 2**63, abs(want.values) >> 50, 0)
        ends = [want.values + side * spread for side in (-1, 1)]
    compared = got.dtype if is_integer(out) else float
    low, high = (np.broadcast_to(rounded(x, out), got.shape).astype(compared) for x in ends)
    got = got.astype(compared)
    right = ((low <= got) & (got <= high)) | ((got != got) & (low != low))
    if want.slack is None and not {"minimum", "maximum", "relu"} & set(text.split()):
        right &= (got != 0) | (np.signbit(got) == np.signbit(low))
    right |= is_free
    if right.all():
        return None
    place = tuple(np.argwhere(~right)[0])
    x, y = (np.broadcast_to(each, got.shape)[place] for each in (a, b))
    return (
        f"{np.count_nonzero(~right)} of {got.size} elements are wrong, first `{text}` with "
        f"a = {x} and b = {y}: got {got[place]}, want {low[place]}"
    )
