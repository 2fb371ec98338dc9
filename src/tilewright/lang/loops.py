"""The two loops. One run of a loop's body in Python stands for every turn."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tilewright.api import options
from tilewright.errors import KernelError
from tilewright.lang.indices import Index, dimension_of, merged
from tilewright.lang.record import Dimension, Loop, Reduce, Start, Statement, Term, recording
from tilewright.lang.turns import turns
from tilewright.lang.views import Tile, View, checked_view
from tilewright.tensor import tile as extents

_MOST_ELEMENTS = 2**16  # in one tile; every one is named in the kernel's code
_DEEPEST = 64
_NEUTRAL = {"sum": 0, "max": -math.inf, "min": math.inf}


def _sizes(dimensions: Iterable[Dimension]) -> extents.Tile:
    return extents.Tile((name, dimension.size) for name, dimension in merged(dimensions).items())


def _pins(given: Mapping[str, int | None], sizes: extents.Tile) -> dict[str, int]:
    if unknown := [dim for dim in given if dim not in sizes]:
        raise KernelError(f"this loop has no dimension {unknown[0]}: it has {', '.join(sizes)}")
    return {
        dim: options.integer(f"the extent of {dim}", extent, 1, _MOST_ELEMENTS)
        for dim, extent in given.items()
        if extent is not None
    }


def _without(loop: Loop, empty: set[str]) -> Loop:
    """With only the statements that have none of these dimensions, which have no elements."""
    body: list[Statement] = []
    for x in loop.body:
        if isinstance(x, Loop):
            body.append(_without(x, empty))
        elif empty & (dims := recording().dims_made_by(x)):
            continue
        elif isinstance(x, Reduce) and empty.intersection(x.dims):
            body.append(Start(x.number, Term.of(_NEUTRAL[x.op]), None, dims, line=x.line))
        else:
            body.append(x)
    pins = {dim: extent for dim, extent in loop.pins.items() if dim not in empty}
    return replace(loop, sizes=loop.sizes.without(empty), pins=pins, body=body)


def _once(loop: Loop, turn: Any) -> Iterator[Any]:
    record = recording()
    outside = record.open_loops[-1].body if record.open_loops else record.launches
    record.open_loops.append(loop)
    yield from turns(loop, turn)
    if record.open_loops[-1] is loop:  # else an inner loop was left early, and is reported later
        record.open_loops.pop()
    if loop.sizes.elements != 0:
        outside.append(loop)
    else:
        record.has_empty_loop = True
        if not record.open_loops:  # what it reduces along an empty dimension is still stored
            outside.append(_without(loop, {dim for dim, n in loop.sizes.items() if n == 0}))


def tiles(*over: View | Index, warps: int | None = None, **extents: int | None) -> Iterator[Tile]:
    """A parallel loop over tiles: `for tile in tiles(c, m=128, n=256)`. Each loop is one launch.

    Args:
        over: The dimensions to cut; a view stands for all of its own.
        warps: How many warps (subgroups) compute in one block, not counting those that only load.
        extents: A tile's extent along a dimension. Whatever is left out or None is chosen for the
            target, and can be tuned.
    """
    if recording().open_loops:
        raise KernelError("lang.tiles cannot be inside another loop: use lang.pipeline there")
    sizes = _sizes(
        dimension
        for x in over
        for dimension in (
            [dimension_of(x)] if isinstance(x, Index) else checked_view(x)._window.dimensions
        )
    )
    count = None if warps is None else options.integer("warps", warps, 1)
    loop = Loop(sizes, _pins(extents, sizes), warps=count)
    return _once(loop, Tile(loop))


def pipeline(
    *over: View | Index, stages: int | None = None, **extents: int | None
) -> Iterator[Any]:
    """A loop, in order, over the dimensions that the views have and no loop around it has cut.

    Each turn gives the next part of each view: `for a, b in pipeline(a[tile], b[tile])`, or
    `for x in pipeline(x[tile])`. Where the loop multiplies, the parts are fetched some turns
    ahead, in whichever way the target has.

    Given dimensions alone, it steps through just those, and gives a tile to cut views with:
    `for step in pipeline(key)`, and then `v[tile][step]`. Pipelines may be nested.

    Args:
        over: Views, each already cut by the loops around it; or dimensions.
        stages: How many turns' parts are in flight, at least 2.
        extents: A part's extent along a dimension, as for `tiles`.
    """
    if not (outer := recording().open_loops):
        raise KernelError("lang.pipeline must be inside a loop over lang.tiles")
    cut = {dim for loop in outer for dim in loop.sizes}
    views = [] if all(isinstance(x, Index) for x in over) else list(map(checked_view, over))
    for view in views:
        if missed := [dim for dim in view._uncut() if dim in cut]:
            raise KernelError(f"cut {missed[0]} of {view._window} with [tile] first")
    uncut = (d for view in views for d in view._window.dimensions if d.name in view._uncut())
    sizes = _sizes(uncut if views else map(dimension_of, over))
    if not sizes:
        raise KernelError("these views have no dimension left to loop over")
    if again := [dim for dim in sizes if dim in cut]:
        raise KernelError(f"a loop around this one has already cut {again[0]}")
    depth = None if stages is None else options.integer("stages", stages, 2, _DEEPEST)
    loop = Loop(sizes, _pins(extents, sizes), stages=depth)
    parts = tuple(View(view._window, (*view._loops, loop)) for view in views) or (Tile(loop),)
    return _once(loop, parts if len(parts) > 1 else parts[0])
