"""The statements of a tile program.

    for tile in m, n:                       TileProgram.tiles
        sums = 0                            Start
        for step in k:                      Loop
            sums += a @ b                   Multiply
        bias = load(bias view)              Load
        c = max(sums + bias, 0)             Store

A *value* is a tile in registers, named by a variable. A *term* is an ordinary expression of such
variables, and means that expression of each element; values broadcast along dimensions that they
lack. In a term, `index_of(dim)` is the element's own position, and sizes and scalars are
themselves.

A writer may leave out how things are done: distributions, staging, roles. Passes fill those in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from tilewright.ir import values
from tilewright.ir.expr import TRUE, UNBOUNDED, Expr, Index, Var
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.combine import Combine
from tilewright.tiles.lines import Line
from tilewright.tiles.nest import Nest
from tilewright.tiles.products import Distribution, Product
from tilewright.tiles.staging import Copying, Fetching


@dataclass(frozen=True)
class Staged:
    """Names a tile in staging memory. Loops inside its `Stage` cut it as they would its source."""

    name: str
    dims: tuple[str, ...] = ()


Source: TypeAlias = View | Staged
Operand: TypeAlias = View | Staged | Expr


@dataclass(frozen=True, eq=False)
class Statement:
    line: Line | None = field(default=None, kw_only=True, repr=False)

    @property
    def terms(self) -> tuple[Expr, ...]:
        """All that it reads of values, without the statements inside it."""
        return ()

    @property
    def written(self) -> tuple[Var, ...]:
        """The values that it defines or changes."""
        return ()


Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Definition(Statement):
    value: Var

    @property
    def written(self) -> tuple[Var, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Load(Definition):
    """It is made once for each of the `distributions` that its users have.

    If it `transposes`, it is read in the source's order and exchanged through staging memory. One
    that is wanted `ahead` is fetched with the operands of its loop, where a target stages those.
    """

    source: Source
    distributions: tuple[Distribution, ...] = ()
    transposes: bool = False
    ahead: bool = False


@dataclass(frozen=True, eq=False)
class Computation(Definition):
    term: Expr
    distribution: Distribution | None = field(default=None, kw_only=True)

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.term,)


@dataclass(frozen=True, eq=False)
class Map(Computation):
    """`value = term`."""


@dataclass(frozen=True, eq=False)
class Gathered(Computation):
    """The registers of the value that is its term, seen along other dimensions. `at` gives its
    positions in the tile along some of the old ones, which must stay within each lane."""

    at: Coord


@dataclass(frozen=True, eq=False)
class Start(Computation):
    """An accumulator over `dims`: a value that `Update` and `Multiply` can change.

    With `block_terms`, a loop that changes it only adds to it, and so many terms at most may be
    added in a row before rounding errors pile up.
    """

    dims: tuple[str, ...]
    block_terms: int = UNBOUNDED


@dataclass(frozen=True, eq=False)
class Reduce(Computation):
    """Combines the current tile's elements along `dims`. The distribution is the term's."""

    dims: tuple[str, ...]
    combine: Combine


@dataclass(frozen=True, eq=False)
class ReduceInLanes(Reduce):
    """Each lane combines only its own elements, so lanes that would hold copies hold shares."""


@dataclass(frozen=True, eq=False)
class SumOfShares(Computation):
    """Finishes a sum that was left in shares, perhaps after many have been added up."""


@dataclass(frozen=True, eq=False)
class Vote(Computation):
    """A condition for a whole subgroup. It holds if the term does for any of its elements."""


@dataclass(frozen=True, eq=False)
class HasNan(Vote):
    """It holds if the sum of the subgroup's elements is NaN."""


@dataclass(frozen=True, eq=False)
class Update(Statement):
    accumulator: Var
    term: Expr

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.term,)

    @property
    def written(self) -> tuple[Var, ...]:
        return (self.accumulator,)


@dataclass(frozen=True, eq=False)
class Carry(Statement):
    """Once in `period` steps of its loop, moves each pair's block of a running sum into its
    total."""

    pairs: tuple[tuple[Var, Var], ...]
    period: int

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.written

    @property
    def written(self) -> tuple[Var, ...]:
        return tuple(value for pair in self.pairs for value in pair)


@dataclass(frozen=True, eq=False)
class Stage(Statement):
    """Copies the current tile to staging memory. A value is staged as its `Fetching` would lie."""

    staged: Staged
    source: Operand
    method: Fetching | Copying

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.source,) if isinstance(self.source, Expr) else ()


class TrueTerms(Protocol):
    """The sum over `k` of `a * b`, which has no term at all where `b` is masked."""

    @property
    def k(self) -> Tile: ...
    @property
    def a(self) -> View: ...
    @property
    def b(self) -> View: ...


@dataclass(frozen=True, eq=False)
class Multiply(Statement):
    """`accumulator += a * b`, summed over the current tile's dimensions that it lacks.

    Operands that were padded with zeros turn an infinity into a NaN, and so give the `true_terms`
    of the accumulator's whole sum.
    """

    accumulator: Var | Staged
    a: Operand
    b: Operand
    product: Product | None = None
    true_terms: TrueTerms | None = None
    reduced_precision: bool = False  # where the product is still to be chosen, it may be TF32
    starts_from_zero: bool = False  # it is the accumulator's first

    @property
    def terms(self) -> tuple[Expr, ...]:
        return tuple(x for x in (self.a, self.b) if isinstance(x, Expr))

    @property
    def written(self) -> tuple[Var, ...]:
        return (self.accumulator,) if isinstance(self.accumulator, Var) else ()


@dataclass(frozen=True)
class Directly:
    """From registers. Tiles that are whole along the `ragged` dimension get code with no mask."""

    ragged: str = ""


@dataclass(frozen=True)
class InPieces:
    """A product's results, a piece at a time, through staging memory where that widens the
    writes."""

    buffers: int = 1
    least_direct_bytes: int = 16
    pads_rows: bool = False


@dataclass(frozen=True)
class AsCopy:
    """By a thread's loops over a `block`, which transpose it if need be. No value holds it all."""

    block: Tile


@dataclass(frozen=True)
class InWords:
    """From registers. Each lane writes a `word` of narrow elements, as a dot product reads it."""

    word: Tile


@dataclass(frozen=True)
class AsShares:
    """From registers. Each warpgroup has its own value, and a target that follows its share."""


StoreMethod: TypeAlias = Directly | InPieces | AsCopy | InWords | AsShares


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """Writes the term, rounded once to the target's type, where the `mask` holds.

    `loads` are those of the term's values that are read only as the store goes. It also defines
    the values that are `kept`, each as a term that is computed as it goes, ahead of its own.
    """

    target: Source
    term: Expr
    method: StoreMethod | None = None
    mask: Mask | None = None
    loads: tuple[Load, ...] = ()
    distribution: Distribution | None = None
    kept: tuple[tuple[Var, Expr], ...] = ()

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.term, *(term for _, term in self.kept)

    @property
    def written(self) -> tuple[Var, ...]:
        return tuple(value for value, _ in self.kept)


@dataclass(frozen=True, eq=False)
class Scope(Statement):
    body: Block


class LongSum(NamedTuple):
    """An accumulator to which each of a loop's steps adds so many times, in blocks of additions."""

    accumulator: Var
    additions: Index
    block_additions: int


@dataclass(frozen=True, eq=False)
class Loop(Scope):
    """Steps in order. With `feeds` it is a pipeline, which has `depth` steps' tiles in flight.

    If it `must_stage`, they go to staging memory even on a target that would only prefetch them.
    A warpgroup may skip a step that is not `needed`, which is a condition on its `share_of` a tile.
    If its steps `overlap`, one's last multiply may still run when the next one's first is issued.
    """

    nest: Nest
    feeds: tuple[Stage, ...] = ()
    depth: int = 0
    must_stage: bool = False
    long_sums: tuple[LongSum, ...] = ()
    needed: Expr = TRUE
    overlap: bool = False


@dataclass(frozen=True, eq=False)
class Pieces(Scope):
    """The body once for each piece of a warpgroup's `tile`, so that it needs fewer registers."""

    tile: Tile
    piece: Tile


@dataclass(frozen=True, eq=False)
class When(Scope):
    """The condition is the same in all of a subgroup's lanes."""

    condition: Expr


@dataclass(frozen=True, eq=False)
class Versioned(Scope):
    """The body has a second version, with no masks, for tiles that meet no border."""


class Owner(Enum):
    """What computes one tile."""

    GROUP = "group"
    SUBGROUP = "subgroup"
    LANE = "lane"


@dataclass(frozen=True)
class Producers:
    """Subgroups that only fetch, for a product whose instruction is asynchronous."""

    warpgroups: int = 1
    for_tma: int = 0  # subgroups that take no part in other copies
    copies_in_flight: int = 2  # through each one's registers
    use_tma: bool = True
    compute: bool = False  # they work on what they fetch, with all the registers that are left


@dataclass(frozen=True)
class TileProgram:
    """One kernel: `body` for each of the `tiles`, which are independent, by `subgroups` a group.

    `resident` tiles are staged once for all of a group's tiles, and must be the same in any two
    that are a multiple of `period` apart. `buffers` has the bytes of further staging memory, by
    the variables that point to it. Values lie as `home` says, unless a product decides.
    If the work `is_uneven`, the writer has sorted the tiles by it.
    """

    name: str
    tiles: Nest
    body: Block
    subgroups: int = 1
    owner: Owner = Owner.GROUP
    home: Distribution | None = None
    other_homes: tuple[Distribution, ...] = ()  # for values with dimensions that `home` lacks
    resident: tuple[Stage, ...] = ()
    period: int = 1
    tile_depth: int = 1  # of the pipeline for operands that change only from tile to tile
    holds_operands: bool = False  # those that every step of an outer loop would fetch again
    buffers: Mapping[Var, int] = field(default_factory=dict)
    resident_groups: int = 1
    is_uneven: bool = False
    is_reversible: bool = False  # by the argument `BACKWARDS`
    producers: Producers | None = None
    groups: Index | None = None  # if fewer than the tiles, each takes several in turn
    notes: tuple[object, ...] = ()
    line: Line | None = field(default=None, repr=False)

    @property
    def views(self) -> tuple[View, ...]:
        """Those that its statements name."""
        fields = (each for x in walk(self.body) for each in vars(x).values())
        return tuple(each for each in fields if isinstance(each, View))


_S = TypeVar("_S", bound=Statement)


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    for statement in block:
        yield statement
        if isinstance(statement, Scope):
            yield from walk(statement.body)


def find(block: Iterable[Statement], kind: type[_S]) -> list[_S]:
    return [statement for statement in walk(block) if isinstance(statement, kind)]


def rewrite(block: Block, rule: Callable[[Block], Iterable[Statement]]) -> Block:
    """Replaces each block by what `rule` makes of it, inner blocks first."""
    inner = (replace(x, body=rewrite(x.body, rule)) if isinstance(x, Scope) else x for x in block)
    return tuple(rule(tuple(inner)))


def rewrite_each(block: Block, rule: Callable[[Statement], Statement]) -> Block:
    return rewrite(block, lambda statements: map(rule, statements))


def reads(statement: Statement, value: Var) -> bool:
    """Whether one of the statement's own terms has the value."""
    return any(value in term.free for term in statement.terms)


def dims_of(source: Source) -> tuple[str, ...]:
    return source.dims if isinstance(source, Staged) else tuple(source.sizes)


def before_ends(sizes: Tile) -> Expr:
    """Whether an element lies inside these dimensions, and not in a tile's overhang."""
    return values.all_of(index_of(dim) < size for dim, size in sizes.items())


def padded_like(view: View, term: Expr, summed: Tile) -> Expr:
    """A computed operand that stands for a view: in its type, and zero wherever that is masked or
    a sum has ended. There the other operand's zero would not cancel an infinity."""
    inside = values.all_of(mask.test for mask in view.indexing.masks_over_dims) & before_ends(
        summed
    )
    return values.cast(values.select(inside, term, 0), view.type)
