"""The kinds of node. Each is a tensor whose sizes are expressions, and none has a layout.

Between nodes an element keeps its `computed` type. It is rounded to the node's own type only if
the node is stored, so a rounding that matters has to be written in a map's term.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal, TypeAlias

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index, Var, variable
from tilewright.ir.types import F32, INDEX, S32, S64, U32, Kind, Type
from tilewright.problems.geometry import Geometry
from tilewright.problems.operations import Problem
from tilewright.problems.scores import Band
from tilewright.tiles.combine import Combine

Shape: TypeAlias = tuple[Index, ...]
Bound: TypeAlias = tuple[Expr, Index]  # it holds where `0 <= first < second`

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


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Nodes of one `team` have one shape, and one kernel stores them all."""

    shape: Shape
    type: Type
    inputs: tuple[Node, ...]
    team: object = field(default=None, kw_only=True)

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


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(Map):
    """The map that ends a softmax of `scores` along the last axis, which only a matmul reads."""

    scores: Node
    hides_rows: bool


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
class Product(Node):
    """What the matrix instructions compute. With `reduced_precision`, float32 may be TF32."""

    reduced_precision: bool


class Matmul(Product):
    """Of two stacks of matrices that have one rank."""


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Product):
    """`problem` is one of `problems.convolution`'s, which says what the two inputs are."""

    problem: Callable[..., Problem]
    geometry: Geometry


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Product):
    """Of q, k, v and then the `masks`, as `tw.attention` takes them.

    A `bias` is added to the scores. Where `seen` is false a key is hidden, and where `kept` is
    false
    its scaled product counts as zero. Unless it `hides_rows`, a query that sees no key gives NaN.
    """

    band: Band
    scale: float | None
    masks: tuple[Literal["bias", "seen", "kept"], ...]
    hides_rows: bool = True


def in_order(roots: Iterable[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    """The roots and all that they are computed from, each after its inputs."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or is_leaf(node):
            ordered.setdefault(node)
        elif node not in ordered:
            stack += [(node, True), *((x, False) for x in reversed(node.inputs))]
    return list(ordered)
