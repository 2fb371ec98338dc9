"""How a position moves with a view's dimensions, which is what every analysis of windows asks.

`2*o + 3*t - 1` moves by 2 with `o` and by 3 with `t`, from -1. So `o` and `t` slide a window of
dilation 3 along that axis, at stride 2.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index
from tilewright.tensor.tile import index_of


class Motion(NamedTuple):
    """The position is `start + rest` and each dimension times its step, of which none is 0.

    It `is_even` if `rest` depends on none of the dimensions, as `t // 4` would.
    """

    steps: dict[str, int]
    start: int
    rest: Expr
    is_even: bool

    def reach(self, extents: Mapping[str, Index]) -> tuple[int, int]:
        """How far back and how far forward a tile of these dimensions goes."""
        ends = [
            step * (int(extents[dim]) - 1) for dim, step in self.steps.items() if dim in extents
        ]
        return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)


def motion(position: Index, dims: Iterable[str]) -> Motion:
    (terms, start), indices = arith.terms_of(position), {dim: index_of(dim) for dim in dims}
    steps = {dim: terms.pop(index) for dim, index in indices.items() if index in terms}
    rest = arith.from_terms(terms)
    return Motion(steps, start, rest, rest.free.isdisjoint(indices.values()))
