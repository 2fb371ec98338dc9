"""Finding the sliding schedule's tile. Any dimension can take any extent, so there are too many
tiles to list: the search changes one extent at a time for as long as the estimate falls."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TypeAlias

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.footprint import Footprint
from tilewright.schedules.analysis.order import in_memory_order
from tilewright.schedules.assembly import Assembly, extents_in
from tilewright.schedules.generic.sliding.kernel import Sliding
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile

_EXTENTS = (1, 2, 3, 4, 6, 7, 8, 12, 14, 16)
_LONGEST_STEP = 32
_RAGGED_STEPS = (1, 2, 4, 8)  # along the innermost dimension of the sum whose size varies
_MOST_PRODUCTS = 1200  # in one step; the compile time grows with them
_LARGEST_BOX = 4096  # elements, read or not; the time to plan their loads grows with them

# For each dimension: its extent, negated for a dimension of the sum that is spread over lanes.
Extents: TypeAlias = tuple[int, ...]
Sizes: TypeAlias = dict[str, int]


def step_lengths(size: int) -> list[int]:
    """How much of a dimension of the sum one step can take."""
    return [n for n in divisors(size) if n <= _LONGEST_STEP]


class Search(ABC):
    """A kind of machine supplies the registers and clocks of a tile."""

    def __init__(
        self, assembly: Assembly, problem: Contraction, lane_dim: str | None, staged: bool = False
    ) -> None:
        self._is_staged = staged
        self._caps, self._problem, self._lane_dim = assembly.caps, problem, lane_dim
        everything = problem.batch | problem.m | problem.n | problem.k
        # Neighbouring lanes follow the largest tensor through memory.
        self._largest = max((problem.c, problem.a, problem.b), key=lambda view: view.touched_bytes)
        self._exact = dict(in_memory_order(self._largest, everything).items())
        self._all_dims = list(everything)
        if lane_dim:
            self._exact[lane_dim] = arith.ceil_div(self._exact[lane_dim], self._caps.lanes)
        self._sizes = {dim: typical(size) for dim, size in self._exact.items()}
        self._operands = Footprint(problem.a), Footprint(problem.b)
        self._cached = [
            v.touched_bytes < self._caps.rates.near_cache_bytes for v in (problem.a, problem.b)
        ]
        self._result = Footprint(problem.c)
        self._sum_registers = problem.sum_type.bytes // 4
        self._estimates: dict[Extents, float] = {}

    def _options(self, dim: str) -> list[int]:
        if self._problem.true_terms and self._problem.true_terms.come_and_go_with(dim):
            return [self._sizes[dim]]  # so that the build can tell which terms there are
        size = 1 if dim == self._lane_dim else self._sizes[dim]
        if dim not in self._problem.k:
            if dim != self._lane_dim and not isinstance(self._exact[dim], int):
                return [n for n in _EXTENTS if n <= size]
            return [n for n in _EXTENTS if n < size] + [size] * (size <= _EXTENTS[-1])
        if not isinstance(self._exact[dim], int):
            varying = [
                d for d, n in self._exact.items() if d in self._problem.k and not isinstance(n, int)
            ]
            steps = list(_RAGGED_STEPS) if dim == varying[-1] else [1]
            return steps + [-1] * (not self._is_staged)
        steps = step_lengths(size)
        return steps + [-n for n in steps if n < size and not self._is_staged]

    def config(self, extents: Extents) -> Sliding:
        tile, counts, spread = self._split(extents)
        vectors = tuple((f.axis, self._loads(f, tile, counts)[1]) for f in self._operands)
        whole = Tile(dict.fromkeys(self._all_dims, 1)) | tile
        exact = Tile((dim, arith.ceil_div(self._exact[dim], tile[dim])) for dim in spread)
        return self._finished(Sliding(whole, exact, vectors, self._lane_dim), tile)

    @abstractmethod
    def _finished(self, config: Sliding, tile: Sizes) -> Sliding: ...

    @abstractmethod
    def _fits_registers(self, tile: Sizes, counts: Sizes) -> bool: ...

    @abstractmethod
    def _work_clocks(self, tile: Sizes, counts: Sizes, spread: Sizes, steps: int) -> float: ...

    @abstractmethod
    def _adding_clocks(self, splits: int, partial_bytes: int) -> float:
        """Of the kernel that adds up partial sums."""

    def _split(self, extents: Extents) -> tuple[Sizes, Sizes, Sizes]:
        signed = dict(zip(self._sizes, extents, strict=True))
        tile = {dim: abs(extent) for dim, extent in signed.items()}
        counts = {dim: -(-size // tile[dim]) for dim, size in self._sizes.items()}
        spread = {d: n for d, n in counts.items() if signed[d] < 0 or d not in self._problem.k}
        return tile, counts, spread

    def _loads(self, footprint: Footprint, tile: Sizes, counts: Sizes) -> tuple[int, int]:
        most = max(1, self._caps.linear.slot_bytes // footprint.element_bytes)
        return footprint.loads(tile, counts, most)

    def _clocks(self, extents: Extents) -> float:
        tile, counts, spread = self._split(extents)
        if math.prod(tile.values()) > _MOST_PRODUCTS or not self._fits_registers(tile, counts):
            return math.inf
        if math.prod(tile.get(dim, 1) for dim in self._problem.k) > self._problem.block_terms:
            return math.inf
        if any(footprint.box_elements(tile) > _LARGEST_BOX for footprint in self._operands):
            return math.inf
        tiles = math.prod(spread.values())
        steps = math.prod(counts.values()) // tiles
        clocks = self._work_clocks(tile, counts, spread, steps)
        for dim, size in self._sizes.items():
            # The last tile of a size that varies is half full, whatever the example's is.
            if not isinstance(self._exact[dim], int):
                spare = (tile[dim] - 1) * (1 if dim in self._problem.k else 0.5)
                clocks *= (size + spare) / (tile[dim] * counts[dim])
        sums = self._result.elements(tile)
        if splits := [count for dim, count in spread.items() if dim in self._problem.k]:
            partial_bytes = tiles * sums * self._problem.sum_type.bytes
            clocks += self._adding_clocks(math.prod(splits), partial_bytes)
        if self._is_staged:
            return clocks
        return clocks * max(1, steps * math.prod(tile.values()) / sums / LONGEST_SUM) ** 2

    def cost(self, extents: Extents) -> float:
        if extents not in self._estimates:
            self._estimates[extents] = self._clocks(extents)
        return self._estimates[extents]

    def descend(self, extents: Extents) -> None:
        options = [self._options(dim) for dim in self._sizes]
        while True:
            near = [
                (*extents[:i], n, *extents[i + 1 :]) for i, ns in enumerate(options) for n in ns
            ]
            best = min(near, key=self.cost, default=extents)
            if self.cost(best) >= self.cost(extents):
                return
            extents = best

    def cheapest(self, count: int) -> list[Extents]:
        for start in self.starts():
            self.descend(start)
        return [
            x for x in sorted(self._estimates, key=self.cost)[:count] if self.cost(x) < math.inf
        ]

    def named(self, labels: list[str]) -> list[Extents]:
        """Those of the labels' tiles that are possible here, whatever they cost."""
        found = []
        for label in labels:
            text, *features = label.split(", ")
            extents = tuple(
                -n if f"spread {dim}" in features else n
                for dim, n in extents_in(text, self._sizes).items()
            )
            is_option = all(
                n in self._options(d) for d, n in zip(self._sizes, extents, strict=True)
            )
            if is_option and self.cost(extents) < math.inf:
                found.append(extents)
        return found

    def starts(self) -> Iterator[Extents]:
        """A window pays only with its positions and its taps both in the tile, so try them so."""
        problem, sizes = self._problem, self._sizes
        groups = (
            [dim for dim in reversed(list(dims)) if dim in sizes] for dims in (problem.m, problem.k)
        )
        rows, terms = groups
        contiguous = [dim for dim in list(sizes)[-1:] if dim not in problem.k]
        wishes = [
            dict.fromkeys(contiguous, width)
            | dict.fromkeys(rows[:depth], 8 // depth)
            | dict.fromkeys(terms[:depth], _LONGEST_STEP)
            for depth, width in itertools.product((1, 2), (1, 2, 4))
        ]
        if self._lane_dim in rows[:1] and len(rows) > 1:  # the window outside the lanes' own
            taps = [dim for dim in problem.k if dim in sizes][-3:-2]
            wishes.append(dict.fromkeys([*problem.n, rows[1], *taps], 3))
        for wanted in wishes:
            most = {dim: max(wanted.get(dim, 1), self._options(dim)[0]) for dim in sizes}
            fitting = ([n for n in self._options(dim) if 0 < n <= most[dim]] for dim in sizes)
            yield tuple(map(max, fitting))
