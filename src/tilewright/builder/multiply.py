"""`sums += a @ b` for a group's tile, by whichever instruction the plan names."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from tilewright.builder.access import Loading, request
from tilewright.builder.fragment import (
    Fragment,
    allocate,
    convert,
    map_elements,
    reorder,
    rounded_to_tf32,
    zeros,
)
from tilewright.builder.kernel import Builder
from tilewright.builder.ring import settle
from tilewright.ir import values
from tilewright.ir.expr import Expr, Slot
from tilewright.ir.stmt import Action, Commit, Descriptor, Fence, FenceKind, Multiply, Queue, Wait
from tilewright.plan.access import plan_access
from tilewright.plan.copy import Feed, contiguous_dim, stage_tile
from tilewright.plan.descriptor import plan_descriptor
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.request import Request
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

Operand = Callable[[Coord], tuple[Slot, ...] | Descriptor]
Pairs = Iterable[tuple[View | Fragment, View | Fragment]]


def warpgroup_region(k: Builder, plan: MultiplyPlan) -> Region:
    """The part of the group's tile whose sums this subgroup's warpgroup holds."""
    return plan.warpgroup_region(k.consumer // plan.instruction.subgroups)


def new_accumulator(k: Builder, plan: MultiplyPlan) -> Fragment:
    return zeros(k, "sums", plan.accumulator, plan.instruction.sum_type)


def as_operand(plan: MultiplyPlan, feed: Feed) -> Feed:
    """The feed of a tile that only the plan's multiply will read."""
    return replace(feed, rounds_to_tf32=True) if plan.rounds_in_staging else feed


def operand_feed(plan: MultiplyPlan, view: View, dim: str, has_whole_rows: bool = False) -> Feed:
    """Stages `a` (whose `dim` is m) or `b` (n) in the order of its source, if that can be read.

    A tile that `has_whole_rows` lies alike for any product, so several can read it.
    """
    instruction = plan.instruction
    row_dim = dim if instruction.transposes and contiguous_dim(view) == dim else "k"
    grain = instruction.accumulator.tile.extent(dim) * instruction.asynchronous
    type_ = instruction.a_type if dim == "m" else instruction.b_type
    extents = view.extents.without([dim, "k"]) | view.extents.only([dim, "k"])
    if has_whole_rows:
        return Feed(view, stage_tile(extents, type_, row_dim))
    staged = stage_tile(extents, type_, row_dim, grain if row_dim == dim else plan.tile.extent("k"))
    # Rows past the end only reach sums that are never stored.
    return as_operand(plan, Feed(view, staged, loose=frozenset([dim])))


def operand_request(load: Request) -> Request:
    """Rows past the end only reach sums that are never stored."""
    return replace(load, reduction="k", loose=frozenset("mn"))


def _start_loading(k: Builder, view: View, layout: FragmentLayout) -> tuple[Loading, Fragment]:
    own = layout.projected(view.sizes)
    asked = operand_request(request(k, Action.LOAD, view, own))
    loading = Loading(k, plan_access(asked, k.caps))
    return loading, reorder(k, loading.fragment, layout)


def operand_layout(plan: MultiplyPlan, dim: str) -> FragmentLayout:
    """Of a warpgroup's part of an operand that the instruction takes from registers."""
    layout = plan.instruction.a if dim == "m" else plan.instruction.b
    assert layout is not None
    return layout.covering(Tile({dim: plan.warpgroup_tile[dim], "k": plan.tile["k"]}))


def _operand(k: Builder, plan: MultiplyPlan, source: View | Fragment, dim: str) -> Operand:
    """A view is the whole group's, and a fragment the warpgroup's own."""
    instruction, loading = plan.instruction, None
    layout, type_ = (
        (instruction.a, instruction.a_type) if dim == "m" else (instruction.b, instruction.b_type)
    )
    if isinstance(source, View):
        region = warpgroup_region(k, plan)
        view = source.tile(region.tile, region.origin)
        if layout is None:
            return plan_descriptor(view, dim, instruction).at
        loading, fragment = _start_loading(k, view, operand_layout(plan, dim))
    else:
        fragment = source
    assert layout is not None

    @cache
    def registers(at: Coord) -> tuple[Slot, ...]:
        part = Fragment(layout, {s: fragment.at(at + c) for s, c in layout.slot_coords.items()})
        if loading:
            loading.need(part.slots.values())
        converted = convert(k, part, type_)
        if instruction.reduced_precision:
            converted = rounded_to_tf32(k, converted)
        return tuple(converted.slots[slot] for slot in layout.slot_coords)

    return registers


def _lane_products(plan: MultiplyPlan) -> list[tuple[int, int, int]]:
    """For an instruction that is each lane's own multiply-adds: the slots of sums, a and b."""
    instruction = plan.instruction
    assert instruction.a is not None
    assert instruction.b is not None
    return [
        (slot, instruction.a.slot_at[at.only("mk")], instruction.b.slot_at[at.only("kn")])
        for step in range(instruction.k)
        for slot, coord in instruction.accumulator.slot_coords.items()
        for at in [coord | {"k": step}]
    ]


def _issue(
    k: Builder,
    plan: MultiplyPlan,
    sums: Fragment,
    a: View | Fragment,
    b: View | Fragment,
    fresh: bool,
) -> None:
    instruction = plan.instruction
    a_at, b_at = _operand(k, plan, a, "m"), _operand(k, plan, b, "n")
    products = [] if instruction.spelling else _lane_products(plan)
    steps = Tile(k=plan.tile["k"]) | plan.warpgroup_tile
    for at in steps.origins(instruction.accumulator.tile | {"k": instruction.k}):
        own = tuple(
            sums.at(at.without("k") + c) for c in instruction.accumulator.slot_coords.values()
        )
        right, left = b_at(at.only("kn")), a_at(at.only("mk"))
        if instruction.spelling:
            k.emit(Multiply(instruction.name, own, left, right, fresh and at["k"] == 0))
        for slot, i, j in products:
            assert isinstance(left, tuple)
            assert isinstance(right, tuple)
            product: Expr = values.fma(left[i], right[j], own[slot])
            k.assign(own[slot], product)


def _add_short_sums(k: Builder, plan: MultiplyPlan, sums: Fragment, pairs: Pairs) -> None:
    """The instruction sums a few terms at a time, and ordinary additions take it from there."""
    instruction = plan.instruction
    terms = [
        (a_at, b_at, Coord(k=first))
        for a, b in pairs
        for a_at, b_at in [(_operand(k, plan, a, "m"), _operand(k, plan, b, "n"))]
        for first in range(0, plan.tile.extent("k"), instruction.k)
    ]
    short = allocate(k, "short_sums", instruction.accumulator, instruction.sum_type)
    slots = tuple(short.slots[slot] for slot in instruction.accumulator.slot_coords)
    together, waits = instruction.longest_sum // instruction.k, instruction.asynchronous
    for start in range(0, len(terms), together):
        for at in plan.warpgroup_tile.origins(instruction.accumulator.tile):
            if waits:
                k.emit(Fence(FenceKind.MULTIPLY))
            for slot in () if waits else slots:
                k.assign(slot, 0)
            for number, (a_at, b_at, term) in enumerate(terms[start : start + together]):
                left, right = a_at(at.only("m") | term), b_at(at.only("n") | term)
                k.emit(Multiply(instruction.name, slots, left, right, fresh=waits and not number))
            if waits:
                k.emit(Commit(Queue.MULTIPLY))
                k.emit(Wait(Queue.MULTIPLY, 0, slots))
            total = sums.part(Region(instruction.accumulator.tile, at))
            map_elements(k, operator.add, total, short, into=total)


def multiply_all(
    k: Builder, plan: MultiplyPlan, sums: Fragment, pairs: Pairs, is_zero: bool = False
) -> None:
    """Asynchronous multiplies are left in flight, and only those before them are waited for.

    They need not read an accumulator that `is_zero`.
    """
    if plan.instruction.longest_sum:
        _add_short_sums(k, plan, sums, pairs)
        return
    all_sums = tuple(sums.slots[slot] for slot in sums.layout.slot_coords)
    fresh, name = is_zero and plan.instruction.asynchronous, plan.instruction.name
    if k.in_flight.get(all_sums[0], name) != name:  # only the same instruction may follow at once
        settle(k)
    if plan.instruction.asynchronous:
        k.emit(Fence(FenceKind.MULTIPLY, () if fresh else all_sums))
    for number, (a, b) in enumerate(pairs):
        _issue(k, plan, sums, a, b, fresh and not number)
    if plan.instruction.asynchronous:
        k.emit(Commit(Queue.MULTIPLY))
        k.in_flight |= dict.fromkeys(all_sums, name)
        # A new accumulator is soon read. ptxas serialises a loop that waits between the two.
        if not fresh:
            k.emit(Wait(Queue.MULTIPLY, 1))
            for release in k.releases:
                release()


def multiply(
    k: Builder, plan: MultiplyPlan, sums: Fragment, a: View | Fragment, b: View | Fragment
) -> None:
    multiply_all(k, plan, sums, [(a, b)])
