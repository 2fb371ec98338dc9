"""One element of a node as an expression, of loads from stored tensors and of sums.

A `Walk` goes down from a kernel's result, and takes in every node that it can compute on the spot.
Whatever it cannot, or should not, it has the partitioner store first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tilewright.graph.indices import Dims
from tilewright.graph.nodes import (
    Bound,
    Join,
    Map,
    Node,
    Reduce,
    View,
    computed,
    operand,
    position,
)
from tilewright.graph.partition.launches import Arrays, Buffer, Placement, stored_type
from tilewright.ir import arith, values
from tilewright.ir.estimate import instructions, typical
from tilewright.ir.expr import TRUE, Cast, Expr, Index, Var, variable
from tilewright.ir.rewrite import substituter, without_round_trips
from tilewright.ir.types import BOOL, INDEX, S32, Type
from tilewright.problems.arithmetic.numbers import convert
from tilewright.tiles.combine import Combine

_MOST_REPEATS = 2  # of a node that is not cheap
_CHEAP, _SLOW_OPERATION, _LOAD = 6, 8, 2
_FEWEST_USES = 16  # of each element of a tensor that counts as broadcast
_DEAR = 1000  # the cost of anything that needs a sum


class Store(Protocol):
    """The partitioner, as a walk sees it."""

    placed: dict[Node, Placement]

    def place(self, node: Node) -> Placement: ...
    def must_store(self, node: Node, reader: Node) -> bool: ...
    def is_shared(self, node: Node) -> bool: ...


class StoreFirst(Exception):
    """A walk is to begin again once this node is stored."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Point(NamedTuple):
    """The element that a kernel reads, where its `bounds` hold, in loops over `scope`.

    If it `is_whole`, the loops reach every element of the node.
    """

    indices: tuple[Expr, ...]
    scope: tuple[Var, ...]
    bounds: tuple[Bound, ...] = ()
    is_whole: bool = True


class Load(NamedTuple):
    buffer: Buffer
    type: Type
    offset: Expr
    bounds: tuple[Bound, ...]


class Sum(NamedTuple):
    dims: tuple[Var, ...]
    term: Expr
    combine: Combine


def cost_of(node: Node, store: Store, room: int = _DEAR, elements: int = 0) -> int:
    """Roughly the instructions for one element, counted until they pass `room`.

    A tensor that is broadcast to so many `elements` is loaded for nothing.
    """
    if node in store.placed or node.team or not isinstance(node, Map | View | Join | Reduce):
        return _LOAD * (_FEWEST_USES * node.typical_elements > elements)
    if isinstance(node, Reduce):
        return _DEAR
    total = int(instructions(node.term, _SLOW_OPERATION)) if isinstance(node, Map) else 0
    for x in node.inputs:
        total += cost_of(x, store, room - total, elements) if total <= room else 0
    return total


def has_sum(node: Node, store: Store) -> bool:
    return cost_of(node, store) >= _DEAR


def is_cheap(node: Node, store: Store) -> bool:
    return cost_of(node, store, _CHEAP, node.typical_elements) <= _CHEAP


def to_store(term: Expr, type_: Type) -> Expr:
    return without_round_trips(convert(term, S32) if type_ is BOOL else values.cast(term, type_))


class Walk:
    """`outer` are the dimensions outside the sums, once there are any.

    The walk of an epilogue is given its product's `anchor`, and takes in only what that can hold.
    One that `restarts` raises `StoreFirst` where it cannot take in a sum.
    """

    def __init__(
        self,
        store: Store,
        root: Node,
        dims: Dims,
        anchor: Node | None = None,
        restarts: bool = False,
    ) -> None:
        self._store, self._root, self._anchor, self._restarts = store, root, anchor, restarts
        self._open: list[Node] = []  # those that are being taken in, outermost first
        self.dims, self._own = dims, tuple(dims)
        self.arrays = Arrays()
        self.loads: dict[Load, Var] = {}
        self.sums: dict[Var, Sum] = {}
        self.outer: tuple[Var, ...] | None = None
        self.inlined: dict[Node, dict[Point, Expr]] = {}
        self._pointers: dict[Buffer, Var] = {}
        self._loops: dict[tuple[Index, ...], tuple[Var, ...]] = {}

    def pointer(self, buffer: Buffer) -> Var:
        if buffer not in self._pointers:
            self._pointers[buffer] = self.arrays.pointer(f"t{len(self._pointers)}", buffer)
        return self._pointers[buffer]

    def covers(self, node: Node, at: Point) -> bool:
        """Whether the point's dimensions name each of the node's elements just once."""
        is_sure = at.is_whole and not at.bounds
        return is_sure and self.dims.elements(self.dims.used_by(at.indices)) == node.elements

    def term(self, node: Node, at: Point) -> Expr:
        if node is self._anchor:
            return operand(0, node.type)
        if (found := self.inlined.get(node, {}).get(at)) is not None:
            return found
        if node in self._store.placed:
            return self._load(node, at)
        if not self._takes(node, at):
            if self._restarts and has_sum(node, self._store):
                raise StoreFirst(self._holder_of(node))
            return self._load(node, at)
        self._open.append(node)
        term = self.computed(node, at)
        self._open.pop()
        return term

    def _holder_of(self, node: Node) -> Node:
        """A larger or narrower map that has to be stored anyway may be able to take the sums in."""
        least = node.typical_elements, -node.type.bits
        holders = (x for x in self._open if (x.typical_elements, -x.type.bits) > least)
        maps = (x for x in holders if isinstance(x, Map))
        return next((x for x in maps if self._store.is_shared(x) and not x.only_widens), node)

    def computed(self, node: Node, at: Point) -> Expr:
        match node:
            case View():
                term = self._view(node, at)
            case Map():
                bindings = {position(axis): x for axis, x in enumerate(at.indices)}
                bindings |= {
                    operand(n, x.type): self.term(x, at) for n, x in enumerate(node.inputs)
                }
                term = substituter(bindings)(node.term)
            case Reduce():
                term = self._sum(node, at)
            case Join():
                term = self._join(node, at)
            case _:
                raise AssertionError(node)
        self.inlined.setdefault(node, {})[at] = term
        return term

    def _takes(self, node: Node, at: Point) -> bool:
        if self._store.must_store(node, self._root):
            return False
        match node:
            case View():
                return node.is_plain or not self._anchor
            case Join():
                return not self._anchor
            case Reduce():
                return not self._anchor and self._is_row(node, at) and self._revisits(node, at)
        assert isinstance(node, Map)
        if self._anchor and node.reads_positions:
            return False
        if typical(self.dims.elements(at.scope)) <= _MOST_REPEATS * node.typical_elements:
            return True
        if is_cheap(node, self._store):
            return True
        return has_sum(node, self._store) and not self._anchor and self._is_row(node, at)

    def _is_row(self, node: Node, at: Point) -> bool:
        """Whether each of the kernel's rows has an element of its own."""
        used = self.dims.used_by(at.indices)
        is_outer = {*used} <= {*self._own} if self.outer is None else used == self.outer
        return is_outer and self.covers(node, at)

    def _revisits(self, node: Reduce, at: Point) -> bool:
        """A row that is much longer than the sum would leave too few tiles."""
        row = typical(self.dims.elements(self._own)) // node.typical_elements
        return row <= _MOST_REPEATS * typical(arith.product(node.reduced))

    def loaded(self, load: Load) -> Var:
        return self.loads.setdefault(load, variable(f"load{len(self.loads)}", load.type))

    def _load(self, node: Node, at: Point) -> Expr:
        placement, type_ = self._store.place(node), stored_type(node.type)
        offset = self.dims.tightened(placement.offset(at.indices))
        value = self.loaded(Load(placement.buffer, type_, offset, at.bounds))
        if node.type is BOOL:
            return ~values.equal(convert(value, S32), 0)
        return convert(value, computed(node.type))

    def _loaded_index(self, node: Node, at: Point) -> Expr:
        source, indices = self.dims.source_of(node, at.indices, self._store.placed)
        placement = self._store.place(source)
        offset = placement.offset(indices) * source.type.bytes
        return values.loaded_index(self.pointer(placement.buffer), offset, source.type)

    def binder(self, indices: Sequence[Node], at: Point) -> Callable[[Expr], Expr]:
        """What puts the point, and the elements of these tensors, into a view's expressions."""
        bindings = {position(axis): x for axis, x in enumerate(at.indices)}
        for number, index in enumerate(indices, 1):
            bindings[operand(number, INDEX)] = self._loaded_index(index, at)
        return substituter(bindings)

    def _view(self, node: View, at: Point) -> Expr:
        change = self.binder(node.inputs[1:], at)
        indices = tuple(self.dims.tightened(change(x)) for x in node.indices)
        bounds = [(change(x), bound) for x, bound in node.bounds]
        inner = at._replace(indices=indices, is_whole=at.is_whole and node.is_whole)
        if not bounds:
            return self.term(node.inputs[0], inner)
        fill = values.constant(node.fill, computed(node.type))
        return self._within(bounds, node.inputs[0], inner, fill)

    def _within(self, bounds: Sequence[Bound], node: Node, at: Point, otherwise: Expr) -> Expr:
        needed = tuple(bound for bound in bounds if arith.within(*bound) is not TRUE)
        inside = values.all_of(arith.within(*bound) for bound in needed)
        if inside == 0:
            return otherwise
        term = self.term(node, at._replace(bounds=(*at.bounds, *needed), is_whole=False))
        loaded = term.operands[0] if isinstance(term, Cast) else term
        if otherwise == 0 and loaded in self.loads.values():  # a masked load gives zero
            return term
        if term.type is BOOL:
            return (inside & term) | (~inside & otherwise)
        return values.select(inside, term, otherwise)

    def _join(self, node: Join, at: Point) -> Expr:
        term: Expr = values.constant(0, computed(node.type))
        for part, start in zip(node.inputs, node.starts, strict=True):
            indices = list(at.indices)
            indices[node.axis] -= start
            bound = indices[node.axis], part.shape[node.axis]
            term = self._within([bound], part, at._replace(indices=tuple(indices)), term)
        return term

    def _sum(self, node: Reduce, at: Point) -> Expr:
        for point, value in self.inlined.get(node, {}).items():
            if point.indices == at.indices:
                return value
        outer = self.outer = self.dims.used_by(at.indices)
        row = tuple(dim for dim in self._own if dim not in outer)
        self._loops.setdefault(tuple(self.dims[dim] for dim in row), row)
        # Sums of one length share their dimensions, and so their loads.
        sizes = tuple(size for size in node.reduced if size != 1)
        if sizes not in self._loops:
            self._loops[sizes] = self.dims.used_by([*map(self.dims.new, sizes)])
        dims = iter(own := self._loops[sizes])
        inner = (arith.as_index(0) if size == 1 else next(dims) for size in node.reduced)
        term = self.term(node.inputs[0], Point((*at.indices, *inner), (*outer, *own)))
        if not own:
            return term
        value = variable(f"sum{len(self.sums)}", term.type)
        self.sums[value] = Sum(own, term, node.combine)
        return value
