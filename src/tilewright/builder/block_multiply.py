"""One tile of sums, kept in registers while a block's terms go by."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.builder.access import Loading, adopt, load, request, send, store, store_planned
from tilewright.builder.block_copy import step_along
from tilewright.builder.block_staging import LINE_BYTES, laid_at
from tilewright.builder.fragment import Fragment, map_elements, reorder, zeros
from tilewright.builder.kernel import Builder
from tilewright.builder.long_sums import blocked_nest, count_blocks, move_to_total
from tilewright.builder.multiply import multiply, new_accumulator
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, UNBOUNDED, Expr, Index, Slot
from tilewright.ir.rewrite import loaded_indices
from tilewright.ir.stmt import Action, Multiply
from tilewright.ir.types import U8, Type
from tilewright.plan.access import plan_access
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.request import AccessPlan
from tilewright.plan.rows import plan_rows, row_of
from tilewright.tensor.fragment import COPIES, LANE, FragmentLayout
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Coord, Region, Tile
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
    for at in plan.tile.only("kmn").origins(instruction.accumulator.tile | {"k": instruction.k}):
        operands = []
        for loading, one, dims in sides:
            operands.append(_slots(loading.fragment, one, at.only(dims)))
            loading.need(operands[-1])
        if b.type is not instruction.b_type:
            wide = k.registers("wide", instruction.b_type, len(operands[0])).slots
            for slot, x in zip(wide, operands[0], strict=True):
                k.assign(slot, values.cast(x, instruction.b_type))
            operands[0] = tuple(wide)
        own = _slots(sums, instruction.accumulator, at.only("mn"))
        k.emit(Multiply(instruction.name, own, operands[1], operands[0]))


def _takes(instruction_type: Type, stored: Type) -> bool:
    if not (instruction_type.is_integer and stored.is_integer):
        return instruction_type is stored
    (low, high), (least, most) = stored.limits, instruction_type.limits
    return least <= low and high <= most


def packed_instruction(
    caps: Capabilities, a: Type, b: Type, total: Type, largest_b: int | None = None
) -> MultiplyInstruction | None:
    """The fastest dot product or matrix instruction for operands of these types.

    No element of `b` is larger in magnitude than `largest_b`, if that is known.
    """
    fitting = (
        i
        for i in caps.packed_multiplies
        if i.sum_type is total and _takes(i.a_type, a) and _takes(i.b_type, b)
        if i.largest_b is None or (largest_b is not None and largest_b <= i.largest_b)
    )
    return max(fitting, key=lambda i: i.m * i.k / i.clocks, default=None)


def word_of(instruction: MultiplyInstruction) -> int:
    """How many terms of `b` a lane takes together."""
    return 4 // instruction.b_type.bytes if instruction.spelling else 1


def longest_step(instruction: MultiplyInstruction, block_terms: int) -> int:
    """The most terms of one staged block. A matrix unit cannot flush its sums within that, but it
    rounds them only once for each instruction."""
    return block_terms * instruction.k if instruction.m > 1 else UNBOUNDED


def shorter_tiles(plan: MultiplyPlan, rows: Index) -> Iterator[tuple[MultiplyPlan, Expr]]:
    """The plan at a few heights, each with the test that it is the one for so many rows."""
    full = plan.tile.extent("m")
    heights = sorted({-(-full * n // 3) for n in (1, 2, 3)} if plan.instruction.m == 1 else {full})
    for below, height in itertools.pairwise([0, *heights]):
        fits = arith.less(below, rows) if below else TRUE
        fits &= arith.less(rows, height + 1) if height < full else TRUE
        yield replace(plan, tile=plan.tile | {"m": height}), fits


def fetch_lines(k: Builder, view: View) -> None:
    """Prefetches the cache line of each of a small view's elements."""
    layout = FragmentLayout.of((COPIES, k.caps.lanes, LANE)).covering(view.sizes)
    asked = plan_access(request(k, Action.PREFETCH, view, layout), k.caps)
    for message in asked.messages:
        send(k, asked, message, ())


def fetch_row(k: Builder, view: View, at: Coord, width: int) -> None:
    """Prefetches so many of a flat view's columns from there on, if they are adjacent."""
    is_run = "n" in view.sizes and step_along(view, "n") == 1
    if is_run and not loaded_indices(view.indexing.offset):
        count = -(-width * view.type.bytes // LINE_BYTES)
        start = view.pointer + view.offset_bytes(at.only(view.sizes))
        fetch_lines(k, laid_at("row", start, Layout(U8, (Block("line", count, LINE_BYTES),))))


class Ahead(NamedTuple):
    """The part of `b` that comes next. Each of `tiles` tiles fetches its share, a little in each
    step, so that the memory's latency is spread over all their multiplies.

    `view` is flat, over `terms` and `n`. Each `strip` of its columns is dense along `k`.
    """

    view: View
    strip: int
    terms: Tile
    tile: Index
    tiles: int

    def fetch(self, k: Builder, plan: MultiplyPlan, step: Coord) -> None:
        strips = plan.tile.extent("n") // self.strip
        parts, own = max(1, self.tiles // strips), -(-strips // self.tiles)
        share_bytes = -(-plan.tile.extent("k") * self.strip * self.view.type.bytes // parts)
        steps = arith.ceil_div(self.terms["k"], plan.tile["k"])
        along_bytes = (self.tile // strips % parts * steps + step["k"]) * share_bytes
        lines = Layout(U8, (Block("line", -(-share_bytes // LINE_BYTES), LINE_BYTES),))
        for number in range(own):
            at = step | {"k": 0, "n": (self.tile * own + number) % strips * self.strip}
            start = self.view.pointer + (self.view.offset_bytes(at) + along_bytes)
            fetch_lines(k, laid_at("ahead", start, lines))


class RowsAhead(NamedTuple):
    """The block that will be staged next, of an operand whose terms are rows in memory. It has
    `rows` of them from `at` on, each of `width` adjacent elements. A tile's `steps` fetch them."""

    view: View
    at: Coord
    rows: int
    width: int
    steps: int

    def fetch(self, k: Builder, plan: MultiplyPlan, step: Coord) -> None:
        turns = 1 << max(1, self.steps // self.rows).bit_length() - 1  # of a row; cheap to divide
        lines = -(-self.width * self.view.type.bytes // LINE_BYTES)
        start = self.view.pointer + self.view.offset_bytes(self.at + Coord(k=step["k"] // turns))
        start += step["k"] % turns * lines // turns * LINE_BYTES
        own = Layout(U8, (Block("line", -(-lines // turns), LINE_BYTES),))
        fetch_lines(k, laid_at("ahead", start, own))


class _StagedSums:
    """A tile of staged sums, as the running total of an accumulator: see `builder.long_sums`.

    If there is a carry, that holds what the total has rounded away, from one step to the next.
    """

    def __init__(self, k: Builder, plan: MultiplyPlan, total: View, carry_bytes: int) -> None:
        self._k, self._tile, self.total = k, plan.tile, total
        self.carry = replace(total, pointer=total.pointer + carry_bytes) if carry_bytes else None
        self._row = FragmentLayout.of(("n", k.caps.lanes, LANE)).covering(plan.tile.only("n"))

    def clear(self) -> None:
        k = self._k
        with k.loop("row", self._tile["m"]) as row:
            none = zeros(k, "none", self._row, self.total.type)
            for view in filter(None, (self.total, self.carry)):
                store(k, view.tile({}, {"m": row}), none)
        k.barrier(1)

    def flush(self, sums: Fragment, row: Index | None = None) -> None:
        """The whole accumulator, or the given row of it."""
        k, view = self._k, self.total if row is None else self.total.tile({}, {"m": row})
        total = load(k, view, sums.layout)
        for slot in sums.layout.slot_coords:
            move_to_total(k, total.slots[slot], sums.slots[slot], self.carry is not None)
        store(k, view, total)

    def flush_carry(self) -> None:
        """For a matrix unit, whose registers reach the vector unit only through memory."""
        k = self._k
        assert self.carry is not None
        k.barrier(1)
        with k.loop("row", self._tile["m"]) as row:
            view = self.carry.tile({}, {"m": row})
            self.flush(part := load(k, view, self._row), row)
            store(k, view, part)
        k.barrier(1)


class Summing(NamedTuple):
    """`block_terms` are the problem's. Unless `carry_bytes` is 0, each staged sum has a carry so
    far after it."""

    block_terms: int
    carry_bytes: int = 0


def multiply_tile(
    k: Builder,
    plan: MultiplyPlan,
    views: tuple[View, View, View],
    terms: Tile,
    is_first: Expr,
    summing: Summing,
    fetched: Sequence[Ahead | RowsAhead] = (),
    starts: Coord | None = None,
    has_term: Callable[[Coord], Expr] = lambda _: TRUE,
) -> None:
    """`c = a @ b` from `starts` up to `terms`, or unless `is_first`, `c += a @ b`."""
    a, b, c = views
    instruction, tile = plan.instruction, plan.tile
    staged = _StagedSums(k, plan, c.sub(Region(tile.only("mn"), Coord())), summing.carry_bytes)
    steps = terms | {"k": arith.ceil_div(terms["k"], tile["k"])}
    in_tiles = instruction.m > 1  # whose registers can only be loaded, multiplied into and stored
    is_unbroken = in_tiles or instruction.sum_type.is_integer
    block_steps = UNBOUNDED if is_unbroken else summing.block_terms // tile.extent("k")
    has_blocks = count_blocks(steps, block_steps) != 1
    if has_blocks or staged.carry:
        with k.guarded(is_first):
            staged.clear()
    sums, resumed = new_accumulator(k, plan), staged.carry or staged.total
    if in_tiles and is_first is not TRUE:
        with k.when(~is_first):
            earlier = adopt(k, _rows_plan(k, Action.LOAD, resumed, instruction.accumulator))
            for message in earlier.messages:
                send(k, earlier, message, tuple(sums.slots[slot] for slot in message.slots))
    elif staged.carry and not in_tiles:
        reorder(k, load(k, staged.carry, sums.layout), sums.layout, into=sums)
    with blocked_nest(k, steps, block_steps, partial(staged.flush, sums), starts) as step:
        at = Coord(step | {"k": step["k"] * tile["k"]})
        operands = a.sub(Region(tile.only("mk"), at)), b.sub(Region(tile.only("kn"), at))
        with k.guarded(has_term(at)):
            (_multiply_packed if instruction.spelling else multiply)(k, plan, sums, *operands)
        for ahead in fetched:
            ahead.fetch(k, plan, step)
    if in_tiles:
        store_planned(k, _rows_plan(k, Action.STORE, resumed, instruction.accumulator), sums)
        if staged.carry:
            staged.flush_carry()
    elif staged.carry:
        if not has_blocks:
            staged.flush(sums)
        store(k, staged.carry, sums)
    elif not has_blocks:
        if is_first is not TRUE:
            with k.when(~is_first):
                map_elements(k, operator.add, sums, load(k, staged.total, sums.layout), into=sums)
        store(k, staged.total, sums)
