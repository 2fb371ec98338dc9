"""Statements as LLVM blocks. A register slot is only a name for its latest value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.errors import KernelError
from tilewright.ir.expr import Expr, Slot, Var
from tilewright.ir.stmt import Alloc, Barrier, Block, For, If, Let, Multiply, Send, Set, Stmt, While
from tilewright.ir.types import Kind
from tilewright.ir.walk import statements_of
from tilewright.targets.cpu import lookahead
from tilewright.targets.cpu.expressions import Expressions
from tilewright.targets.cpu.memory import Memory
from tilewright.targets.cpu.multiplies import TILE_CONFIGURATION, Multiplies
from tilewright.targets.cpu.representation import element_holding, in_full
from tilewright.targets.cpu.ssa import Value, undefined

_LONG_LOOP = 256


class Statements:
    def __init__(self, evaluate: Expressions) -> None:
        self.evaluate = evaluate
        self.code = evaluate.code
        self.multiplies = Multiplies(evaluate)
        self.memory = Memory(evaluate, self.multiplies)

    @contextmanager
    def tiles_configured(self) -> Iterator[None]:
        """Released afterwards, or every switch of threads would save them."""
        if self.multiplies.tile_numbers:
            self.multiplies.call("ldtilecfg", TILE_CONFIGURATION)
        yield
        if self.multiplies.tile_numbers:
            self.multiplies.call("tilerelease")

    def _outliving_slots(self, block: Block) -> list[Slot]:
        """The slots that a block writes, of buffers from outside it."""
        inside = list(statements_of(block))
        local = {stmt.buffer for stmt in inside if isinstance(stmt, Alloc)}
        written = (slot for stmt in inside for slot in stmt.written if slot.buffer not in local)
        return [slot for slot in dict.fromkeys(written) if slot not in self.multiplies.tile_of]

    def block(self, block: Block) -> None:
        outer = dict(self.evaluate.variables)
        for stmt in block:
            self._statement(stmt)
        self.evaluate.variables = outer

    def _statement(self, stmt: Stmt) -> None:
        evaluate = self.evaluate
        match stmt:
            case Set(slot, value) if slot in self.multiplies.tile_of:
                if value != 0:
                    raise KernelError(f"a tile register can be cleared, but not set to {value}")
                self.multiplies.clear(slot)
            case Multiply():
                self.multiplies.multiply(stmt)
            case Set(slot, value):
                evaluate.slots[slot] = self._assigned(slot, value)
            case Let(var, value):
                evaluate.variables[var] = self._assigned(var, value)
                if value.type.kind is Kind.INDEX and value.type.lanes > 1:
                    evaluate.named_sums[var] = evaluate.terms(value)
            case Send():
                self.memory.send(stmt)
            case Alloc(buffer):
                for slot in [slot for slot in evaluate.slots if slot.buffer is buffer]:
                    del evaluate.slots[slot]
            case For(index, start, stop, step, body):
                bounds = evaluate(start), evaluate(stop), evaluate(step)
                self.count(index, *bounds, body, may_be_empty=start.high >= stop.low)
            case While():
                self._while(stmt)
            case If():
                self._if(stmt)
            case Barrier(_, 1):
                pass  # the lanes of a vector are always in step
            case _:
                raise KernelError(f"the CPU target cannot run this {type(stmt).__name__}")

    def _assigned(self, target: Expr, value: Expr) -> Value:
        x = self.evaluate(value)
        return self.code.resize(x, element_holding(target, x.lanes))

    def _gather(self, slots: Sequence[Slot]) -> list[Value]:
        held = self.evaluate.slots
        return [
            in_full(self.code, held[slot], slot)
            if slot in held
            else undefined(element_holding(slot, slot.type.lanes), slot.type.lanes)
            for slot in slots
        ]

    def _assign(self, slots: Sequence[Slot], contents: Sequence[Value]) -> None:
        self.evaluate.slots.update(zip(slots, contents, strict=True))

    def _opaque(self, x: Value) -> Value:
        """Hides a counter from LLVM's strength reduction, which is slow, and done already."""
        return self.code.pure(f"freeze {x}", x.element, x.lanes)

    def _enter_round(self, slots: Sequence[Slot], carried: Sequence[Value]) -> None:
        for slot, x in zip(slots, carried, strict=True):
            counts = slot.type.kind in (Kind.INDEX, Kind.POINTER) and x.lanes == 1
            self.evaluate.slots[slot] = self._opaque(x) if counts else x

    def count(
        self, index: Var, start: Value, stop: Value, step: Value, body: Block, *, may_be_empty: bool
    ) -> None:
        """A `For`, with its test at the bottom."""
        code, slots = self.code, self._outliving_slots(body)
        initial, isa = self._gather(slots), self.evaluate.isa
        trips = (index.high - index.low) // (step.known or (1,))[0]
        odds = max(1, min(trips, _LONG_LOOP))

        def rounds() -> list[Value]:
            head, phis = code.start_loop([start, *initial])
            position = self._opaque(phis[0].value)
            self._enter_round(slots, [phi.value for phi in phis[1:]])
            outer = self.evaluate.variables
            self.evaluate.variables = outer | {index: position}
            self.block(body)
            self.evaluate.variables = outer
            if isa.looks_ahead and (ahead_bytes := lookahead.step_bytes(body, isa.table)):
                lookahead.fetch_ahead(code, ahead_bytes, isa.table.cache_line_bytes)
            final, following = self._gather(slots), code.binary("add", position, step)
            code.carry(phis, [following, *final])
            done = code.fresh("done")
            code.branch(code.compare("slt", following, stop), head, done, odds)
            code.start(done)
            return final

        if may_be_empty:
            final = code.choose(code.compare("slt", start, stop), rounds, lambda: initial)
        else:
            with code.scope():
                final = rounds()
        self._assign(slots, final)

    def _while(self, loop: While) -> None:
        code, slots = self.code, self._outliving_slots(loop.body)
        head, phis = code.start_loop(self._gather(slots))
        carried = [phi.value for phi in phis]
        self._enter_round(slots, carried)
        body, done = code.fresh("body"), code.fresh("done")
        code.branch(self.evaluate(loop.condition), body, done)
        code.start(body)
        with code.scope():
            self.block(loop.body)
            code.carry(phis, self._gather(slots))
        code.jump(head)
        code.start(done)
        self._assign(slots, carried)

    def _if(self, stmt: If) -> None:
        slots = self._outliving_slots(stmt.body + stmt.otherwise)
        before = self.evaluate.slots

        def arm(block: Block) -> list[Value]:
            self.evaluate.slots = dict(before)
            self.block(block)
            return self._gather(slots)

        condition = self.evaluate(stmt.condition)
        merged = self.code.choose(condition, lambda: arm(stmt.body), lambda: arm(stmt.otherwise))
        self.evaluate.slots = before
        self._assign(slots, merged)
