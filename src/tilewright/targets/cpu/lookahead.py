"""Prefetching the weights of a later kernel while this one multiplies.

On many cores a thread has only a panel or two of a layer's weights, so it would wait for memory at
the start of every kernel, and leave memory idle for the rest. Instead the host program gives each
thread a *lookahead*: two words, the next address to fetch and the last. Every loop of multiplies
fetches a line or a few from there, at about the rate that memory can feed all the cores.
"""

from __future__ import annotations

from tilewright.ir.expr import Fma
from tilewright.ir.stmt import Block, For, Multiply, Set
from tilewright.ir.walk import statements_of
from tilewright.plan.capabilities import Capabilities
from tilewright.targets.cpu.memory import prefetch
from tilewright.targets.cpu.ssa import FunctionWriter, Value
from tilewright.targets.routines import WORD_BYTES

LOOKAHEAD = Value("%lookahead", "ptr")

_FEWEST_CLOCKS = 12  # of a step: a shorter one would feel the added instructions
_BYTES_PER_CLOCK, _MOST_LINES = 2, 4
_MATRIX_SLOWDOWN = 2  # beside its peak, as it waits for its operands


def step_bytes(body: Block, caps: Capabilities) -> int:
    """How much each step of a loop with this body should fetch."""
    inside = statements_of(body)
    if any(isinstance(x, For) for x in inside):
        return 0
    used = [caps.instructions[x.instruction] for x in inside if isinstance(x, Multiply)]
    clocks = sum(x.clocks * (_MATRIX_SLOWDOWN if x.m > 1 else 1) for x in used)
    clocks += sum(isinstance(x, Set) and isinstance(x.value, Fma) for x in inside) / 2
    if clocks < _FEWEST_CLOCKS:
        return 0
    return min(_MOST_LINES * caps.cache_line_bytes, round(clocks * _BYTES_PER_CLOCK))


def fetch_ahead(code: FunctionWriter, size_bytes: int, line_bytes: int) -> None:
    """The words stay in memory, since such a loop has no register to spare."""
    cursor = code.define(f"load ptr, {LOOKAHEAD}", "ptr")
    last = code.define(f"load ptr, {code.advance(LOOKAHEAD, WORD_BYTES)}", "ptr")
    for offset in range(0, size_bytes, line_bytes):
        prefetch(code, code.advance(cursor, offset))
    moved = code.advance(cursor, size_bytes)
    code.write(f"store {code.select(code.compare('ult', moved, last), moved, last)}, {LOOKAHEAD}")
