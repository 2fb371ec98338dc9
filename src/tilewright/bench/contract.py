"""The numerical contract: is a result close enough to float64?

Three things must hold. NaNs and infinities are in the same places. The relative L2 error is within
the bound for the result's type. And each element is within one rounding of its value, plus a small
share of a typical sum, so that one wrong corner of a large result fails too.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.bench.arrays import (
    Array,
    float_limits,
    is_integer,
    library_of,
    to_float64,
    type_name,
)


class _Bounds(NamedTuple):
    l2: float
    element: float  # beyond the final rounding, as a share of a typical sum


_BOUNDS = {
    "float64": _Bounds(1e-12, 1.6e-11),
    "float32": _Bounds(1e-5, 1.6e-4),
    "float16": _Bounds(1e-3, 2e-3),
    "bfloat16": _Bounds(5e-3, 4e-3),
    "float8_e4m3fn": _Bounds(2**-4, 1e-2),
    "float8_e5m2": _Bounds(2**-3, 1e-2),
}
_COARSE_PRODUCT_BOUNDS = _Bounds(1e-3, 1e-2)
# A sum that is a whole number must be exact; one that is nearly a tie may round either way.
_INTEGER_SLACK = 0.5 + 2**-8


@dataclass(frozen=True)
class Verdict:
    error: float  # relative L2, over the finite elements
    violation: str | None = None

    @property
    def ok(self) -> bool:
        return self.violation is None


@np.errstate(invalid="ignore", over="ignore")
def check(
    got: Array,
    want: Array,
    *,
    magnitudes: Array | None = None,
    coarse_products: bool = False,
    each: bool = False,
) -> Verdict:
    """Judge `got`, by its own type, against the float64 `want` of the same library and device.

    Where terms cancel, pass `magnitudes`: the same operation on the inputs' absolute values.
    `coarse_products` is for TF32 and float8 multiplication. With `each`, every element must keep
    the bound against its own magnitudes, however large the others are.
    """
    if tuple(got.shape) != tuple(want.shape):
        return Verdict(math.inf, f"the shape is {tuple(got.shape)}, not {tuple(want.shape)}")
    if math.prod(want.shape) == 0:
        return Verdict(0.0)
    library, name = library_of(want), type_name(got)
    got, want = to_float64(got), _within_range(want, name)

    finite = library.isfinite(want)
    same = (got == want) | (library.isnan(got) & library.isnan(want))
    misplaced = library.where(finite, ~library.isfinite(got), ~same)
    if misplaced.any():
        return Verdict(math.inf, _describe(misplaced, got, want))

    difference = library.where(finite, abs(got - want), 0.0)
    size = library.where(finite, abs(want), 0.0)
    scale = size if magnitudes is None else library.where(finite, magnitudes, 0.0)
    difference_norm, scale_norm = (float(library.linalg.norm(a)) for a in (difference, scale))
    error = difference_norm / scale_norm if scale_norm else difference_norm

    if is_integer(name):
        allowed, most = _INTEGER_SLACK, math.inf
    else:
        bounds, info = _bounds(name, coarse_products), float_limits(name)
        # Outputs that only padding reaches are zero, and say nothing of a typical sum.
        typical = scale_norm / math.sqrt(max(1, int(library.count_nonzero(scale))))
        underflow = float(info.smallest_subnormal) / 2
        slack = scale * bounds.l2 if each else (scale + typical) * bounds.element
        allowed = size * (float(info.eps) / 2) + slack + underflow
        most = l2_bound(name, coarse_products) + (underflow / typical if typical else 0.0)
    outside = difference > allowed
    if outside.any():
        return Verdict(error, _describe(outside, got, want))
    if error > most:
        return Verdict(error, f"the relative L2 error is {error:.2g}, over {most:.2g}")
    return Verdict(error)


def _bounds(name: str, coarse_products: bool) -> _Bounds:
    if coarse_products:
        return max(_BOUNDS[name], _COARSE_PRODUCT_BOUNDS, key=lambda b: b.element)
    return _BOUNDS[name]


def l2_bound(name: str, coarse_products: bool = False) -> float:
    """The largest relative L2 error of a result of this float type."""
    return max(_bounds(name, coarse_products).l2, _BOUNDS[name].l2)


def assert_close(
    got: Array, want: Array, *, magnitudes: Array | None = None, coarse_products: bool = False
) -> None:
    """`check` for tests: raises an AssertionError that says what is wrong."""
    verdict = check(got, want, magnitudes=magnitudes, coarse_products=coarse_products)
    if not verdict.ok:
        raise AssertionError(verdict.violation)


def _within_range(want: Array, name: str) -> Array:
    """What narrowing does at the ends: integers and float8 saturate, other floats overflow."""
    library = library_of(want)
    if is_integer(name):
        limits = np.iinfo(name)
        return library.clip(want, limits.min, limits.max)
    info = float_limits(name)
    largest = float(info.max)
    if info.bits == 8:
        return library.clip(want, -largest, largest)
    half_step = float(info.eps) * 2.0 ** (info.maxexp - 2)
    return library.where(abs(want) >= largest + half_step, want * math.inf, want)


def _describe(wrong: Array, got: Array, want: Array) -> str:
    first = int((wrong * 1).argmax())
    place = tuple(int(i) for i in np.unravel_index(first, tuple(want.shape)))
    return (
        f"{int(wrong.sum())} of {math.prod(want.shape)} elements are wrong, first {list(place)}: "
        f"got {float(got[place]):.9g}, want {float(want[place]):.9g}"
    )
