"""Loads, stores and prefetches between a view and registers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from tilewright.builder.fragment import Fragment, convert, reduce, reorder
from tilewright.builder.kernel import Builder
from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import Expr, Slot
from tilewright.ir.stmt import Action, MoveMatrices, Send, Send2D
from tilewright.ir.types import Kind
from tilewright.plan.access import plan_access
from tilewright.plan.copy import stage_tile
from tilewright.plan.request import AccessPlan, Message, MessageKind, Request
from tilewright.tensor.fragment import SUBGROUP, FragmentLayout
from tilewright.tensor.tile import Coord
from tilewright.tensor.view import View

_PART = "subgroups_part"


def request(
    k: Builder, action: Action, view: View, layout: FragmentLayout | None = None
) -> Request:
    return Request(action, view, k.lane, k.consumer, layout, known=k.known)


def adopt(k: Builder, plan: AccessPlan) -> AccessPlan:
    """Takes on a plan's requirements, and lists it among the kernel's notes."""
    k.requirements |= plan.requirements
    k.note(plan, *(f"  {plan.request.view.name}: {refusal}" for refusal in plan.refusals))
    return plan


def send(k: Builder, plan: AccessPlan, message: Message, slots: tuple[Slot, ...]) -> None:
    action, view, plane = plan.request.action, plan.request.view, plan.plane
    at = (view.pointer, message.offset_bytes)
    if plane is not None:
        surface = (plane.width_bytes, plane.height, plane.pitch_bytes)
        corner = (arith.as_index(message.x), arith.as_index(message.y))
        k.emit(Send2D(action, plane.shape, *at, *surface, *corner, slots, plane.unit, message.mask))
    elif plan.kind is MessageKind.MATRICES:
        k.emit(MoveMatrices(action, *at, slots, plan.transposed))
    else:
        is_block, count = plan.kind is MessageKind.BLOCK, len(message.slots)
        k.emit(Send(action, is_block, view.type, count, *at, slots, message.mask, view.fill))


class Loading:
    """A planned load whose messages go out as their registers are first asked for."""

    def __init__(self, k: Builder, plan: AccessPlan) -> None:
        self._k, self._plan = k, adopt(k, plan)
        view = plan.request.view
        count = 1 + max(slot for message in plan.messages for slot in message.slots)
        registers = k.registers(view.name, view.type, count).slots
        self.fragment = Fragment(plan.layout, dict(enumerate(registers)))
        self._unsent = {registers[s]: m for m in plan.messages for s in m.slots}

    def need(self, registers: Iterable[Slot]) -> None:
        for register in registers:
            if (message := self._unsent.get(register)) is not None:
                slots = tuple(self.fragment.slots[slot] for slot in message.slots)
                send(self._k, self._plan, message, slots)
                for slot in slots:
                    del self._unsent[slot]

    def whole(self) -> Fragment:
        self.need(list(self._unsent))
        return self.fragment


def load(
    k: Builder, view: View, layout: FragmentLayout | None = None, omit: Collection[str] = ()
) -> Fragment:
    """In the layout given, broadcast along dimensions that the view lacks, or in the planner's."""
    own = layout and layout.projected(view.sizes)
    asked = replace(request(k, Action.LOAD, view, own), omit=frozenset(omit))
    fragment = Loading(k, plan_access(asked, k.caps)).whole()
    return fragment if layout is None else reorder(k, fragment, layout)


def store_planned(k: Builder, plan: AccessPlan, fragment: Fragment) -> None:
    if fragment.layout != plan.layout or fragment.type is not plan.request.view.type:
        raise KernelError(
            f"the store needs {plan.request.view.type} in {plan.layout}, "
            f"but the fragment is {fragment.type} in {fragment.layout}"
        )
    adopt(k, plan)
    for message in plan.messages:
        # A 2D message's padding is not stored, so any register will do there.
        slots = tuple(fragment.slots.get(slot, fragment.slots[0]) for slot in message.slots)
        send(k, plan, message, slots)


def store(
    k: Builder, view: View, fragment: Fragment, omit: Collection[str] = (), add: bool = False
) -> None:
    """Converts to the view's type. With `add`, adds atomically."""
    atomic = Action.ATOMIC_FLOAT_ADD if view.type.kind is Kind.FLOAT else Action.ATOMIC_ADD
    asked = request(k, atomic if add else Action.STORE, view, fragment.layout)
    plan = plan_access(replace(asked, omit=frozenset(omit)), k.caps)
    store_planned(k, plan, reorder(k, convert(k, fragment, view.type), plan.layout))


def prefetch(k: Builder, view: View) -> None:
    # Fetching too much does no harm, so no dimension has to end exactly.
    asked = replace(request(k, Action.PREFETCH, view), loose=frozenset(view.sizes))
    plan = plan_access(asked, k.caps)
    if plan.kind is not MessageKind.BLOCK_2D:
        by_lines = replace(plan.request, kind=MessageKind.COMPRESSED_PREFETCH)
        lines = plan_access(by_lines, k.caps, downgrade=True)
        plan = lines if k.known.implies(lines.requirements) else plan
    adopt(k, plan)
    for message in plan.messages:
        send(k, plan, message, ())


def exchange(k: Builder, fragment: Fragment, layout: FragmentLayout) -> Fragment:
    """A change of layout through staging memory, among the subgroups of each warpgroup."""
    size = max(fragment.layout.count(SUBGROUP), layout.count(SUBGROUP))
    row_dim = next(d.dim for d in layout.digits if d.dim in layout.tile)
    tile = stage_tile(layout.tile, fragment.type, row_dim)
    memory = k.staging("exchange", tile.size_bytes * (k.consumers // size), tile.alignment)
    staged = tile.at("exchange", memory + k.consumer // size * tile.size_bytes)
    k.barrier(size)
    store(k, staged.tile(layout.tile, Coord()), fragment)
    k.barrier(size)
    return load(k, staged, layout)


def reduce_in_group(
    k: Builder, source: Fragment, dims: Collection[str], combine: Callable[[Expr, Expr], Expr]
) -> Fragment:
    """Subgroups that share the dimensions each reduce their own part, and then all the parts."""
    digits = (
        replace(x, dim=_PART) if x.level is SUBGROUP and x.dim in dims else x
        for x in source.layout.digits
    )
    parts = reduce(k, Fragment(FragmentLayout((*digits,)), source.slots), dims, combine)
    if _PART not in (tile := parts.layout.tile):
        return parts
    layout = parts.layout.projected(tile.without([_PART])).repeated(_PART, tile.extent(_PART))
    return reduce(k, exchange(k, parts, layout), [_PART], combine)
