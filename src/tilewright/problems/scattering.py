"""The gradient of a lookup: adding each element of a tensor to the place that its indices name.

It is stated as a sum for each place, so its order is fixed. An index such as `query - key + n` is
solved for one of its dimensions, which then needs no loop. Any other is compared with the place.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.ir.rewrite import substitute
from tilewright.problems.operations import Reduction, unchanged
from tilewright.problems.score_function import view_at
from tilewright.problems.steps import Steps
from tilewright.problems.stored import Stored
from tilewright.tensor.motion import motion
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.combine import Combine


def _terms(source: Stored, sizes: Tile, indices: Sequence[Index], places: Tile) -> View:
    """Over the places, and the dimensions that are left to sum."""
    left = Tile((dim, n) for dim, n in zip(sizes, source.shape, strict=True) if n != 1)
    whole = view_at(source, [index_of(dim) if dim in left else 0 for dim in sizes], left)
    solved: dict[str, Index] = {}
    misses = []
    for place, index in zip(places, indices, strict=False):
        known = {index_of(dim): solved.get(dim, 0) for dim in sizes.without(left)}
        miss = substitute(index - index_of(place), known)
        steps, _, rest, _ = motion(miss, left)
        free = [d for d, step in steps.items() if abs(step) == 1 and index_of(d) not in rest.free]
        if not free:
            misses.append(miss)
            continue
        change = {index_of(free[-1]): index_of(free[-1]) - steps[free[-1]] * miss}
        solved = {dim: substitute(x, change) for dim, x in solved.items()}
        solved[free[-1]], left = change[index_of(free[-1])], left.without(free[-1:])
        misses = [substitute(x, change) for x in misses]
    terms = whole.compose(places | (left or Tile(term=1)), **solved)
    for number, miss in enumerate(misses):
        terms = terms.where(f"miss{number}", arith.as_index(miss), 1)
    return terms


def add_scattered(
    steps: Steps, target: Stored, sizes: Tile, parts: Sequence[tuple[Stored, Sequence[Index]]]
) -> None:
    """Each part is a tensor over `sizes`, of which it may lack some, and its indices."""
    places = Tile((f"place{axis}", size) for axis, size in enumerate(target.shape))
    positions, places = [*map(index_of, places)], places or Tile(place=1)
    earlier: tuple[View, ...] = ()
    for number, (source, indices) in enumerate(parts, 1):
        is_last = number == len(parts)
        total = target if is_last else steps.workspace(f"{source.name}_sum", target, source.type)
        terms, output = _terms(source, sizes, indices, places), view_at(total, positions, places)
        output, summed = output.compose(places), terms.sizes.without(places)
        epilogue = (lambda x, before: x + before) if earlier else unchanged
        steps.add(
            Reduction(places, summed, terms, output, Combine.SUM, source.type, earlier, epilogue)
        )
        earlier = (output,)
