"""float32 operands as sums of bfloat16 parts, so that matrix instructions can multiply them.

Three parts hold a float32 exactly. Of the nine products of two numbers' parts, six are above
float32's own rounding. Two parts and three products are closer than TF32.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import values
from tilewright.ir.expr import Expr
from tilewright.ir.types import BF16, F32, S32
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest
from tilewright.tiles.writer import Writer

_BFLOAT16_BITS = -(2**16)


def parts_of(x: Expr, count: int) -> list[Expr]:
    """Largest first. All but the last are cut off, since rounding up could overflow."""
    parts = []
    for _ in range(count - 1):
        parts.append(values.bitcast(values.bitcast(x, S32) & _BFLOAT16_BITS, F32))
        x = x - parts[-1]
    return [values.cast(part, BF16) for part in (*parts, x)]


def pairs(count: int) -> list[tuple[int, int]]:
    """The parts to multiply. The smallest products come first, to be added while the sum is
    small."""
    return [(m, total - m) for total in reversed(range(count)) for m in range(total + 1)]


def splitting(source: View, parts: Sequence[View], extents: Tile) -> ir.TileProgram:
    """With one part, it is a copy."""
    t = Writer()
    x = t.load(source)
    for part, term in zip(parts, parts_of(x, len(parts)) if parts[1:] else [x], strict=True):
        t.store(part, term)
    return t.program("split", Nest.over(source.sizes, extents))
