"""From a recorded loop over tiles to a tile program: each value gets its types.

The record has formulas, whose types follow NumPy's rules and depend on what loops carry. The tile
IR has typed terms. A value of several parts, such as a very wide integer, becomes several values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from tilewright.ir import values
from tilewright.ir.expr import Expr, Var
from tilewright.ir.rounding import FLOAT32_BLOCK
from tilewright.lang import record
from tilewright.lang.carrying import Carrying, terms_in
from tilewright.lang.elements import Elements, Setting, joined, like, parts_like
from tilewright.lang.record import Loop
from tilewright.lang.sums import product_type
from tilewright.problems.arithmetic import operators
from tilewright.problems.arithmetic.numbers import Number
from tilewright.tensor.tile import Tile
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.nest import Nest
from tilewright.tiles.writer import Writer


class _Translating:
    def __init__(self, launch: Loop, setting: Setting, extents: Tile) -> None:
        self._launch, self._setting, self._extents = launch, setting, extents
        self._t, self._elements = Writer(), Elements(launch, setting)
        self._forms = Carrying(launch, self._elements, extents).forms
        self._starts = {start.number: start for start in launch.all(record.Start)}
        self._values: dict[int, Number] = {}
        self._sums: dict[int, Var] = {}  # the accumulators of multiplies
        self._carried: set[Var] = set()
        self._loops = [launch]
        self._broadcast: set[int] = set()  # values whose terms may lack some of their dimensions

    def program(self) -> ir.TileProgram:
        self._block(self._launch)
        self._t.line = self._launch.line
        return self._t.program(self._setting.name, Nest.over(self._launch.sizes, self._extents))

    def _block(self, loop: Loop) -> None:
        for statement in loop.body:
            self._t.line = statement.line
            with statement.line.to_blame():
                self._statement(statement)

    def _term(self, statement: record.Statement, term: record.Term) -> Number:
        return self._elements.term(statement, term, self._values.__getitem__)

    def _inside(self, dims: Iterable[str]) -> Expr:
        """Whether an element lies before the ends of these dimensions."""
        sizes = Tile(item for loop in self._loops for item in loop.sizes.items())
        return ir.before_ends(sizes.only(dims))

    def _kept(self, part: Expr) -> Expr:
        """In registers, unless it is cheap to say again and will not change."""
        is_plain = not part.free or (isinstance(part, Var) and part not in self._carried)
        return (
            part
            if is_plain or part.free <= {*self._setting.scalars.values()}
            else self._t.map(part)
        )

    def _inherit(self, number: int, inputs: list[int], is_broadcast: bool = False) -> None:
        is_broadcast |= not self._broadcast.isdisjoint(inputs)
        self._broadcast = self._broadcast | {number} if is_broadcast else self._broadcast - {number}

    def _statement(self, x: record.Statement) -> None:
        t, elements, known = self._t, self._elements, self._values
        match x:
            case Loop():
                self._loop(x)
            case record.Load(number, window):
                masks = window.view.indexing.masks_over_dims
                exists = values.all_of(mask.test for mask in masks) if window.fill else None
                known[number] = elements.loaded(x, t.load(window.view), exists)
            case record.Position(number):
                known[number] = elements.position(x)
            case record.Start(number, term, _, dims, block_terms) if block_terms:
                first = elements.first_sum(x, self._term(x, term))
                self._sums[number] = t.accumulator(sorted(dims), first, block_terms)
                known[number] = elements.sums(x, self._sums[number])
            case record.Start(number, term) | record.Update(number, term):
                value = elements.assigned(number, self._term(x, term))
                known[number] = like(value, *map(self._kept, value.parts))
                self._inherit(number, term.inputs, term.dims != self._starts[number].dims)
            case record.Read(number, accumulator):
                known[number] = known[accumulator]
                self._inherit(number, [accumulator])
            case record.Reduce():
                known[x.number] = self._reduce(x)
                self._inherit(x.number, x.term.inputs)
            case record.Multiply():
                a, b = (self._operand(x, factor) for factor in (x.a, x.b))
                reduced = x.reduced_precision
                t.add(ir.Multiply(self._sums[x.accumulator], a, b, reduced_precision=reduced))
            case record.Store(window, term):
                # A store that is made again must not be overtaken by the asynchronous one before.
                repeats = any(loop.sizes.without(window.sizes) for loop in self._loops[1:])
                stored = elements.stored(x, self._term(x, term))
                t.store(window.view, stored, ir.Directly() if repeats else None)

    def _reduce(self, x: record.Reduce) -> Number:
        value, terms = self._term(x, x.term), terms_in(x, self._launch, self._extents)
        parts = (
            self._t.reduce(
                values.select(self._inside(x.dims), part, neutral), x.dims, Combine(x.op)
            )
            for part, neutral in self._elements.addends(x, value, terms)
        )
        return self._elements.reduced(x, value, terms, *parts)

    def _operand(self, x: record.Multiply, factor: record.Factor) -> ir.Operand:
        if isinstance(factor, record.Window):
            return factor.view
        value = self._elements.factor(self._term(x, factor))
        # Past the end of the sum, the other operand's zero would not cancel an infinity.
        summed = factor.dims - self._starts[x.accumulator].dims
        # A test along every dimension gives the term those that it lacks.
        is_whole = self._broadcast.isdisjoint(factor.inputs)
        inside = self._inside(sorted(summed if is_whole else factor.dims))
        return values.cast(values.select(inside, value, 0), product_type(x, self._setting.real))

    def _loop(self, loop: Loop) -> None:
        t, known, carried = self._t, self._values, {}
        for number, form in self._forms[loop].items():
            dims = sorted(self._starts[number].dims)
            carried[number] = [t.accumulator(dims, x) for x in parts_like(form, known[number])]
            known[number] = like(form, *carried[number])
            self._carried.update(carried[number])
            self._broadcast.discard(number)
        self._loops.append(loop)
        with t.loop(Nest.over(loop.sizes, self._extents), loop.stages or 0):
            self._block(loop)
            t.line = loop.line
            for number, form in self._forms[loop].items():
                for part, new in zip(carried[number], parts_like(form, known[number]), strict=True):
                    t.update(part, new)
            blocked = [
                carried[n] for n, form in self._forms[loop].items() if operators.is_blocked(form)
            ]
            if blocked:
                most = max(Counter(x.accumulator for x in loop.all(record.Update)).values())
                t.add(ir.Carry(tuple((a, b) for a, b in blocked), max(1, FLOAT32_BLOCK // most)))
        self._loops.pop()
        for number, form in self._forms[loop].items():
            known[number] = joined(like(form, *carried[number]))
            self._carried.difference_update(carried[number])
            self._broadcast.discard(number)


def tile_program(launch: Loop, setting: Setting, extents: Tile) -> ir.TileProgram:
    """For a launch whose multiplies have accumulators of their own: see `sums`."""
    return _Translating(launch, setting, extents).program()
