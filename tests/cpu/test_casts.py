"""Every conversion, against exact arithmetic. Sources of 8 and 16 bits are tried in full."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.cpu.kernels import GROUP, A, load
from tilewright.ir import values
from tilewright.ir.stmt import Alloc
from tilewright.ir.types import BF16, E4M3, E5M2, ELEMENT_TYPES, F16, Kind, Type

TYPES = [t for t in ELEMENT_TYPES.values() if t.bits >= 8 and t.kind is not Kind.POINTER]
NARROW = (F16, BF16, E4M3, E5M2)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on NaN and overflow


def every_value(type_: Type) -> np.ndarray:
    return np.arange(2**type_.bits).astype(f"u{type_.bytes}").view(type_.numpy_name)


@cache
def ladder(type_: Type) -> np.ndarray:
    """The magnitudes in the order of their bits, then the one that the next bits would mean."""
    steps = every_value(type_)[: 2 ** (type_.bits - 1)].astype(np.float64)
    steps = steps[np.isfinite(steps)]
    return np.append(steps, 2 * steps[-1] - steps[-2])


def midpoints(type_: Type) -> np.ndarray:
    return (ladder(type_)[:-1] + ladder(type_)[1:]) / 2


def samples(type_: Type) -> np.ndarray:
    if type_.kind is Kind.BOOL:
        return np.array([False, True])
    if type_.bits <= 16:
        return every_value(type_)
    noise = np.frombuffer(np.random.default_rng(0).bytes(8000), type_.numpy_name)
    if type_.is_integer:
        low, high = type_.limits
        ties = [0, *(m << shift for m in (256, 257, 259, 17, 2049) for shift in range(57))]
        near = {sign * tie + d for tie in ties for sign in (1, -1) for d in (-1, 0, 1)}
        edges = [n for n in (*near, low, high) if low <= n <= high]
        return np.concatenate([noise, np.array(edges, type_.numpy_name)])
    ties = [*map(midpoints, NARROW), np.arange(300) + 0.5, 2.0 ** np.arange(70), [0, np.inf]]
    edges = np.concatenate(ties).astype(type_.numpy_name)
    near = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    return np.concatenate([noise, near, -near, np.array([np.nan], type_.numpy_name)])


def to_narrow_float(x: np.ndarray, target: Type) -> np.ndarray:
    """ml_dtypes rounds wide sources twice, so this finds the nearest value by comparison."""
    middles, is_integer = midpoints(target), x.dtype.kind in "iu" and x.itemsize == 8
    if is_integer:  # Python compares an integer with a float exactly
        middles, x = middles.astype(object), x.astype(object)
    else:
        x = x.astype(np.float64)
    below, above = (np.searchsorted(middles, np.abs(x), side) for side in ("left", "right"))
    bits = np.where(below % 2 == 0, below, above)
    bits = np.minimum(bits, len(middles) - (target.bits == 8))
    magnitude = every_value(target)[bits].astype(np.float64)
    x = x.astype(np.float64)
    return np.where(np.isnan(x), np.nan, np.copysign(magnitude, x)).astype(target.numpy_name)


def converted(x: np.ndarray, source: Type, target: Type) -> np.ndarray:
    if target in NARROW:
        return to_narrow_float(x, target)
    if not target.is_integer:
        return (x.astype(np.float32) if source in NARROW else x).astype(target.numpy_name)
    low, high = target.limits
    if source.kind is not Kind.FLOAT:
        return np.clip(x.astype(object), low, high).astype(target.numpy_name)
    whole = np.rint(np.nan_to_num(x.astype(np.float64)))
    result = np.maximum(whole, float(low)).astype(target.numpy_name)
    result[whole >= float(high + 1)] = high
    return result


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_cast_rounds_once_and_saturates(machine, source):
    x = samples(source)
    groups = -(-x.size // machine.lanes)
    x = np.resize(x, groups * machine.lanes)
    targets = [target for target in TYPES if target is not source]
    held = machine.registers("x", source)
    body = [Alloc(held), load(held.slots, A, GROUP * held.bytes)]
    for row, target in enumerate(targets):
        offset = row * x.size * 8 + GROUP * machine.lanes * target.bytes
        body += machine.emit(values.cast(held.slots[0], target), offset)
    out = machine.run(body, x, x, np.zeros((len(targets), x.size), np.uint64), groups)

    for row, target in zip(out, targets, strict=True):
        got, expected = row.view(target.numpy_name)[: x.size], converted(x, source, target)
        if target.kind is Kind.FLOAT:
            got, expected = got.astype(np.float64), expected.astype(np.float64)
            numbers = ~np.isnan(expected)
            assert (np.signbit(got) == np.signbit(expected))[numbers].all(), f"signs of {target}"
        np.testing.assert_array_equal(got, expected, f"to {target}")


@pytest.mark.parametrize("target", NARROW, ids=str)
def test_narrowing_agrees_with_ml_dtypes_within_range(machine, target):
    x = samples(ELEMENT_TYPES["float32"])
    x = x[np.abs(x) <= float(ml_dtypes.finfo(target.numpy_name).max)]
    got = machine.map(lambda x: values.cast(x, target), x)
    assert got.tobytes() == x.astype(target.numpy_name).tobytes()


@pytest.mark.parametrize("type_", NARROW, ids=str)
def test_a_narrow_constant_is_rounded_to_its_type(machine, type_):
    got = machine.map(lambda _: values.constant(-0.3, type_), np.zeros(1, np.float32))
    assert got[0] == np.array(-0.3, type_.numpy_name)
