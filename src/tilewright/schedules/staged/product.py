"""One tile of sums, kept in registers while a block's terms go by."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.builder.access import Loading, adopt, load, request, send, store, store_planned
from tilewright.builder.fragment import Fragment, map_elements
from tilewright.builder.kernel import Builder
from tilewright.builder.multiply import multiply, new_sums
from tilewright.builder.nest import nest
from tilewright.ir import arith
from tilewright.ir.expr import TRUE, Expr, Index, Slot
from tilewright.ir.stmt import Action, Multiply
from tilewright.ir.types import U8
from tilewright.plan.access import plan_access
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.request import AccessPlan
from tilewright.plan.rows import plan_rows, row_of
from tilewright.schedules.staged.scratch import LINE_BYTES, laid_at
from tilewright.tensor.flat import moved
from tilewright.tensor.fragment import COPIES, LANE, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Region, Tile, index_of
from tilewright.tensor.view import View


def _rows_plan(k: Builder, action: Action, view: View, one: FragmentLayout) -> AccessPlan:
    tile = Tile((dim, n) for dim, n in view.extents.items() if n != 1)
    return plan_rows(request(k, action, view, one.covering(tile)), row_of(one))


def _slots(fragment: Fragment, one: FragmentLayout, at: Coord) -> tuple[Slot, ...]:
    return tuple(fragment.at(at + coord) for coord in one.slot_coords.values())


def _multiply_packed(k: Builder, plan: MultiplyPlan, sums: Fragment, a: View, b: View) -> None:
    instruction = plan.instruction
    assert instruction.a is not None
    assert instruction.b is not None
    sides = [
        (Loading(k, _rows_plan(k, Action.LOAD, view, one)), one, dims)
        for view, one, dims in ((b, instruction.b, "kn"), (a, instruction.a, "mk"))
    ]
    for at in plan.tile.only("kmn").origins(instruction.sums.tile | {"k": instruction.k}):
        operands = []
        for loading, one, dims in sides:
            operands.append(_slots(loading.fragment, one, at.only(dims)))
            loading.need(operands[-1])
        own = _slots(sums, instruction.sums, at.only("mn"))
        k.emit(Multiply(instruction.name, own, operands[1], operands[0]))


class Ahead(NamedTuple):
    """The part of `b` that comes next. Each of `tiles` tiles fetches its share, a little in each
    step, so that the memory's latency is spread over all their multiplies."""

    pointer: Expr
    terms: Tile
    tile: Index
    tiles: int

    def fetch(self, k: Builder, plan: MultiplyPlan, step: Coord) -> None:
        steps = self.terms | {"k": self.terms["k"] // plan.tile["k"]}
        step_bytes = int(plan.tile.only("kn").elements) * plan.instruction.b_type.bytes
        share_bytes = -(-step_bytes // self.tiles)
        lines = Tile(line=-(-share_bytes // LINE_BYTES))
        order = Tile(tile=self.tiles) | steps | {"byte": share_bytes}
        view = laid_at("ahead", self.pointer, Layout.dense(U8, order))
        view = moved(view, lines, step | {"tile": self.tile, "byte": index_of("line") * LINE_BYTES})
        layout = FragmentLayout.of((COPIES, k.caps.lanes, LANE)).covering(lines)
        asked = plan_access(request(k, Action.PREFETCH, view, layout), k.caps)
        for message in asked.messages:
            send(k, asked, message, ())


def multiply_tile(
    k: Builder,
    plan: MultiplyPlan,
    views: tuple[View, View, View],
    terms: Tile,
    is_first: Expr,
    ahead: Ahead | None,
    starts: Coord | None = None,
) -> None:
    """`c = a @ b` from `starts` up to `terms`, or unless `is_first`, `c += a @ b`."""
    a, b, c = views
    instruction, tile = plan.instruction, plan.tile
    c = c.sub(Region(tile.only("mn"), Coord()))
    sums = new_sums(k, plan)
    in_tiles = instruction.m > 1  # whose registers can only be loaded, multiplied into and stored
    if in_tiles and is_first is not TRUE:
        with k.when(~is_first):
            earlier = adopt(k, _rows_plan(k, Action.LOAD, c, instruction.sums))
            for message in earlier.messages:
                send(k, earlier, message, tuple(sums.slots[slot] for slot in message.slots))
    with nest(k, terms | {"k": arith.ceil_div(terms["k"], tile["k"])}, starts) as step:
        at = Coord(step | {"k": step["k"] * tile["k"]})
        operands = a.sub(Region(tile.only("mk"), at)), b.sub(Region(tile.only("kn"), at))
        (_multiply_packed if instruction.spelling else multiply)(k, plan, sums, *operands)
        if ahead:
            ahead.fetch(k, plan, step)
    if in_tiles:
        store_planned(k, _rows_plan(k, Action.STORE, c, instruction.sums), sums)
        return
    if is_first is not TRUE:  # adding whole blocks keeps the rounding error of a long sum small
        with k.when(~is_first):
            map_elements(k, lambda x, y: x + y, sums, load(k, c, sums.layout), into=sums)
    store(k, c, sums)
