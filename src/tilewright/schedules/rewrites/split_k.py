"""Split-K: several groups each take a part of a sum, and a second kernel adds the parts in
order."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from tilewright.ir.expr import Index
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.generic.plain import kernel as plain
from tilewright.schedules.rewrites.partial_sums import with_partial_sums


@contextmanager
def split_k(
    assembly: Assembly,
    problem: Contraction,
    splits: Index,
    outermost: Collection[str] = (),
    always: bool = False,
) -> Iterator[Contraction]:
    """Gives the problem whose kernel the body adds. With one split that is the problem itself,
    unless its sums must `always` pass through a workspace. See `with_partial_sums`."""
    if splits == 1 and not always:
        yield problem
        return
    part, finish = with_partial_sums(assembly, problem, splits, outermost)
    yield part
    plain.add_sum(assembly, finish)
