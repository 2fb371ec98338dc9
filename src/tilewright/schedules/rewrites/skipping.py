"""Skipping taps that see only padding: for every position, or for all those of one GPU tile.

A NaN among the skipped weights is not seen: a search for one would cost a pass over them all.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Index
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.windows import WindowAxis, window_axes
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

_LEAST_PADDED_SHARE = 0.15  # of the pairs of a position and a tap


def _useful_taps(track: WindowAxis, count: int, first: Index, last: Index) -> tuple[Index, Index]:
    """The first and the count of the taps that reach the input from some of these positions."""
    (step,) = track.steps.values()
    low = -track.start - track.rest - track.stride * last
    high = track.size - 1 - track.start - track.rest - track.stride * first
    low, high = (low, high) if step > 0 else (-high, -low)
    start = values.minimum(values.maximum(arith.ceil_div(low, abs(step)), 0), count - 1)
    end = values.minimum(high // abs(step) + 1, count)
    return arith.plain(start), arith.plain(values.maximum(end - start, 1))


def _tracks(problem: Contraction) -> dict[str, WindowAxis]:
    tracks = window_axes(problem.a, problem.m, problem.k.without(list(problem.k)[-1:])) or {}
    return {dim: track for dim, track in tracks.items() if len(track.steps) == 1}


def without_idle_taps(problem: Contraction) -> Contraction:
    """Where the filter is larger than the image, as a dilated one can be."""
    for dim, track in _tracks(problem).items():
        (tap,) = track.steps
        first, count = _useful_taps(track, problem.k.extent(tap), 0, problem.m[dim] - 1)
        if isinstance(first, int) and isinstance(count, int) and count < problem.k[tap]:
            a, b = (_shortened(view, tap, first, count) for view in (problem.a, problem.b))
            problem = replace(problem, k=problem.k | {tap: count}, a=a, b=b)
    return problem


def _shortened(view: View, tap: str, first: int, count: int) -> View:
    return view.compose(view.sizes | {tap: count}, **{tap: index_of(tap) + first})


@dataclass(frozen=True)
class Skip:
    """A tile of rows, which count through `positions`, needs only some of the taps along `dim`."""

    positions: Tile
    dim: str
    track: WindowAxis
    taps: int

    def needed(self, first_row: Index, rows: int) -> tuple[str, Index, Index]:
        """The tap, and the first and the count of those that these rows need."""
        dims = list(self.positions)
        line = self.positions.only(dims[dims.index(self.dim) + 1 :]).elements
        lines = self.positions[self.dim]
        first = first_row // line % lines
        last = first + ((first_row + rows - 1) // line - first_row // line)
        # A tile that runs on into the next image needs all that an image does.
        first = values.select(arith.less(last, lines), first, 0)
        (tap,) = self.track.steps
        return tap, *_useful_taps(self.track, self.taps, first, values.minimum(last, lines - 1))


def skip_for(problem: Contraction, positions: Tile, inner_terms: Tile) -> Skip | None:
    """Along the outermost dimension that has taps, if enough of those are padding."""
    for dim, track in _tracks(problem).items():
        (tap,) = track.steps
        apart = dim in positions and tap not in inner_terms and track.rest == 0
        padded = -track.lowest / track.stride / typical(problem.m[dim]) / 2
        if apart and padded >= _LEAST_PADDED_SHARE:
            return Skip(positions, dim, track, problem.k.extent(tap))
        break
    return None
