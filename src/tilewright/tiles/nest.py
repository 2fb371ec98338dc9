"""Loop nests over tiles, and the ways to reorder, flatten and split them.

Statements name whole views. What they work on is the *current tile*, which the loops around them
select. Each step of `Nest.over(Tile(m=100), Tile(m=32))` has 32 elements along `m`, starting at
`32 * step_of("m")`. Positions are expressions, so a transformation is a substitution.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Index, Var, variable
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F32
from tilewright.tensor.tile import Coord, Tile

SPLIT = "split"  # the dimension that numbers the parts of a split-K sum
BAND = "band_number"  # no name that a kernel's writer can give a dimension
_FAR = 2**48

LANE_NUMBER = variable("lane_number", low=0, high=_FAR)
BACKWARDS = variable("backwards", F32)  # an argument: if it is positive, the last tile comes first
TILE_NUMBER = variable("tile_number", low=0, high=_FAR)  # may be past the last tile


@cache
def step_of(counter: str) -> Var:
    """Stands for the value of a loop counter."""
    return variable(f"{counter}_step", low=0, high=_FAR)


@cache
def origin_of(dim: str) -> Var:
    """Stands for where the current tile starts. In a nest's own fields, that is the outer tile."""
    return variable(f"{dim}_origin", low=0, high=_FAR)


@cache
def share_of(dim: str) -> tuple[Var, Var]:
    """Stand for the origin and the extent of the current tile's part that a warpgroup computes."""
    return variable(f"{dim}_share", low=0, high=_FAR), variable(f"{dim}_shared", low=1, high=_FAR)


def tile_counts(sizes: Tile, extents: Mapping[str, Index]) -> Tile:
    return Tile((dim, arith.ceil_div(size, extents[dim])) for dim, size in sizes.items())


@dataclass(frozen=True)
class Nest:
    """`counts` has the loop counters, outermost first. A step moves the current tile by so many
    `positions`, each of its new `extents`. Steps at which the `guard` fails do nothing.

    `sizes` are those of the dimensions that it was cut from.
    """

    sizes: Tile
    extents: Tile
    counts: Tile
    positions: Coord
    guard: Expr = TRUE
    names_positions: bool = False  # each gets a variable, so that the planner has less to rewrite

    @staticmethod
    def over(sizes: Tile, extents: Tile | None = None) -> Nest:
        """One step for each tile, in the order of `sizes`. Extents are 1 unless they are given."""
        own = Tile((dim, (extents or Tile())[dim]) for dim in sizes)
        return Nest(sizes, own, tile_counts(sizes, own), Coord((d, step_of(d)) for d in sizes))

    def _with_steps(self, counts: Tile, steps: Mapping[str, Index]) -> Nest:
        """With new counters, of which `steps` gives some of the old ones as expressions."""
        bindings = {step_of(counter): x for counter, x in steps.items()}
        positions = Coord((dim, substitute(x, bindings)) for dim, x in self.positions.items())
        guard = substitute(self.guard, bindings)
        return replace(self, counts=counts, positions=positions, guard=guard)

    def ordered(self, counters: Iterable[str]) -> Nest:
        """With these counters innermost, in this order."""
        inner = self.counts.only(counters)
        return replace(self, counts=self.counts.without(inner) | inner)

    def around(self, inner: Nest) -> Nest:
        """One nest of both, whose dimensions must differ."""
        sizes, extents = self.sizes | inner.sizes, self.extents | inner.extents
        counts, positions = self.counts | inner.counts, self.positions | inner.positions
        return Nest(
            sizes, extents, counts, positions, self.guard & inner.guard, inner.names_positions
        )

    def banded(self, dim: str, width: Index) -> Nest:
        """With `dim` counted in bands of `width` tiles, by `BAND` and its own counter.

        Put another counter between the two, and neighbouring tiles share operands in the cache.
        """
        count, step = self.counts[dim], step_of(BAND) * width + step_of(dim)
        if count % width == 0:
            return self._with_steps(self.counts | {BAND: count // width, dim: width}, {dim: step})
        counts = self.counts | {BAND: arith.ceil_div(count, width), dim: width}
        nest = self._with_steps(counts, {dim: values.minimum(step, count - 1)})
        return replace(nest, guard=nest.guard & arith.less(step, count))

    def flattened(self, counter: str, clamped: bool = True) -> Nest:
        """With one counter for them all. Unless `clamped`, its bounds prove nothing."""
        total, step = self.counts.elements, step_of(counter)
        number = values.minimum(step, total - 1) if clamped else step
        return self._with_steps(Tile({counter: total}), self.counts.unravel(number))

    def to_and_fro(self, counter: str, ends_backwards: bool) -> Nest:
        """With a counter that changes direction at each step of those outside it."""
        runs: Index = 0  # that are still to come
        for outer in itertools.takewhile(counter.__ne__, self.counts):
            runs = (runs + 1) * self.counts[outer] - 1 - step_of(outer) * (self.counts[outer] != 1)
        step, is_backwards = step_of(counter), arith.equal(runs % 2, int(not ends_backwards))
        turned = values.select(is_backwards, self.counts[counter] - 1 - step, step)
        return self._with_steps(self.counts, {counter: turned})

    def zigzagged(self, width: Index) -> Nest:
        """With every other run of `width` steps taken backwards. Where work is dealt out in turn
        in order of its length, that evens out the shares."""
        nest, total = self.flattened("tile"), self.counts.elements
        run, step = step_of("tile") // width, step_of("tile")
        mirrored = values.minimum(run * width + width, total) - 1 - step % width
        zigzag = values.select(arith.equal(run % 2, 0), step, values.maximum(mirrored, 0))
        return nest._with_steps(nest.counts, {"tile": zigzag})

    def within(self, counter: str, first: Index, count: Index, stride: Index = 1) -> Nest:
        """With only `count` of a counter's steps, from `first` on."""
        step = first + step_of(counter) * stride
        return self._with_steps(self.counts | {counter: count}, {counter: step})

    def narrowed(self, counter: str, first: Index, count: Index) -> Nest:
        """`within`, for a range whose bounds do not show that it lies inside the old one."""
        last = values.minimum(step_of(counter), self.counts[counter] - 1)
        return self._with_steps(self.counts, {counter: last}).within(counter, first, count)

    def split(self, counter: str, splits: int) -> Nest:
        """With only the share of a counter's steps that belongs to the current `SPLIT`."""
        if splits == 1:
            return self
        total = self.counts[counter]
        each = arith.ceil_div(total, splits)
        first = origin_of(SPLIT) * each
        return self.within(counter, first, values.minimum(each, total - first))

    def placing(self, **positions: Index) -> Nest:
        """With other positions along some dimensions, or with further ones of extent 1."""
        extents = self.extents | {dim: self.extents[dim] for dim in positions}
        return replace(self, extents=extents, positions=self.positions | positions)
