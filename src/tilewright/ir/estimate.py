"""Estimates, for choices that affect only speed."""

from __future__ import annotations

from tilewright.ir.expr import Index, Var
from tilewright.ir.rewrite import substitute

_TYPICAL_SIZE = 256


def typical(size: Index) -> int:
    """What a size is taken to be, where it is known only at launch."""
    if isinstance(size, int):
        return size
    symbols = (v for v in size.free if isinstance(v, Var))
    examples = {v: _TYPICAL_SIZE if v.example is None else v.example for v in symbols}
    return int(substitute(size, examples))
