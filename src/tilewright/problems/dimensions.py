"""The names that problems give to dimensions and tensors.

A dimension is its name: `index_of("ow")` counts along it, and `size_of("ow")` is its extent when
that is left to the launch. A convolution of fewer than three dimensions uses the last names of a
family, so a 1-D filter has only `kw`.
"""

from __future__ import annotations

from enum import Enum, StrEnum
from string import ascii_lowercase

from tilewright.ir.expr import Var, size_symbol

MAX_SPATIAL_RANK = 3


class Spatial(Enum):
    """A family of three names, for depth, height and width. The value is their first letter."""

    INPUT = "i"
    OUTPUT = "o"
    FILTER = "k"
    STRIDE = "s"
    DILATION = "d"  # the gap between taps: 0 is a dense filter
    PADDING = "p"
    # A transposed convolution is split into phases, each with its own positions and taps.
    PHASE = "f"
    PHASE_POSITION = "q"
    PHASE_TAP = "t"

    def names(self, rank: int = MAX_SPATIAL_RANK) -> tuple[str, ...]:
        return tuple(self.value + letter for letter in "dhw"[MAX_SPATIAL_RANK - rank :])


class Role(StrEnum):
    """What a tensor is to its problem."""

    SRC = "src"
    WEI = "wei"
    DST = "dst"
    BIAS = "bias"
    A = "a"
    B = "b"
    C = "c"


def family_of(dim: str) -> Spatial | None:
    return next((family for family in Spatial if dim in family.names()), None)


def size_of(dim: str) -> Var:
    may_be_zero = family_of(dim) in (Spatial.DILATION, Spatial.PADDING)
    return size_symbol(dim, low=0 if may_be_zero else 1)


def anonymous(rank: int) -> tuple[str, ...]:
    """`a b c ...`, and after `z` comes `a1`."""
    count = len(ascii_lowercase)
    return tuple(f"{ascii_lowercase[axis % count]}{axis // count or ''}" for axis in range(rank))
