"""Operators that search or sort. They end a graph, and NumPy runs them on the host.

An export has no NumPy, so there a short `NonZero` is a count and then a scatter.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.graph.nodes import Node
from tilewright.graph.ops import maps, reductions, views
from tilewright.ir.expr import Index
from tilewright.ir.types import BOOL, F32, S32, S64
from tilewright.onnx.rules import Call, Counted, OnHost, axis_of, floats, require, rule
from tilewright.onnx.source import HostArray, Initializer


def _flags(x: Node) -> Node:
    return maps.cast(maps.cast(views.reshape(x, [x.elements]), BOOL), S32)


def _non_zero_in_kernels(x: Node, count: Index) -> Node:
    """Each element that is not zero stores its number, after those of the earlier ones."""
    if count == 0:
        return maps.filled(0, S64, (max(x.rank, 1), 0))
    flags = _flags(x)
    places = maps.mapped(lambda own, rank: own * rank - 1, flags, reductions.running_sum(flags, 0))
    numbers = views.scatter(
        maps.filled(0, S64, [count]), maps.counting(x.elements), [places], False
    )
    shape, rows = x.shape or (1,), []
    for axis, size in enumerate(shape):
        along = views.broadcast(views.along(maps.counting(size), axis, len(shape)), shape)
        row = views.gather(views.reshape(along, [x.elements]), (count,), [numbers])
        rows.append(views.reshape(row, (1, count)))
    return views.join(rows, 0)


@rule("NonZero", sizes="count", on_host=True)
def _non_zero(call: Call, x: Node, count: Any = None) -> OnHost | Counted | Node:
    """A file gives no `count`: it is what an export has read."""
    if count:
        return _non_zero_in_kernels(x, call.sizes.extent(count[0]))
    if call.options.is_exported and not reductions.is_long_running_sum(flags := _flags(x), 0):
        return Counted(maps.cast(views.reshape(reductions.reduce(flags, [0]), ()), S64))

    def find(array: HostArray) -> list[HostArray]:
        return [np.array(np.nonzero(np.atleast_1d(array)), np.int64)]

    return OnHost(find, [x], [(S64, (max(x.rank, 1), None))])


@rule("Compress", on_host=True)
def _compress(call: Call, x: Node, condition: Node, *, axis: int | None = None) -> OnHost:
    if axis is None:
        x, axis = views.reshape(x, [x.elements]), 0
    shape: list[Index | None] = [*x.shape]
    shape[along := axis_of(axis, x.rank)] = None
    require(condition.rank == 1, "its condition must be a vector")

    def kept(array: HostArray, mask: HostArray) -> list[HostArray]:
        return [np.compress(mask[: array.shape[along]], array, along)]

    return OnHost(kept, [x, condition], [(x.type, shape)])


@rule("TopK", on_host=True)
def _top(
    call: Call, x: Node, k: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> OnHost:
    shape: list[Index | None] = [*x.shape]
    known = call.known.of(k)
    require(k.type is S64 and call.sizes.are_equal(k.elements, 1), "k must be one int64")
    shape[along := axis_of(axis, x.rank)] = call.sizes.extent(known[0]) if known else None

    def top(array: HostArray, count: HostArray) -> list[HostArray]:
        size, first = array.shape[along], count.item()
        require(0 <= first <= size, f"TopK is asked for {first} of {size} elements")
        # Of equal elements the earlier comes first, in either direction.
        order = np.argsort(np.flip(array, along) if largest else array, along, kind="stable")
        order = size - 1 - np.flip(order, along) if largest else order
        places = order.take(np.arange(first), along).astype(np.int64)
        return [np.take_along_axis(array, places, along), places]

    return OnHost(top, [x, k], [(x.type, shape), (S64, shape)])


def _suppressed(corners: HostArray, order: HostArray, most: int, threshold: float) -> Iterator[int]:
    """The boxes in this order that overlap no earlier one which was kept, up to so many."""
    low, high = corners.min(1), corners.max(1)
    areas = (high - low).prod(1)
    for _ in range(min(most, len(order))):
        if not order.size:
            return
        yield (best := order[0])
        order = order[1:]
        sides = np.minimum(high[order], high[best]) - np.maximum(low[order], low[best])
        shared = sides.clip(0).prod(1)
        with np.errstate(invalid="ignore"):
            order = order[~(shared / (areas[order] + areas[best] - shared) > threshold)]


@rule("NonMaxSuppression", on_host=True)
def _non_max_suppression(
    call: Call,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least: Node | None = None,
    *,
    center_point_box: int = 0,
) -> OnHost:
    batch, _, count = floats(scores).shape
    given = [(most, 0, S64), (overlap, 0, F32), (least, -np.inf, F32)]
    limits = [x or Initializer.of(np.array(usual, type_.numpy_name)) for x, usual, type_ in given]
    require(
        all(call.sizes.are_equal(x.elements, 1) for x in limits),
        "each of its limits must be one number",
    )

    def select(boxes: HostArray, scores: HostArray, *numbers: HostArray) -> list[HostArray]:
        most, overlap, least = (x.item() for x in numbers)
        corners, found = boxes.astype(np.float32).reshape(*boxes.shape[:2], 2, 2), []
        if center_point_box:
            corners = corners[:, :, :1] + corners[:, :, 1:] * np.array([[-0.5], [0.5]], "f")
        for image, kind in np.ndindex(scores.shape[:2]):
            (passed,) = np.nonzero((own := scores[image, kind]) > least)
            order = passed[np.argsort(-own[passed], kind="stable")]
            found += [(image, kind, x) for x in _suppressed(corners[image], order, most, overlap)]
        return [np.array(found, np.int64).reshape(-1, 3)]

    inputs = [call.fitted(floats(boxes), (batch, count, 4)), scores, *limits]
    return OnHost(select, inputs, [(S64, (None, 3))])
