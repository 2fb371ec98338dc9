"""Lowering a tile program's statements, in order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce

from tilewright.builder import access, fragment, long_sums
from tilewright.builder.fragment import Fragment
from tilewright.builder.interior import with_interior
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.builder.pipeline import pipeline
from tilewright.builder.ring import settle
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, Expr, Function, Slot, Var
from tilewright.plan.copy import Feed
from tilewright.tensor.tile import Coord
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.lines import blaming
from tilewright.tiles.lowering.multiplies import lower_multiply, stage_value
from tilewright.tiles.lowering.registers import Copy, Held, Registers, layout_at
from tilewright.tiles.lowering.stores import lower_store
from tilewright.tiles.place import Place
from tilewright.tiles.products import MatrixProduct
from tilewright.tiles.staging import AsOperand, Copying, Fetching


def buffer_name(value: Var) -> str:
    return value.name.removeprefix("%").rstrip("_0123456789")


def _fetching(stages: Sequence[ir.Stage]) -> Iterator[tuple[ir.Staged, View, Fetching]]:
    for stage in stages:
        assert isinstance(stage.source, View)
        assert isinstance(stage.method, Fetching)
        yield stage.staged, stage.source, stage.method


def feeds_of(stages: Sequence[ir.Stage], place: Place) -> list[Feed]:
    return [method.feed(source, place) for _, source, method in _fetching(stages)]


def _flushes(loop: ir.Loop) -> bool:
    steps = loop.nest.counts.elements
    return any(arith.as_index(steps * x.additions).high > x.block_additions for x in loop.long_sums)


def _may_skip(loop: ir.Loop) -> bool:
    """Whether a step has no barrier, inner pipeline or count that a warpgroup must take part in."""
    return not _flushes(loop) and not any(
        isinstance(x, ir.Loop | ir.Store) or (isinstance(x, ir.Stage) and x.terms)
        for x in ir.walk(loop.body)
    )


class Lowering:
    def __init__(self, k: Builder) -> None:
        self._k, self._registers = k, Registers(k)
        self._after_addition: dict[Var, Callable[[], None]] = {}  # for each open long sum
        self._carries: dict[ir.Carry, Callable[[], None]] = {}

    def fetched(self, stages: Sequence[ir.Stage], copies: Sequence[View], place: Place) -> None:
        for (staged, source, method), copy in zip(_fetching(stages), copies, strict=True):
            self._registers.staged[staged] = Copy(method.read(copy, source, place), place)

    def moved_to(self, stages: Sequence[ir.Stage], place: Place) -> None:
        """These staged tiles are also those of another place."""
        for stage in stages:
            copy = self._registers.staged[stage.staged]
            self._registers.staged[stage.staged] = copy._replace(place=place)

    def block(self, block: ir.Block, place: Place) -> None:
        for statement in block:
            with blaming(statement.line):
                if isinstance(statement, ir.Vote):
                    place = place.binding({statement.value: self._vote(statement, place)})
                else:
                    self._statement(statement, place)

    def _statement(self, x: ir.Statement, place: Place) -> None:
        k, registers = self._k, self._registers
        match x:
            case ir.Load():
                self._load(x, place)
            case ir.Computation():
                self._compute(x, place)
            case ir.Update():
                registers.assign(x.accumulator, x.term, place)
            case ir.Carry():
                self._carries[x]()
            case ir.Stage():
                registers.staged[x.staged] = Copy(self._copy(x, place), place)
            case ir.Multiply():
                lower_multiply(registers, x, place)
            case ir.Store():
                lower_store(registers, x, place)
            case ir.Loop():
                self._loop(x, place)
            case ir.Pieces():
                with k.unnoted():
                    for region in fragment.pieces(x.tile, x.piece):
                        self.block(x.body, replace(place, piece=region))
            case ir.When():
                settle(k)  # on both paths
                with k.guarded(place.bind(x.condition)):
                    self.block(x.body, place)
            case ir.Versioned():
                with_interior(k, partial(self.block, x.body, place))
        for value in x.written:
            if after_addition := self._after_addition.get(value):
                after_addition()

    def _load(self, x: ir.Load, place: Place) -> None:
        k, registers, held = self._k, self._registers, []
        for distribution in x.distributions:
            view = registers.own_part(registers.tile(x.source, place), distribution, place)
            layout = layout_at(distribution, place)
            if x.transposes:
                loaded = access.exchange(k, access.load(k, view), layout)
            else:
                loaded = access.load(k, view, layout)
            held.append(Held(distribution, loaded, place.piece is not None))
        registers.values[x.value] = held

    def _compute(self, x: ir.Computation, place: Place) -> None:
        assert x.distribution
        registers, distribution = self._registers, x.distribution
        if isinstance(x, ir.Reduce):
            source = registers.read(x.term, distribution, place)
            if isinstance(x, ir.ReduceInLanes):
                made = fragment.reduce(self._k, source, x.dims, x.combine, crosses_lanes=False)
            elif distribution.product:
                made = fragment.reduce(self._k, source, x.dims, x.combine)
            else:
                made = access.reduce_in_group(self._k, source, x.dims, x.combine)
            distribution = replace(distribution, layout=made.layout)
        elif isinstance(x, ir.Gathered):
            assert isinstance(x.term, Var)
            made = fragment.gathered(self._fragment(x.term), x.at, distribution.layout)
        elif isinstance(x, ir.SumOfShares):
            made = fragment.sum_of_shares(self._k, registers.read(x.term, distribution, place))
        else:
            made = registers.computed(buffer_name(x.value), x.term, distribution, place)
        registers.define(x.value, distribution, made, place)

    def _vote(self, x: ir.Vote, place: Place) -> Expr:
        assert x.distribution
        if not isinstance(x, ir.HasNan):
            each = self._registers.elements(x.term, x.distribution, place).values()
            return self._k.let("any", values.unary(Function.ANY, reduce(operator.or_, each)))
        held = self._registers.read(x.term, x.distribution, place)
        return self._k.let("has_nan", fragment.has_nan(self._k, held))

    def _copy(self, x: ir.Stage, place: Place) -> View:
        if isinstance(x.source, Var) and isinstance(x.method, AsOperand):
            return stage_value(self._registers, x.source, x.staged, x.method, place)
        assert isinstance(x.method, Copying)
        source = (
            self._registers.staged[x.source].view if isinstance(x.source, ir.Staged) else x.source
        )
        assert isinstance(source, View)
        return x.method.copy(self._k, source, place)

    def _fragment(self, value: Var) -> Fragment:
        return self._registers.values[value][0].fragment

    def _carry(self, x: ir.Carry) -> None:
        for total, block in (map(self._fragment, pair) for pair in x.pairs):
            for slot in total.layout.slot_coords:
                long_sums.move_to_total(self._k, total.slots[slot], block.slots[slot], True)

    @contextmanager
    def _steps(self, loop: ir.Loop, place: Place) -> Iterator[tuple[Coord, list[View]]]:
        """Each step's counters and its feeds' tiles, with long sums flushed as they go."""
        k, counts, sums = self._k, place.counts(loop.nest), loop.long_sums
        if not loop.feeds and len(sums) == 1 and sums[0].additions == 1 and not k.producers:
            accumulator = self._fragment(sums[0].accumulator)
            with long_sums.summing_nest(k, accumulator, counts, sums[0].block_additions) as step:
                yield step, []
            return

        def feeds(step: Coord) -> list[Feed]:
            return feeds_of(loop.feeds, place.enter(k, loop.nest, step)[0])

        with ExitStack() as totals:
            for value, additions, block in sums:
                count = counts.elements * place.bind(additions)
                steps = long_sums.summing_steps(k, self._fragment(value), count, block)
                self._after_addition[value] = totals.enter_context(steps)
            if loop.feeds:
                with pipeline(k, counts, feeds, loop.depth, loop.must_stage) as fed:
                    yield fed
            else:
                with nest(k, counts) as step:
                    yield step, []
            for value, *_ in sums:
                del self._after_addition[value]
                settle(k)

    def _loop(self, loop: ir.Loop, place: Place) -> None:
        k = self._k
        for carry in (x for x in loop.body if isinstance(x, ir.Carry)):
            self._carries[carry] = long_sums.every(k, carry.period, partial(self._carry, carry))
        # The body is lowered once, so every step must find the same multiplies in flight.
        only_multiplies = all(
            isinstance(x, ir.Loop | ir.Multiply) and not x.terms for x in ir.walk(loop.body)
        )
        if not only_multiplies:
            settle(k)
        with self._steps(loop, place) as (step, copies):
            inside, guard = place.enter(k, loop.nest, step)
            self.fetched(loop.feeds, copies, inside)
            running = self._left_running(loop)
            k.in_flight |= running
            guard &= inside.bind(loop.needed) if _may_skip(loop) else TRUE
            with k.guarded(guard):
                self.block(loop.body, inside)
                if not (only_multiplies or running):
                    settle(k)
            if running and guard is not TRUE:
                with k.otherwise():
                    settle(k)
            k.in_flight |= running

    def _left_running(self, loop: ir.Loop) -> dict[Slot, str]:
        """The accumulator that a step's last multiply may still be writing in the next step."""
        last = loop.body[-1] if loop.overlap and not _flushes(loop) else None
        if not (isinstance(last, ir.Multiply) and isinstance(last.product, MatrixProduct)):
            return {}
        if any(x.value is last.accumulator for x in ir.find(loop.body, ir.Start)):
            return {}
        slots = self._fragment(last.written[0]).slots.values()
        return dict.fromkeys(slots, last.product.plan.instruction.name)
