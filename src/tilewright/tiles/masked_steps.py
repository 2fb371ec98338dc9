"""Skipping the steps of a loop at which a view's whole tile is masked, as padded taps are.

A tile of rows 0 to 3 of a view masked by `0 <= row + 12*tap - 12 < 30` has data only at taps 1 and
2. That is proved from the mask's ends, so it holds for any view whose masks are linear.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from tilewright.ir import arith, values
from tilewright.ir.expr import FALSE, TRUE, Expr, Index
from tilewright.tensor.motion import Motion, motion
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View
from tilewright.tiles.nest import Nest, origin_of, share_of


def _spans(view: View, region: Region) -> Iterator[tuple[str, tuple[Index, Index]]]:
    """The first and the last position in the region, for each part of the view's dimensions."""
    for dim in view.sizes:
        first = region.origin[dim]
        last = first + (view.sizes | region.tile)[dim] - 1
        parts, line = view.indexing.parts_of(dim), arith.as_index(1)
        if len(parts) == 1:
            yield next(iter(parts)), (first, last)
            continue
        for part, lines in reversed(list(parts.items())):
            start = first // line % lines
            end = start + (last // line - first // line)
            # A tile that runs on into the next line has every position of this part.
            start = values.select(arith.less(end, lines), start, 0)
            yield part, (start, values.minimum(end, lines - 1))
            line *= lines


def _reach(value: Motion, spans: Mapping[str, tuple[Index, Index]]) -> tuple[Expr, Expr]:
    """The least and the most that it is, within these first and last positions."""
    least, most = (
        value.rest
        + arith.weighted_sum(
            ((spans[x][(n > 0) == is_most], n) for x, n in value.steps.items()), value.start
        )
        for is_most in (False, True)
    )
    return least, most


def unmasked_range(
    view: View, region: Region, dims: Collection[str]
) -> dict[str, tuple[Expr, Expr]]:
    """For some of `dims`, a start and an end outside which the region is all masked.

    They may lie outside the dimension, or be in the wrong order.
    """
    spans, found = dict(_spans(view, region)), dict[str, tuple[Expr, Expr]]()
    for mask in view.indexing.masks:
        value = motion(mask.value, spans)
        moving = [dim for dim in dims if dim in value.steps]
        if len(moving) != 1 or not value.is_even:
            continue
        step = value.steps.pop(moving[0])
        least, most = _reach(value, spans)
        low, high = -most, mask.bound - 1 - least
        low, high = (low, high) if step > 0 else (-high, -low)
        start, end = arith.as_index(arith.ceil_div(low, abs(step))), high // abs(step) + 1
        others = found.get(moving[0], (start, end))
        found[moving[0]] = values.maximum(start, others[0]), values.minimum(end, others[1])
    return found


def clamped(start: Expr, end: Expr, count: Index) -> tuple[Index, Index]:
    """The first step and the number of steps, of which there is at least one."""
    first = values.minimum(values.maximum(start, 0), count - 1)
    return arith.plain(first), arith.plain(values.maximum(values.minimum(end, count) - first, 1))


def _current(tile: Tile) -> Region:
    return Region(tile, Coord((dim, origin_of(dim)) for dim in tile))


def skip_masked_steps(
    nest: Nest, view: View, tile: Tile, dims: Collection[str], allowed: Expr = TRUE
) -> Nest:
    """The nest without the steps along `dims` at which this tile of the view is all masked."""
    for dim, (start, end) in unmasked_range(view, _current(tile), dims).items():
        first, count = clamped(start, end, nest.counts[dim])
        count = values.select(allowed, count, nest.counts[dim])
        nest = nest.narrowed(dim, values.select(allowed, first, 0), count)
    return nest


def without_masked_tiles(nest: Nest, view: View, tile: Tile, dim: str) -> Nest:
    """`skip_masked_steps` for a dimension that is taken in tiles. No step at all may be left."""
    if not (ends := unmasked_range(view, _current(tile), [dim]).get(dim)):
        return nest
    first = values.maximum(ends[0], 0) // tile[dim]
    end = values.minimum(arith.ceil_div(ends[1], tile[dim]), nest.counts[dim])
    return nest.narrowed(dim, arith.plain(first), arith.plain(values.maximum(end - first, 0)))


def _reaches(view: View, tile: Tile, shared: str) -> Iterator[tuple[Expr, Expr, Index] | None]:
    """The least, the most and the bound of each mask that is linear, in a warpgroup's share."""
    region = _current(tile)
    if shared:
        origin, extent = share_of(shared)
        region = Region(tile | {shared: extent}, region.origin | {shared: origin})
    spans = dict(_spans(view, region))
    for mask in view.indexing.masks:
        value = motion(mask.value, spans)
        yield (*_reach(value, spans), mask.bound) if value.is_even else None


def is_unmasked(view: View, tile: Tile, shared: str = "") -> Expr:
    """A condition under which no mask of the view fails in the current tile, or in a warpgroup's
    part of it if that is `shared` along some dimension."""
    reaches = _reaches(view, tile, shared)
    return values.all_of((x[0] >= 0) & (x[1] < x[2]) if x else FALSE for x in reaches)


def may_be_unmasked(view: View, tile: Tile, shared: str) -> Expr:
    """A condition without which all of that part is masked."""
    return values.all_of((x[1] >= 0) & (x[0] < x[2]) for x in _reaches(view, tile, shared) if x)
