"""Writing a tile program in Python.

t = Writer()
sums = t.accumulator(("m", "n"), F32)
with t.loop(Nest.over(Tile(k=300), tile)):
    t.multiply(sums, a, b)
t.store(c, values.maximum(sums + t.load(bias), 0))
program = t.program("product", Nest.over(Tile(m=100, n=200), tile))
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from tilewright.ir import values
from tilewright.ir.expr import TRUE, UNBOUNDED, Expr, Var, variable
from tilewright.ir.types import U8, Space, Type, pointer_type
from tilewright.tensor.layout import Layout
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.combine import Combine
from tilewright.tiles.ir import Block, Operand, Source, Staged, Statement, TileProgram
from tilewright.tiles.lines import Line
from tilewright.tiles.nest import Nest
from tilewright.tiles.products import Distribution, Product
from tilewright.tiles.staging import Copying, Fetching, Given

BUFFER_ALIGNMENT_BYTES = 64


class Writer:
    """Collects statements. Each gets the `line` that is current when it is written.

    One that adds to another's program needs a `prefix` for its values' names.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.line: Line | None = None
        self._body: list[Statement] = []
        self._feeds: list[ir.Stage] = []
        self._buffers: dict[Var, int] = {}
        self._numbers = itertools.count(1)

    def _name(self, stem: str) -> str:
        return f"{self._prefix}{stem}_{next(self._numbers)}"

    def _value(self, stem: str, type_: Type) -> Var:
        return variable(f"%{self._name(stem)}", type_.scalar)

    @property
    def statements(self) -> Block:
        return tuple(self._body)

    def add(self, statement: Statement) -> None:
        self._body.append(replace(statement, line=self.line))

    def load(
        self,
        view: View,
        distribution: Distribution | None = None,
        transposes: bool = False,
        ahead: bool = False,
    ) -> Var:
        value = self._value(view.name, view.type)
        self.add(ir.Load(value, view, (distribution,) if distribution else (), transposes, ahead))
        return value

    def load_staged(self, staged: Staged, type_: Type) -> Var:
        self.add(ir.Load(value := self._value("staged", type_), staged))
        return value

    def map(self, term: Expr, distribution: Distribution | None = None) -> Var:
        value = self._value("mapped", term.type)
        self.add(ir.Map(value, term, distribution=distribution))
        return value

    def gathered(self, source: Expr, at: Coord, distribution: Distribution) -> Var:
        value = self._value("gathered", source.type)
        self.add(ir.Gathered(value, source, at, distribution=distribution))
        return value

    def accumulator(
        self, dims: Iterable[str], start: Expr | Type, block_terms: int = UNBOUNDED
    ) -> Var:
        """A type stands for its zero."""
        term = start if isinstance(start, Expr) else values.constant(0, start)
        self.add(ir.Start(value := self._value("sums", term.type), term, (*dims,), block_terms))
        return value

    def update(self, accumulator: Var, term: Expr) -> None:
        self.add(ir.Update(accumulator, term))

    def reduce(
        self,
        term: Expr,
        dims: Iterable[str],
        combine: Combine,
        distribution: Distribution | None = None,
    ) -> Var:
        value = self._value("reduced", term.type)
        self.add(ir.Reduce(value, term, (*dims,), combine, distribution=distribution))
        return value

    def sum_in_lanes(self, term: Expr, dims: Iterable[str]) -> Var:
        value = self._value("shares", term.type)
        self.add(ir.ReduceInLanes(value, term, (*dims,), Combine.SUM))
        return value

    def sum_of_shares(self, term: Expr) -> Var:
        self.add(ir.SumOfShares(value := self._value("reduced", term.type), term))
        return value

    def any(self, condition: Expr) -> Var:
        self.add(ir.Vote(value := self._value("any", condition.type), condition))
        return value

    def has_nan(self, term: Expr) -> Var:
        self.add(ir.HasNan(value := self._value("has_nan", values.equal(term, 0).type), term))
        return value

    def multiply(
        self,
        accumulator: Var | Staged,
        a: Operand,
        b: Operand,
        product: Product | None = None,
        true_terms: ir.TrueTerms | None = None,
    ) -> None:
        self.add(ir.Multiply(accumulator, a, b, product, true_terms))

    def store(
        self,
        target: Source,
        term: Expr,
        method: ir.StoreMethod | None = None,
        mask: Mask | None = None,
    ) -> None:
        self.add(ir.Store(target, term, method, mask))

    def stage(self, source: Source, method: Fetching | Copying, dims: Iterable[str] = ()) -> Staged:
        """What is fetched becomes a feed of the innermost loop, and is resident if there is none.

        `dims` are the staged tile's, if they are not the source's.
        """
        staged = Staged(self._name(source.name), (*dims,) or ir.dims_of(source))
        statement = ir.Stage(staged, source, method, line=self.line)
        if isinstance(method, Fetching):
            self._feeds.append(statement)
        else:
            self.add(statement)
        return staged

    def buffer(self, name: str, size_bytes: int) -> Var:
        """A pointer to staging memory."""
        type_ = pointer_type(Space.STAGING)
        pointer = variable(f"%{self._name(name)}", type_, multiple=BUFFER_ALIGNMENT_BYTES)
        self._buffers[pointer] = size_bytes
        return pointer

    def memory_at(self, name: str, pointer: Expr) -> Staged:
        """A tile whose layout only the product that uses it knows."""
        return self.stage(View.of(name, pointer, Layout.dense(U8, Tile())), Given())

    @contextmanager
    def scope(self, wrap: Callable[[Block], Statement]) -> Iterator[None]:
        outer, line, self._body = self._body, self.line, []
        yield
        body, self._body, self.line = tuple(self._body), outer, line
        self.add(wrap(body))

    @contextmanager
    def loop(
        self, nest: Nest, depth: int = 0, must_stage: bool = False, needed: Expr = TRUE
    ) -> Iterator[None]:
        outer, self._feeds = self._feeds, []
        with self.scope(
            lambda body: ir.Loop(body, nest, tuple(self._feeds), depth, must_stage, needed=needed)
        ):
            yield
        self._feeds = outer

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        if condition is TRUE:
            return nullcontext()
        return self.scope(lambda body: ir.When(body, condition))

    def program(self, name: str, tiles: Nest, **fields: Any) -> TileProgram:
        """`fields` are those of a `TileProgram`."""
        kept = {"resident": tuple(self._feeds), "buffers": self._buffers, **fields}
        return TileProgram(name, tiles, self.statements, line=self.line, **kept)
