"""How a view's dimensions lie in memory."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View


def significant(sizes: Tile) -> Tile:
    return Tile((dim, size) for dim, size in sizes.items() if size != 1)


def distance(view: View, dim: str) -> int:
    """Between neighbours along the dimension, in elements; 0 if the view is constant along it."""
    return abs(typical(view.indexing.stride_of(dim))) if dim in view.sizes else 0


def in_memory_order(view: View, sizes: Tile) -> Tile:
    """Outermost first. Dimensions along which the view does not move count as outermost."""
    dims = significant(sizes)
    return dims.only(sorted(dims, key=lambda dim: -(distance(view, dim) or float("inf"))))


def is_masked(view: View, dim: str) -> bool:
    return any(index_of(dim) in mask.value.free for mask in view.indexing.masks)


def continues(views: Iterable[View], inner: str, outer: str, sizes: Tile) -> bool:
    """Whether `outer` takes up where `inner` ends, so that the two fused have one stride."""
    return all(
        view.indexing.stride_of(outer) == arith.plain(view.indexing.stride_of(inner) * sizes[inner])
        for view in views
    )


def contiguous_run(view: View, sizes: Tile, through_masks: bool = False) -> Tile:
    """Those of the dimensions that together step through memory one element at a time."""
    run: list[str] = []
    for dim in reversed(list(in_memory_order(view, sizes))):
        follows = continues([view], run[0], dim, sizes) if run else distance(view, dim) == 1
        if not follows or (is_masked(view, dim) and not through_masks):
            break
        run.insert(0, dim)
    return sizes.only(run)
