"""A product sums its own result in chunks, where a norm's statistics or a gradient need that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.graph.indices import Dims, recombined
from tilewright.graph.nodes import ChunkStatistic, Node, Reduce, Shape, Summed, View
from tilewright.graph.partition.launches import (
    Arrays,
    ChunkSums,
    Launch,
    Placement,
    strides_in,
)
from tilewright.graph.partition.terms import Point, Store, Walk
from tilewright.ir import arith, values
from tilewright.ir.expr import Var
from tilewright.ir.rewrite import without_round_trips
from tilewright.ir.types import F32, Kind, Type
from tilewright.problems import convolution
from tilewright.problems.matmul import matmul
from tilewright.problems.result import Result, epilogue_input
from tilewright.problems.stored import Stored
from tilewright.problems.tallied import with_tally
from tilewright.tiles.combine import Combine, Statistic
from tilewright.tiles.tallies import Tally, Total

_PRODUCTS = matmul, convolution.forward, convolution.transposed
_MOST_LARGE = 2  # tensors whose tiles a lane can hold at once


def _terms_of(member: Node) -> tuple[Statistic, Node] | None:
    """What a member of a team of chunks is, and of which `Summed` tensor."""
    if isinstance(member, ChunkStatistic):
        statistic, terms = member.statistic, member.inputs[-1]
    elif isinstance(member, Reduce) and member.combine is Combine.SUM:
        statistic, terms = Statistic.SUM, member
    else:
        return None
    while not isinstance(terms, Summed):
        if not isinstance(terms, View | Reduce):
            return None
        terms = terms.inputs[0]
    return (statistic, terms) if member.type is F32 else None


def chunk_sums(store: Store, homes: Mapping[Node, Placement]) -> ChunkSums | None:
    """What a launch that stores these nodes comes to, if they are all sums of strided tensors."""
    found = [*filter(None, map(_terms_of, homes))]
    if len(found) < len(homes) or len({terms.shape for _, terms in found}) > 1:
        return None
    dims, shape, (*kept, chunks) = Dims(), found[0][1].shape, next(iter(homes)).shape
    axes = tuple(map(dims.new, shape))
    is_fixed = all(isinstance(n, int) for n in shape)
    if not is_fixed or any(x.strides[-1] != 1 for x in homes.values()):
        return None
    walk, totals, loads = Walk(store, found[0][1], dims), [], []
    for (statistic, terms), at in zip(found, homes.values(), strict=True):
        spread = replace(at, strides=(*at.strides[:-1], *[0] * (len(shape) - len(kept))))
        totals.append((statistic, walk.term(terms, Point(axes, tuple(dims))), spread))
    for load, value in walk.loads.items():
        if load.bounds or not (linear := dims.strides_of(load.offset, axes)):
            return None
        loads.append((value, Placement(load.buffer, (*linear[0],), linear[1])))
    if not all(term.free <= {*walk.loads.values()} for _, term, _ in totals):
        return None
    return ChunkSums(shape, int(arith.product(kept)), int(chunks), (*loads,), (*totals,))


class _Joining:
    """States the sums' tensors in the product's axes, as further operands of its result."""

    def __init__(self, product: Launch, sums: ChunkSums, whole: Placement) -> None:
        self.result: Result = product.arguments[2]
        self.arrays = Arrays([*product.arrays])
        self.operands: list[Stored] = [*self.result.operands]
        self._dims, output = Dims(), self.result.output
        self._axes = [*map(self._dims.new, output.shape)]
        strides = tuple(axis.blocks[0][1] for axis in output.axes)
        offset = Placement(whole.buffer, strides).offset(self._axes)
        pairs = zip(sums.shape, whole.strides, strict=True)
        self._indices = [offset // step % n if n != 1 else offset * 0 for n, step in pairs]

    def pointer(self, type_: Type, at: Placement) -> Var | None:
        offset = recombined(at.offset(self._indices))
        if not (linear := self._dims.strides_of(offset, self._axes)):
            return None
        strides, start = linear
        sizes = zip(self.result.output.shape, strides, strict=True)
        shape, place = tuple(n if s != 0 else 1 for n, s in sizes), (at.buffer, start * type_.bytes)
        places = {x.pointer: x[1:] for x in self.arrays.given}
        for x in self.operands:
            own = Stored.strided(x.name, x.pointer, type_, shape, strides)
            if (own, place) == (x, places[x.pointer]):
                return x.pointer
        name, at = f"tallied_{len(self.operands)}", Placement(at.buffer, (*strides,), start)
        self.operands.append(self.arrays.tensor(name, type_, shape, at))
        return self.operands[-1].pointer

    @property
    def extended(self) -> Result:
        if (term := self.result.term) is None:
            term = values.cast(epilogue_input(0, F32), self.result.output.type)
        return replace(self.result, operands=(*self.operands,), term=term)


def _is_large(sums: ChunkSums, at: Placement) -> bool:
    return all(step != 0 or n == 1 for n, step in zip(sums.shape, at.strides, strict=True))


def _is_dense(shape: Shape, at: Placement) -> bool:
    order = sorted(range(len(shape)), key=lambda axis: -int(at.strides[axis]))
    pairs = zip(shape, at.strides, strides_in(order, shape), strict=True)
    return all(n == 1 or step == dense for n, step, dense in pairs)


def _joined(product: Launch, follower: Launch, sums: ChunkSums) -> Launch | None:
    """If the follower reads each element of the product's buffer once."""
    if product.make not in _PRODUCTS or product.is_constant:
        return None
    output: Stored = product.arguments[2].output
    own = [(value, at) for value, at in sums.loads if at.buffer in product.written]
    large = {value for value, at in sums.loads if _is_large(sums, at)}
    (stored, whole), elements = own[0], arith.product(sums.shape)
    if not (
        len(own) == 1
        and stored in large
        and stored.type is output.type
        and output.type.kind is Kind.FLOAT
        and product.arguments[0].values.type.kind is Kind.FLOAT
        and elements == arith.product(output.shape)
        and elements * output.type.bytes == whole.buffer.size_bytes
        and _is_dense(sums.shape, whole)
        and len(large) <= _MOST_LARGE
        and all(term.free & large for _, term, _ in sums.totals)
    ):
        return None
    joining, inputs, totals = _Joining(product, sums, whole), [], []
    for value, at in (x for x in sums.loads if x[0] is not stored):
        if (pointer := joining.pointer(value.type, at)) is None:
            return None
        inputs.append((value, pointer))
    for statistic, term, at in sums.totals:
        if (pointer := joining.pointer(F32, at)) is None:
            return None
        totals.append(Total(statistic, without_round_trips(term), pointer))
    counts = sums.results, int(elements) // sums.results, sums.chunks
    tally = Tally(output.pointer, stored, (*inputs,), (*totals,), *counts)
    return replace(
        product,
        make=with_tally,
        arguments=(*product.arguments, product.make, joining.extended, tally, *follower.arguments),
        arrays=(*joining.arrays.given, *follower.arrays),
        written=product.written + follower.written,
        nodes=product.nodes + follower.nodes,
    )


def _with_sums(earlier: Sequence[Launch], follower: Launch, sums: ChunkSums) -> list[Launch] | None:
    """The product is the last to write one of the large tensors. Launches after it that make the
    small ones go ahead of it, if they can."""
    read = {at.buffer for _, at in sums.loads}
    large = {at.buffer for _, at in sums.loads if _is_large(sums, at)}
    places = (n for n in reversed(range(len(earlier))) if not large.isdisjoint(earlier[n].written))
    place = next(places, None)
    if place is None or not (both := _joined(earlier[place], follower, sums)):
        return None
    ahead, behind = list[Launch](), [earlier[place]]
    for launch in earlier[place + 1 :]:
        if read.isdisjoint(launch.written):
            behind.append(launch)
        elif not all(map(launch.commutes_with, behind)):
            return None
        else:
            ahead.append(launch)
    return [*earlier[:place], *ahead, both, *behind[1:]]


def tallied(launches: Sequence[Launch]) -> list[Launch]:
    """With each launch of sums in chunks offered to the product that it reads."""
    kept: list[Launch] = []
    for launch in launches:
        if launch.chunk_sums and (joined := _with_sums(kept, launch, launch.chunk_sums)):
            kept = joined
        else:
            kept.append(launch)
    return kept
