"""Makes the innermost loop nests add to offsets instead of multiplying their indices.

An address becomes a scalar that the loops advance, plus lane terms and a constant, from a pointer
that has taken in the invariant terms. Each loop's increment also rewinds the loop inside it:
`4*i + 100*j + 1000*l`, with 8 trips of `i` and 3 of `j`, advances by 4, 68 and 700.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

from tilewright.ir import arith, values
from tilewright.ir.expr import ZERO, Binary, Buffer, Expr, Slot, Var, variable
from tilewright.ir.kernel import Kernel
from tilewright.ir.rewrite import rebuild, substitute
from tilewright.ir.stmt import (
    Alloc,
    AwaitMbarrier,
    Barrier,
    Block,
    For,
    MoveMatrices,
    Send2D,
    Set,
    Stmt,
    TmaCopy,
)
from tilewright.ir.types import INDEX, Kind
from tilewright.ir.walk import map_blocks, statements_of, transform
from tilewright.passes.analysis import (
    Loop,
    Message,
    Names,
    is_asynchronous_multiply,
    split_invariant,
    split_terms,
    varying_in,
)


def reduce_strength(kernel: Kernel) -> Kernel:
    names = Names.of(kernel)

    def visit(block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, For) and (loops := _nest_from(stmt)):
                result += _Nest(loops, names).reduced()
            else:
                result.append(map_blocks(stmt, visit))
        return tuple(result)

    return replace(kernel, body=visit(kernel.body))


def _nest_from(outermost: For) -> list[For]:
    """The perfect nest that starts here, outermost first; nothing if it is to be left alone."""
    loops = [outermost]
    while len(body := loops[-1].body) == 1 and isinstance(body[0], For):
        loops.append(body[0])
    # An offset would hold a register throughout an inner loop. In a pipelined loop, the vendor's
    # compiler does better from the plain indices.
    for stmt in statements_of(body):
        if isinstance(stmt, (Loop, TmaCopy, Barrier, AwaitMbarrier)) or is_asynchronous_multiply(
            stmt
        ):
            return []
    varying = varying_in(outermost)
    bounds = [bound for loop in loops for bound in (loop.start, loop.stop, loop.step)]
    return loops if all(varying.isdisjoint(bound.free) for bound in bounds) else []


def _overshooting(loop: For) -> Var:
    """The index with the step after its last trip, which an offset takes too."""
    start, step = loop.start, loop.step
    high = max(start.high, min(loop.index.high, loop.stop.high - 1) + step.high)
    return variable(
        loop.index.name, INDEX, start.low, high, math.gcd(start.multiple, step.multiple)
    )


class _Nest:
    def __init__(self, loops: list[For], names: Names) -> None:
        self._loops = loops
        self._names = names
        self._indices = {loop.index for loop in loops}
        self._varying = varying_in(loops[0])
        self._offsets: dict[Expr, Slot] = {}  # by the terms that each stands for
        self._index = cache(self._reduce_index)
        self._mask = cache(self._reduce_mask)

    def reduced(self) -> Block:
        body = transform(self._loops[-1].body, self._reduce_message)
        travelled: dict[Expr, Expr] = {}  # by a whole run of the loop inside
        for loop in reversed(self._loops):
            trips = values.maximum(arith.ceil_div(loop.stop - loop.start, loop.step), 0)
            for terms, slot in self._offsets.items():
                stride = substitute(
                    terms, {i: loop.step * (i is loop.index) for i in self._indices}
                )
                if (increment := stride - travelled.get(terms, 0)) is not ZERO:
                    body += (Set(slot, slot + increment),)
                travelled[terms] = stride * trips
            body = (replace(loop, body=body),)
        starts = {loop.index: loop.start for loop in self._loops}
        setup: list[Stmt] = []
        for terms, slot in self._offsets.items():
            setup += [Alloc(slot.buffer), Set(slot, substitute(terms, starts))]
        return (*setup, *body)

    def _reduce_message(self, stmt: Stmt) -> Block:
        if not isinstance(stmt, Message):
            return (stmt,)
        if isinstance(stmt, Send2D):
            stmt = replace(stmt, x=self._index(stmt.x), y=self._index(stmt.y))
        if not isinstance(stmt, MoveMatrices) and stmt.mask.operands:
            stmt = replace(stmt, mask=self._mask(stmt.mask))
        invariant, offset = split_invariant(self._index(stmt.offset), self._varying)
        return (replace(stmt, pointer=values.advance(stmt.pointer, invariant), offset=offset),)

    def _reduce_mask(self, mask: Expr) -> Expr:
        if mask.type.kind is Kind.INDEX:
            return self._index(mask)
        if isinstance(mask, Binary):
            return rebuild(mask, [self._mask(side) for side in mask.operands])
        return mask

    def _is_linear(self, atom: Expr) -> bool:
        moving = [f for f in arith.factors_of(atom) if not self._varying.isdisjoint(f.free)]
        return len(moving) == 1 and moving[0] in self._indices and atom.type.lanes == 1

    def _reduce_index(self, index: Expr) -> Expr:
        terms, rest = split_terms(index, self._is_linear)
        if not terms.operands:  # nothing, or a bare index, which its loop already counts
            return index
        if terms not in self._offsets:
            self._offsets[terms] = self._new_offset(terms)
            self._varying.add(self._offsets[terms].buffer)
        return self._offsets[terms] + rest

    def _new_offset(self, terms: Expr) -> Slot:
        span = substitute(terms, {loop.index: _overshooting(loop) for loop in self._loops})
        name = self._names.fresh("offset")
        return Slot(Buffer(name, INDEX, 1, low=span.low, high=span.high, multiple=span.multiple), 0)
