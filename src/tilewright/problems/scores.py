"""Attention's scores: how each is made, and which keys a query sees. They are never stored."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir.estimate import typical
from tilewright.ir.expr import Index, Var
from tilewright.problems.score_function import ScoreFunction
from tilewright.problems.stored import Stored

MAX_HEAD_SIZE = 512


class Band(NamedTuple):
    """A query sees the keys from `before` its position to `after` it. None is no limit.

    `from_end`, the last query stands at the last key; otherwise the first stands at the first.
    """

    before: int | None = None
    after: int | None = None
    from_end: bool = False


class Dropout(NamedTuple):
    """`seed` has two 32-bit integers, from which every draw follows."""

    probability: Var
    seed: Stored


@dataclass(frozen=True)
class Scores:
    """`function(scale * q @ k.T) + bias`, or minus infinity where a key is hidden.

    `q` is `(..., heads, queries, size)`. All else broadcasts against its batch, and `bias` and
    `seen` (a boolean mask) against the scores. Keys from `key_lengths` on are hidden.
    """

    q: Stored
    k: Stored
    scale: Var | None  # by default, the inverse root of the size
    is_scale_positive: bool
    band: Band
    key_lengths: Stored | None = None
    bias: Stored | None = None
    seen: Stored | None = None
    function: ScoreFunction | None = None
    dropout: Dropout | None = None
    hides_rows: bool = True  # a query that sees no key gives zeros, and not NaN

    @property
    def shape(self) -> tuple[Index, ...]:
        return (*self.q.shape[:-1], self.k.shape[-2])

    @property
    def count(self) -> int:
        """How many lie in the band, typically."""
        *heads, queries, keys = map(typical, self.shape)
        before, after = (queries + keys if x is None else x for x in self.band[:2])
        first = keys - queries if self.band.from_end else 0

        def up_to(reach: int) -> int:
            """The pairs in which the key is less than so far ahead of the query."""
            corners = (
                (1, reach + queries),
                (-1, reach),
                (-1, reach + queries - keys),
                (1, reach - keys),
            )
            return sum(sign * n * (n - 1) // 2 for sign, n in corners if n > 0)

        return math.prod(heads) * (up_to(first + after + 1) - up_to(first - before))

    @property
    def tensors(self) -> tuple[Stored, ...]:
        operands = self.function.operands if self.function else ()
        seed = self.dropout and self.dropout.seed
        given = (self.q, self.k, self.key_lengths, self.bias, self.seen, *operands, seed)
        return tuple(x for x in given if x)

    @property
    def is_plain(self) -> bool:
        """Whether the highest product is the highest score, so that scaling can wait."""
        return self.is_scale_positive and not (self.bias or self.function)
