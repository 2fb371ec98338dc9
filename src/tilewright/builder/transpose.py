"""Transposing a square of vectors in registers, one bit of the lane's number at a time."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.builder.kernel import Builder
from tilewright.ir import values
from tilewright.ir.expr import Expr, Slot


def transposed(k: Builder, vectors: Sequence[Expr]) -> list[Slot]:
    """Lane `l` of result `r` is lane `r` of vector `l`. There is a vector for each lane."""
    lanes, type_ = k.caps.lanes, vectors[0].type.scalar
    results: list[Slot] = []
    for bit in range(lanes.bit_length() - 1):
        distance = 1 << bit
        is_low, partner = k.lane // distance % 2 < 1, k.lane ^ distance
        results = list(k.registers("transposed", type_, lanes).slots[:lanes])
        for number, own in enumerate(vectors):
            other = values.shuffle(vectors[number ^ distance], partner)
            sides = (other, own) if number & distance else (own, other)
            k.assign(results[number], values.select(is_low, *sides))
        vectors = results
    return results
