"""Skipping the steps of a loop at which a view's whole tile is masked, as padded taps are.

A tile of rows 0 to 3 of a view masked by `0 <= row + 12*tap - 12 < 30` has data only at taps 1 and
2. That is proved from the mask's ends, so it holds for any view whose masks are linear.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Index
from tilewright.tensor.motion import motion
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View
from tilewright.tiles.nest import Nest, origin_of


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


def unmasked_range(
    view: View, region: Region, dims: Collection[str]
) -> dict[str, tuple[Expr, Expr]]:
    """For some of `dims`, a start and an end outside which the region is all masked.

    They may lie outside the dimension, or be in the wrong order.
    """
    spans, found = dict(_spans(view, region)), {}
    for mask in view.indexing.masks:
        steps, start, rest, is_even = motion(mask.value, spans)
        moving = [dim for dim in dims if dim in steps]
        if len(moving) != 1 or not is_even:
            continue
        step = steps.pop(moving[0])
        least, most = (
            rest
            + arith.weighted_sum(
                ((spans[x][(n > 0) == is_most], n) for x, n in steps.items()), start
            )
            for is_most in (False, True)
        )
        low, high = -most, mask.bound - 1 - least
        low, high = (low, high) if step > 0 else (-high, -low)
        found[moving[0]] = arith.as_index(arith.ceil_div(low, abs(step))), high // abs(step) + 1
    return found


def clamped(start: Expr, end: Expr, count: Index) -> tuple[Index, Index]:
    """The first step and the number of steps, of which there is at least one."""
    first = values.minimum(values.maximum(start, 0), count - 1)
    return arith.plain(first), arith.plain(values.maximum(values.minimum(end, count) - first, 1))


def skip_masked_steps(
    nest: Nest, view: View, tile: Tile, dims: Collection[str], allowed: Expr = TRUE
) -> Nest:
    """The nest without the steps along `dims` at which this tile of the view is all masked."""
    region = Region(tile, Coord((dim, origin_of(dim)) for dim in tile))
    for dim, (start, end) in unmasked_range(view, region, dims).items():
        first, count = clamped(start, end, nest.counts[dim])
        count = values.select(allowed, count, nest.counts[dim])
        nest = nest.narrowed(dim, values.select(allowed, first, 0), count)
    return nest
