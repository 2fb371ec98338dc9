"""Long sums in a pipeline, and the accumulators that its multiplies add to.

A multiply's instruction adds into registers of its own type, float32, float64 or int32. A long
float sum is taken in blocks. An integer one is moved into wider totals before it could wrap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from tilewright.builder import fragment
from tilewright.builder.fragment import Fragment
from tilewright.builder.kernel import Builder
from tilewright.builder.long_sums import every, move_to_total, multiplying_steps
from tilewright.ir import values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.rounding import FLOAT32_BLOCK
from tilewright.ir.stmt import Queue, Wait
from tilewright.ir.types import S32, S64, Type
from tilewright.lang.elements import Elements
from tilewright.lang.held import Held, fragments_of
from tilewright.lang.products import Product
from tilewright.lang.record import Loop, Update
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.arithmetic import integers, operators
from tilewright.problems.arithmetic.numbers import Float, Integer, Number, convert
from tilewright.problems.arithmetic.promotion import to_float
from tilewright.tensor.fragment import FragmentLayout


def starts_the_sums(product: Product, number: int, start: Number) -> bool:
    """Whether the instruction can go on from this value. Otherwise it is added at the end."""
    if product.sum_type is not S32:
        return True
    reach = product.largest_sum(number)
    return isinstance(start, Integer) and start.magnitude + reach <= S32.limits[1]


def finished(
    product: Product, elements: Elements, number: int, start: Number, sums: Expr
) -> Number:
    """An accumulator's value after the pipeline, from that before it and the instruction's sums."""
    if product.sum_type is not S32:
        return Float((sums,))
    reach = product.largest_sum(number)
    if starts_the_sums(product, number, start):
        assert isinstance(start, Integer)
        return Integer((sums,), start.low - reach, start.high + reach)
    total = Integer((sums,), -reach, reach)
    return operators.apply("add", (total, start), elements.precision(number))


def running_sums(k: Builder, carried: Iterable[Held], loop: Loop) -> Callable[[], None]:
    """A function for the end of a turn, which now and then moves each block into its total."""
    pairs = [held.fragments for held in carried if operators.is_blocked(held.at(0))]

    def flush() -> None:
        for total, block in pairs:
            for slot in total.layout.slot_coords:
                move_to_total(k, total.slots[slot], block.slots[slot], is_compensated=True)

    if not pairs:
        return flush
    most = max(Counter(update.accumulator for update in loop.all(Update)).values())
    return every(k, max(1, FLOAT32_BLOCK // most), flush)


@contextmanager
def _widening_steps(
    k: Builder, sums: Fragment, total: Fragment, block_steps: int
) -> Iterator[Callable[[], None]]:
    def flush() -> None:
        if k.in_flight:
            k.emit(Wait(Queue.MULTIPLY, 0, tuple(k.in_flight)))
        fragment.map_elements(k, lambda x, y: x + values.cast(y, S64), total, sums, into=total)
        fragment.map_elements(k, lambda _: values.constant(0, S32), sums, into=sums)

    yield every(k, block_steps, flush)
    flush()


class Summing(ExitStack):
    """Goes around the pipeline, whose body calls `end_turn`. `results` hold once it is left."""

    def __init__(
        self,
        k: Builder,
        product: Product,
        elements: Elements,
        layout: FragmentLayout,
        starts: dict[int, Held],
        turns: Index,
        plan: MultiplyPlan,
    ) -> None:
        super().__init__()
        self.sums: dict[int, Fragment] = {}
        self.results: dict[int, Held] = {}
        self._after_steps: list[Callable[[], None]] = []
        for number, start in starts.items():
            goes_on = starts_the_sums(product, number, start.at(0))
            first = start if goes_on else Held(partial(integers.literal, 0))
            in_type = partial(_in_type, product.sum_type)
            (sums,) = (result,) = fragments_of(k, layout, in_type, [first], name="sums")
            pairs, block = product.accumulators[number], product.block_terms
            steps: AbstractContextManager[Callable[[], None]]
            if product.largest_sum(number) > S32.limits[1]:
                result = fragment.zeros(k, "total", layout, S64)
                steps = _widening_steps(k, sums, result, block // (pairs * plan.tile.extent("k")))
            else:
                steps = multiplying_steps(k, plan, sums, turns, block, pairs)
            self._after_steps.append(self.enter_context(steps))
            self.sums[number] = sums
            finish = partial(finished, product, elements, number)
            if goes_on:
                self.results[number] = Held(partial(finish, start.at(0)), (result,))
            else:
                self.results[number] = Held(
                    partial(_with_start, finish, start), (result, *start.fragments)
                )

    def end_turn(self) -> None:
        for after_step in self._after_steps:
            after_step()


def _in_type(type_: Type, x: Number) -> tuple[Expr]:
    return (convert(x.parts[0], S32) if type_ is S32 else to_float(x, type_),)


def _with_start(
    finish: Callable[[Number, Expr], Number], start: Held, sums: Expr, *parts: Expr
) -> Number:
    return finish(start.read(*parts), sums)
