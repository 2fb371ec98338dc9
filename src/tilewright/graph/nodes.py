"""The kinds of node. Each is a tensor whose sizes are expressions, and none has a layout.

Between nodes an element keeps its `computed` type. It is rounded to the node's own type only if
the node is stored, so a rounding that matters has to be written in a map's term.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TypeAlias

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Cast, Expr, Index, Var, variable
from tilewright.ir.rewrite import nodes_of
from tilewright.ir.types import F32, INDEX, S32, S64, U32, Kind, Type
from tilewright.problems.geometry import Geometry
from tilewright.problems.operations import Problem
from tilewright.problems.scores import Band
from tilewright.tiles.combine import Combine, Statistic

Shape: TypeAlias = tuple[Index, ...]
Bound: TypeAlias = tuple[Expr, Index]  # it holds where `0 <= first < second`

BACKWARD_INPUTS = ("grad", "result", "lse")

_FAR = 2**48


@cache
def position(axis: int) -> Var:
    """Stands for an element's own index along an axis."""
    return variable(f"@{axis}", low=-_FAR, high=_FAR)


def positions(rank: int) -> tuple[Expr, ...]:
    return tuple(map(position, range(rank)))


@cache
def operand(number: int, type_: Type) -> Var:
    """Stands for the element of one of a node's inputs."""
    return variable(f"#{number}", computed(type_))


def computed(type_: Type) -> Type:
    """The type in which arithmetic on such elements is done."""
    if type_.kind is Kind.FLOAT:
        return F32 if type_.bits < 32 else type_
    if type_.is_integer and type_ is not INDEX:
        return S32 if type_.bits <= 32 and type_ is not U32 else S64
    return type_


@dataclass(frozen=True, eq=False)
class Team:
    """Nodes of one shape, which one kernel stores. Their last axis may count a sum's chunks."""

    has_chunks: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Its `serial` is higher than its inputs', and follows the order of the model's own code."""

    shape: Shape
    type: Type
    inputs: tuple[Node, ...]
    team: Team | None = field(default=None, kw_only=True)
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def elements(self) -> Index:
        return arith.product(self.shape)

    @cached_property
    def typical_elements(self) -> int:
        return typical(self.elements)

    @property
    def expressions(self) -> Iterable[Index]:
        """All of its own in which a size that varies could appear."""
        return self.shape

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.type}{list(self.shape)}"


class Input(Node):
    """A tensor that the caller gives."""


@dataclass(frozen=True, eq=False, repr=False)
class Weight(Input):
    """One that a matmul is to read rounded to a narrow `format`: see `graph.quantizing`."""

    format: str


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """The first input at `indices`, or `fill` where one of the `bounds` fails.

    Indices are expressions of positions, and of the further inputs' elements as `INDEX` operands.
    A view `is_whole` if it shows every element and has no bounds. If it shows each just once,
    `inverse` gives its own indices in terms of the input's positions.
    """

    indices: tuple[Expr, ...]
    is_whole: bool = False
    inverse: tuple[Expr, ...] | None = None
    bounds: tuple[Bound, ...] = ()
    fill: float = 0
    is_reshape: bool = False  # it keeps the elements' order

    @property
    def is_plain(self) -> bool:
        return len(self.inputs) == 1 and not self.bounds

    @property
    def expressions(self) -> Iterable[Index]:
        return *self.shape, *self.indices, *(x for bound in self.bounds for x in bound)


class Summed(View):
    """The terms of sums that are taken in chunks, with the summed axes last."""


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """`term` of the inputs' elements, which all have its shape, and of positions and sizes."""

    term: Expr

    @property
    def expressions(self) -> Iterable[Index]:
        return *self.shape, self.term

    @cached_property
    def reads_positions(self) -> bool:
        return any(leaf.name.startswith("@") for leaf in self.term.free)

    @cached_property
    def only_converts(self) -> bool:
        is_cast = all(isinstance(x, Cast | Var) for x in nodes_of([self.term]))
        return is_cast and len(self.inputs) == 1 and not self.reads_positions

    @property
    def only_widens(self) -> bool:
        """Its readers can do that, from fewer bytes."""
        return self.only_converts and self.type.bits > self.inputs[0].type.bits


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(Map):
    """The map that ends a softmax of `scores` along the last axis, which only a matmul reads."""

    scores: Node
    hides_rows: bool


@dataclass(frozen=True, eq=False, repr=False)
class ChunkStatistic(Map):
    """Of each chunk of a `Summed` tensor, of which its last input shows the first terms."""

    statistic: Statistic


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Combines along its input's last axes."""

    combine: Combine

    @property
    def reduced(self) -> Shape:
        return self.inputs[0].shape[self.rank :]


@dataclass(frozen=True, eq=False, repr=False)
class Join(Node):
    """Its inputs one after another along an axis."""

    axis: int

    @cached_property
    def starts(self) -> list[Index]:
        starts: list[Index] = [0]
        for part in self.inputs[:-1]:
            starts.append(starts[-1] + part.shape[self.axis])
        return starts


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """The first input, with each element of the second stored or added at `indices`.

    Those are as a view's, in the second input's positions, and the further inputs are their
    operands. Elements that meet at one place arrive in a fixed order. One outside is dropped.
    """

    indices: tuple[Expr, ...]
    adds: bool

    @property
    def expressions(self) -> Iterable[Index]:
        return *self.shape, *self.indices


@dataclass(frozen=True, eq=False, repr=False)
class Product(Node):
    """What the matrix instructions compute. With `reduced_precision`, float32 may be TF32.

    A matmul or a convolution of 8-bit integers may have `zero_points`, which says of which factors.
    They follow those two as inputs, and each broadcasts against its own. No element of the second
    factor is larger in magnitude than `largest_weight`.
    """

    reduced_precision: bool
    zero_points: tuple[int, ...] = field(default=(), kw_only=True)
    largest_weight: int | None = field(default=None, kw_only=True)


class Matmul(Product):
    """Of two stacks of matrices that have one rank."""


@dataclass(frozen=True, eq=False, repr=False)
class NarrowMatmul(Product):
    """Of a matrix and the `dequantised.Codes` of another. The inputs are that matrix, the codes'
    values, and then the `parameters` that they have. All but the first have its columns."""

    parameters: tuple[str, ...]
    group_size: int
    nibble: Type | None


class GroupedMatmul(Product):
    """Of a matrix, a stack of matrices, and where the rows of each of those end."""


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Product):
    """`problem` is one of `problems.convolution`'s, which says what the two inputs are."""

    problem: Callable[..., Problem]
    geometry: Geometry


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Product):
    """Of q, k, v and then the `others`, which are named as `tw.attention` names them.

    A `bias` is added to the scores. Where `seen` is false a key is hidden, and where `kept` is
    false its scaled product counts as zero. With a `seed`, weights drop out. Unless it
    `hides_rows`, a query that sees no key gives NaN. Its one `Part` is `lse`.
    """

    band: Band
    scale: float | None
    others: tuple[str, ...]
    hides_rows: bool = True
    dropout: float = 0


class AttentionGradient(Attention):
    """That of q, and its `Part`s are those of k and v. It also has the `BACKWARD_INPUTS`."""


@dataclass(frozen=True, eq=False, repr=False)
class Part(Node):
    """A further result of the kernel that computes its input."""

    number: int


def constants_among(order: Iterable[Node], fixed: Iterable[Node]) -> set[Node]:
    """The `fixed` inputs, and the nodes that follow from them alone, whatever the sizes."""
    found = set(fixed)
    for node in (x for x in order if found.issuperset(x.inputs)):
        free = (leaf for x in node.expressions if isinstance(x, Expr) for leaf in x.free)
        if all(leaf.name[0] in "@#" for leaf in free):
            found.add(node)
    return found


def in_order(roots: Iterable[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    """The roots and all that they are computed from, each after its inputs."""
    found, stack = set[Node](), list(roots)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += () if is_leaf(node) else node.inputs
    return sorted(found, key=lambda node: node.serial)
