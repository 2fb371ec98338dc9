"""Operations that make one layout from another. Sizes and strides here are constants."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.errors import KernelError
from tilewright.ir.types import SIGNED_OF_BITS, Type
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Tile


def divisors(n: int) -> list[int]:
    """In ascending order."""
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def restride(layout: Layout, position: int, stride: int) -> Layout:
    """Gives one block a new stride, and scales the blocks outside it alike."""
    old = int(layout.blocks[position].known_stride)
    if not old or (old % stride and stride % old):
        raise KernelError(f"neither of the strides {old} and {stride} divides the other")
    scaled = [replace(b, stride=int(b.known_stride) * stride // old) for b in layout.blocks]
    return replace(layout, blocks=layout.blocks[:position] + tuple(scaled[position:]))


def reinterpret(layout: Layout, type_: Type) -> Layout | None:
    """The same bytes as another type, or None if they do not divide evenly."""
    first, *rest = layout.normalised().blocks or (Block("", 1, None),)
    counts = [first.size, layout.base, *(block.stride for block in rest)]
    old, new = layout.type.bits, type_.bits
    if first.stride != 1 or any(not isinstance(n, int) or n * old % new for n in counts):
        return None
    size, base, *strides = (int(n or 0) * old // new for n in counts)
    outer = (replace(block, stride=stride) for block, stride in zip(rest, strides, strict=True))
    return Layout(type_, (replace(first, size=size), *outer), base)


def widen_copy(a: Layout, b: Layout, tile: Tile | None = None) -> tuple[Layout, Layout]:
    """Both layouts in the widest type, up to 4 bytes, that a copy between them can move."""
    inner = {block.dim for side in (a, b) for block in side.normalised().blocks[:1]}
    for bits in (32, 16):
        wide = SIGNED_OF_BITS[bits]
        whole = tile is None or all(tile.extent(d) * a.type.bits % bits == 0 for d in inner)
        if a.type is b.type and bits > a.type.bits and len(inner) == 1 and whole:
            wide_a, wide_b = reinterpret(a, wide), reinterpret(b, wide)
            if wide_a and wide_b:
                return wide_a, wide_b
    return a, b


def align(layout: Layout, other: Layout) -> Layout:
    """`layout` with its blocks also cut wherever the blocks of `other` end, if that is even."""
    blocks: list[Block] = []
    for block in layout.blocks:
        for count in range(1, len(other.blocks_of(block.dim)) + 1):
            below = math.prod(int(b.size) for b in blocks if b.dim == block.dim)
            size, uneven = divmod(int(other.inner_block(block.dim, count)), below)
            if not uneven and 1 < size < int(block.size) and int(block.size) % size == 0:
                inner, block = block.split(size)
                blocks.append(inner)
        blocks.append(block)
    return replace(layout, blocks=tuple(blocks))


def grow_inner_tiles(layout: Layout) -> Iterator[tuple[Tile, Layout]]:
    """Inner tiles, each a smallest prime factor larger, with the layout left outside each."""
    tile = Tile()
    for block in layout.blocks:
        left = int(block.size)
        while left > 1:
            prime = divisors(left)[1]
            left //= prime
            tile = Tile({block.dim: 1, **tile}) | {block.dim: tile[block.dim] * prime}
            yield tile, layout.partition(tile)[1]


def largest_inner_tile(layout: Layout, budget: int, dense_only: bool = False) -> Tile:
    """Whole inner blocks, and the largest divisor of the next, within `budget` elements."""
    tile, elements = Tile(), 1
    for block in layout.normalised().blocks:
        if dense_only and block.stride != elements:
            break
        size = max(d for d in divisors(int(block.size)) if d == 1 or d * elements <= budget)
        tile = Tile({block.dim: 1, **tile}) | {block.dim: tile[block.dim] * size}
        elements *= size
        if size != block.size:
            break
    return tile


def remap(layout: Layout, names: Mapping[str, str | None]) -> Layout:
    """Renames dimensions. Two that get one name merge; one that gets None must have size 1."""
    blocks = []
    for block in layout.blocks:
        name = names.get(block.dim, block.dim)
        if name is not None:
            blocks.append(replace(block, dim=name))
        elif block.size != 1:
            raise KernelError(f"dropping {block.dim} would change the size of {layout}")
    return replace(layout, blocks=tuple(blocks)).normalised()
