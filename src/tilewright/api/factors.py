"""Checks of the two inputs of a product and of its bias, and the type of its result."""

from __future__ import annotations

from dataclasses import replace

from tilewright.api import options
from tilewright.api.binding import Binding, check_broadcasts, shape_of
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import BF16, E4M3, E5M2, F16, F32, F64, S4, S8, S32, U4, U8, Kind, Type
from tilewright.problems.factors import Factor, Parameter
from tilewright.problems.stored import Stored
from tilewright.runtime.arguments import NUMBERS, is_whole_zero_point
from tilewright.runtime.composites import Quantized

_WIDE_FLOATS = (F64, F32, F16, BF16)
_FLOAT8 = (E4M3, E5M2)
_INTEGERS = (S8, U8)


def plain_factor(binding: Binding, name: str) -> Factor:
    values, type_ = binding.tensor(name), binding.type_of(name)
    if type_ not in (*_WIDE_FLOATS, *_FLOAT8, *_INTEGERS):
        raise ArgumentTypeError(
            f"{name} has type {type_.numpy_name}, but only floats, int8 and uint8 are multiplied"
        )
    return Factor(values)


def factor(binding: Binding, name: str, may_group: bool = False) -> Factor:
    """An input that may be a `Quantized`."""
    given = binding.values[name]
    if not isinstance(given, Quantized):
        return plain_factor(binding, name)
    values, type_ = binding.stored(name, given.values), binding.type_of(name)
    if type_ not in (*_INTEGERS, *_FLOAT8, S4, U4):
        raise ArgumentTypeError(
            f"{name}.values has type {type_.numpy_name}, not an 8-bit or 4-bit integer or a float8"
        )
    packed_axis = None
    if given.packed_axis is not None:
        if not may_group or values.rank < 2:
            raise ArgumentError(f"{name} has a packed_axis, which only a matmul's matrix b can")
        packed_axis = _packed_axis(name, given.packed_axis, values, type_)
        values = values.resized(packed_axis, 2 * values.shape[packed_axis])
        type_ = S4 if type_ is S8 else U4
    shape, group_size = shape_of(values), 1
    if given.group_size is not None:
        if not may_group or len(shape) < 2:
            raise ArgumentError(f"{name} has a group_size, which only a matmul's matrix b can")
        group_size = options.integer(f"{name}.group_size", given.group_size, 1)
        shape = (*shape[:-2], -(-shape[-2] // group_size), shape[-1])

    def parameter(field: str) -> Parameter:
        label, value = f"{name}.{field}", getattr(given, field)
        if value is None or isinstance(value, NUMBERS):
            return None if value is None else binding.scalar(label)
        stored = binding.stored(label, value)
        if binding.type_of(label).bits < 8:
            raise ArgumentTypeError(f"{label} is 4-bit; pass it as an 8-bit array")
        hint = "" if group_size == 1 else f" (in groups of {group_size})"
        check_broadcasts(label, shape_of(stored), name, shape, hint)
        return stored.with_rank(len(shape))

    nibble = type_ if type_.bits < 8 else None
    quantised = Factor(values, parameter("scale"), None, True, group_size, nibble, packed_axis)
    zero_point = given.zero_point
    if zero_point is None or (is_whole_zero_point(zero_point) and zero_point == 0):
        return quantised
    if isinstance(zero_point, NUMBERS):
        whole = is_whole_zero_point(zero_point)
    else:
        whole = binding.type_of(f"{name}.zero_point").is_integer
    return replace(quantised, zero_point=parameter("zero_point"), whole_zero_point=whole)


def _packed_axis(name: str, given: int, values: Stored, type_: Type) -> int:
    """Counted from the end, so that broadcasting does not move it."""
    axis = options.integer(f"{name}.packed_axis", given)
    axis -= values.rank if axis >= 0 else 0
    if axis not in (-2, -1):
        raise ArgumentError(f"{name}.packed_axis must be -2 (along K) or -1 (along N), not {given}")
    if type_ not in _INTEGERS:
        raise ArgumentTypeError(
            f"{name}.values has type {type_.numpy_name}, but packed bytes are int8 or uint8"
        )
    return axis


def result_type(binding: Binding, **factors: Factor) -> Type:
    """Checks that the two factors and the bias go together."""
    types = {name: binding.type_of(name) for name in factors}
    plain = {n: type_ for n, type_ in types.items() if not isinstance(binding.values[n], Quantized)}
    kinds = {"float8" if t in _FLOAT8 else "int8" if t in _INTEGERS else t for t in plain.values()}
    if len(kinds) > 1:
        described = " but ".join(f"{name} is {t.numpy_name}" for name, t in types.items())
        mixed = "; wrap quantised values in tw.Quantized" if "int8" in kinds else ""
        raise ArgumentTypeError(f"the inputs must have one type: {described}{mixed}")
    exact = all(f.is_integral and f.scale is None for f in factors.values())
    usual = next((t for t in plain.values() if t in _WIDE_FLOATS), S32 if exact else F32)
    if binding.values.get("bias") is not None:
        _check_bias_type(binding.type_of("bias"), usual, list(types.values()))
    return usual


def _check_bias_type(bias: Type, result: Type, inputs: list[Type]) -> None:
    allowed = [result, F32, *(t for t in inputs if t.kind is Kind.FLOAT or result is S32)]
    if all(type_.bits <= 8 for type_ in inputs):
        allowed += [F16, BF16]
    if bias not in allowed:
        listed = " or ".join(dict.fromkeys(type_.numpy_name for type_ in allowed))
        raise ArgumentTypeError(f"bias has type {bias.numpy_name}, but here it must be {listed}")
