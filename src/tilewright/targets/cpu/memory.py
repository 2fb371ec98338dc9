"""Messages as loads and stores. A lane whose mask fails touches no memory of the user's.

An address is a base plus a constant for each lane, wherever it can be. Adjacent lanes then make
a vector move, others scalar moves, and only what is unknown until run time a gather or scatter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import TRUE, Advance, Op
from tilewright.ir.stmt import Action, Send
from tilewright.ir.types import Kind
from tilewright.targets.cpu.expressions import Expressions
from tilewright.targets.cpu.multiplies import Multiplies
from tilewright.targets.cpu.representation import element_holding, element_of
from tilewright.targets.cpu.ssa import (
    FunctionWriter,
    Value,
    bits_of,
    constant,
    constants,
    type_name,
)

_ALWAYS = constant(True, "i1")
_PREFETCH_READ_INTO_SECOND_CACHE = [constant(number, "i32") for number in (0, 2, 1)]


def prefetch(code: FunctionWriter, pointer: Value) -> None:
    arguments = [pointer, *_PREFETCH_READ_INTO_SECOND_CACHE]
    code.write(code.call_text("llvm.prefetch.p0", "void", arguments))


class _Places(NamedTuple):
    """Lane `l` has an `element` at `base + varying[l] + offsets[l]` bytes."""

    element: str
    base: Value
    varying: Value | None
    offsets: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return bits_of(self.element) // 8

    @property
    def steps(self) -> set[int]:
        """The distances between neighbouring lanes; empty if they are unknown."""
        if self.varying or self.base.lanes > 1:
            return set()
        return {b - a for a, b in zip(self.offsets, self.offsets[1:], strict=False)}

    @property
    def is_uniform(self) -> bool:
        return self.steps == {0}

    @property
    def is_dense(self) -> bool:
        return self.steps == {self.size_bytes}

    @property
    def short_step(self) -> int:
        """In elements, if they are evenly spaced, with two or more to a vector; otherwise 0."""
        steps = range(2, len(self.offsets) // 2 + 1) if self.size_bytes <= 4 else ()
        return next((n for n in steps if self.steps == {n * self.size_bytes}), 0)


def _is_word(send: Send) -> bool:
    """Whether each lane moves narrow elements that fill 32 bits, or loads a pair of bytes."""
    is_plain = send.action in (Action.LOAD, Action.STORE) and send.fill is None
    widths = (16, 32) if send.action is Action.LOAD and send.type.is_integer else (32,)
    fills = send.count > 1 and send.count * send.type.bits in widths and not send.is_block
    return (
        is_plain
        and fills
        and all(s.type.scalar is send.type.scalar for s in send.slots)
        and send.type.kind is not Kind.BOOL
    )


def _pieces(truths: Sequence[int]) -> Iterator[range]:
    """Covers the true lanes with runs whose lengths are powers of two."""
    lane = 0
    while lane < len(truths):
        run = [*truths[lane:], 0].index(0)
        length = 1 << run.bit_length() >> 1
        if length:
            yield range(lane, lane + length)
        lane += length or 1


class Memory:
    def __init__(self, evaluate: Expressions, multiplies: Multiplies) -> None:
        self.multiplies = multiplies
        self.evaluate = evaluate
        self.code = evaluate.code
        self.isa = evaluate.isa
        self.lanes = evaluate.kernel.lanes

    def send(self, send: Send) -> None:
        if send.header is not None:
            raise KernelError("the CPU target has no message headers")
        places = self._places(send)
        if send.action is Action.PREFETCH:  # cannot fault, so the mask is not worth a test
            self._prefetch(places)
            return
        if send.slots in self.multiplies.tile_numbers:
            self._move_tile(send, places[0])
            return
        tests = [self.evaluate(test) for test in arith.split_on(Op.AND, send.mask)]
        guard = self._all([test for test in tests if test.lanes == 1])
        mask = self._all([test for test in tests if test.lanes > 1])
        if _is_word(send):
            self._move_words(
                send, places[0]._replace(element=f"i{send.count * send.type.bits}"), guard, mask
            )
        elif send.action is Action.LOAD:
            self._load_slots(send, places, guard, mask)
        elif send.action is Action.STORE and guard.known is None and places[0].is_dense:
            # Given a branch, LLVM moves all that feeds the store into it, and spills to do so.
            diverted = [self._or_else(each, each, guard, self.code.dump()) for each in places]
            self._write_slots(send, diverted, mask)
        else:
            self._when(guard, lambda: self._write_slots(send, places, mask))

    def _move_tile(self, send: Send, rows: _Places) -> None:
        if send.mask is not TRUE or len(rows.steps) != 1:
            raise KernelError("a tile's rows must be evenly spaced, and have no mask")
        name = "tileloadd64" if send.action is Action.LOAD else "tilestored64"
        number, pitch = self.multiplies.tile_numbers[send.slots], constant(min(rows.steps), "i64")
        self.multiplies.call(name, number, self._pointer(rows), pitch)

    def _move_words(self, send: Send, places: _Places, guard: Value, mask: Value) -> None:
        words = self.multiplies.words
        if send.action is Action.STORE:
            word = words.join([self.evaluate(slot) for slot in send.slots])
            self._when(guard, lambda: self._store(places, word, mask))
            return
        if guard != _ALWAYS and (places.is_dense or places.is_uniform):
            places, guard = self._or_zeros(places, places, guard), _ALWAYS
        word = self._load_masked(places, self._all([guard, mask]), constant(0, places.element))
        parts = words.split(self.code.spread(word, send.slots[0].type.lanes), send.count)
        self.evaluate.slots.update(zip(send.slots, parts, strict=True))

    def _all(self, tests: Sequence[Value]) -> Value:
        needed = [test for test in tests if test != _ALWAYS]
        return reduce(partial(self.evaluate.logic, Op.AND), needed) if needed else _ALWAYS

    def _when(self, condition: Value, action: Callable[[], None]) -> None:
        def arm() -> list[Value]:
            action()
            return []

        if condition.known is None:
            self.code.choose(condition, arm)
        elif condition.known[0]:
            action()

    # Addresses

    def _places(self, send: Send) -> list[_Places]:
        """Those of each of the message's `count` elements."""
        pointer, offset = send.pointer, send.offset
        if isinstance(send.pointer, Advance):
            pointer, offset = send.pointer.pointer, send.pointer.offset_bytes + offset
        indices = self.evaluate.indices
        known, uniform, terms = indices.split(*self.evaluate.terms(offset))
        base = self.code.advance(self.evaluate(pointer), uniform or 0)
        varying = indices.varying_total(terms) if terms else None
        element = "i8" if send.type.kind is Kind.BOOL else element_of(send.type)
        size = bits_of(element) // 8
        lane_step, step = (size, size * self.lanes) if send.is_block else (0, size)
        first = [known[lane % len(known)] + lane * lane_step for lane in range(self.lanes)]
        return [
            _Places(element, base, varying, tuple(at + j * step for at in first))
            for j in range(send.count)
        ]

    def _pointer(self, places: _Places, lane: int = 0) -> Value:
        code = self.code
        base = code.extract(places.base, lane)
        if places.varying:
            base = code.advance(base, code.extract(places.varying, lane))
        return code.advance(base, places.offsets[lane])

    def _pointers(self, places: _Places) -> Value:
        """A scalar base and one vector of offsets, which is the form a gather takes."""
        code, varying, first = self.code, places.varying, places.offsets[0]
        spans = [at - first for at in places.offsets]
        offsets = constants(spans, "i32" if max(map(abs, spans)) < 2**31 else "i64")
        if varying and any(spans):
            offsets = code.binary("add", code.resize(varying, "i64"), code.resize(offsets, "i64"))
        elif varying:
            offsets = varying
        return code.spread(code.advance(code.advance(places.base, first), offsets), self.lanes)

    def _prefetch(self, elements: Sequence[_Places]) -> None:
        line_bytes = self.isa.table.cache_line_bytes
        pointers: dict[tuple[int, int], Value] = {}
        for places in elements:
            for lane, at in enumerate(places.offsets):
                line = (0 if places.steps else lane, (at - elements[0].offsets[0]) // line_bytes)
                if line not in pointers:
                    pointers[line] = self._pointer(places, lane)
        for pointer in pointers.values():
            prefetch(self.code, pointer)

    def _every_lane(self, mask: Value) -> Value:
        return self.code.compare("eq", self.code.as_bits(mask), -1)

    def _mask_operand(self, places: _Places, mask: Value) -> Value:
        """Hidden from LLVM if the data fills two registers.

        When LLVM 22 finds late that one half of a mask is false, it loads that half unmasked.
        """
        code, mask = self.code, self.code.spread(mask, self.lanes)
        if mask.known or places.size_bytes * self.lanes <= self.isa.table.register_bytes:
            return mask
        bits = self.code.as_bits(mask)
        hidden = code.pure(f'call i64 asm "", "=r,0"({code.resize(bits, "i64")})', "i64")
        back = f"bitcast {code.resize(hidden, bits.element)} to {mask.type}"
        return code.pure(back, "i1", self.lanes)

    # Loads

    def _load_slots(self, send: Send, elements: list[_Places], guard: Value, mask: Value) -> None:
        code, element = self.code, elements[0].element
        fill = constant(0, element)
        is_zero_filled = send.fill is None or self.evaluate(send.fill) == fill
        if send.fill is not None:
            fill = self._stored_form(self.evaluate(send.fill), element)
        for slot, places in zip(send.slots, elements, strict=True):
            if guard != _ALWAYS and (places.is_dense or places.is_uniform or places.short_step):
                x = self._load_masked(self._or_zeros(places, elements[0], guard), mask, fill)
                x = x if is_zero_filled else code.select(guard, x, fill)
            else:
                x = self._load_masked(places, self._all([guard, mask]), fill)
            if slot.type.kind is Kind.BOOL:
                x = code.compare("ne", x, 0)
            elif slot.type.kind is Kind.INDEX:
                x = code.resize(x, element_holding(slot, x.lanes))
            else:  # spread here, where it can become one broadcasting load
                x = code.spread(code.convert("bitcast", x, element_of(slot.type)), slot.type.lanes)
            self.evaluate.slots[slot] = x

    def _or_zeros(self, places: _Places, first: _Places, guard: Value) -> _Places:
        """The same places if the guard holds, and zeros if not. It saves a branch."""
        zeros = self.evaluate.zeros(places.offsets[-1] - first.offsets[0] + places.size_bytes)
        return self._or_else(places, first, guard, zeros)

    def _or_else(self, places: _Places, first: _Places, guard: Value, other: Value) -> _Places:
        offsets = tuple(at - first.offsets[0] for at in places.offsets)
        base = self.code.select(guard, self._pointer(first), other)
        return places._replace(base=base, offsets=offsets)

    def _read(self, places: _Places, lane: int, lanes: int = 1) -> Value:
        type_, pointer = type_name(places.element, lanes), self._pointer(places, lane)
        # Or LLVM would keep a broadcast for the next tap that needs it, and spill accumulators.
        verb = "load volatile" if places.is_uniform else "load"
        return self.code.define(f"{verb} {type_}, {pointer}, align 1", places.element, lanes)

    def _load(self, places: _Places) -> Value:
        if places.is_uniform or places.is_dense:
            return self._read(places, 0, self.lanes if places.is_dense else 1)
        if places.steps:
            return self.code.assemble([self._read(places, lane) for lane in range(self.lanes)])
        return self._call_masked_load(places, _ALWAYS, constant(0, places.element))

    def _load_strided(self, places: _Places, mask: Value, fill: Value) -> Value:
        """Whole vectors, shuffled together. Gaps are read only between elements that exist."""
        code, lanes, step = self.code, range(self.lanes), places.short_step
        is_whole = mask == _ALWAYS
        result, mask = code.spread(fill, self.lanes), code.spread(mask, self.lanes)
        span = (self.lanes - 1) * step + 1
        for first in range(0, span, self.lanes):
            first = min(first, span - self.lanes)  # so that the last reads nothing beyond
            offsets = tuple(places.offsets[0] + (first + i) * places.size_bytes for i in lanes)
            wanted = constants([(first + i) % step == 0 for i in lanes], "i1")
            wanted = self._all([wanted, code.permute(mask, [(first + i) // step for i in lanes])])
            whole = places._replace(offsets=offsets)
            part = self._load(whole) if is_whole else self._call_masked_load(whole, wanted, fill)
            here = constants([first <= lane * step < first + self.lanes for lane in lanes], "i1")
            moved = code.permute(part, [(lane * step - first) % self.lanes for lane in lanes])
            result = code.select(here, moved, result)
        return result

    def _load_masked(self, places: _Places, mask: Value, fill: Value) -> Value:
        code = self.code
        has_masked_moves = places.size_bytes == 4 or self.isa.has_mask_registers
        if places.short_step and self.lanes >= 8 and (has_masked_moves or mask == _ALWAYS):
            return self._load_strided(places, mask, fill)
        if mask == _ALWAYS:
            return self._load(places)
        if places.is_uniform:
            wanted = code.compare("ne", self.code.as_bits(mask), 0)
            return code.select(mask, self._load(self._or_zeros(places, places, wanted)), fill)
        masked = partial(self._call_masked_load, places, mask, fill)
        is_emulated = places.size_bytes < 4 or self.lanes < 8
        if places.is_dense and is_emulated and not (mask.known or self.isa.has_mask_registers):
            whole = self._every_lane(mask)
            return code.choose(whole, lambda: [self._load(places)], lambda: [masked()])[0]
        return masked()

    def _call_masked_load(self, places: _Places, mask: Value, fill: Value) -> Value:
        code = self.code
        mask, fill = self._mask_operand(places, mask), code.spread(fill, self.lanes)
        verb = "load" if places.is_dense else "gather"
        where = self._pointer(places) if places.is_dense else self._pointers(places)
        name = f"llvm.masked.{verb}.{fill.suffix}.{where.suffix}"
        call = code.call_text(name, fill.type, [where, self._alignment(places), mask, fill])
        return code.define(call, fill.element, fill.lanes)

    def _alignment(self, places: _Places) -> Value:
        return constant(places.size_bytes, "i32")

    # Stores

    def _stored_form(self, x: Value, element: str) -> Value:
        if x.bits == bits_of(element):
            return self.code.convert("bitcast", x, element)
        return self.code.resize(x, element, signed=x.element != "i1")

    def _write_slots(self, send: Send, elements: list[_Places], mask: Value) -> None:
        for slot, places in zip(send.slots, elements, strict=True):
            x = self._stored_form(self.evaluate(slot), places.element)
            if send.action is Action.STORE:
                self._store(places, x, mask)
                continue
            if send.type.kind is Kind.FLOAT and send.type.bits < 32:
                raise KernelError(f"the CPU target has no atomic addition of {send.type}")
            for lane in range(self.lanes):
                self._when(self.code.extract(mask, lane), partial(self._add, places, x, lane))

    def _add(self, places: _Places, x: Value, lane: int) -> None:
        opcode = "add" if x.element.startswith("i") else "fadd"
        operands = f"{self._pointer(places, lane)}, {self.code.extract(x, lane)}"
        self.code.define(f"atomicrmw {opcode} {operands} monotonic", x.element)

    def _write(self, places: _Places, x: Value, lanes: range) -> None:
        if x.lanes == 1:
            x = self.code.spread(x, len(lanes))
        elif len(lanes) < x.lanes:
            x = self.code.permute(x, lanes)
        self.code.write(f"store {x}, {self._pointer(places, lanes[0])}, align 1")

    def _store(self, places: _Places, x: Value, mask: Value) -> None:
        truths = self.code.spread(mask, self.lanes).known if mask.known else None
        live = [lane for lane, holds in enumerate(truths or ()) if holds]
        masked = partial(self._call_masked_store, places, x, mask)
        if places.short_step and self.isa.has_mask_registers:
            self._store_strided(places, x, mask)
        elif truths and places.is_dense:
            pieces = list(_pieces(truths))
            if len(pieces) > 1 and self.isa.has_mask_registers:
                masked()
                return
            for piece in pieces:
                self._write(places, x, piece)
        elif truths and (places.steps or len(live) < 2):
            for lane in live[-1:] if places.is_uniform else live:
                self._write(places, x, range(lane, lane + 1))
        elif places.is_dense and not self.isa.has_mask_registers:
            # A masked store is slow here, and most masks are full.
            def whole() -> list[Value]:
                self._write(places, x, range(self.lanes))
                return []

            self.code.choose(self._every_lane(mask), whole, masked)
        else:
            masked()

    def _store_strided(self, places: _Places, x: Value, mask: Value) -> None:
        """As whole vectors, with the gaps masked off."""
        code, lanes, step = self.code, range(self.lanes), places.short_step
        x, mask = code.spread(x, self.lanes), code.spread(mask, self.lanes)
        for first in range(0, self.lanes * step, self.lanes):
            sources = [(first + i) // step for i in lanes]
            wanted = constants([(first + i) % step == 0 for i in lanes], "i1")
            offsets = tuple(places.offsets[0] + (first + i) * places.size_bytes for i in lanes)
            wanted = self._all([wanted, code.permute(mask, sources)])
            whole = places._replace(offsets=offsets)
            self._call_masked_store(whole, code.permute(x, sources), wanted)

    def _call_masked_store(self, places: _Places, x: Value, mask: Value) -> list[Value]:
        code = self.code
        x, mask = code.spread(x, self.lanes), self._mask_operand(places, mask)
        verb = "store" if places.is_dense else "scatter"
        where = self._pointer(places) if places.is_dense else self._pointers(places)
        name = f"llvm.masked.{verb}.{x.suffix}.{where.suffix}"
        code.write(code.call_text(name, "void", [x, where, self._alignment(places), mask]))
        return []
