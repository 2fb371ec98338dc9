"""Blocked layouts: functions from coordinates to offsets, in memory or in a register image.

`2a3b4a` reads outermost to innermost: `a` is split in two blocks, and element `(a, b)` is at
`a % 4 + 4*b + 12*(a // 4)`. Strides and offsets count elements, and may be symbolic.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.ir.types import Type
from tilewright.tensor.tile import Coord, Region, Tile


@dataclass(frozen=True)
class Block:
    """One level of a layout: `size` steps along a dimension, `stride` elements apart.

    A stride of None is unknown: the block can be counted, but not addressed.
    """

    dim: str
    size: Index
    stride: Index | None

    @property
    def known_stride(self) -> Index:
        if self.stride is None:
            raise KernelError(f"the block {self.size}{self.dim} has no known stride")
        return self.stride

    @property
    def span(self) -> Index | None:
        """The stride of a block that follows this one densely."""
        return None if self.stride is None else arith.plain(self.size * self.stride)

    def split(self, inner_size: int) -> tuple[Block, Block]:
        if self.size % inner_size != 0:
            raise KernelError(f"{inner_size} does not divide the block {self.size}{self.dim}")
        inner = replace(self, size=inner_size)
        return inner, Block(self.dim, arith.plain(self.size // inner_size), inner.span)


def _fused(blocks: Iterable[Block]) -> tuple[Block, ...]:
    """With contiguous neighbours of one dimension made into one block."""
    fused: list[Block] = []
    for block in blocks:
        if fused and fused[-1].dim == block.dim and fused[-1].span == block.stride:
            fused[-1] = replace(fused[-1], size=arith.plain(fused[-1].size * block.size))
        else:
            fused.append(block)
    return tuple(fused)


@dataclass(frozen=True)
class Layout:
    """Where each element of a tensor lies, as nested blocks with strides.

    `blocks` are innermost first, and a dimension may own several, as the channels do in `nChw16c`.
    """

    type: Type
    blocks: tuple[Block, ...]
    base: Index = 0

    @staticmethod
    def dense(type_: Type, sizes: Tile | Iterable[tuple[str, Index]]) -> Layout:
        """From `(dimension, size)` pairs, outermost first."""
        blocks: list[Block] = []
        for dim, size in reversed(list(sizes.items() if isinstance(sizes, Tile) else sizes)):
            blocks.append(Block(dim, size, blocks[-1].span if blocks else 1))
        return Layout(type_, tuple(blocks))

    @staticmethod
    def strided(type_: Type, sizes: Tile, strides: Mapping[str, Index]) -> Layout:
        """One block a dimension, as an array library describes it."""

        def distance(dim: str) -> int:
            stride = arith.as_index(strides[dim])
            return max(stride.high, -stride.low)

        dims = sorted(sizes, key=distance, reverse=True)[::-1]
        return Layout(type_, tuple(Block(dim, sizes[dim], strides[dim]) for dim in dims))

    def blocks_of(self, dim: str) -> list[Block]:
        return [block for block in self.blocks if block.dim == dim]

    @property
    def tile(self) -> Tile:
        """The extents, padding included."""
        dims = dict.fromkeys(block.dim for block in reversed(self.blocks))
        return Tile((d, arith.product(block.size for block in self.blocks_of(d))) for d in dims)

    def offset(self, coord: Coord, with_base: bool = True) -> Index:
        """A dimension's outermost block never wraps."""
        total = self.base if with_base else 0
        for dim, position in coord.items():
            blocks = _fused(self.blocks_of(dim))
            for count, block in enumerate(blocks, 1):
                if block.stride is None:
                    raise KernelError(f"{self} has no known stride along {dim}")
                if count == len(blocks):
                    total = total + position * block.stride
                else:
                    total = total + position % block.size * block.stride
                    position = position // block.size
        return arith.plain(total)

    def offset_bytes(self, coord: Coord, with_base: bool = True) -> Index:
        return arith.plain(self.offset(coord, with_base) * self.type.bits // 8)

    def size_bytes(self, multiple: int = 1) -> int:
        """The storage that a constant layout needs; types narrower than a byte pack."""
        last = self.offset(Coord((dim, size - 1) for dim, size in self.tile.items()))
        elements = max([int(last) + 1, *(int(block.span or 0) for block in self.blocks)])
        return arith.round_up(-(-elements * self.type.bits // 8), multiple)

    def normalised(self) -> Layout:
        """The same function, without size-1 blocks and with contiguous blocks fused."""
        return replace(self, blocks=_fused(block for block in self.blocks if block.size != 1))

    def matches(self, other: Layout, with_base: bool = True) -> bool:
        theirs = other if with_base else replace(other, base=self.base)
        return self.normalised() == theirs.normalised()

    def split_block(self, position: int, inner_size: int) -> Layout:
        halves = self.blocks[position].split(inner_size)
        return replace(self, blocks=self.blocks[:position] + halves + self.blocks[position + 1 :])

    def made_dense(self) -> Layout:
        return Layout.dense(self.type, [(b.dim, b.size) for b in reversed(self.blocks)])

    def with_type(self, type_: Type) -> Layout:
        return replace(self, type=type_)

    def partition(self, tile: Tile) -> tuple[Layout, Layout]:
        """The blocks inside the tile at the origin, and the blocks that repeat it."""
        left = dict(tile)
        inside: list[Block] = []
        outside: list[Block] = []
        for block in self.normalised().blocks:
            wanted = int(left.get(block.dim, 1))
            whole = isinstance(block.size, int) and wanted % block.size == 0
            inner, outer = block.split(int(block.size) if whole else wanted)
            left[block.dim] = wanted // int(inner.size)
            inside += [inner] * (inner.size != 1)
            outside += [outer] * (outer.size != 1)
        if any(size != 1 for size in left.values()):
            raise KernelError(f"the tile {tile} does not fit the layout {self}")
        return replace(self, blocks=tuple(inside)), Layout(self.type, tuple(outside))

    def sub(self, region: Region) -> Layout:
        """The layout of a region whose origin is a multiple of its tile."""
        return replace(self.partition(region.tile)[0], base=self.offset(region.origin))

    def repeated(self, dim: str, count: int, stride: int) -> Layout:
        """With one more block outside the others."""
        return replace(self, blocks=(*self.blocks, Block(dim, count, stride))).normalised()

    def inner_block(self, dim: str, count: int | None = 1) -> Index:
        """The product of a dimension's `blocks[:count]`: -1 leaves out the outermost."""
        return arith.product(block.size for block in self.blocks_of(dim)[:count])

    def __repr__(self) -> str:
        text = ""
        dense_stride: Index | None = 1
        for block in self.blocks:
            mark = "?" if block.stride is None else "" if block.stride == dense_stride else "*"
            size = block.size if isinstance(block.size, int) else f"({block.size})"
            text = f"{size}{block.dim}{mark}{text}"
            dense_stride = block.span
        return text or "scalar"
