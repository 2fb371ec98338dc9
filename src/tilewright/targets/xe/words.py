"""Slots as the unsigned words and vectors that Intel's built-ins take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.ir.expr import Expr, Slot
from tilewright.ir.types import UNSIGNED_OF_BITS
from tilewright.targets.xe.scalars import OpenClExpressions, word_type
from tilewright.targets.xe.storage import is_one_word


def vector_type(scalar: str, count: int) -> str:
    return f"{scalar}{count}" if count > 1 else scalar


def vector(scalar: str, parts: Sequence[str]) -> str:
    return f"({vector_type(scalar, len(parts))})({', '.join(f'({scalar})({x})' for x in parts)})"


def components(name: str, count: int) -> list[str]:
    return [f"{name}.s{i:x}" for i in range(count)] if count > 1 else [name]


def _word(printer: OpenClExpressions, elements: Sequence[Expr], word_bits: int) -> str:
    first, type_ = elements[0], elements[0].type.scalar
    held_so = isinstance(first, Slot) and printer.storage.packed.get(first.buffer) == word_bits
    if isinstance(first, Slot) and held_so and is_one_word(elements, word_bits):
        return printer.word_holding(first)
    unsigned = UNSIGNED_OF_BITS[type_.bits]
    bits = [printer.reinterpret(printer.text(x), type_, unsigned) for x in elements]
    if len(bits) == 1:
        return bits[0]
    return f"as_{word_type(word_bits)}({vector(word_type(type_.bits), bits)})"


def pack(printer: OpenClExpressions, elements: Sequence[Expr], word_bits: int) -> list[str]:
    """The first element of each word is its lowest."""
    count = word_bits // elements[0].type.bits
    starts = range(0, len(elements), count)
    return [_word(printer, elements[at : at + count], word_bits) for at in starts]


def unpack(
    printer: OpenClExpressions, words: Sequence[str], word_bits: int, slots: Sequence[Slot]
) -> Iterator[str]:
    type_ = slots[0].type.scalar
    for i, slot in enumerate(slots):
        word, shift = divmod(i * type_.bits, word_bits)
        if slot.buffer not in printer.storage.packed:
            bits = f"{words[word]} >> {shift}" if shift else words[word]
            value = printer.reinterpret(bits, UNSIGNED_OF_BITS[word_bits], type_)
            yield f"{printer.text(slot)} = {value};"
        elif shift == 0:
            yield f"{printer.word_holding(slot)} = {words[word]};"
