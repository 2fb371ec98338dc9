"""What a kernel's function did, before its values have types: see `translation`.

Values are numbered. Arithmetic is not recorded as it happens: it reaches the statement that uses
it as a `Term` over those numbers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias, TypeVar

from tilewright.api.tracing import as_value, trace
from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.ir.types import Type
from tilewright.problems.access import Access
from tilewright.problems.formula import Formula
from tilewright.problems.stored import Stored
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles.lines import Line, Mistake

Found = TypeVar("Found")


@dataclass(frozen=True)
class Dimension:
    """It counts through its `parts`, outermost first. A plain one is its own only part."""

    name: str
    parts: Tile

    @property
    def size(self) -> Index:
        return arith.plain(self.parts.elements)


@dataclass(frozen=True, eq=False)
class Window:
    """An array as a function of dimensions. `fill` is None unless it may be left."""

    array: Stored
    positions: tuple[Index, ...]
    dimensions: tuple[Dimension, ...]
    fill: float | None = None
    demand: str | None = None

    @property
    def sizes(self) -> Tile:
        return Tile((dimension.name, dimension.size) for dimension in self.dimensions)

    @property
    def dims(self) -> frozenset[str]:
        return frozenset(self.sizes)

    @cached_property
    def view(self) -> View:
        axes = tuple(f"axis_{number}" for number in range(self.array.rank))
        parts = Tile(item for dimension in self.dimensions for item in dimension.parts.items())
        moves = dict(zip(axes, self.positions, strict=True))
        view = Access(self.array.name, axes, parts, moves).view(self.array)
        for dimension in self.dimensions:
            if dimension.name not in dimension.parts:
                view = view.fuse(dimension.name, dimension.parts)
        return view

    def __str__(self) -> str:
        return f"{self.array.name}[{', '.join(map(str, self.positions))}]".replace("_idx", "")


@dataclass(frozen=True)
class Term:
    formula: Formula
    numbers: tuple[float, ...]
    dims: frozenset[str] = field(repr=False)

    @staticmethod
    def of(number: float) -> Term:
        formula, numbers = trace(lambda _: as_value(number), 0)
        return Term(formula, tuple(numbers), frozenset())

    @property
    def inputs(self) -> list[int]:
        return sorted({fields[0] for name, *fields in self.formula if name == "input"})


@dataclass(frozen=True, eq=False)
class Statement:
    line: Line = field(default_factory=Line.calling, repr=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Load(Statement):
    number: int
    window: Window


@dataclass(frozen=True, eq=False)
class Start(Statement):
    """Of an accumulator. That of a multiply (see `sums`) has `block_terms`, the most to be added in
    a row, and if it has integers, the `reach` of their sum."""

    number: int
    first: Term
    type: Type | None
    dims: frozenset[str] = field(repr=False)
    block_terms: int = 0
    reach: int = 0


@dataclass(frozen=True, eq=False)
class Position(Statement):
    """An index as a value."""

    number: int
    value: Index
    dimensions: tuple[Dimension, ...]


@dataclass(frozen=True, eq=False)
class Read(Statement):
    number: int
    accumulator: int


@dataclass(frozen=True, eq=False)
class Update(Statement):
    accumulator: int
    term: Term


@dataclass(frozen=True, eq=False)
class Reduce(Statement):
    number: int
    term: Term
    dims: tuple[str, ...]
    op: str


Factor: TypeAlias = Window | Term


@dataclass(frozen=True, eq=False)
class Multiply(Statement):
    accumulator: int
    a: Factor
    b: Factor
    reduced_precision: bool


@dataclass(frozen=True, eq=False)
class Store(Statement):
    window: Window
    term: Term


@dataclass(frozen=True, eq=False)
class Loop(Statement):
    """The outermost is that of `tiles`, and is one launch. Any inside it is a `pipeline`."""

    sizes: Tile
    pins: Mapping[str, int]
    warps: int | None = None
    stages: int | None = None
    body: list[Statement] = field(default_factory=list)

    def walk(self) -> Iterator[Statement]:
        for statement in self.body:
            yield statement
            if isinstance(statement, Loop):
                yield from statement.walk()

    def all(self, kind: type[Found]) -> list[Found]:
        return [statement for statement in self.walk() if isinstance(statement, kind)]


@dataclass
class Record:
    """`values` gives each number's dimensions, and the loop that it does not outlive."""

    written: frozenset[str]
    checks_bounds: bool = True
    has_empty_loop: bool = False  # which is left out
    carried: Mistake | None = None  # of a Python variable that goes from one turn to the next
    launches: list[Statement] = field(default_factory=list)
    open_loops: list[Loop] = field(default_factory=list)
    values: list[tuple[frozenset[str], Loop | None]] = field(default_factory=list)

    def add(self, statement: Statement) -> None:
        if not self.open_loops:
            raise KernelError("this must be inside a loop over lang.tiles")
        self.open_loops[-1].body.append(statement)

    def new_number(self, dims: frozenset[str] = frozenset()) -> int:
        self.values.append((dims, self.open_loops[-1] if self.open_loops else None))
        return len(self.values) - 1

    def dims_made_by(self, x: Statement) -> frozenset[str]:
        """Those of the value or the view that a statement writes."""
        match x:
            case Store(window):
                return window.dims
            case Update(number) | Multiply(number):
                return self.values[number][0]
            case Load(number) | Start(number) | Position(number) | Read(number) | Reduce(number):
                return self.values[number][0]
        return frozenset()

    def dims_of(self, number: int) -> frozenset[str]:
        if number >= len(self.values) or self.values[number][1] not in (None, *self.open_loops):
            raise KernelError(
                "this uses a value after the loop that made it; "
                "carry it out with `+=` or `[...] =` on a lang.Accumulator"
            )
        return self.values[number][0]


RECORDING: list[Record] = []  # changed only under the build lock


def recording() -> Record:
    if not RECORDING:
        raise KernelError("this works only while a function marked @lang.kernel is being called")
    return RECORDING[-1]
