"""Decides which lane holds which element of each value. Nothing is asked of the writer.

A product fixes its accumulator's distribution, and every other value takes that of a product which
has all its dimensions. So a row's maximum lies in the lanes that hold the row, and scores become
the
next product's operand where they are. Only if that product wants them in other lanes do they pass
through staging memory. An operand that is computed from loads alone is dealt out to the whole
group.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.builder.multiply import operand_layout
from tilewright.ir.expr import Expr, Var, variable
from tilewright.ir.types import F32, Type
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.copy import contiguous_dim
from tilewright.plan.reorder import same_lanes
from tilewright.tensor.fragment import COPIES, LANE, SLOT, SUBGROUP, Digit, FragmentLayout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.dimensions import Dimensions
from tilewright.tiles.lines import blaming
from tilewright.tiles.products import Distribution, MatrixProduct
from tilewright.tiles.staging import AsOperand


def run_length(caps: Capabilities, type_: Type) -> int:
    """How many neighbours a lane should hold, to move them together."""
    return max(1, caps.linear.slot_bytes // type_.bytes)


def dealt(tile: Tile, run: int, lanes: int, subgroups: int = 1) -> FragmentLayout:
    """From the first dimension on: a run for each lane, then the lanes, then the subgroups."""
    layout, left = FragmentLayout(), {dim: tile.extent(dim) for dim in tile}
    for level, count, dims in (
        (SLOT, run, list(left)[:1]),
        (LANE, lanes, list(left)),
        (SUBGROUP, subgroups, list(left)[::-1]),
    ):
        for dim in dims:
            size = math.gcd(count, left[dim])
            layout = layout.repeated(dim, size, level)
            left[dim], count = left[dim] // size, count // size
        if level is not SLOT:
            layout = layout.repeated(COPIES, count, level)
    return layout.covering(Tile(reversed(list(tile.items()))))


def _widened(layout: FragmentLayout, more: Tile, run: int) -> FragmentLayout:
    """With further dimensions, along the first of which go any lanes that held only copies."""
    dim = next(iter(more))
    spare = [d for d in layout.digits if d.dim == COPIES and d.level is LANE]
    lanes = math.prod(digit.size for digit in spare)
    if more.extent(dim) % lanes == 0:
        kept = FragmentLayout(tuple(digit for digit in layout.digits if digit not in spare))
        kept = kept.repeated(dim, math.gcd(run, more.extent(dim) // lanes))
        layout = FragmentLayout(
            (*kept.digits, *(Digit(dim, d.size, LANE, d.stride) for d in spare))
        )
    return layout.covering(more)


def _covered(home: Distribution) -> set[str]:
    return {*home.product.m, *home.product.n} if home.product else {*home.layout.tile}


class _Distributing:
    def __init__(self, program: ir.TileProgram, caps: Capabilities) -> None:
        self._program, self._caps, self._dimensions = program, caps, Dimensions(program)
        self._of: dict[Var, Distribution] = {
            x.written[0]: x.product.distribution
            for x in ir.find(program.body, ir.Multiply)
            if isinstance(x.product, MatrixProduct)
        }
        self._homes = [*self._of.values(), *filter(None, [program.home]), *program.other_homes]
        self._loads = {load.value: load for load in ir.find(program.body, ir.Load)}
        self._of |= {value: x for value, load in self._loads.items() for x in load.distributions}
        self._views = {
            feed.staged: feed.source for x in ir.find(program.body, ir.Loop) for feed in x.feeds
        } | {feed.staged: feed.source for feed in program.resident}
        self._wanted: dict[Var, dict[Distribution, None]] = {value: {} for value in self._loads}
        self._count = 0

    def _home(self, dims: frozenset[str]) -> Distribution:
        extents = self._dimensions.extents
        wide = {dim for dim in dims if extents[dim] != 1}
        home = max(self._homes, key=lambda home: len(wide & _covered(home)))
        own = home.projected(dims)
        if home.product and (more := extents.only(sorted(wide - _covered(home)))):
            return replace(own, layout=_widened(own.layout, more, run_length(self._caps, F32)))
        return own

    def _using(self, term: Expr, distribution: Distribution) -> Distribution:
        for value in self._dimensions.values_in(term):
            if value in self._wanted:
                self._wanted[value][distribution.projected(self._dimensions.of(value))] = None
        return distribution

    def _dealt_operand(self, term: Expr, product: MatrixProduct, side: str) -> Distribution:
        """Lanes lie along the dimension in which the sources are contiguous, if it can be staged
        so."""
        (rows,), (terms,), instruction = product.roles[side], product.k, product.plan.instruction
        sources = (self._loads[value].source for value in self._dimensions.values_in(term))
        views = (self._views.get(x) if isinstance(x, ir.Staged) else x for x in sources)
        along = {
            contiguous_dim(view)
            for view in views
            if isinstance(view, View) and rows in view.sizes and terms in view.sizes
        }
        is_turned = rows in along and (instruction.transposes or not instruction.asynchronous)
        tile = self._dimensions.extents.only([rows, terms] if is_turned else [terms, rows])
        run = run_length(self._caps, term.type)
        return Distribution(dealt(tile, run, self._caps.lanes, self._program.subgroups))

    def _from_registers(self, held: Distribution, product: MatrixProduct) -> MatrixProduct | None:
        """The product that takes its `a` from these very lanes, if there is one."""
        name = product.plan.instruction.name
        instruction = self._caps.chained.get(name, product.plan.instruction)
        if instruction.a is None or not instruction.spelling or instruction.longest_sum:
            return None
        chained = replace(product, plan=replace(product.plan, instruction=instruction))
        layout, wanted = held.layout.renamed(product.names), operand_layout(chained.plan, "m")
        return chained if layout.tile == wanted.tile and same_lanes(layout, wanted) else None

    def _multiply(self, x: ir.Multiply, product: MatrixProduct) -> Iterator[ir.Statement]:
        for side, field in (("m", "a"), ("n", "b")):
            term = getattr(x, field)
            if not isinstance(term, Expr) or self._is_operand(term, product, side):
                continue
            is_loaded = all(value in self._loads for value in self._dimensions.values_in(term))
            dims = frozenset((*product.roles[side], *product.k))
            held = self._dealt_operand(term, product, side) if is_loaded else self._home(dims)
            self._count += 1
            value = variable(f"%operand_{self._count}", term.type)
            yield ir.Map(value, term, distribution=self._using(term, held), line=x.line)
            if side == "m" and not is_loaded and (chained := self._from_registers(held, product)):
                x = replace(x, a=value, product=chained)
            else:
                staged = ir.Staged(f"operand_{self._count}", tuple(sorted(dims)))
                yield ir.Stage(staged, value, AsOperand(product, side), line=x.line)
                x = replace(x, a=staged) if side == "m" else replace(x, b=staged)
        yield x

    def _is_operand(self, term: Expr, product: MatrixProduct, side: str) -> bool:
        """Whether its writer has already put it where the instruction wants it."""
        held = self._of.get(term) if isinstance(term, Var) else None
        if (
            held is None
            or (product.plan.instruction.a, product.plan.instruction.b)[side == "n"] is None
        ):
            return False
        return held.layout == operand_layout(product.plan, side)

    def _statement(self, x: ir.Statement) -> Iterator[ir.Statement]:
        match x:
            case ir.Scope():
                yield replace(x, body=self.block(x.body))
            case ir.Computation():
                dims = frozenset(x.dims) if isinstance(x, ir.Start) else self._dimensions.of(x.term)
                own = self._of.get(x.value) or x.distribution or self._home(dims)
                self._of[x.value] = own
                yield replace(x, distribution=self._using(x.term, own))
            case ir.Update():
                self._using(x.term, self._of[x.accumulator])
                yield x
            case ir.Multiply(product=MatrixProduct() as product):
                yield from self._multiply(x, product)
            case ir.Store() if not isinstance(x.method, ir.AsCopy):
                own = x.distribution or self._home(self._dimensions.of(x.target))
                for term in x.terms:
                    self._using(term, own)
                yield replace(x, distribution=own)
            case _:
                yield x

    def block(self, block: ir.Block) -> ir.Block:
        new: list[ir.Statement] = []
        for statement in block:
            with blaming(statement.line):
                new += self._statement(statement)
        return tuple(new)

    def loaded(self, x: ir.Statement) -> ir.Statement:
        if isinstance(x, ir.Load) and not x.distributions:
            return replace(x, distributions=tuple(self._wanted[x.value]))
        return x


def distribute(program: ir.TileProgram, caps: Capabilities) -> ir.TileProgram:
    distributing = _Distributing(program, caps)
    body = distributing.block(program.body)
    return replace(program, body=ir.rewrite_each(body, distributing.loaded))
