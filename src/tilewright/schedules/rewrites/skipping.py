"""Skipping taps that see only padding: for every position, or for all those of one GPU tile.

A NaN among the skipped weights is not seen: a search for one would cost a pass over them all.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.estimate import typical
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.windows import WindowAxis, window_axes
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.masked_steps import clamped, unmasked_range

_LEAST_PADDED_SHARE = 0.15  # of the pairs of a position and a tap


def _single_taps(problem: Contraction) -> dict[str, WindowAxis]:
    axes = window_axes(problem.a, problem.m, problem.k.without(list(problem.k)[-1:])) or {}
    return {dim: axis for dim, axis in axes.items() if len(axis.steps) == 1}


def without_idle_taps(problem: Contraction) -> Contraction:
    """Where the filter is larger than the image, as a dilated one can be."""
    taps = [tap for axis in _single_taps(problem).values() for tap in axis.steps]
    for tap, ends in unmasked_range(problem.a, Region(Tile(), Coord()), taps).items():
        first, count = clamped(*ends, problem.k[tap])
        if isinstance(first, int) and isinstance(count, int) and count < problem.k[tap]:
            a, b = (_shortened(view, tap, first, count) for view in (problem.a, problem.b))
            problem = replace(problem, k=problem.k | {tap: count}, a=a, b=b)
    return problem


def _shortened(view: View, tap: str, first: int, count: int) -> View:
    return view.compose(view.sizes | {tap: count}, **{tap: index_of(tap) + first})


def skip_for(problem: Contraction, positions: Tile, inner_terms: Tile) -> str | None:
    """The taps of the outermost dimension that has any, if enough of those are padding."""
    for dim, axis in _single_taps(problem).items():
        (tap,) = axis.steps
        apart = dim in positions and tap not in inner_terms and axis.rest == 0
        padded = -axis.lowest / axis.stride / typical(problem.m[dim]) / 2
        return tap if apart and padded >= _LEAST_PADDED_SHARE else None
    return None
