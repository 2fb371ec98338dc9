"""Random bits as a function of a seed, a row and a column, so that any tiling draws the same.

A row gets two keys from the seed's two words, and those scramble the column.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import values
from tilewright.ir.expr import Expr, Op
from tilewright.ir.types import S32, U32

BITS = 24  # of a draw, which a float32 holds exactly

_GOLDEN = 0x9E3779B9
_MIXERS = (0x7FEB352D, 0x846CA68B)  # Chris Wellons's constants of low bias


def _mixed(x: Expr, key: Expr | None = None) -> Expr:
    x = (x ^ values.binary(Op.SHR, x, 16)) * _MIXERS[0]
    x = x if key is None else x ^ key
    return (x ^ values.binary(Op.SHR, x, 15)) * _MIXERS[1]


def _word(index: Expr) -> Expr:
    return values.bitcast(values.cast(index % 2**31, S32), U32)


def row_keys(row: Expr, first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """From an index, and the seed as two `S32`."""
    key = _mixed(_word(row) * _GOLDEN + values.bitcast(first, U32))
    return key, _mixed(key + values.bitcast(second, U32))


def draw(column: Expr, keys: Sequence[Expr]) -> Expr:
    """An `S32` from 0 to below `2**BITS`."""
    mixed = _mixed(_word(column) * _GOLDEN + keys[0], keys[1])
    return values.bitcast(values.binary(Op.SHR, mixed, 32 - BITS), S32)
