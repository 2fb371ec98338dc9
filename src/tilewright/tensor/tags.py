"""Layouts as text, and as descriptors for the host."""

from __future__ import annotations

import re
from dataclasses import dataclass
from string import ascii_lowercase

from tilewright.errors import ArgumentError
from tilewright.ir import arith
from tilewright.ir.expr import Index
from tilewright.ir.types import Type
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile


def parse_layout(text: str, type_: Type) -> Layout:
    """A dense layout in which every block has its size, such as `4a2b8a`."""
    if not re.fullmatch(r"([1-9][0-9]*[a-z]+)+", text):
        raise ArgumentError(f"layout {text!r} is not a list of sized blocks, such as '4a8b'")
    return Layout.dense(type_, [(d, int(n)) for n, d in re.findall(r"(\d+)([a-z]+)", text)])


def layout_from_tag(tag: str, type_: Type, shape: Tile) -> Layout:
    """A tag such as `aBcd16b` or `axb`, whose letters number the dimensions of `shape`.

    Blocking rounds an extent up; the padding is to hold zeros.
    """
    letters = ascii_lowercase[: len(shape)]
    dims = dict(zip(letters, shape, strict=True))
    parts = re.fullmatch(r"([A-Za-z]*)((?:[1-9][0-9]{0,8}[a-z])*)", tag)
    outer = parts[1].replace("x", letters[2:]) if parts else ""
    inner = [(d, int(n)) for n, d in re.findall(r"(\d+)([a-z])", parts[2] if parts else "")]
    if not parts or sorted(outer.lower()) != list(letters):
        raise ArgumentError(f"layout {tag!r} must name each of the axes {letters!r} once")
    if {d.lower() for d in outer if d.isupper()} != {d for d, _ in inner}:
        raise ArgumentError(f"layout {tag!r} must have its blocked axes, only, in upper case")
    blocks: list[tuple[str, Index]] = []
    for letter in outer.lower():
        blocking = arith.product(size for d, size in inner if d == letter)
        blocks.append((dims[letter], arith.ceil_div(shape[dims[letter]], blocking)))
    return Layout.dense(type_, blocks + [(dims[d], size) for d, size in inner])


@dataclass(frozen=True)
class HostDescriptor:
    """Outer strides, and dense inner blocks as `(axis, size)`, outermost first."""

    shape: tuple[int, ...]
    padded_shape: tuple[int, ...]
    strides: tuple[int, ...]
    inner_blocks: tuple[tuple[int, int], ...]
    offset: int


def export(layout: Layout, shape: Tile) -> HostDescriptor:
    outermost = {block.dim: block for block in layout.blocks}
    inner = [block for block in layout.blocks if block is not outermost[block.dim]]
    if tuple(inner) != layout.made_dense().blocks[: len(inner)]:
        raise ArgumentError(f"the inner blocks of layout {layout} are not dense")
    dims = list(shape)
    return HostDescriptor(
        tuple(map(shape.extent, dims)),
        tuple(map(layout.tile.extent, dims)),
        tuple(int(outermost[d].stride or 0) if d in outermost else 0 for d in dims),
        tuple((dims.index(block.dim), int(block.size)) for block in reversed(inner)),
        int(layout.base),
    )
