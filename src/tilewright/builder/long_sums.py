"""Taking a long float sum in blocks, so that its rounding error does not grow with its length.

A running sum of `n` terms can be off by `n` roundings, and is when the terms are equal. So the
accumulator takes one block of terms at a time, and is then flushed into a running total:

    sums = zeros(...)
    with summing_nest(k, sums, Tile(k=4096), block_steps=128) as at:
        sums += a[at] * b[at]
    # `sums` now holds the whole sum

If there are many blocks, what the total rounds away stays in the accumulator and starts the next
block (Kahan's summation), so one total serves for any length. A sum of one block is left as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.builder.access import load, store
from tilewright.builder.fragment import Fragment, zeros
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.expr import TRUE, UNBOUNDED, Expr, Function, Index, Slot
from tilewright.ir.rounding import FLOAT16_BLOCK, FLOAT32_BLOCK
from tilewright.ir.stmt import Queue, Wait
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

MOST_PLAIN_BLOCKS = 64
_MOST_SHORT_SUMS = 384  # added with no carry; equal ones then lose 6e-6


def block_terms_of(instruction: MultiplyInstruction, terms: int) -> int:
    """A block of so many `terms`, for this instruction. One that multiplies matrices adds its
    products with a bit or two to spare, and so can take twice as many to float32's bound."""
    if instruction.reduced_precision:
        return max(terms, FLOAT16_BLOCK)
    is_matrix = bool(instruction.spelling) and instruction.m > 1
    return max(terms, 2 * FLOAT32_BLOCK * is_matrix)


def rounded_away(total: Expr, part: Expr, new: Expr) -> Expr:
    """What `new = total + part` has lost. An infinite total loses nothing, and not a NaN."""
    lost = part - (new - total)
    return values.select(values.unary(Function.ABS, lost) < math.inf, lost, 0)


def move_to_total(k: Builder, total: Slot, part: Slot, is_compensated: bool) -> None:
    """Adds `part` to `total`, and leaves in `part` either zero or what that rounded away."""
    if not is_compensated:
        k.assign(total, total + part)
        k.assign(part, 0)
        return
    new = k.let("total", total + part)
    k.assign(part, rounded_away(total, part, new))
    k.assign(total, new)


class _Total:
    """The running total of up to so many blocks that the accumulator `sums` takes.

    A CPU keeps it in staging memory: LLVM would make room for it by spilling the accumulator.
    """

    def __init__(self, k: Builder, sums: Fragment, blocks: Index) -> None:
        self._k, self._slots = k, [sums.slots[slot] for slot in sums.layout.slot_coords]
        self._is_compensated = arith.as_index(blocks).high > MOST_PLAIN_BLOCKS
        self._lanes = FragmentLayout.of(("lane", k.caps.lanes, LANE))
        self._places: list[View | Fragment]
        if k.caps.stages_in_cache:
            layout = Layout.dense(sums.type, Tile(slot=len(self._slots), lane=k.caps.lanes))
            memory = k.staging("total", layout.size_bytes(), k.caps.cache_line_bytes)
            staged, zero = (
                View.of("total", memory, layout),
                zeros(k, "zero", self._lanes, sums.type),
            )
            self._places = [*staged.tiles(self._lanes.tile)]
            for place in staged.tiles(self._lanes.tile):
                store(k, place, zero)
        else:
            self._places = [zeros(k, "total", self._lanes, sums.type) for _ in self._slots]

    def _each(self, writes: bool) -> Iterator[tuple[Slot, Slot]]:
        """Each register of the accumulator, with one that holds its total."""
        k = self._k
        for own, place in zip(self._slots, self._places, strict=True):
            total = load(k, place, self._lanes) if isinstance(place, View) else place
            yield own, total.slots[0]
            if writes and isinstance(place, View):
                store(k, place, total)

    def flush(self) -> None:
        k = self._k
        if k.in_flight:
            k.emit(Wait(Queue.MULTIPLY, 0, tuple(k.in_flight)))
        for own, total in self._each(writes=True):
            move_to_total(k, total, own, self._is_compensated)

    def finish(self, is_flushed: bool) -> None:
        """Leaves the whole sum in the accumulator."""
        for own, total in self._each(writes=False):
            self._k.assign(own, total if is_flushed else total + own)


def _cut(counts: Tile, block_steps: int) -> tuple[Tile, str, int] | None:
    """The loops outside a block, the one that blocks cut, and how many of its steps each takes."""
    outer, block_steps = counts, max(1, block_steps)
    for dim in reversed(list(counts)):
        outer = outer.without([dim])
        count = arith.as_index(counts[dim]).high
        if count > block_steps:
            return outer, dim, -(-count // -(-count // block_steps))
        block_steps //= max(count, 1)
    return None


def count_blocks(counts: Tile, block_steps: int) -> Index:
    """How many blocks a `blocked_nest` has, at most."""
    if (cut := _cut(counts, block_steps)) is None:
        return 1
    outer, dim, size = cut
    return outer.elements * arith.ceil_div(counts[dim], size)


@contextmanager
def blocked_nest(
    k: Builder,
    counts: Tile,
    block_steps: int,
    flush: Callable[[], None],
    starts: Coord | None = None,
) -> Iterator[Coord]:
    """A `nest` in blocks of up to `block_steps` steps. If there are several, `flush` follows
    each."""
    starts = starts or Coord()
    if (cut := _cut(counts, block_steps)) is None:
        with nest(k, counts, starts) as at:
            yield at
        return
    outer, dim, size = cut
    with nest(k, outer, starts) as at, k.loop("block", counts[dim], starts[dim], size) as first:
        ends = counts.without(outer) | {dim: values.minimum(first + size, counts[dim])}
        with nest(k, ends, starts | {dim: first}) as step:
            yield at | step
        flush()


@contextmanager
def summing_nest(k: Builder, sums: Fragment, counts: Tile, block_steps: int) -> Iterator[Coord]:
    """A `blocked_nest` whose body adds to `sums`, which holds the whole sum afterwards."""
    block_steps = UNBOUNDED if sums.type.is_integer else block_steps
    blocks = count_blocks(counts, block_steps)
    if blocks == 1:
        with nest(k, counts) as at:
            yield at
        return
    # Where the length varies, a sum that turns out to be short leaves a CPU's total alone.
    may_be_short = k.caps.stages_in_cache and arith.as_index(counts.elements).low <= block_steps
    is_long = arith.less(block_steps, counts.elements) if may_be_short else TRUE
    with k.guarded(is_long):
        total = _Total(k, sums, blocks)

    def flush() -> None:
        with k.guarded(is_long):
            total.flush()

    with blocked_nest(k, counts, block_steps, flush) as at:
        yield at
    with k.guarded(is_long):
        total.finish(is_flushed=True)


def every(k: Builder, steps: int, action: Callable[[], None]) -> Callable[[], None]:
    """A function for a loop's body, which then does the action once in so many steps."""
    taken = k.mutable("taken", 0, 0, steps - 1)

    def after_step() -> None:
        with k.when(taken + 1 < steps):
            k.assign(taken, taken + 1)
        with k.otherwise():
            k.assign(taken, 0)
            action()

    return after_step


@contextmanager
def summing_steps(
    k: Builder, sums: Fragment, steps: Index, block_steps: int
) -> Iterator[Callable[[], None]]:
    """The same for a loop of any shape, such as a pipeline, which goes inside this.

    It gives a function to call after each of the loop's `steps` additions to `sums`.
    """
    block_steps = max(1, block_steps)
    if sums.type.is_integer or arith.as_index(steps).high <= block_steps:
        yield lambda: None
        return
    total = _Total(k, sums, arith.ceil_div(steps, block_steps))
    yield every(k, block_steps, total.flush)
    total.finish(is_flushed=False)


def block_multiplies(instruction: MultiplyInstruction, block: int, terms: int) -> int:
    """How many multiplies, each of so many `terms`, make one block."""
    count = block_terms_of(instruction, block) // terms
    if short := instruction.longest_sum:  # the multiply has then made blocks of its own
        return max(count, _MOST_SHORT_SUMS // -(-terms // short))
    return count
