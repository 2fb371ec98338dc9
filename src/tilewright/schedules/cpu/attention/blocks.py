"""Matrices in a thread's cache: how they lie, how they get there, and their products."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.builder.block_copy import copy_block, in_words, step_along
from tilewright.builder.block_multiply import Summing, fetch_lines, multiply_tile
from tilewright.builder.block_staging import LINE_BYTES, laid_at
from tilewright.builder.kernel import Builder
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.expr import FALSE, TRUE, Expr, Index
from tilewright.ir.types import U8, U32, Type
from tilewright.plan.multiply import MultiplyPlan
from tilewright.tensor.flat import block_of, moved
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.place import Place
from tilewright.tiles.products import CacheProduct
from tilewright.tiles.staging import Copying, Given
from tilewright.tiles.writer import Writer

_WIDEST_TILE = 32  # the most rows or terms of a register tile
_ENDLESS = 2**24  # the size of a view whose loops answer for its bounds, so that it has no masks


@dataclass(frozen=True)
class Matrix:
    """A block of one or two dimensions, the outer first. Each element of a row may be a `word`,
    which has the neighbours from so many rows."""

    type: Type
    sizes: Tile
    word: int = 1

    @property
    def pitch(self) -> int:
        """In elements. Rows are an odd number of lines apart, and so use all of a cache's sets."""
        row_bytes = self.sizes.extent([*self.sizes][-1]) * self.word * self.type.bytes
        return (-(-row_bytes // LINE_BYTES) | 1) * LINE_BYTES // self.type.bytes

    @property
    def layout(self) -> Layout:
        *outer, inner = self.sizes
        words = [Block(dim, self.word, 1) for dim in outer if self.word > 1]
        rows = [Block(dim, self.sizes[dim] // self.word, self.pitch) for dim in outer]
        return Layout(self.type, (*words, Block(inner, self.sizes[inner], self.word), *rows))

    def new(self, t: Writer, name: str) -> View:
        layout = self.layout
        return laid_at(name, t.buffer(name, layout.size_bytes(LINE_BYTES)), layout)


def endless(view: View) -> View:
    return moved(view, Tile(dict.fromkeys(view.sizes, _ENDLESS)), {})


def scratch(t: Writer, name: str, matrix: Matrix) -> ir.Staged:
    """Memory that starts where the current tile does."""
    return t.stage(endless(matrix.new(t, name)), Given())


@dataclass(frozen=True)
class AsMatrix(Copying):
    """To the first `block` of a matrix, with zeros for what is masked or lies past the end.

    Where queries or keys end early, the zeros stop once they have filled any register tile.
    """

    target: View
    block: Tile
    word: Tile

    def _chunk(self, dim: str, size: Index) -> int:
        extent = self.block.extent(dim)
        chunk = math.gcd(extent, _WIDEST_TILE)
        may_end_early = not isinstance(size, int) or -size % extent >= chunk
        return chunk if dim in "ij" and 2 * chunk >= _WIDEST_TILE and may_end_early else extent

    def copy(self, k: Builder, source: View, place: Place) -> View:
        source, whole, at = place.whole(source), place.whole(self.target), place.origin
        chunk = Tile((dim, self._chunk(dim, source.sizes[dim])) for dim in self.block)
        counts = Tile(
            (dim, arith.ceil_div(values.minimum(source.sizes[dim] - at[dim], extent), chunk[dim]))
            for dim, extent in self.block.items()
            if chunk[dim] != extent
        )
        k.barrier(1)
        with nest(k, counts) as step:
            start = Coord((dim, step[dim] * chunk[dim]) for dim in chunk)
            inside = {dim: start[dim] + index_of(dim) for dim in chunk}
            read, written = block_of(source, chunk, at + start), moved(whole, chunk, inside)
            for dim, count in self.word.items():
                read, written = (in_words(view, dim, int(count)) for view in (read, written))
            copy_block(k, read, written)
        k.barrier(1)
        return endless(whole)


@dataclass(frozen=True)
class AsWords(Copying):
    """A matrix that is staged already, with each element seen as the whole word that holds it."""

    matrix: Matrix

    def copy(self, k: Builder, source: View, place: Place) -> View:
        (outer, rows), inner = self.matrix.sizes.items()
        words = Matrix(U32, Tile([(outer, rows // self.matrix.word), inner]))
        view = laid_at(source.name, source.pointer, words.layout)
        return moved(view, source.sizes, {outer: index_of(outer) // self.matrix.word})


def stage(t: Writer, source: View, matrix: Matrix, word: Tile, **block: int) -> ir.Staged:
    """The current tile of the source, which is copied a `word` at a time. `block` has the extents
    that are less than the matrix's."""
    method = AsMatrix(matrix.new(t, source.name), matrix.sizes | block, word)
    return t.stage(source, method, matrix.sizes)


def _fetch_row(k: Builder, view: View, offset_bytes: Expr, length: int) -> None:
    is_aligned = math.gcd(view.pointer.multiple, offset_bytes.multiple) % LINE_BYTES == 0
    count = -(-length * view.type.bytes // LINE_BYTES) + (not is_aligned)
    lines = Layout(U8, (Block("line", count, LINE_BYTES),))
    fetch_lines(k, laid_at("ahead", view.pointer + offset_bytes, lines))


class Coming(NamedTuple):
    """A `block` of rows that will soon be read or written, from `corner` on. Its prefetches are
    spread over so many `rounds` of a product, of which this is round `number`."""

    view: View
    block: Tile
    corner: Coord
    number: Index
    rounds: int

    def fetch(self, k: Builder, step: Place, tile: Index, tiles: Index) -> None:
        """The share of one of a round's register tiles."""
        view, (outer, inner) = step.whole(self.view), self.block
        if step_along(view, inner) != 1 or step_along(view, outer) == 0:
            return
        rows = -(-self.block.extent(outer) // self.rounds)
        start, share = step.bind(self.number) * rows, arith.ceil_div(rows, tiles)
        end = values.minimum(start + values.minimum((tile + 1) * share, rows), self.block[outer])
        with k.loop("ahead", end, start + tile * share) as row:
            offset_bytes = step.bind(view.offset_bytes(self.corner + Coord({outer: row})))
            _fetch_row(k, view, offset_bytes, self.block.extent(inner))


@dataclass(frozen=True)
class Later(Copying):
    """Only as far as the cache: the current tile's `row`s, so many keys further on."""

    row: Tile
    keys: int

    def copy(self, k: Builder, source: View, place: Place) -> View:
        ((dim, length),) = self.row.items()
        for key in range(place.extents.extent("j")) if step_along(source, dim) == 1 else ():
            offset_bytes = source.offset_bytes(place.origin + Coord(j=self.keys + key))
            _fetch_row(k, source, offset_bytes, int(length))
        return source


class Span(NamedTuple):
    """The part of the current tile's `dim` that a product takes, in whole register tiles."""

    dim: str
    end: Index
    start: Index = 0


@dataclass(frozen=True)
class RegisterTiles(CacheProduct):
    """`sums = a @ b`, or `+=` if it `adds`, one tile of registers after another.

    Columns that fill no whole tile go in tiles that are `tail` wide, unless that is 0.
    """

    plan: MultiplyPlan
    tail: int
    m: Span
    n: Span
    k: Span
    summing: Summing
    coming: tuple[Coming, ...] = ()
    adds: bool = False

    def multiply(self, k: Builder, step: Place, a: View, b: View, sums: View) -> None:
        width, end = self.plan.tile.extent("n"), step.bind(self.n.end)
        whole = arith.ceil_div(end, width)
        if self.tail:
            lanes = self.plan.instruction.n
            whole = arith.ceil_div(end, lanes) // (width // lanes)
        k.barrier(1)
        self._columns(k, step, (a, b, sums), width, 0, whole)
        if self.tail:
            count = arith.ceil_div(end - whole * width, self.tail)
            self._columns(k, step, (a, b, sums), self.tail, whole * width, count)
        k.barrier(1)

    def _columns(
        self,
        k: Builder,
        step: Place,
        views: tuple[View, ...],
        width: int,
        first: Index,
        count: Index,
    ) -> None:
        if arith.as_index(count).high <= 0:
            return
        plan = replace(self.plan, tile=self.plan.tile | {"n": width})
        height, depth = plan.tile.extent("m"), plan.tile.extent("k")
        rows = arith.ceil_div(step.bind(self.m.end), height), step.bind(self.m.start) // height
        terms, starts = Tile(k=step.bind(self.k.end)), Coord(k=step.bind(self.k.start) // depth)
        with k.loop("columns", count) as column, k.loop("rows", *rows) as row:
            for each in self.coming:
                each.fetch(k, step, row - rows[1], values.maximum(rows[0] - rows[1], 1))
            corner = Coord(m=row * height, n=first + column * width)
            roles = {"m": self.m.dim, "n": self.n.dim, "k": self.k.dim}
            sizes = plan.tile | {"k": _ENDLESS}
            a, b, sums = (
                moved(
                    view,
                    sizes.only(own),
                    {roles[x]: view.origin[roles[x]] + corner[x] + index_of(x) for x in own},
                )
                for view, own in zip(views, ("mk", "kn", "mn"), strict=True)
            )
            is_first = FALSE if self.adds else TRUE
            multiply_tile(k, plan, (a, b, sums), terms, is_first, self.summing, (), starts)

    def __str__(self) -> str:
        return f"{self.plan.instruction.name} in tiles of {self.plan.tile}"
