"""Conversions by value: rounded once, to nearest even, and saturating where `Cast` says so.

Narrow floats go by way of float32. What float32 cannot hold exactly is first rounded to odd,
which keeps enough of the lost bits for the second rounding to be the right one.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.types import BF16, E4M3, E5M2, F16, F32, F64, Kind, Type
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.representation import element_of
from tilewright.targets.cpu.ssa import FunctionWriter, Value, constant

_MANTISSA_BITS, _BIAS, _INFINITY = 23, 127, 0x7F800000  # of float32


@dataclass(frozen=True)
class _Format:
    """A float with a smaller range than float32. The last three fields are bit patterns."""

    bits: int
    mantissa_bits: int
    bias: int
    largest: int
    overflow: int
    nan: int

    @property
    def dropped_bits(self) -> int:
        return _MANTISSA_BITS - self.mantissa_bits

    @property
    def rebias(self) -> int:
        return _BIAS - self.bias << _MANTISSA_BITS

    @property
    def smallest(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa_bits)


_FORMATS = {
    F16: _Format(16, 10, 15, largest=0x7BFF, overflow=0x7C00, nan=0x7E00),
    E5M2: _Format(8, 2, 15, largest=0x7B, overflow=0x7B, nan=0x7E),
    E4M3: _Format(8, 3, 7, largest=0x7E, overflow=0x7E, nan=0x7F),
}


class Casts:
    def __init__(self, code: FunctionWriter, isa: InstructionSet) -> None:
        self.code = code
        self.isa = isa

    def convert(
        self, x: Value, source: Type, target: Type, bounds: tuple[int, int] | None = None
    ) -> Value:
        """Between scalar types. `bounds` narrow the limits of an integer source."""
        if source is target:
            return x
        if source.kind is Kind.FLOAT:
            wide = x if source.bits >= 32 else self._widen(x, source)
            return self._from_float(wide, target)
        if target.kind is Kind.BOOL:
            return self.code.compare("ne", x, 0)
        if source.kind is Kind.BOOL:
            x, bounds = self.code.resize(x, "i32", signed=False), (0, 1)
        low, high = bounds or source.limits
        signed = source.kind is not Kind.UNSIGNED
        if target.kind is Kind.FLOAT:
            return self._integer_to_float(x, signed, max(-low, high), target)
        least, greatest = target.limits
        if low < least:
            x = self.code.intrinsic("smax", x, least)
        if high > greatest:
            x = self.code.intrinsic("smin" if signed else "umin", x, greatest)
        return self.code.resize(x, element_of(target), signed=signed)

    def _integer_to_float(self, x: Value, signed: bool, magnitude: int, target: Type) -> Value:
        code = self.code
        if x.bits < 32:
            x, signed = code.resize(x, "i32", signed=signed), True
        opcode = "sitofp" if signed else "uitofp"
        # Of the narrow floats, only bfloat16 reaches integers that float32 must round.
        if target is not BF16 or magnitude <= 2**24:
            wide = code.convert(opcode, x, element_of(F64 if target is F64 else F32))
            return self._from_float(wide, target)
        if magnitude > 2**53:
            sticky = code.binary("add", code.binary("and", x, 0x7FF), 0x7FF)
            odd = code.binary("and", code.binary("or", x, sticky), ~0x7FF)
            shifted = code.binary("add", x, 2**53) if signed else x
            x = code.select(code.compare("ult", shifted, 2**54 if signed else 2**53), x, odd)
        return self._from_float(code.convert(opcode, x, "double"), target)

    def _from_float(self, x: Value, target: Type) -> Value:
        if target.kind is Kind.BOOL:
            return self.code.compare("une", x, 0.0)
        if target.is_integer:
            return self._float_to_integer(x, target)
        if target.bits >= 32:
            return self.code.convert("fpext" if target is F64 else "fptrunc", x, element_of(target))
        return self._narrow(self._round_to_odd(x) if x.bits == 64 else x, target)

    def _float_to_integer(self, x: Value, target: Type) -> Value:
        """LLVM's own saturating conversion works lane by lane on x86."""
        code = self.code
        least, greatest = target.limits
        if least:  # otherwise the next step takes a NaN to zero
            x = code.select(code.compare("ord", x, x), x, 0.0)
        x = code.select(code.compare("ogt", x, least), x, least)
        if target.bits < 32:
            x = code.select(code.compare("olt", x, greatest), x, greatest)
            # Beside this number the last place is 1, so the adder rounds, into the low bits.
            anchored = code.binary("fadd", x, 1.5 * 2 ** (_MANTISSA_BITS if x.bits == 32 else 52))
            return code.resize(code.convert("bitcast", anchored, f"i{x.bits}"), element_of(target))
        whole = code.intrinsic("rint", x)
        exact = code.convert("fptosi" if least else "fptoui", whole, element_of(target))
        return code.select(code.compare("olt", whole, greatest + 1), exact, greatest)

    def _round_to_odd(self, x: Value) -> Value:
        code = self.code
        nearest = code.convert("fptrunc", x, "float")
        back = code.convert("fpext", nearest, "double")
        grew = code.compare("ogt", code.intrinsic("fabs", back), code.intrinsic("fabs", x))
        bits = code.convert("bitcast", nearest, "i32")
        towards_zero = code.binary("sub", bits, code.convert("zext", grew, "i32"))
        inexact = code.convert("zext", code.compare("one", back, x), "i32")
        return code.convert("bitcast", code.binary("or", towards_zero, inexact), "float")

    def _drop_bits(self, bits: Value, count: int) -> Value:
        """Shifts right, rounding to nearest even."""
        code = self.code
        odd = code.binary("and", code.binary("lshr", bits, count), 1)
        nearly_half = code.binary("add", bits, (1 << count - 1) - 1)
        return code.binary("lshr", code.binary("add", nearly_half, odd), count)

    def _narrow(self, x: Value, target: Type) -> Value:
        code = self.code
        if target is F16 and self.isa.converts_float16:
            return code.convert("bitcast", code.convert("fptrunc", x, "half"), "i16")
        bits, is_nan = code.convert("bitcast", x, "i32"), code.compare("uno", x, x)
        if target is BF16:
            return code.resize(code.select(is_nan, 0x7FC0, self._drop_bits(bits, 16)), "i16")
        form = _FORMATS[target]
        magnitude = code.binary("and", bits, 0x7FFFFFFF)
        normal = self._drop_bits(code.binary("sub", magnitude, form.rebias), form.dropped_bits)
        # Adding a number whose last place is the smallest subnormal lets the adder round.
        anchor = constant(form.smallest * 2**_MANTISSA_BITS, "float")
        anchored = code.binary("fadd", code.convert("bitcast", magnitude, "float"), anchor)
        subnormal = code.binary("and", code.convert("bitcast", anchored, "i32"), 0xFFFF)
        is_subnormal = code.compare("slt", magnitude, form.rebias + (1 << _MANTISSA_BITS))
        result = code.select(is_subnormal, subnormal, code.intrinsic("smin", normal, form.overflow))
        sign = code.binary("and", code.binary("lshr", bits, 32 - form.bits), 1 << form.bits - 1)
        signed = code.binary("or", code.select(is_nan, form.nan, result), sign)
        return code.resize(signed, element_of(target))

    def _widen(self, x: Value, source: Type) -> Value:
        code = self.code
        if source is E5M2:  # the upper half of a float16
            return self._widen(code.binary("shl", code.convert("zext", x, "i16"), 8), F16)
        if source is F16 and self.isa.converts_float16:
            return code.convert("fpext", code.convert("bitcast", x, "half"), "float")
        bits = code.convert("zext", x, "i32")
        if source is BF16:
            return code.convert("bitcast", code.binary("shl", bits, 16), "float")
        form = _FORMATS[source]
        magnitude = code.binary("and", bits, (1 << form.bits - 1) - 1)
        shifted = code.binary("shl", magnitude, form.dropped_bits)
        subnormal = code.binary("fmul", code.convert("sitofp", magnitude, "float"), form.smallest)
        finite = code.select(
            code.compare("slt", magnitude, 1 << form.mantissa_bits),
            code.convert("bitcast", subnormal, "i32"),
            code.binary("add", shifted, form.rebias),
        )
        special = code.binary("or", shifted, _INFINITY)
        result = code.select(code.compare("sgt", magnitude, form.largest), special, finite)
        sign = code.binary("shl", code.binary("xor", bits, magnitude), 32 - form.bits)
        return code.convert("bitcast", code.binary("or", result, sign), "float")
