"""Split-K's partial sums go to a workspace, and a second kernel adds them in order."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from tilewright.builder.long_sums import block_terms_of
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import UNBOUNDED, Index
from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.problems.operations import Contraction, Reduction, unchanged
from tilewright.schedules.analysis.order import in_memory_order
from tilewright.schedules.assembly import Assembly
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import SPLIT, Nest, origin_of

# Longer sums are split, and so those of 16-bit results need no blocks within their kernels.
LONGEST_SUM = 2**14

Summing = TypeVar("Summing", bound=Contraction | Reduction)


class SplitKCosts(NamedTuple):
    """Of the GPU kernel that adds the parts."""

    launch_clocks: float
    split_clocks: float
    passes: float  # over the parts, at the full rate of memory


@dataclass(frozen=True)
class Split:
    """A sum's steps, cut into `count` parts of up to `length` steps. No part is empty."""

    count: Index
    length: Index

    @staticmethod
    def of(steps: Index, wanted: int, longest: int = UNBOUNDED) -> Split:
        """A sum whose length varies takes fewer parts than `wanted` when it is short, and unless
        only one is wanted, more when they would pass `longest` steps."""
        if isinstance(steps := arith.plain(steps), int) or wanted == 1:
            return Split(wanted, arith.ceil_div(steps, wanted))
        steps = values.maximum(steps, 1)
        length = values.minimum(arith.ceil_div(steps, wanted), longest)
        most = max(wanted, -(-steps.high // longest))
        return Split(values.minimum(values.maximum(arith.ceil_div(steps, length), 1), most), length)

    def own_steps(self, nest: Nest, counter: str) -> Nest:
        """Those of the current `SPLIT`."""
        if self.count == 1:
            return nest
        first = origin_of(SPLIT) * self.length
        count = values.minimum(self.length, nest.counts[counter] - first)
        return nest.within(counter, first, count)


def split_counts(
    steps: int, length: int, tiles: int, processors: int, sought: Iterable[int] = ()
) -> list[int]:
    """Counts worth trying for a sum of `length` terms in `steps` steps. No split is empty."""
    least = -(-length // LONGEST_SUM)
    filling = [processors * waves // (tiles * part) for waves, part in ((1, 1), (1, 2), (2, 1))]
    wanted = {min(steps, max(least, count)) for count in (1, *filling, *sought)}
    return sorted({-(-steps // -(-steps // count)) for count in wanted})


def needs_total(
    instruction: MultiplyInstruction, problem: Contraction, is_split: bool = True
) -> bool:
    """Whether even a split of the sum may be too long for the instruction's accumulator alone."""
    length = arith.as_index(problem.k.elements).high
    if is_split or isinstance(problem.k.elements, int):
        length = min(LONGEST_SUM, length)
    return length > block_terms_of(instruction, problem.block_terms)


def partial_type(step: Contraction | Reduction, splits: Index) -> Type:
    """Whole sums that only wait to be put in order can be rounded at once."""
    if isinstance(step, Contraction) and splits == 1 and step.epilogue is unchanged:
        return step.c.type
    return step.sum_type


def finishing_clocks(caps: Capabilities, problem: Contraction, splits: int) -> float:
    sums = typical((problem.batch | problem.m | problem.n).elements)
    sum_bytes = sums * problem.sum_type.bytes
    costs = caps.costs[SplitKCosts]
    moving = costs.passes * sum_bytes / caps.rates.memory_bytes_per_clock
    return costs.launch_clocks + splits * (costs.split_clocks + moving)


def with_partial_sums(
    assembly: Assembly, step: Summing, splits: Index, outermost: Collection[str] = ()
) -> tuple[Summing, Reduction]:
    """The step, writing bare sums to a result that also has `SPLIT`, and what finishes it.

    The sums are in the result's order, but for the `outermost` dimensions.
    """
    if isinstance(step, Contraction):
        sizes, result, combine = step.batch | step.m | step.n, step.c, Combine.SUM
    else:
        sizes, result, combine = step.sizes, step.output, step.combine
    count = Tile({SPLIT: splits})
    order = count | sizes.only(outermost) | in_memory_order(result, sizes.without(outermost))
    layout = Layout.dense(partial_type(step, splits), order)
    sums = View.of("partial", assembly.workspace("partial", layout), layout, count | sizes)
    # Under another name, because adding very many of them may be split in turn.
    terms = Tile(partial=splits), sums.rename({SPLIT: "partial"})
    finish = Reduction(
        sizes,
        *terms,
        result,
        combine,
        step.sum_type,
        step.operands,
        step.epilogue,
        step.block_terms,
    )
    if isinstance(step, Contraction):
        return replace(step, c=sums, operands=(), epilogue=unchanged), finish
    return replace(step, output=sums, operands=(), epilogue=unchanged), finish
