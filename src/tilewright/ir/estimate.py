"""Typical values of symbolic sizes, for cost models. They affect speed, and never a result."""

from __future__ import annotations

from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.rewrite import loaded_indices, substituter

_TYPICAL_SIZE = 256


def typical(size: Index) -> int:
    """What a size is taken to be, where it is known only at launch. A loaded index counts as 0."""
    if isinstance(size, int):
        return size
    symbols = (v for v in size.free if isinstance(v, Var) and v.type.is_integer)
    examples: dict[Expr, Index] = {
        v: _TYPICAL_SIZE if v.example is None else v.example for v in symbols
    }
    return int(substituter(examples | dict.fromkeys(loaded_indices(size), 0))(size))
