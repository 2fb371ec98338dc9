"""Showing a tensor's elements in another arrangement."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from tilewright.graph.nodes import Join, Node, Scatter, Shape, View, operand, position, positions
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import TRUE, Expr, Index
from tilewright.ir.types import INDEX
from tilewright.problems.geometry import PaddingMode, Slide
from tilewright.tensor.loaded import clamped

_ZERO = arith.as_index(0)


def _shape(sizes: Sequence[Index]) -> Shape:
    return tuple(map(arith.plain, sizes))


def indexed(x: Node, shape: Sequence[Index], indices: Sequence[Index]) -> Node:
    """`x[indices]`, which are expressions of the new positions and always lie inside it."""
    return View(_shape(shape), x.type, (x,), tuple(map(arith.as_index, indices)))


def behind(x: Node) -> Node:
    """The first that is no view."""
    while isinstance(x, View):
        x = x.inputs[0]
    return x


def permute(x: Node, order: Sequence[int]) -> Node:
    order = [axis % x.rank for axis in order]
    if order == sorted(order):
        return x
    indices = tuple(position(order.index(axis)) for axis in range(x.rank))
    shape = tuple(x.shape[axis] for axis in order)
    return View(shape, x.type, (x,), indices, True, tuple(map(position, order)))


def moved_last(x: Node, axes: Sequence[int]) -> Node:
    return permute(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])


def _unravelled(old: Shape, new: Shape) -> tuple[Expr, ...]:
    """The indices into `old` of the element that has the same number as a position in `new`.

    Runs of axes with equal products are matched, so that few indices need a division.
    """
    indices: list[Expr] = [_ZERO] * len(old)
    sources, targets = ([a for a, n in enumerate(each) if n != 1] for each in (old, new))
    while sources and targets:
        ours, theirs = [sources.pop(0)], [targets.pop(0)]
        while sources or targets:
            held, shown = (arith.product(s[a] for a in x) for s, x in ((old, ours), (new, theirs)))
            if held == shown:
                break
            if sources and (not targets or typical(held) <= typical(shown)):
                ours.append(sources.pop(0))
            else:
                theirs.append(targets.pop(0))
        number: Expr = _ZERO
        for axis in theirs:
            number = number * new[axis] + position(axis)
        for axis in reversed(ours[1:]):
            indices[axis], number = number % old[axis], number // old[axis]
        indices[ours[0]] = number
    return tuple(indices)


def reshape(x: Node, sizes: Sequence[Index]) -> Node:
    shape = _shape(sizes)
    if shape == x.shape:
        return x
    if 0 in shape:
        return indexed(x, shape, [0] * x.rank)
    indices, inverse = _unravelled(x.shape, shape), _unravelled(shape, x.shape)
    return View(shape, x.type, (x,), indices, True, inverse, is_reshape=True)


def broadcast(x: Node, sizes: Sequence[Index]) -> Node:
    shape = _shape(sizes)
    if arith.product(shape) == x.elements and shape[len(shape) - x.rank :] == x.shape:
        return reshape(x, shape)
    own = positions(len(shape))[len(shape) - x.rank :]
    indices = tuple(_ZERO if n == 1 else at for n, at in zip(x.shape, own, strict=True))
    return View(shape, x.type, (x,), indices, True)


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along one of so many axes."""
    return reshape(x, [x.elements, *[1] * (rank - axis - 1)])


def narrow(x: Node, axis: int, start: Index, size: Index, step: Index = 1) -> Node:
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    shape, indices = list(x.shape), list(positions(x.rank))
    shape[axis], indices[axis] = size, start + step * position(axis)
    return indexed(x, shape, indices)


def select(x: Node, axis: int, index: Index) -> Node:
    """At one index along an axis, which goes."""
    indices = list[Index](positions(x.rank - 1))
    indices.insert(axis, index)
    return indexed(x, (*x.shape[:axis], *x.shape[axis + 1 :]), indices)


def flip(x: Node, axes: Container[int]) -> Node:
    indices = [n - 1 - position(a) if a in axes else position(a) for a, n in enumerate(x.shape)]
    return indexed(x, x.shape, indices)


def repeat(x: Node, repeats: Sequence[Index]) -> Node:
    """The whole tensor so many times along each axis, as NumPy's `tile`."""
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    apart = reshape(x, [n for size in shape for n in (1, size)])
    pairs = [*zip(repeats, shape, strict=True)]
    whole = broadcast(apart, [n for pair in pairs for n in pair])
    return reshape(whole, [count * size for count, size in pairs])


def roll(x: Node, shifts: Sequence[Index]) -> Node:
    """With a shift for each axis."""

    def moved(sign: int) -> tuple[Expr, ...]:
        triples = zip(positions(x.rank), shifts, x.shape, strict=True)
        return tuple(at if by == 0 else (at + sign * by) % n for at, by, n in triples)

    return View(x.shape, x.type, (x,), moved(-1), True)


def padded(x: Node, shape: Sequence[Index], indices: Sequence[Index], fill: float = 0) -> Node:
    """As `indexed`, but an index may lie outside."""
    own, at = tuple(map(arith.as_index, indices)), positions(len(shape))
    unmoved = {*zip(at, shape, strict=True)}
    pairs = zip(own, x.shape, strict=True)
    bounds = tuple(p for p in pairs if p not in unmoved and arith.within(*p) is not TRUE)
    return View(_shape(shape), x.type, (x,), own, bounds=bounds, fill=fill)


def pad(
    x: Node,
    shape: Sequence[Index],
    before: Sequence[Index],
    mode: PaddingMode = PaddingMode.ZEROS,
    fill: float = 0,
) -> Node:
    """To `shape`, with so many elements ahead of it along each axis."""
    if _shape(shape) == x.shape and all(start == 0 for start in before):
        return x
    indices = [
        at if (start, new) == (0, old) else mode.source(at - start, old)
        for at, start, new, old in zip(positions(x.rank), before, shape, x.shape, strict=True)
    ]
    if mode is PaddingMode.ZEROS:
        return padded(x, shape, indices, fill)
    return indexed(x, shape, indices)


def window_indices(rank: int, slides: Sequence[Slide]) -> list[Expr]:
    """For `windows`: the last axes slide, and each has its taps in a further axis."""
    first = rank - len(slides)
    moving = (
        position(first + n) * s.stride + position(rank + n) * s.dilation - s.before
        for n, s in enumerate(slides)
    )
    return [*positions(first), *moving]


def windows(x: Node, shape: Shape, taps: Shape, slides: Sequence[Slide], fill: float = 0) -> Node:
    """With axes `(*shape, *taps)`."""
    return padded(x, (*shape, *taps), window_indices(x.rank, slides), fill)


def gather(x: Node, shape: Shape, indices: Sequence[Index | Node], wraps: bool = False) -> Node:
    """`x[indices]`, of which those that are tensors have this shape.

    If it `wraps`, a negative one counts from the end. One that is out of range reads the nearest
    element, so its maker must also check it with `maps.is_outside`.
    """
    inputs, own = [x], []
    for index, size in zip(indices, x.shape, strict=True):
        if isinstance(index, Node):
            at = clamped(operand(len(inputs), INDEX), -size, size - 1)
            at = values.select(at < 0, at + size, at) if wraps else at
            own.append(values.maximum(at, 0))
            inputs.append(index)
        else:
            own.append(arith.as_index(index))
    return View(shape, x.type, tuple(inputs), tuple(own))


def scatter(
    x: Node, source: Node, indices: Sequence[Index | Node], adds: bool, wraps: bool = False
) -> Node:
    """`x`, after `x[indices] = source` or `+=`. Its maker checks the indices, as for `gather`."""
    lookups, own = list[Node](), []
    for index, size in zip(indices, x.shape, strict=True):
        if isinstance(index, Node):
            lookups.append(index)
            at = clamped(operand(len(lookups), INDEX), -size - 1, size)
            index = values.select(at < 0, at + size, at) if wraps else at
        own.append(arith.as_index(index))
    return Scatter(x.shape, x.type, (x, source, *lookups), tuple(own), adds)


def join(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Join(_shape(shape), parts[0].type, tuple(parts), axis)


def join_after(joins: dict[tuple[Any, ...], Node], parts: Sequence[Node], axis: int) -> Node:
    """`joins` has the graph's earlier ones, by their axis and parts, and gets this one.

    A list that grows, as a dense block's does, goes on where it was.
    """
    key = (axis, *parts)
    known = next((n for n in range(len(parts), 1, -1) if key[: n + 1] in joins), 0)
    rest = [joins[key[: known + 1]], *parts[known:]] if known else parts
    return joins.setdefault(key, join(rest, axis))
