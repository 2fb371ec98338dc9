"""Slots as the 32-bit words that PTX instructions take, and `asm` statements over them.

Narrow slots are separate C variables. Packing what was just unpacked costs nothing: the
compiler cancels the two.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.ir.expr import Expr, Slot
from tilewright.ir.types import U32, U64, UNSIGNED_OF_BITS, Type
from tilewright.targets.cuda.scalars import CudaExpressions


def word_count(type_: Type, count: int) -> int:
    return -(-count * type_.bits // 32)


def pack(printer: CudaExpressions, elements: Sequence[Expr]) -> list[str]:
    type_ = elements[0].type.scalar
    unsigned = UNSIGNED_OF_BITS[type_.bits]
    bits = [printer.reinterpret(printer.text(x), type_, unsigned) for x in elements]
    if type_.bits == 64:
        return [f"(unsigned)({x} >> {shift})" for x in bits for shift in (0, 32)]
    per_word = 32 // type_.bits
    return [
        " | ".join(
            f"(unsigned){x} << {i * type_.bits}" for i, x in enumerate(bits[at : at + per_word])
        )
        for at in range(0, len(bits), per_word)
    ]


def unpack(printer: CudaExpressions, words: Sequence[str], slots: Sequence[Slot]) -> Iterator[str]:
    type_ = slots[0].type.scalar
    for i, slot in enumerate(slots):
        word, shift = divmod(i * type_.bits, 32)
        if type_.bits == 64:
            bits = f"(unsigned long long){words[word + 1]} << 32 | {words[word]}"
        else:
            bits = f"{words[word]} >> {shift}" if shift else words[word]
        source = U64 if type_.bits == 64 else U32
        yield f"{printer.text(slot)} = {printer.reinterpret(bits, source, type_)};"


class Asm:
    """One `asm volatile` statement. Ask for every output before the first input."""

    def __init__(self) -> None:
        self._outputs: dict[str, int] = {}
        self._inputs: dict[str, int] = {}

    def output(self, constraint: str, text: str) -> str:
        return f"%{self._outputs.setdefault(_operand(constraint, text), len(self._outputs))}"

    def input(self, constraint: str, text: str) -> str:
        number = len(self._outputs) + len(self._inputs)
        return f"%{self._inputs.setdefault(_operand(constraint, text), number)}"

    def statement(self, *instructions: str, touches_memory: bool = True) -> str:
        code = "\n      ".join(f'"{instruction}"' for instruction in instructions)
        clobber = ' : "memory"' * touches_memory
        outputs, inputs = ", ".join(self._outputs), ", ".join(self._inputs)
        return f"asm volatile({code} : {outputs} : {inputs}{clobber});"


def _operand(constraint: str, text: str) -> str:
    return f'"{constraint}"({text})'


def braced(operands: Sequence[str]) -> str:
    return "{" + ", ".join(operands) + "}"
