"""Dot products and matrix tiles.

A dot product's narrow operands travel as one 32-bit word in each lane. A tile is a fragment whose
lanes are its rows; it lives in a numbered register of its own, so its slots hold no values here.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set
from typing import TypeAlias

from tilewright.errors import KernelError
from tilewright.ir.expr import Slot
from tilewright.ir.stmt import Alloc, Block, Multiply
from tilewright.ir.types import BF16, S16, Type
from tilewright.ir.walk import blocks_of, statements_of
from tilewright.passes.analysis import mentioned_in
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.targets.cpu.expressions import Expressions
from tilewright.targets.cpu.ssa import FunctionWriter, Value, bits_of, constant, type_name

TILE_CONFIGURATION = Value("@tile_configuration", "ptr")
_TILES, _ROWS, _ROW_BYTES = 8, 16, 64
_NO_ACCUMULATOR = "pmadd"

_Tile: TypeAlias = tuple[Slot, ...]


def tile_configuration() -> str:
    """Palette 1, with every tile at its full size."""
    row_bytes, rows = [_ROW_BYTES, 0] * _TILES + [0] * 16, [_ROWS] * _TILES + [0] * 8
    contents = ", ".join(f"i8 {byte}" for byte in (1, *[0] * 15, *row_bytes, *rows))
    return f"{TILE_CONFIGURATION.text} = internal constant [64 x i8] [{contents}], align 64"


def _numbered(block: Block, tiles: Collection[_Tile], taken: Set[int]) -> dict[_Tile, int]:
    """A register for each tile. Products that follow one another share theirs.

    A tile lives from its first use to its last, in the innermost block that has them all.
    """
    numbers: dict[_Tile, int] = {}
    used = [mentioned_in((stmt,)) if not isinstance(stmt, Alloc) else set() for stmt in block]
    users = {tile: [n for n, own in enumerate(used) if tile[0].buffer in own] for tile in tiles}
    for position, stmt in enumerate(block):
        busy = {*taken, *(n for tile, n in numbers.items() if users[tile][-1] >= position)}
        starting = [tile for tile in tiles if users[tile][:1] == [position]]
        inner = [x for x in starting if len(users[x]) == 1 and blocks_of(stmt)]
        for tile in (tile for tile in starting if tile not in inner):
            numbers[tile] = min({*range(len(busy) + 1)} - busy)
            busy.add(numbers[tile])
        if inner:
            numbers |= _numbered(sum(blocks_of(stmt), ()), inner, busy)
    return numbers


class Words:
    """Remembers the word that narrow elements came from, to save putting it together again."""

    def __init__(self, code: FunctionWriter) -> None:
        self.code = code
        self._sources: dict[tuple[Value, ...], Value] = {}

    def split(self, word: Value, count: int) -> list[Value]:
        bits, code = word.bits // count, self.code
        shifted = (code.binary("lshr", word, bits * i) if i else word for i in range(count))
        parts = [code.resize(x, f"i{bits}") for x in shifted]
        if word.bits == 32:
            self._sources[tuple(parts)] = word
            return parts
        for signed in (False, True):  # a pair of bytes is widened whole; LLVM drops what is unused
            wide = code.resize(self.recast(word, "i8"), "i16", signed=signed)
            own = tuple(code.resize(x, "i16", signed=signed) for x in parts)
            self._sources[own] = self.recast(wide, "i32")
        return parts

    def recast(self, x: Value, element: str, bits: int = 0) -> Value:
        """A vector's bits as other elements, each of so many `bits` if that is given."""
        count = x.lanes * x.bits // (bits or bits_of(element))
        return self.code.pure(f"bitcast {x} to {type_name(element, count)}", element, count)

    def join(self, parts: Sequence[Value]) -> Value:
        if word := self._sources.get(tuple(parts)):
            return word
        word, *others = (self.code.convert("zext", x, "i32") for x in parts)
        for i, x in enumerate(others, 1):
            word = self.code.binary("or", word, self.code.binary("shl", x, 32 // len(parts) * i))
        return word


class Multiplies:
    def __init__(self, evaluate: Expressions) -> None:
        self.evaluate, self.code, self.words = evaluate, evaluate.code, Words(evaluate.code)
        self._instructions = evaluate.isa.table.instructions
        tiles = dict.fromkeys(
            operand
            for stmt in statements_of(evaluate.kernel.body)
            if isinstance(stmt, Multiply) and self._is_of_tiles(stmt)
            for operand in (stmt.accumulator, stmt.a, stmt.b)
            if isinstance(operand, tuple)
        )
        numbers = _numbered(evaluate.kernel.body, tiles, set()) if tiles else {}
        if (count := len({*numbers.values()})) > _TILES:
            raise KernelError(f"{evaluate.kernel.name} needs {count} tiles, of {_TILES}")
        self.tile_numbers = {tile: constant(number, "i8") for tile, number in numbers.items()}
        self.tile_of = {slot: tile for tile in tiles for slot in tile}

    def _is_of_tiles(self, stmt: Multiply) -> bool:
        if stmt.instruction not in self._instructions:
            raise KernelError(f"{self.evaluate.isa.name} has no instruction {stmt.instruction}")
        return self._instructions[stmt.instruction].m > 1

    def call(self, name: str, *arguments: Value) -> None:
        self.code.write(self.code.call_text(f"llvm.x86.{name}", "void", arguments))

    def clear(self, slot: Slot) -> None:
        if (tile := self.tile_of[slot])[0] is slot:
            self.call("tilezero", self.tile_numbers[tile])

    def multiply(self, stmt: Multiply) -> None:
        instruction, code, evaluate = self._instructions[stmt.instruction], self.code, self.evaluate
        assert isinstance(stmt.a, tuple)
        assert isinstance(stmt.b, tuple)
        if self._is_of_tiles(stmt):
            tiles = (self.tile_numbers[tile] for tile in (stmt.accumulator, stmt.a, stmt.b))
            self.call(instruction.spelling, *tiles)
            return
        total = code.spread(evaluate(stmt.accumulator[0]), evaluate.kernel.lanes)
        operands = [
            self._packed(stmt.a, instruction.a_type),
            self._packed(stmt.b, instruction.b_type),
        ]
        if _NO_ACCUMULATOR in instruction.spelling:
            total = code.binary("add", total, self._products(instruction, operands))
        else:
            total = self._lanes(instruction.spelling, total.element, total, *operands)
        evaluate.slots[stmt.accumulator[0]] = total

    def _lanes(self, spelling: str, element: str, *arguments: Value) -> Value:
        """An intrinsic's result, which fills a vector with such elements."""
        count = self.evaluate.kernel.lanes * 32 // bits_of(element)
        call = self.code.call_text(f"llvm.{spelling}", type_name(element, count), arguments)
        return self.code.pure(call, element, count)

    def _products(self, instruction: MultiplyInstruction, operands: Sequence[Value]) -> Value:
        """Each lane's sum. Bytes give two sums of 16 bits, which a product with ones adds."""
        if instruction.a_type.bits == 16:
            return self._lanes(instruction.spelling, "i32", *operands)
        pairs = self._lanes(instruction.spelling, "i16", *operands)
        wide = next(x for x in self._instructions.values() if x.a_type is S16)
        return self._products(wide, [pairs, self.code.spread(constant(1, "i16"), pairs.lanes)])

    def _packed(self, slots: Sequence[Slot], type_: Type) -> Value:
        lanes, element = self.evaluate.kernel.lanes, "bfloat" if type_ is BF16 else f"i{type_.bits}"
        word = self.code.spread(self.words.join([self.evaluate(slot) for slot in slots]), lanes)
        return self.words.recast(word, element, type_.bits)
