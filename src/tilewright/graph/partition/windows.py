"""A convolution takes in the padding or the upsampling of its input, which is then never stored.

After nearest upsampling by 2, the nine taps of a 3x3 window see only four different inputs. Adding
up the weights that meet the same input makes a transposed convolution, with 4 products of 9. The
sums of weights are rounded once more, which stays within a layer's bound on error.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import Convolution, Map, Node, View, position, positions
from tilewright.graph.ops import maps, reductions, views
from tilewright.graph.remaking import remade
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.types import BF16, F32, F64
from tilewright.problems import convolution
from tilewright.problems.geometry import Geometry, PaddingMode, Slide
from tilewright.tiles.combine import Combine

_ADDED_TYPES = BF16, F32, F64  # a sum of float16 weights could overflow
# With fewer positions, reading the larger filter, or making it on each call, costs more.
_FEWEST_POSITIONS = {True: 256, False: 2048}  # by whether the weights are constant


class _Shown(NamedTuple):
    """A tensor that a convolution reads, and along each spatial axis by how much it is changed."""

    source: Node
    amounts: list[int]


def _repeated(x: Node, stops: Container[Node]) -> _Shown | None:
    dims = Dims()
    source, indices = dims.source_of(x, axes := [*map(dims.new, x.shape)], stops)
    if source.rank != x.rank:
        return None
    factors = [typical(new) // typical(old) for new, old in zip(x.shape, source.shape, strict=True)]
    columns = zip(factors, indices, axes, x.shape, source.shape, strict=True)
    if all(n and index == at // n and new == old * n for n, index, at, new, old in columns):
        return _Shown(source, factors[2:]) if factors[:2] == [1, 1] and max(factors) > 1 else None
    return None


def _padded(x: Node) -> _Shown | None:
    """With the zeros ahead of it."""
    if not (isinstance(x, View) and x.bounds and x.fill == 0 and len(x.inputs) == 1):
        return None
    (source,), before = x.inputs, list[int]()
    if source.rank != x.rank or (x.indices[:2], x.shape[:2]) != (positions(2), source.shape[:2]):
        return None
    for axis in range(2, x.rank):
        start = arith.plain(position(axis) - x.indices[axis])
        after = arith.as_index(x.shape[axis] - source.shape[axis] - start)
        if not (isinstance(start, int) and start >= 0 and after.low >= 0):
            return None
        before.append(start)
    is_all = {*x.bounds} <= {*zip(x.indices, source.shape, strict=True)}
    return _Shown(source, before) if is_all else None


def _converted(source: Node, casts: Sequence[Map], stops: Container[Node]) -> Node:
    """The casts are outermost first. One that undoes a widening is left out, with that."""
    for cast in reversed(casts):
        is_wide = isinstance(source, Map) and source.only_widens and source not in stops
        if is_wide and source.inputs[0].type is cast.type:
            source = source.inputs[0]
        else:
            source = replace(cast, shape=source.shape, inputs=(source,), team=None)
    return source


def _added_weights(w: Node, factors: Sequence[int]) -> Node:
    """As a transposed convolution takes them."""
    rank, taps = len(factors), w.shape[2:]
    wider = (n + factor - 1 for n, factor in zip(taps, factors, strict=True))
    own = (n - 1 - position(2 + axis) + position(2 + rank + axis) for axis, n in enumerate(taps))
    shape = w.shape[1], w.shape[0], *wider, *factors
    terms = views.padded(w, shape, [position(1), position(0), *own])
    return maps.retyped(reductions.over_last(terms, rank, Combine.SUM), w.type)


def _can_add_weights(node: Convolution, source: Node, are_constant: bool) -> bool:
    pairs = zip(node.geometry.slides, node.inputs[1].shape[2:], strict=True)
    return (
        all(s == Slide(before=s.before) and 0 <= int(s.before) < int(n) for s, n in pairs)
        and node.inputs[1].type in _ADDED_TYPES
        and node.geometry.groups == 1
        and source.typical_elements >= _FEWEST_POSITIONS[are_constant] * typical(source.shape[1])
    )


class _Widening:
    def __init__(
        self, given: Container[Node], constants: Container[Node], uses: Counter[Node], adds: bool
    ) -> None:
        self._given, self._constants, self._uses, self._adds = given, constants, uses, adds

    def taken_in(self, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        """What replaces the node, if its `inputs` have replaced its own."""
        if not (isinstance(node, Convolution) and node.problem is convolution.forward):
            return None
        if node.zero_points:  # a zero among its bytes is not what its own padding stands for
            return None
        (x, w), old, slides, casts = inputs, node.inputs[0], node.geometry.slides, list[Map]()
        is_alone = self._uses[old] == 1
        while isinstance(x, Map) and x.only_converts and x not in self._given:
            casts, x, old = [*casts, x], x.inputs[0], old.inputs[0]
            is_alone &= self._uses[old] == 1
        has_zeros = all(s.mode is PaddingMode.ZEROS for s in slides)
        if is_alone and has_zeros and x not in self._given and (found := _padded(x)):
            pairs = zip(slides, found.amounts, strict=True)
            wider = tuple(replace(s, before=s.before + n) for s, n in pairs)
            inputs = _converted(found.source, casts, self._given), w
            return replace(node, inputs=inputs, geometry=replace(node.geometry, slides=wider))
        found = _repeated(x, self._given) if self._adds else None
        if not (found and _can_add_weights(node, found.source, node.inputs[1] in self._constants)):
            return None
        columns = zip(slides, w.shape[2:], found.amounts, strict=True)
        geometry = Geometry(tuple(Slide(n, before=taps - 1 - s.before) for s, taps, n in columns))
        inputs = _converted(found.source, casts, self._given), _added_weights(w, found.amounts)
        return replace(node, inputs=inputs, problem=convolution.transposed, geometry=geometry)


def with_wider_windows(
    order: Sequence[Node],
    roots: Sequence[Node],
    given: Container[Node],
    constants: Container[Node],
    adds_weights: bool,
) -> list[tuple[Node, Node]]:
    uses = Counter([*roots, *(x for node in order if node not in given for x in node.inputs)])
    return remade(order, given, constants, _Widening(given, constants, uses, adds_weights).taken_in)
