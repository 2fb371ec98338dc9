"""A tensor in memory, with its axes numbered as its owner numbers them and not yet named."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import arith
from tilewright.ir.expr import Index, Var, variable
from tilewright.ir.types import Space, Type, pointer_type
from tilewright.problems.dimensions import anonymous
from tilewright.tensor.layout import Layout


def pointer_to(name: str, alignment_bytes: int) -> Var:
    return variable(f"{name}_ptr", pointer_type(Space.GLOBAL), multiple=alignment_bytes)


def distance(stride: Index) -> int:
    """A key that sorts strides from the nearest neighbours to the farthest."""
    value = arith.as_index(stride)
    return max(value.high, -value.low)


@dataclass(frozen=True)
class Axis:
    """One axis of a tensor in memory.

    `blocks` are `(size, stride in elements)`, innermost first. A plain axis has one.
    """

    size: Index
    blocks: tuple[tuple[Index, Index], ...]

    @property
    def varies(self) -> bool:
        return self.size != 1 and any(stride != 0 for _, stride in self.blocks)


_UNIT_AXIS = Axis(1, ((1, 0),))


@dataclass(frozen=True)
class Stored:
    """A tensor argument as the compiler sees it: a pointer, a type, and sizes with strides."""

    name: str
    pointer: Var
    type: Type
    axes: tuple[Axis, ...]

    @staticmethod
    def strided(
        name: str, pointer: Var, type_: Type, shape: Sequence[Index], strides: Sequence[Index]
    ) -> Stored:
        pairs = zip(shape, strides, strict=True)
        return Stored(name, pointer, type_, tuple(Axis(n, ((n, step),)) for n, step in pairs))

    @staticmethod
    def laid_out(name: str, pointer: Var, layout: Layout, shape: Sequence[Index]) -> Stored:
        """From a layout over the anonymous dimensions."""
        axes = (
            Axis(size, tuple((block.size, block.known_stride) for block in layout.blocks_of(dim)))
            for dim, size in zip(anonymous(len(shape)), shape, strict=True)
        )
        return Stored(name, pointer, layout.type, tuple(axes))

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def is_empty(self) -> bool:
        return any(size == 0 for size in self.shape)

    @property
    def is_blocked(self) -> bool:
        return any(len(axis.blocks) > 1 for axis in self.axes)

    @property
    def memory_order(self) -> list[int]:
        """The axes from outermost to innermost, a blocked one going by its innermost block."""
        keys = [(axis.varies, -distance(axis.blocks[0][1])) for axis in self.axes]
        return sorted(range(self.rank), key=keys.__getitem__)

    def lies_as(self, other: Stored) -> bool:
        """Whether each element is as far from its pointer as the other's, and has the same type."""
        pairs = zip(self.axes, other.axes, strict=True)
        is_alike = (self.type, self.shape) == (other.type, other.shape)
        return is_alike and all(a == b or a.size == 1 for a, b in pairs)

    def arranged(self, order: Iterable[int | None]) -> Stored:
        """With the given axes in the given order, and a new one of size 1 for each None."""
        return replace(self, axes=tuple(_UNIT_AXIS if i is None else self.axes[i] for i in order))

    def resized(self, position: int, size: Index) -> Stored:
        """With another size along an axis, at the same strides."""
        axes, blocks = list(self.axes), self.axes[position].blocks
        axes[position] = Axis(size, blocks if blocks[1:] else ((size, blocks[0][1]),))
        return replace(self, axes=tuple(axes))

    def with_rank(self, rank: int) -> Stored:
        """With leading axes of size 1, as broadcasting adds them."""
        return self.arranged([*[None] * (rank - self.rank), *range(self.rank)])
