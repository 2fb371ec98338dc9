"""Gives each multiply an accumulator of its own, of the type that its instruction adds in.

    total = 0.5                            total = 0.5
    for part in pipeline:          ->      sums = total
        multiply(total, a, b)              for part in pipeline: multiply(sums, a, b)
                                           total = sums

The new one lives for the outermost loop in which nothing else touches the user's. If it cannot go
on
from the user's value, because integers might wrap or a float sum would grow too long, it starts
from zero and is added. So the user's accumulator is only ever assigned to, and has any type.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.rounding import block_terms
from tilewright.ir.types import F32, F64, S32, Kind, Type
from tilewright.lang.record import (
    Loop,
    Multiply,
    Read,
    Start,
    Statement,
    Store,
    Term,
    Update,
    Window,
)


def product_type(multiply: Multiply, real: Type) -> Type:
    types = [x.array.type for x in (multiply.a, multiply.b) if isinstance(x, Window)]
    if len(set(types)) > 1:
        raise KernelError(
            f"cannot multiply {types[0].numpy_name} by {types[1].numpy_name}: "
            "load one of them, and it is rounded to the other's type"
        )
    if types and types[0].kind is not Kind.FLOAT and (len(types) == 1 or types[0].bits > 8):
        raise KernelError(
            f"cannot multiply {types[0].numpy_name} here: integers must be two views of 8 bits"
        )
    return types[0] if types else real


def _sum_type(product: Type) -> Type:
    return F64 if product is F64 else F32 if product.kind is Kind.FLOAT else S32


def _inputs(*numbers: int, dims: frozenset[str]) -> Term:
    """A value, or the sum of two."""
    leaves = tuple(("input", number) for number in numbers)
    return Term((*leaves, ("add", 0, 1))[: 2 * len(numbers) - 1], (), dims)


def _within(statement: Statement) -> list[Statement]:
    return [statement, *statement.walk()] if isinstance(statement, Loop) else [statement]


class _Separating:
    def __init__(self, launch: Loop, real: Type) -> None:
        self._real, self._numbers = real, itertools.count(-1, -1)  # apart from the record's
        self._starts = {start.number: start for start in launch.all(Start)}
        self._stored = {store.window.array.type for store in launch.all(Store)}
        self._loops = launch.all(Loop)
        self._sizes = {dim: n for loop in self._loops for dim, n in loop.sizes.items()}

    def _type(self, multiply: Multiply) -> Type:
        with multiply.line.to_blame():
            return product_type(multiply, self._real)

    def _terms(self, multiplies: list[Multiply]) -> int:
        """The most that these add to each element, over all the loops around them."""
        start, total = self._starts[multiplies[0].accumulator], 0
        for x in multiplies:
            around = (loop for loop in self._loops if x in loop.walk() and start not in loop.walk())
            dims = (x.a.dims | x.b.dims).union(*(loop.sizes for loop in around)) - start.dims
            total += arith.as_index(arith.product(self._sizes.get(d, 1) for d in dims)).high
        return total

    def _reach(self, multiplies: list[Multiply]) -> int:
        """How large an integer sum could be; 0 for floats, which do not wrap."""
        type_ = self._type(multiplies[0])
        return max(map(abs, type_.limits)) ** 2 * self._terms(multiplies) if type_.is_integer else 0

    def _only_multiplied(self, statement: Statement, taken: set[int]) -> Iterator[list[Multiply]]:
        """The multiplies of each accumulator that can have one of the instruction's type here."""
        inside = _within(statement)
        touched = {x.accumulator for x in inside if isinstance(x, Read | Update)}
        touched |= {x.number for x in inside if isinstance(x, Start)} | taken
        groups: dict[int, list[Multiply]] = {}
        for x in inside:
            if isinstance(x, Multiply) and x.accumulator not in touched:
                groups.setdefault(x.accumulator, []).append(x)
        for group in groups.values():
            is_alike = len({(self._type(x), x.reduced_precision) for x in group}) == 1
            if isinstance(statement, Multiply) or (
                is_alike and self._reach(group) <= S32.limits[1]
            ):
                yield group

    def _around(
        self, group: list[Multiply], is_repeated: bool
    ) -> tuple[int, list[Statement], list[Statement]]:
        """The new accumulator's number, and the statements that go before its loop and after it."""
        start, product, line = (
            self._starts[group[0].accumulator],
            self._type(group[0]),
            group[0].line,
        )
        type_, own, dims = _sum_type(product), start.number, start.dims
        block = min(block_terms(type_, x, product.bits == 8) for x in self._stored)
        number, old, new = itertools.islice(self._numbers, 3)
        read, reach = Read(old, own, line=line), min(self._reach(group), S32.limits[1])
        goes_on = not type_.is_integer and not (is_repeated and self._terms(group) > block)
        goes_on &= start.type in (None, type_)
        first = _inputs(old, dims=dims) if goes_on else Term.of(0)
        fresh = Start(number, first, type_, dims, block, reach, line=line)
        total = _inputs(new, dims=dims) if goes_on else _inputs(old, new, dims=dims)
        after = [Read(new, number, line=line), Update(own, total, line=line)]
        return (number, [read, fresh], after) if goes_on else (number, [fresh], [read, *after])

    def loop(self, loop: Loop, renamed: dict[int, int]) -> Loop:
        body: list[Statement] = []
        own = {x.number for x in loop.body if isinstance(x, Start)}
        for statement in loop.body:
            inner, ending = dict(renamed), []
            for group in self._only_multiplied(statement, set(renamed)):
                accumulator = group[0].accumulator
                inner[accumulator], before, after = self._around(group, accumulator not in own)
                body += before
                ending += after
            if isinstance(statement, Loop):
                statement = self.loop(statement, inner)
            elif isinstance(statement, Multiply):
                statement = replace(statement, accumulator=inner[statement.accumulator])
            body += statement, *ending
        return replace(loop, body=body)


def with_own_sums(launch: Loop, real: Type) -> Loop:
    return _Separating(launch, real).loop(launch, {})
