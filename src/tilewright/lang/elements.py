"""What a launch's statements compute for one element, by the rules of `problems.arithmetic`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.errors import KernelError
from tilewright.ir import values
from tilewright.ir.expr import Expr, Var
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import BOOL, F32, S32, S64, Kind, Type
from tilewright.lang import record
from tilewright.lang.record import Loop, Statement, Term, Window
from tilewright.problems import formula
from tilewright.problems.arithmetic import floats, integers, operators
from tilewright.problems.arithmetic.numbers import (
    Condition,
    Float,
    Integer,
    Number,
    Origin,
    element,
)
from tilewright.problems.arithmetic.promotion import Precision, float_type, to_float, to_rough_float
from tilewright.tensor.loaded import bounded
from tilewright.tensor.tile import Tile, index_of
from tilewright.tiles.combine import Combine


@dataclass(frozen=True)
class Setting:
    """What every launch of a kernel shares.

    No float is computed in less than `real`, and Python's floats are given in `number_type`.
    `scalars` has the float arguments by value number, and `booleans` the names of the bool arrays.
    """

    name: str
    scalars: Mapping[int, Var]
    real: Type
    number_type: Type = F32
    booleans: frozenset[str] = frozenset()
    numpy_scalars: Mapping[int, str] = field(default_factory=dict)  # their types, by value number


def terms_of(statement: Statement) -> list[Term]:
    return [x for x in vars(statement).values() if isinstance(x, Term)]


class Elements:
    def __init__(self, launch: Loop, setting: Setting) -> None:
        self._setting = setting
        self._declared = {start.number: start.type for start in launch.all(record.Start)}
        own = {start.number for start in launch.all(record.Start) if start.block_terms}
        self._read = {read.number: read.accumulator for read in launch.all(record.Read)}
        # The values in which float32 may not stand in for float64. Uses come before their
        # definitions only through accumulators, so a few rounds settle them.
        self._exact = {
            n
            for n, type_ in self._declared.items()
            if type_ and formula.shows_float32(type_) and n not in own
        }
        before = None
        while before != self._exact:
            before = set(self._exact)
            for statement in reversed(list(launch.walk())):
                if isinstance(statement, record.Read) and statement.number in self._exact:
                    self._exact.add(statement.accumulator)
                for term in terms_of(statement):
                    self._exact |= formula.exact_inputs(
                        term.formula, self._exact_in(statement, term)
                    )

    def _is_exact(self, statement: Statement) -> bool:
        match statement:
            case record.Store(window):
                return formula.shows_float32(window.array.type) or self._is_bool(window)
            case record.Start(number) | record.Update(number) | record.Reduce(number):
                return number in self._exact
        return False

    def _exact_in(self, statement: Statement, term: Term) -> frozenset[int]:
        is_exact = self._is_exact(statement)
        is_whole = isinstance(statement, record.Store) and statement.window.array.type.is_integer
        return formula.exact_positions(term.formula, is_exact, is_whole and not is_exact)

    def _is_bool(self, window: Window) -> bool:
        return window.array.name in self._setting.booleans

    def precision(self, number: int) -> Precision:
        return Precision(self._setting.real, number in self._exact)

    def term(self, statement: Statement, term: Term, get: Callable[[int], Number]) -> Number:
        """`get` gives each value that is no float argument."""
        setting = self._setting

        def given(number: int) -> Number:
            if number in setting.scalars:
                return formula.scalar(
                    setting.scalars[number], setting.numpy_scalars.get(number, "")
                )
            # A running sum keeps its two parts only on the way to its own next value.
            is_own = (
                isinstance(statement, record.Update)
                and self._read.get(number) == statement.accumulator
            )
            return get(number) if is_own else joined(get(number))

        numbers = [values.constant(number, setting.number_type) for number in term.numbers]
        exact = self._exact_in(statement, term)
        return formula.evaluate(term.formula, given, numbers, setting.real, exact)

    def loaded(self, load: record.Load, x: Expr, exists: Expr | None = None) -> Number:
        """`exists` is needed for a view whose padding is not zero."""
        inside = element(x, self._is_bool(load.window))
        if exists is None:
            return inside
        fill = self.term(load, Term.of(load.window.fill or 0), lambda _: inside)
        choice = (Condition((exists,)), inside, fill)
        return operators.apply("where", choice, self.precision(load.number))

    def position(self, x: record.Position) -> Number:
        parts = Tile(item for dimension in x.dimensions for item in dimension.parts.items())
        digits = (d.parts.unravel(index_of(d.name)) for d in x.dimensions if d.name not in d.parts)
        value = substitute(x.value, {index_of(p): at for each in digits for p, at in each.items()})
        reach = bounded(x.value, parts)
        type_ = S32 if S32.limits[0] <= reach.low and reach.high <= S32.limits[1] else S64
        return Integer((values.cast(value, type_),), reach.low, reach.high)

    def first_sum(self, start: record.Start, x: Number) -> Expr:
        """What a multiply's accumulator starts from."""
        assert start.type
        return values.constant(0, S32) if start.type is S32 else to_float(x, start.type)

    def sums(self, start: record.Start, x: Expr) -> Number:
        """A multiply's accumulator."""
        return element(x, largest=start.reach)

    def stored(self, store: record.Store, x: Number) -> Expr:
        type_ = BOOL if self._is_bool(store.window) else store.window.array.type
        return operators.to_store(x, type_, Precision(self._setting.real, self._is_exact(store)))

    def factor(self, x: Number) -> Expr:
        """An operand of a multiply, before it is rounded to the product's type."""
        return to_rough_float(x) if self._setting.real is F32 else to_float(x, self._setting.real)

    def assigned(self, accumulator: int, x: Number) -> Number:
        """As an accumulator holds it. An integer is never narrowed, whatever the dtype."""
        type_ = self._declared[accumulator]
        if type_ is None or (isinstance(x, Float) and x.type is type_ and x.origin is Origin.ARRAY):
            return x
        if type_.kind is Kind.FLOAT:
            if not operators.is_blocked(x):
                return Float((to_float(x, type_),))
            total, block = x.parts
            rounded = values.cast(total, type_)
            lost = floats.if_finite(total - values.cast(rounded, total.type))
            return Float((rounded, values.cast(block + lost, type_)))
        if isinstance(x, Float):
            return element(values.cast(x.parts[0], type_))
        return operators.as_integer(x)

    def is_declared(self, accumulator: int) -> bool:
        return self._declared[accumulator] is not None

    def addends(self, reduce: record.Reduce, x: Number, terms: int) -> list[tuple[Expr, Expr]]:
        """Parts of `x` that are reduced one by one, each with its neutral value."""
        if isinstance(x, Float):
            type_ = float_type((x, Condition(())), self.precision(reduce.number), scales=False)[0]
            parts: Sequence[Expr] = (to_float(x, type_),)
        elif reduce.op == "sum":
            parts = integers.columns_of(operators.as_integer(x), terms)
        elif len(parts := operators.as_integer(x).parts) > 1:
            raise KernelError(
                f"the {reduce.op} of integers that could pass 64 bits is not supported: "
                "limit them with tw.clip, or make them floats by multiplying with 1.0"
            )
        return [(part, Combine(reduce.op).neutral(part.type.scalar)) for part in parts]

    def reduced(self, reduce: record.Reduce, x: Number, terms: int, *parts: Expr) -> Number:
        """From the reductions of the `addends` of so many values like `x`."""
        if isinstance(x, Float):
            return Float(
                parts, float_type((x, Condition(())), self.precision(reduce.number), False)[1]
            )
        whole = operators.as_integer(x)
        if reduce.op == "sum":
            low, high = min(0, whole.low * terms), max(0, whole.high * terms)
            return integers.from_columns(parts, low, high)
        if isinstance(x, Condition):
            return Condition((parts[0] > 0,))
        return like(whole, *parts)


def like(form: Number, *parts: Expr) -> Number:
    """The same kind of value in other registers."""
    if isinstance(form, Condition):
        return Condition(parts)
    if isinstance(form, Integer):
        return replace(form, parts=parts, rough=None)
    return Float(parts, form.origin)


def joined(x: Number) -> Number:
    """A running sum as a plain float, and any other value as it is."""
    return like(x, x.parts[0] + x.parts[1]) if operators.is_blocked(x) else x


def parts_like(form: Number, x: Number) -> tuple[Expr, ...]:
    """The parts of `x`, in the types of a form that can hold it."""
    if isinstance(form, Condition):
        return x.parts
    if isinstance(form, Integer):
        return integers.parts_within(operators.as_integer(x), form.low, form.high)
    if operators.is_blocked(form) and operators.is_blocked(x):
        return tuple(values.cast(part, form.type) for part in x.parts)
    return (to_float(x, form.type), values.constant(0, form.type))[: len(form.parts)]
