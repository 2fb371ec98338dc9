"""The two inputs of a contraction: their types, and the arithmetic that quantisation asks for.

A scale that is constant along the sum multiplies the finished sum, so 8-bit products stay exact.
Any other arithmetic is done first, into a workspace, where padding then reads as a real zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.ir.expr import Expr, Var
from tilewright.ir.types import BF16, F16, F32, F64, S8, S32, U8, Kind, Type
from tilewright.problems.formula import shows_float32
from tilewright.problems.stored import Stored

Parameter: TypeAlias = Stored | Var | None

# How kernels read a narrow matrix: the bytes of its codes, and parameters that vary by group.
STRIP = 16
CODES_LAYOUT, GROUPS_LAYOUT = f"BA{STRIP}b4a", f"Ba{STRIP}b"


@dataclass(frozen=True)
class Function:
    """A `term` of `epilogue_input`s: a factor's values, and then these `operands`."""

    term: Expr
    operands: tuple[Stored, ...]


@dataclass(frozen=True)
class Factor:
    """`(values - zero_point) * scale`, or else a `function` of the values, in their own type.

    Parameters that are tensors have the rank of `values`.
    """

    values: Stored
    scale: Parameter = None
    zero_point: Parameter = None
    whole_zero_point: bool = True  # if it is a scalar, it is an integer in the values' range
    group_size: int = 1  # of the last axis but one, which shares a scale and a zero point
    nibble: Type | None = None  # each byte of `values` holds one of these in its low half
    # The next along this axis is then in the high half. `values` counts both, but strides by bytes.
    packed_axis: int | None = None
    function: Function | None = None
    largest_value: int | None = None  # in magnitude, where the `values` are known

    @property
    def parameters(self) -> Iterator[Stored | Var]:
        return (p for p in (self.scale, self.zero_point) if p is not None)

    @property
    def tensors(self) -> list[Stored]:
        operands = self.function.operands if self.function else ()
        return [self.values, *(p for p in self.parameters if isinstance(p, Stored)), *operands]

    @property
    def is_integral(self) -> bool:
        """Whether `values - zero_point` is an integer."""
        return self.values.type.is_integer and self.whole_zero_point

    @property
    def largest(self) -> int:
        """The most that `abs(values - zero_point)` can be, if that is an integer."""
        low, high = (self.nibble or self.values.type).limits
        least, most = (0, 0) if self.zero_point is None else (S8.limits[0], U8.limits[1])
        if isinstance(self.zero_point, Stored):
            least, most = self.zero_point.type.limits
        return max(high - least, most - low)

    @property
    def is_narrow_matrix(self) -> bool:
        """Whether it is a single matrix of 8-bit or 4-bit codes, of a fixed size."""
        is_single = not any(axis.varies for x in self.tensors for axis in x.axes[:-2])
        is_fixed = all(isinstance(size, int) for size in self.values.shape)
        return self.values.type.bits == 8 and is_single and is_fixed

    def mapped(self, change: Callable[[Stored], Stored]) -> Factor:
        scale, zero_point = (
            change(p) if isinstance(p, Stored) else p for p in (self.scale, self.zero_point)
        )
        own = self.function and Function(
            self.function.term, (*map(change, self.function.operands),)
        )
        values = change(self.values)
        return replace(self, values=values, scale=scale, zero_point=zero_point, function=own)

    def arranged(self, order: Sequence[int | None]) -> Factor:
        return self.mapped(lambda tensor: tensor.arranged(order))


def product_type(a: Factor, b: Factor, output_type: Type, is_exact: bool) -> Type:
    """For factors that have only the scales which must be applied before the sum.

    The sum `is_exact` if it is of integers that had no scale at all.
    """
    types = {a.values.type, b.values.type}
    wide = [type_ for type_ in types if type_.kind is Kind.FLOAT and type_.bits > 8]
    rounds = any(
        f.scale is not None or (f.zero_point is not None and not _has_narrow_difference(f))
        for f in (a, b)
    )
    if wide:
        # Rounding a dequantised value to 16 bits is hidden only by an output as coarse.
        is_hidden = output_type in (wide[0], BF16) or output_type.bits == 8
        return F32 if rounds and wide[0].bits == 16 and not is_hidden else wide[0]
    if a.is_integral and b.is_integral and a.scale is None and b.scale is None:
        if rounds:  # a zero point may be so large that int32 cannot hold a single product
            return F64 if is_exact or shows_float32(output_type) else F32
        return S8 if types == {S8} and a.zero_point is None and b.zero_point is None else S32
    return F32 if rounds else F16


def sum_type(product: Type) -> Type:
    return S32 if product.is_integer else F64 if product is F64 else F32


def _has_narrow_difference(factor: Factor) -> bool:
    """Whether `values - zero_point` is an integer that every 16-bit type holds exactly."""
    zero_point = factor.zero_point
    return factor.is_integral and not (isinstance(zero_point, Stored) and zero_point.type.bits > 8)
