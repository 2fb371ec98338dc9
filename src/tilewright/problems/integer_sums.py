"""Integer sums that could pass 2^31.

The machines add 8-bit products in int32, which wraps. So a contraction that is long enough for
that becomes a batch of shorter ones, whose results are added in int64 ahead of the epilogue.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import arith
from tilewright.ir.types import S32, S64
from tilewright.problems.operations import Contraction, Reduction, unchanged
from tilewright.problems.steps import Steps
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tiles.combine import Combine

_PART = "part"
_GRAIN = 64  # terms; parts that start on a multiple of it can be read by aligned copies


def _part_length(size: int, most: int) -> int:
    """Up to `most`. One that divides `size` spares the last part its masks."""
    fewest = -(-size // most)
    even = (size // count for count in range(fewest, 2 * fewest) if size % count == 0)
    ragged = arith.round_up(-(-size // fewest), _GRAIN)
    return next(even, min(ragged, most // _GRAIN * _GRAIN or most))


def add_in_parts(steps: Steps, step: Contraction, most_terms: int) -> None:
    """Adds the steps that give `step`'s result with no int32 sum of more than `most_terms`."""
    terms = step.k
    while int(terms.without([dim := next(iter(terms))]).elements) > most_terms:
        terms = terms.without([dim])
    a, b, parts = step.a, step.b, step.k.without(terms)
    if int(terms.elements) > most_terms:
        size = int(terms[dim])
        length = _part_length(size, most_terms // int(terms.without([dim]).elements))
        count, terms = Tile({_PART: -(-size // length)}), terms | {dim: length}
        position = {dim: index_of(_PART) * length + index_of(dim)}
        a, b = (view.compose(count | view.sizes | {dim: length}, **position) for view in (a, b))
        parts |= count
    sizes = step.batch | step.m | step.n
    sums = steps.scratch("parts", Layout.dense(S32, parts | sizes))
    bare = replace(step, a=a, b=b, c=sums, operands=(), epilogue=unchanged)
    steps.add(replace(bare, batch=parts | step.batch, k=terms))
    steps.add(Reduction(sizes, parts, sums, step.c, Combine.SUM, S64, step.operands, step.epilogue))
