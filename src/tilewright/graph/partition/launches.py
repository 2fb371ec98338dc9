"""What a graph is cut into: launches of problems, and the memory between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

from tilewright.graph.indices import recombined
from tilewright.graph.nodes import Node, Product, Shape
from tilewright.ir import arith
from tilewright.ir.expr import Expr, Index, Var
from tilewright.ir.types import BOOL, U8, Type
from tilewright.problems.operations import Problem
from tilewright.problems.stored import Stored, pointer_to
from tilewright.tiles.combine import Statistic

ALIGNMENT_BYTES = 64


class Role(Enum):
    ARGUMENT = "argument"
    FROZEN = "frozen"  # an argument whose contents seldom change
    RESULT = "result"
    TEMPORARY = "temporary"
    CONSTANT = "constant"  # computed from frozen arguments alone

    @property
    def is_fixed(self) -> bool:
        return self in (Role.FROZEN, Role.CONSTANT)


@dataclass(frozen=True, eq=False)
class Buffer:
    role: Role
    size_bytes: Index
    alignment_bytes: int = ALIGNMENT_BYTES


def stored_type(type_: Type) -> Type:
    return U8 if type_ is BOOL else type_


def strides_in(order: Sequence[int], shape: Shape) -> tuple[Index, ...]:
    """Of a dense tensor whose axes lie in this order, outermost first."""
    inner = [order[order.index(axis) + 1 :] for axis in range(len(shape))]
    return tuple(arith.product(shape[axis] for axis in axes) for axes in inner)


def span(shape: Shape, strides: Sequence[Index]) -> Index:
    """In elements."""
    return arith.plain(sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + 1)


@dataclass(frozen=True)
class Placement:
    """Where a tensor lies. The strides and the start count elements."""

    buffer: Buffer
    strides: tuple[Index, ...]
    start: Index = 0

    def offset(self, indices: Sequence[Expr]) -> Expr:
        steps = (index * step for index, step in zip(indices, self.strides, strict=True))
        return recombined(arith.as_index(sum(steps, self.start)))

    def moved(self, axis: int, steps: Index) -> Placement:
        return replace(self, start=arith.plain(self.start + steps * self.strides[axis]))


class Array(NamedTuple):
    pointer: Var
    buffer: Buffer
    offset_bytes: Index


@dataclass
class Arrays:
    """The pointers of one launch."""

    given: list[Array] = field(default_factory=list)

    def pointer(self, name: str, buffer: Buffer, offset_bytes: Index = 0) -> Var:
        alignment = math.gcd(buffer.alignment_bytes, arith.as_index(offset_bytes).multiple)
        self.given.append(Array(pointer_to(name, alignment), buffer, offset_bytes))
        return self.given[-1].pointer

    def tensor(self, name: str, type_: Type, shape: Shape, at: Placement) -> Stored:
        own = stored_type(type_)
        pointer = self.pointer(name, at.buffer, arith.plain(at.start * own.bytes))
        return Stored.strided(name, pointer, own, shape, at.strides)


class ChunkSums(NamedTuple):
    """Statistics of terms that are functions of the `loads`, for so many `results` in `chunks`.

    All the placements are in the axes of `shape`. A total's is that of its first chunk.
    """

    shape: Shape
    results: int
    chunks: int
    loads: tuple[tuple[Var, Placement], ...]
    totals: tuple[tuple[Statistic, Expr, Placement], ...]


@dataclass(frozen=True, eq=False)
class Launch:
    """`make(*arguments)` is its problem. It computes `nodes`, and writes to `written`.

    If it `is_beside` the launch before, it has no need to wait for that, or for those beside that.
    """

    make: Callable[..., Problem]
    arguments: tuple[Any, ...]
    arrays: tuple[Array, ...]
    written: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    scalars: tuple[tuple[Var, float], ...] = ()
    is_beside: bool = False
    chunk_sums: ChunkSums | None = None  # if that is all that it does
    settled: frozenset[Var] | None = None  # as a kernel's

    @property
    def is_constant(self) -> bool:
        return self.written[0].role is Role.CONSTANT

    def commutes_with(self, other: Launch) -> bool:
        """Whether neither touches what the other writes."""
        pairs = (self, other), (other, self)
        return all(x.buffer not in one.written for one, two in pairs for x in two.arrays)

    @property
    def packs(self) -> bool:
        """Whether it is worth its while to rewrite arrays that do not change."""
        return bool(self.nodes) and isinstance(self.nodes[0], Product) and not self.is_constant
