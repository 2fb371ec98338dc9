"""The form in which a pipeline carries each accumulator from one turn to the next.

Outside a loop a value's type follows from its operands. A loop needs one type for all its turns, so
its body is run on stand-in values until the types settle. An integer gets the range that all the
turns together could reach: adding a uint8 in each of 1,000 turns gives 0 to 255,000. A float that
is added to in many turns is summed in blocks.
"""

from __future__ import annotations

import itertools
import math

from tilewright.ir import arith
from tilewright.ir.expr import Expr, variable
from tilewright.ir.rounding import block_terms
from tilewright.ir.types import BOOL, F64, S32, S64
from tilewright.lang import record
from tilewright.lang.elements import Elements, joined, like, parts_like
from tilewright.lang.record import Loop
from tilewright.problems.arithmetic import integers, operators
from tilewright.problems.arithmetic.numbers import Condition, Float, Integer, Number, Origin
from tilewright.problems.formula import LEAVES
from tilewright.tensor.tile import Tile
from tilewright.tiles.lines import Mistake

_TRIAL_ROUNDS = 2  # that a maximum or a mask needs to settle


def _stand_in(form: Number) -> Number:
    """Like the form, but in variables, so that nothing is taken for a constant."""
    parts = form.parts
    if isinstance(form, Integer):
        parts = integers.parts_within(integers.literal(form.low), form.low, form.high)
    return like(form, *(variable("part", part.type.scalar) for part in parts))


def turns_of(loop: Loop, extents: Tile) -> int:
    """At most."""
    return math.prod(-(-arith.as_index(n).high // extents.extent(d)) for d, n in loop.sizes.items())


def terms_in(reduce: record.Reduce, launch: Loop, extents: Tile) -> int:
    """At most. A reduction takes one part of a pipeline's dimension, but all of a tile's."""
    return math.prod(arith.as_index((extents | launch.sizes)[dim]).high for dim in reduce.dims)


class Carrying:
    """`forms[loop]` has the accumulators that the loop changes.

    `results` are the expressions that the launch computes, on stand-ins.
    """

    def __init__(
        self,
        launch: Loop,
        elements: Elements,
        extents: Tile,
    ) -> None:
        self._launch, self._elements, self._extents = launch, elements, extents
        self._values: dict[int, Number] = {}
        self.forms: dict[Loop, dict[int, Number]] = {}
        self.results: list[Expr] = []
        self._block(launch)

    def _term(self, statement: record.Statement, term: record.Term) -> Number:
        return self._elements.term(statement, term, self._values.__getitem__)

    def _block(self, loop: Loop) -> None:
        for statement in loop.body:
            with statement.line.to_blame():
                self._statement(statement)

    def _statement(self, statement: record.Statement) -> None:
        elements, known = self._elements, self._values
        match statement:
            case Loop():
                self._loop(statement)
            case record.Load(number, window):
                exists = variable("exists", BOOL) if window.fill else None
                known[number] = elements.loaded(statement, variable("x", window.array.type), exists)
            case record.Position(number):
                known[number] = _stand_in(elements.position(statement))
            case record.Start(number, term, type_) if statement.block_terms and type_:
                self.results.append(elements.first_sum(statement, self._term(statement, term)))
                known[number] = elements.sums(statement, variable("sums", type_))
            case record.Start(number, term) | record.Update(number, term):
                value = elements.assigned(number, self._term(statement, term))
                known[number] = like(value, *value.parts)
            case record.Read(number, accumulator):
                known[number] = known[accumulator]
            case record.Reduce(number, term):
                x, terms = (
                    self._term(statement, term),
                    terms_in(statement, self._launch, self._extents),
                )
                parts = [part for part, _ in elements.addends(statement, x, terms)]
                known[number] = elements.reduced(statement, x, terms, *parts)
            case record.Multiply(_, a, b):
                for factor in (a, b):
                    if isinstance(factor, record.Term):
                        self.results.append(elements.factor(self._term(statement, factor)))
            case record.Store(_, term):
                self.results.append(elements.stored(statement, self._term(statement, term)))

    def _loop(self, loop: Loop) -> None:
        own = {start.number for start in loop.all(record.Start)}
        updates = {x.accumulator: x for x in loop.all(record.Update) if x.accumulator not in own}
        entry = {number: self._values[number] for number in updates}
        forms = dict(entry)
        for round_ in itertools.count():
            self._values |= {number: _stand_in(form) for number, form in forms.items()}
            self._block(loop)
            before, is_late = dict(forms), round_ > _TRIAL_ROUNDS + 4 + len(forms)
            for number, form in before.items():
                grown = self._grown(loop, number, entry[number], form, round_)
                if grown is None or (
                    is_late and isinstance(grown, Integer) and _stand_in(grown) != form
                ):
                    grown = self._unbounded(updates[number])
                forms[number] = _stand_in(grown)
            if forms == before:
                break
        for number, form in forms.items():
            ends = (entry[number], self._values[number])
            self.results += [part for x in ends for part in parts_like(form, x)]
        self.forms[loop] = self._with_blocks(loop, forms)
        self._values |= {n: joined(x) for n, x in self.forms[loop].items()}

    def _with_blocks(self, loop: Loop, forms: dict[int, Number]) -> dict[int, Number]:
        """With a second part for each float whose rounding errors would pile up."""
        turns = turns_of(loop, self._extents)
        adds = [update.accumulator for update in loop.all(record.Update)]
        long = {
            number: like(form, *form.parts * 2)
            for number, form in forms.items()
            if isinstance(form, Float)
            and turns * adds.count(number) > block_terms(form.type, form.type)
        }
        if not long:
            return forms
        self._values |= forms | long
        self._block(loop)
        return forms | {n: form for n, form in long.items() if len(self._values[n].parts) == 2}

    def _unbounded(self, update: record.Update) -> Number:
        if self._elements.is_declared(update.accumulator):
            raise Mistake(
                update.line,
                "this integer accumulator could grow without bound from turn to turn: "
                "limit it with tw.clip, & or %, or give it a float dtype",
            )
        return Float((variable("part", F64),), Origin.INTEGERS)

    def _grown(
        self, loop: Loop, number: int, entry: Number, form: Number, round_: int
    ) -> Number | None:
        """A form that also holds what one more turn has made of this one; None if none can."""
        after, precision = self._values[number], self._elements.precision(number)
        either = (Condition((variable("first", BOOL),)), form, after)
        union = self._elements.assigned(number, operators.apply("where", either, precision))
        if not (isinstance(union, Integer) and isinstance(form, Integer)) or round_ < _TRIAL_ROUNDS:
            return union
        if (union.low, union.high) == (form.low, form.high):
            return union
        if (step := self._step(loop, number)) is not None:
            reach = operators.as_integer(entry).magnitude + step * turns_of(loop, self._extents)
            low, high = -reach, reach
        elif union.fits(S64):  # a remainder or a clip may yet bound it
            low, high = (S32 if union.fits(S32) else S64).limits
        else:
            return None
        low = min(low, form.low) if union.low < form.low else form.low
        high = max(high, form.high) if union.high > form.high else form.high
        return Integer((), low, high)

    def _step(self, loop: Loop, number: int) -> int | None:
        """The most that one turn can add to an accumulator's size; None if it may multiply it."""
        reads = {read.number for read in loop.all(record.Read) if read.accumulator == number}
        zero, step = integers.literal(0), 0
        for update in (x for x in loop.all(record.Update) if x.accumulator == number):
            if _gain(update.term, reads) > 1:
                return None
            alone = self._elements.term(
                update, update.term, lambda n: zero if n in reads else self._values[n]
            )
            step += operators.as_integer(self._elements.assigned(number, alone)).magnitude
        return step


def _gain(term: record.Term, reads: set[int]) -> float:
    """How many times the size of these inputs can be in the size of the term."""
    gains: list[float] = []
    for name, *fields in term.formula:
        own = [] if name in LEAVES else [gains[position] for position in fields]
        if name in LEAVES or name in operators.COMPARISONS:
            gains.append(name == "input" and fields[0] in reads)
        elif name in ("add", "sub"):
            gains.append(sum(own))
        elif name in ("neg", "abs", "relu", "minimum", "maximum", "where"):
            gains.append(max(own[-2:]))
        else:
            gains.append(math.inf if any(own) else 0)
    return gains[-1]
