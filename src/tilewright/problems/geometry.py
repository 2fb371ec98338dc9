"""How a convolution's window moves along each spatial axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from tilewright.ir import values
from tilewright.ir.expr import Expr, Index


class PaddingMode(StrEnum):
    ZEROS = "zeros"
    REFLECT = "reflect"
    REPLICATE = "replicate"
    CIRCULAR = "circular"

    def source(self, position: Expr, size: Index) -> Expr:
        """The element that a position reads. Zero padding is left to the view's mask."""
        match self:
            case PaddingMode.ZEROS:
                return position
            case PaddingMode.REFLECT:
                mirrored = values.maximum(position, -position)
                return values.minimum(mirrored, 2 * (size - 1) - mirrored)
            case PaddingMode.REPLICATE:
                return values.minimum(values.maximum(position, 0), size - 1)
            case PaddingMode.CIRCULAR:
                return position % size


@dataclass(frozen=True)
class Slide:
    """Tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    stride: Index = 1
    dilation: Index = 1
    before: Index = 0
    mode: PaddingMode = PaddingMode.ZEROS

    def source(self, output: Expr, tap: Expr, size: Index) -> Expr:
        return self.mode.source(output * self.stride + tap * self.dilation - self.before, size)


@dataclass(frozen=True)
class Geometry:
    slides: tuple[Slide, ...]
    groups: Index = 1

    @property
    def rank(self) -> int:
        return len(self.slides)

    def is_pointwise(self, taps: Sequence[Index]) -> bool:
        """Whether, with such a filter, each output is a matmul of the input at its own position."""
        return self == Geometry((Slide(),) * self.rank) and all(n == 1 for n in taps)
