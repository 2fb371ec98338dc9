"""Fragments: tiles in registers, and what can be done to them without touching memory."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.builder.kernel import Builder
from tilewright.errors import KernelError
from tilewright.ir import values
from tilewright.ir.expr import Expr, Function, Op, Slot
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import Type
from tilewright.plan.reduce import plan_reduce
from tilewright.plan.reorder import Move, Route, plan_reorder
from tilewright.tensor.fragment import COPIES, LANE, FragmentLayout
from tilewright.tensor.tile import Coord, Region, Tile, index_of


@dataclass(frozen=True)
class Fragment:
    """`slots` gives the register for each slot of the layout; several may share one."""

    layout: FragmentLayout
    slots: Mapping[int, Slot]

    @property
    def type(self) -> Type:
        return self.slots[0].type.scalar

    def at(self, coord: Coord) -> Slot:
        return self.slots[self.layout.slot_at[coord]]

    def part(self, region: Region) -> Fragment:
        """The same registers, for a region that every lane has a like share of."""
        layout = self.layout.inner(region.tile)
        return Fragment(
            layout, {s: self.at(region.origin + c) for s, c in layout.slot_coords.items()}
        )


def allocate(k: Builder, name: str, layout: FragmentLayout, type_: Type) -> Fragment:
    return Fragment(layout, dict(enumerate(k.registers(name, type_, layout.slots).slots)))


def holding(k: Builder, name: str, layout: FragmentLayout, new: Mapping[int, Expr]) -> Fragment:
    result = allocate(k, name, layout, new[0].type.scalar)
    for slot, value in new.items():
        k.assign(result.slots[slot], value)
    return result


def filled(k: Builder, name: str, layout: FragmentLayout, value: Expr) -> Fragment:
    return holding(k, name, layout, dict.fromkeys(layout.slot_coords, value))


def zeros(k: Builder, name: str, layout: FragmentLayout, type_: Type) -> Fragment:
    return filled(k, name, layout, values.constant(0, type_))


def map_elements(
    k: Builder, function: Callable[..., Expr], *inputs: Fragment, into: Fragment | None = None
) -> Fragment:
    """The function of each element, in the first input's layout. The others are broadcast."""
    layout = (into or inputs[0]).layout
    aligned = [reorder(k, fragment, layout) for fragment in inputs]
    new = {slot: function(*(f.slots[slot] for f in aligned)) for slot in layout.slot_coords}
    if into is None:
        return holding(k, "mapped", layout, new)
    for slot, value in new.items():
        k.assign(into.slots[slot], value)
    return into


def convert(k: Builder, fragment: Fragment, type_: Type) -> Fragment:
    if fragment.type is type_:
        return fragment
    return map_elements(k, lambda x: values.cast(x, type_), fragment)


def rounded_to_tf32(k: Builder, fragment: Fragment) -> Fragment:
    """For a TF32 multiply alone, which would otherwise truncate. It must not be done twice."""
    return map_elements(k, lambda x: values.unary(Function.TF32, x), fragment)


def _shuffled(k: Builder, source: Fragment, move: Move) -> Expr:
    wanted = sorted({int(substitute(move.slot, {k.lane: n})) for n in range(k.caps.lanes)})
    first, *others = ((slot, values.shuffle(source.slots[slot], move.lane)) for slot in wanted)
    value = first[1]
    for slot, other in others:
        value = values.select(values.equal(move.slot, slot), other, value)
    return value


def reorder(
    k: Builder, source: Fragment, layout: FragmentLayout, into: Fragment | None = None
) -> Fragment:
    """The same elements in another layout, and in `into`'s registers and type if it is given."""
    if into is not None:
        return map_elements(k, lambda x: values.cast(x, into.type), source, into=into)
    if source.layout == layout:
        return source
    if source.layout.tile != layout.tile.only(source.layout.tile):
        raise KernelError(f"cannot lay out a fragment of {source.layout.tile} as {layout.tile}")
    plan = plan_reorder(source.layout, layout, k.lane)
    if plan.route is Route.FREE:
        return Fragment(layout, {s: source.slots[int(m.slot)] for s, m in plan.moves.items()})
    if plan.route is Route.STAGED:
        raise KernelError(f"going from {source.layout} to {layout} needs `access.exchange`")
    moved = {slot: _shuffled(k, source, move) for slot, move in plan.moves.items()}
    return holding(k, "shuffled", layout, moved)


def gathered(source: Fragment, at: Coord, layout: FragmentLayout) -> Fragment:
    """The same registers. `at` gives some of the source's dimensions in terms of the layout's."""

    def register(coord: Coord) -> Slot:
        known = {index_of(dim): coord[dim] for dim in layout.tile}
        moved = {dim: substitute(x, known) for dim, x in at.items()}
        return source.at(coord.only(source.layout.tile) | moved)

    return Fragment(layout, {slot: register(coord) for slot, coord in layout.slot_coords.items()})


def _pairwise(combine: Callable[[Expr, Expr], Expr], terms: Sequence[Expr]) -> Expr:
    """As a tree, whose steps do not all wait for each other."""
    half = len(terms) // 2
    return (
        combine(_pairwise(combine, terms[:half]), _pairwise(combine, terms[half:]))
        if half
        else terms[0]
    )


def reduce(
    k: Builder,
    source: Fragment,
    dims: Collection[str],
    combine: Callable[[Expr, Expr], Expr],
    crosses_lanes: bool = True,
) -> Fragment:
    plan = plan_reduce(source.layout, dims)
    own = {
        s: _pairwise(combine, [source.slots[i] for i in group]) for s, group in plan.slots.items()
    }
    result = holding(k, "reduced", plan.layout, own)
    for distance in plan.butterfly if crosses_lanes else ():
        for slot in plan.slots:
            mine = result.slots[slot]
            k.assign(mine, combine(mine, values.shuffle(mine, k.lane ^ distance)))
    return result


def sum_of_shares(k: Builder, source: Fragment) -> Fragment:
    """Over the lanes in which the layout has copies."""
    digits = (
        replace(x, dim="share") if x.dim == COPIES and x.level is LANE else x
        for x in source.layout.digits
    )
    shares = Fragment(FragmentLayout(tuple(digits)), source.slots)
    return Fragment(source.layout, reduce(k, shares, ["share"], operator.add).slots)


def has_nan(k: Builder, source: Fragment) -> Expr:
    """Whether the sum of some lane's elements is NaN, which is quicker than testing each."""
    slots: list[Expr] = [source.slots[slot] for slot in source.layout.slot_coords]
    total = k.let("total", _pairwise(operator.add, slots))
    return values.unary(Function.ANY, values.binary(Op.NE, total, total))


def pieces(tile: Tile, piece: Tile) -> list[Region]:
    """The last along each dimension may be shorter."""
    return [
        Region(Tile((d, min(piece.extent(d), int(n - at[d]))) for d, n in tile.items()), at)
        for at in tile.origins(piece)
    ]
