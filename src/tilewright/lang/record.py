"""What a kernel's function did, as data. Nothing here depends on a target or on a tile's extents.

Values are numbered. Arithmetic is not recorded as it happens: it reaches the statement that uses
it as a `Term` over those numbers.
"""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import TypeAlias, TypeVar

from tilewright.errors import ArgumentError, ArgumentTypeError, KernelError
from tilewright.ir.expr import Index
from tilewright.ir.types import Type
from tilewright.lang.indices import Dimension
from tilewright.plan.request import Refused
from tilewright.problems.access import Access
from tilewright.problems.formula import Formula
from tilewright.problems.stored import Stored
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View

Found = TypeVar("Found")


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("tilewright.")


@dataclass(frozen=True)
class Line:
    """Of the user's source."""

    file: str
    number: int

    @staticmethod
    def calling() -> Line:
        frame = sys._getframe(1)
        while frame.f_back and is_ours(frame):
            frame = frame.f_back
        return Line(frame.f_code.co_filename, frame.f_lineno)

    def blamed(self, cause: object) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}: {cause}" + (f"\n    {source}" if source else "")

    @contextmanager
    def to_blame(self) -> Iterator[None]:
        try:
            yield
        except Mistake:
            raise
        except (KernelError, ArgumentError, ArgumentTypeError) as error:
            raise Mistake(self, error) from None


class Mistake(Refused):
    """An error at a line of a kernel. It is a refusal too, since another tiling may avoid it."""

    def __init__(self, line: Line, cause: object) -> None:
        super().__init__("kernel", line.blamed(cause))

    def __str__(self) -> str:
        return self.need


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
    """Of an accumulator."""

    number: int
    first: Term
    type: Type | None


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
    windows: tuple[Window, ...] = ()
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
