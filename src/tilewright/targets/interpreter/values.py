"""How values are held, and converted.

A value with lanes is a NumPy vector, never changed in place. A uniform index or pointer is a
Python integer, and any other uniform value is a NumPy scalar.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilewright.ir.expr import UNBOUNDED, Expr
from tilewright.ir.types import E4M3, E5M2, Kind, Type
from tilewright.targets.interpreter.fault import Fault, require

Value: TypeAlias = Any
Array: TypeAlias = NDArray[Any]

TF32_LOW_BITS = 0x1FFF  # those of a float32 that TF32 lacks
_LARGEST = {E4M3: 448.0, E5M2: 57344.0}


def is_exact(type_: Type) -> bool:
    return type_.kind in (Kind.INDEX, Kind.POINTER)


@cache
def dtype_of(type_: Type) -> np.dtype[Any]:
    require(type_.bits >= 8, f"the interpreter has no values of type {type_.scalar}")
    if is_exact(type_):
        return np.dtype(np.int64)
    return np.dtype(getattr(ml_dtypes, type_.numpy_name, type_.numpy_name))


def nearest_tf32(x: Value) -> Value:
    """Ties go to even, as in a tensor map's conversion."""
    single = np.asarray(x, np.float32)
    bits = single.view(np.uint32).astype(np.int64)
    rounded = (bits + TF32_LOW_BITS // 2 + (bits >> 13 & 1)) & ~TF32_LOW_BITS
    return np.where(np.isnan(single), np.nan, rounded.astype(np.uint32).view(np.float32))[()]


def _saturated(x: Array, target: Type) -> Array:
    low, high = target.limits
    if x.dtype.kind in "iu":
        source = np.iinfo(x.dtype)
        return np.clip(x, max(low, source.min), min(high, source.max))
    whole = np.rint(np.nan_to_num(x.astype(np.float64)))
    # The greatest 64-bit integer is no float64, so clipping alone would overflow.
    inside = np.clip(whole, low, high).astype(dtype_of(target))
    return np.where(whole >= high, dtype_of(target).type(high), inside)


def _rounded_to_odd(x: Array) -> Array:
    """As a float32 from which a narrower rounding gives what a single one would."""
    if x.dtype.kind in "iu" and x.itemsize == 8:  # a float64 cannot hold every low bit
        x = np.where(abs(x.astype(np.float64)) < 2**53, x, (x | (x & 2047) + 2047) >> 11 << 11)
    wide = x.astype(np.float64)
    nearest = wide.astype(np.float32)
    bits = nearest.view(np.uint32) - (abs(nearest) > abs(wide)).astype(np.uint32)
    return np.asarray(bits | (nearest != wide)).view(np.float32)


def convert(value: Value, target: Type) -> Value:
    """The meaning of `Cast`."""
    x, dtype = np.asarray(value), dtype_of(target)
    if target.is_integer:
        x = _saturated(x, target)
    elif target.kind is Kind.FLOAT:
        if target.bits < 32:
            x = _rounded_to_odd(x)
        if target.bits == 8:
            largest = _LARGEST[target.scalar]
            x = np.clip(x, -largest, largest)
    result = np.asarray(x).astype(dtype)
    return int(result) if is_exact(target) and not result.ndim else result[()]


def per_lane(value: Value, lanes: int) -> Array:
    return value if isinstance(value, np.ndarray) else np.full(lanes, value)


def bounds_checker(name: Expr) -> Callable[[Value], str | None] | None:
    """A function that says how a value breaks what a variable or slot declares, if one can."""
    low, high, multiple = name.low, name.high, name.multiple
    if not is_exact(name.type) or (low, high, multiple) == (-UNBOUNDED, UNBOUNDED, 1):
        return None

    def complaint(value: Value) -> str | None:
        for x in value.tolist() if isinstance(value, np.ndarray) else (value,):
            if not low <= x <= high:
                return f"{name} is {x}, outside its declared range {low} .. {high}"
            if multiple and x % multiple:
                return f"{name} is {x}, not the declared multiple of {multiple}"
        return None

    return complaint


def require_aligned(addresses: Value, alignment: int, what: str) -> None:
    wrong = np.atleast_1d(addresses % alignment)
    if wrong.any():
        raise Fault(f"{what} is misaligned: {wrong.max()} bytes past a multiple of {alignment}")


def bytes_at(addresses: Array, size: int) -> Array:
    """The address of each of `size` bytes from each address, along a new last axis."""
    return addresses[..., None] + np.arange(size)
