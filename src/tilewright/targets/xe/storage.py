"""How register buffers are declared, so that loads and DPAS meet with no moves in between.

Intel's compiler does not see through scalars: it would copy accumulators into a vector and back on
every step of a loop, and take each loaded word apart only to put it together again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.expr import Buffer, Expr, Slot
from tilewright.ir.kernel import Kernel
from tilewright.ir.stmt import Multiply, Send, Send2D, Stmt, Transform
from tilewright.ir.walk import statements_of

LANES_2D = 16


@dataclass(frozen=True)
class Storage:
    """`accumulators` are arrays of DPAS's vectors; `packed`, of words of so many bits."""

    accumulators: frozenset[Buffer]
    packed: Mapping[Buffer, int]


def word_bits_of(message: Send | Send2D) -> int:
    """Of the words in which a lane's data goes to or from a message."""
    if isinstance(message, Send2D):
        shape = message.shape
        is_plain = shape.transform is Transform.PLAIN
        return shape.bits * max(1, shape.width // LANES_2D) if is_plain else 32
    bits = message.type.bits
    return bits if message.is_block else max(min(message.count * bits, 32), bits)


def is_one_word(elements: Sequence[Expr], word_bits: int) -> bool:
    """Whether these are the slots that share a word of a packed buffer."""
    first = elements[0]
    if not isinstance(first, Slot):
        return False
    count = word_bits // first.type.bits
    start = first.position // count * count
    return list(elements) == [Slot(first.buffer, start + i) for i in range(count)]


def _whole_word_bits(stmt: Stmt) -> int:
    """0 unless the statement is a load that writes several slots at a time."""
    if not isinstance(stmt, Send | Send2D):
        return 0
    bits, slots = word_bits_of(stmt), stmt.slots
    count = bits // slots[0].type.bits
    words = (slots[at : at + count] for at in range(0, len(slots), count))
    return bits if count > 1 and all(is_one_word(word, bits) for word in words) else 0


def choose_storage(kernel: Kernel) -> Storage:
    statements = statements_of(kernel.body)
    written: defaultdict[Buffer, set[int]] = defaultdict(set)
    for stmt in statements:
        for buffer in {slot.buffer for slot in stmt.written}:
            written[buffer].add(_whole_word_bits(stmt))
    accumulators = (
        slot.buffer for s in statements if isinstance(s, Multiply) for slot in s.accumulator
    )
    packed = {buffer: min(bits) for buffer, bits in written.items() if min(bits) == max(bits) > 0}
    return Storage(frozenset(accumulators), packed)
