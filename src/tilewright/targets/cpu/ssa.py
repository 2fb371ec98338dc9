"""Writes one LLVM function as text, in SSA form. Knows LLVM's types, not ours.

A scalar stands for the same value in every lane, and is spread when it meets a vector. A pure
instruction that has been written in a dominating block is not written again.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


class Value(NamedTuple):
    """`known` has each lane's value, for an integer or a mask that is a constant."""

    text: str
    element: str
    lanes: int = 1
    known: tuple[int, ...] | None = None

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    @property
    def bits(self) -> int:
        return bits_of(self.element)

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells the type."""
        scalar = f"f{self.bits}" if self.element in _FLOAT_BITS else self.element
        scalar = "p0" if scalar == "ptr" else scalar
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


_DUMP, _DUMP_BYTES = Value("%dump", "ptr"), 128

Operand: TypeAlias = Value | int | float
Arm: TypeAlias = Callable[[], Sequence[Value]]


def type_name(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def bits_of(element: str) -> int:
    return 64 if element == "ptr" else _FLOAT_BITS.get(element) or int(element[1:])


def _literal(number: float, element: str) -> str:
    if element in _FLOAT_BITS:
        with np.errstate(over="ignore"):
            rounded = np.float32(number) if element == "float" else number
        return "0x" + struct.pack(">d", rounded).hex()
    if element == "i1":
        return "true" if number else "false"
    half = 1 << bits_of(element) - 1
    return str((int(number) + half) % (2 * half) - half)


def constant(number: float, element: str) -> Value:
    known = None if element in _FLOAT_BITS else (int(number),)
    return Value(_literal(number, element), element, 1, known)


def constants(numbers: Sequence[int], element: str) -> Value:
    """One integer for each lane; a scalar if they are all alike."""
    if len(set(numbers)) == 1:
        return constant(numbers[0], element)
    return _constant_vector(numbers, element)


def _constant_vector(numbers: Sequence[int], element: str) -> Value:
    items = ", ".join(f"{element} {_literal(number, element)}" for number in numbers)
    return Value(f"<{items}>", element, len(numbers), tuple(numbers))


def known_lanes(value: Value, lanes: int) -> tuple[int, ...] | None:
    return value.known and value.known * (lanes // value.lanes)


def undefined(element: str, lanes: int) -> Value:
    return Value("undef", element, lanes)


class Phi(NamedTuple):
    """A value at a loop's head, whose line waits for the edge back."""

    value: Value
    line: int


class FunctionWriter:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.block = "entry"
        self._lines = ["entry:"]
        self._numbered: dict[str, Value] = {}
        self._permuted: dict[Value, tuple[Value, Sequence[int]]] = {}
        self._count = 0
        self._has_dump = False

    def text(self, signature: str) -> str:
        return "\n".join([f"define {signature} {{", *self._lines, "  ret void", "}"])

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def write(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def define(self, instruction: str, element: str, lanes: int = 1) -> Value:
        """The result of an instruction that reads or writes memory."""
        value = Value(self.fresh("%v"), element, lanes)
        self._lines.append(f"  {value.text} = {instruction}")
        return value

    def pure(self, instruction: str, element: str, lanes: int = 1) -> Value:
        value = self._numbered.get(instruction)
        if value is None:
            value = self._numbered[instruction] = self.define(instruction, element, lanes)
        return value

    def dump(self) -> Value:
        """Room for a vector that is to be thrown away."""
        if not self._has_dump:
            self._has_dump = True
            self._lines[0] += f"\n  {_DUMP.text} = alloca [{_DUMP_BYTES} x i8], align 64"
        return _DUMP

    # Lanes

    def spread(self, x: Value, lanes: int) -> Value:
        if x.lanes >= lanes:
            return x
        if x.text[0] not in "%@":
            items = ", ".join([str(x)] * lanes)
            return Value(f"<{items}>", x.element, lanes, known_lanes(x, lanes))
        first = self.insert(undefined(x.element, lanes), x, 0)
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.pure(f"shufflevector {first}, {first.type} undef, {mask}", x.element, lanes)

    def extract(self, x: Value, lane: Value | int) -> Value:
        if x.lanes == 1:
            return x
        if isinstance(lane, Value):
            return self.pure(f"extractelement {x}, {lane}", x.element)
        if x.known:
            return constant(x.known[lane], x.element)
        return self.pure(f"extractelement {x}, i32 {lane}", x.element)

    def insert(self, vector: Value, x: Value, lane: int) -> Value:
        return self.pure(f"insertelement {vector}, {x}, i32 {lane}", x.element, vector.lanes)

    def assemble(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = undefined(scalars[0].element, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = self.insert(vector, scalar, lane)
        return vector

    def permute(self, x: Value, sources: Sequence[int]) -> Value:
        if len(sources) == 1:
            return self.extract(x, sources[0])
        mask = _constant_vector(sources, "i32")
        result = self.pure(f"shufflevector {x}, {x.type} undef, {mask}", x.element, len(sources))
        if len(sources) == x.lanes:
            self._permuted[result] = x, sources
        return result

    def as_bits(self, mask: Value) -> Value:
        return self.pure(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}")

    def _blend(self, truths: Sequence[int], a: Value, b: Value) -> Value:
        """A select by constants, as one shuffle of whatever its sides were permuted from."""
        (a, left), (b, right) = (self._permuted.get(x, (x, range(x.lanes))) for x in (a, b))
        sources = [
            i if holds else a.lanes + j for holds, i, j in zip(truths, left, right, strict=True)
        ]
        mask = _constant_vector(sources, "i32")
        return self.pure(f"shufflevector {a}, {b}, {mask}", a.element, a.lanes)

    def _alike(self, operands: Sequence[Operand], lanes: int = 1) -> list[Value]:
        given = [x for x in operands if isinstance(x, Value)]
        lanes = max(lanes, *(x.lanes for x in given))
        typed = [x if isinstance(x, Value) else constant(x, given[0].element) for x in operands]
        return [self.spread(x, lanes) for x in typed]

    # Arithmetic. A Python number takes the type of the other operand.

    def binary(self, opcode: str, left: Operand, right: Operand) -> Value:
        a, b = self._alike((left, right))
        return self.pure(f"{opcode} {a}, {b.text}", a.element, a.lanes)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        a, b = self._alike((left, right))
        opcode = "fcmp" if a.element in _FLOAT_BITS else "icmp"
        return self.pure(f"{opcode} {predicate} {a}, {b.text}", "i1", a.lanes)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        a, b = self._alike((if_true, if_false), condition.lanes)
        if condition.known and condition.lanes > 1:
            return self._blend(condition.known, a, b)
        # Or LLVM may make it a branch, and cut an inner loop into pieces.
        hint = ", !unpredictable !{}" if condition.lanes == 1 else ""
        return self.pure(f"select {condition}, {a}, {b}{hint}", a.element, a.lanes)

    def convert(self, opcode: str, x: Value, element: str) -> Value:
        if x.element == element:
            return x
        return self.pure(f"{opcode} {x} to {type_name(element, x.lanes)}", element, x.lanes)

    def resize(self, x: Value, element: str, *, signed: bool = True) -> Value:
        """An integer at another width."""
        if x.element == element:
            return x
        if x.known:
            return constants(x.known, element)
        widen = "sext" if signed else "zext"
        return self.convert("trunc" if bits_of(element) < x.bits else widen, x, element)

    def advance(self, pointer: Value, offset_bytes: Value | int) -> Value:
        offset = offset_bytes if isinstance(offset_bytes, Value) else constant(offset_bytes, "i64")
        if offset.known == (0,):
            return pointer
        lanes = max(pointer.lanes, offset.lanes)
        return self.pure(f"getelementptr i8, {pointer}, {offset}", "ptr", lanes)

    def call_text(self, name: str, result: str, arguments: Sequence[Value]) -> str:
        """Declares a function, and gives the instruction that calls it."""
        if name not in self.declarations:
            types = ", ".join(x.type for x in arguments)
            self.declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """One whose operands and result have one type."""
        arguments = self._alike(operands)
        x = arguments[0]
        call = self.call_text(f"llvm.{name}.{x.suffix}", x.type, arguments)
        return self.pure(call, x.element, x.lanes)

    # Control flow

    def start(self, label: str) -> None:
        self.block = label
        self._lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.write(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str, odds: int = 0) -> None:
        """`odds` to one that it holds, if they are known. They tell LLVM where not to spill."""
        hint = f', !prof !{{!"branch_weights", i32 {odds}, i32 1}}' if odds else ""
        self.write(f"br {condition}, label %{if_true}, label %{if_false}{hint}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For blocks that may not dominate what follows them."""
        outer = len(self._numbered)
        yield
        while len(self._numbered) > outer:
            self._numbered.popitem()

    def choose(self, condition: Value, then: Arm, otherwise: Arm = tuple) -> list[Value]:
        """Runs one arm, and gives its results. The arms' results have the same types."""
        labels = self.fresh("then"), self.fresh("else")
        join = self.fresh("join")
        self.branch(condition, *labels)
        edges = []
        for label, arm in zip(labels, (then, otherwise), strict=True):
            self.start(label)
            with self.scope():
                edges.append((arm(), self.block))
            self.jump(join)
        self.start(join)
        (firsts, first_block), (seconds, second_block) = edges
        return [
            self.define(
                f"phi {a.type} [{a.text}, %{first_block}], [{b.text}, %{second_block}]",
                a.element,
                a.lanes,
            )
            for a, b in zip(firsts, seconds, strict=True)
        ]

    def start_loop(self, initial: Sequence[Value]) -> tuple[str, list[Phi]]:
        """The label of the loop's head, and the values that it carries."""
        before, head = self.block, self.fresh("loop")
        self.jump(head)
        self.start(head)
        phis = []
        for x in initial:
            value = self.define(f"phi {x.type} [{x.text}, %{before}]", x.element, x.lanes)
            phis.append(Phi(value, len(self._lines) - 1))
        return head, phis

    def carry(self, phis: Sequence[Phi], following: Sequence[Value]) -> None:
        """Gives the values for the next round, which the current block jumps back with."""
        for phi, x in zip(phis, following, strict=True):
            self._lines[phi.line] += f", [{x.text}, %{self.block}]"
