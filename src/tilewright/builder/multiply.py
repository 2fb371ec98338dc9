"""`sums += a @ b` for a group's tile, by whichever instruction the plan names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from tilewright.builder.access import Loading, request
from tilewright.builder.fragment import Fragment, convert, reorder, zeros
from tilewright.builder.kernel import Builder
from tilewright.builder.pipeline import Feed
from tilewright.ir import values
from tilewright.ir.expr import Expr, Index, Slot
from tilewright.ir.requirements import Requirements
from tilewright.ir.stmt import Action, Commit, Descriptor, Fence, FenceKind, Multiply, Queue, Wait
from tilewright.plan.access import plan_access
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import contiguous_dim, stage_tile
from tilewright.plan.descriptor import plan_descriptor
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.request import Request
from tilewright.tensor.fragment import FragmentLayout
from tilewright.tensor.tile import Coord, Region, Tile
from tilewright.tensor.view import View

Operand = Callable[[Coord], tuple[Slot, ...] | Descriptor]


def multiplying_kernel(
    name: str,
    caps: Capabilities,
    plan: MultiplyPlan,
    groups: Index,
    known: Requirements | None = None,
) -> Builder:
    """A builder with the plan's workers, and a team of loaders if the multiply is asynchronous."""
    loaders = plan.instruction.subgroups * (caps.signals and plan.instruction.asynchronous)
    k = Builder(name, caps, groups, plan.subgroups, loaders, known)
    k.note(plan)
    return k


def team_region(k: Builder, plan: MultiplyPlan) -> Region:
    """The part of the group's tile whose sums this subgroup's team holds."""
    return plan.team_region(k.worker // plan.instruction.subgroups)


def new_sums(k: Builder, plan: MultiplyPlan) -> Fragment:
    return zeros(k, "sums", plan.sums, plan.instruction.sum_type)


def operand_feed(plan: MultiplyPlan, view: View, dim: str) -> Feed:
    """Stages `a` (whose `dim` is m) or `b` (n) in the order of its source, if that can be read."""
    instruction = plan.instruction
    turns = instruction.transposes or not instruction.asynchronous
    row_dim = dim if turns and contiguous_dim(view) == dim else "k"
    grain = instruction.sums.tile.extent(dim) * instruction.asynchronous
    type_ = instruction.a_type if dim == "m" else instruction.b_type
    extents = view.extents.without([dim, "k"]) | view.extents.only([dim, "k"])
    staged = stage_tile(extents, type_, row_dim, grain if row_dim == dim else plan.tile.extent("k"))
    # Rows past the end only reach sums that are never stored.
    return Feed(view, staged, loose=frozenset([dim]))


def operand_request(load: Request) -> Request:
    """Rows past the end only reach sums that are never stored."""
    return replace(load, reduction="k", loose=frozenset("mn"))


def _start_loading(k: Builder, view: View, layout: FragmentLayout) -> tuple[Loading, Fragment]:
    own = layout.projected(view.sizes)
    asked = operand_request(request(k, Action.LOAD, view, own))
    loading = Loading(k, plan_access(asked, k.caps))
    return loading, reorder(k, loading.fragment, layout)


def _operand(k: Builder, plan: MultiplyPlan, view: View, dim: str) -> Operand:
    instruction = plan.instruction
    layout, type_ = (
        (instruction.a, instruction.a_type) if dim == "m" else (instruction.b, instruction.b_type)
    )
    if layout is None:
        return plan_descriptor(view, dim, instruction).at
    whole = layout.covering(Tile({dim: plan.team_tile[dim], "k": plan.tile["k"]}))
    loading, fragment = _start_loading(k, view, whole)

    @cache
    def registers(at: Coord) -> tuple[Slot, ...]:
        part = Fragment(layout, {s: fragment.at(at + c) for s, c in layout.slot_coords.items()})
        loading.need(part.slots.values())
        converted = convert(k, part, type_)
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
        for slot, coord in instruction.sums.slot_coords.items()
        for at in [coord | {"k": step}]
    ]


def _issue(k: Builder, plan: MultiplyPlan, sums: Fragment, a: View, b: View) -> None:
    instruction, region = plan.instruction, team_region(k, plan)
    a_at = _operand(k, plan, a.tile(region.tile, region.origin), "m")
    b_at = _operand(k, plan, b.tile(region.tile, region.origin), "n")
    products = [] if instruction.spelling else _lane_products(plan)
    steps = Tile(k=plan.tile["k"]) | plan.team_tile
    for at in steps.origins(instruction.sums.tile | {"k": instruction.k}):
        own = tuple(sums.at(at.without("k") + c) for c in instruction.sums.slot_coords.values())
        right, left = b_at(at.only("kn")), a_at(at.only("mk"))
        if instruction.spelling:
            k.emit(Multiply(instruction.name, own, left, right))
        for slot, i, j in products:
            assert isinstance(left, tuple)
            assert isinstance(right, tuple)
            product: Expr = values.fma(left[i], right[j], own[slot])
            k.assign(own[slot], product)


def multiply_all(
    k: Builder, plan: MultiplyPlan, sums: Fragment, pairs: Iterable[tuple[View, View]]
) -> None:
    """Asynchronous multiplies are left in flight, and only those before them are waited for."""
    all_sums = tuple(sums.slots[slot] for slot in sums.layout.slot_coords)
    if plan.instruction.asynchronous:
        k.emit(Fence(FenceKind.MULTIPLY, all_sums))
    for a, b in pairs:
        _issue(k, plan, sums, a, b)
    if plan.instruction.asynchronous:
        k.emit(Commit(Queue.MULTIPLY))
        k.emit(Wait(Queue.MULTIPLY, 1))
        k.in_flight |= dict.fromkeys(all_sums)
        for release in k.releases:
            release()


def multiply(k: Builder, plan: MultiplyPlan, sums: Fragment, a: View, b: View) -> None:
    multiply_all(k, plan, sums, [(a, b)])
