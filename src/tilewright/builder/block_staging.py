"""Copying blocks of views into a thread's staging memory, laid out for the cache and the
multiply."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.builder.block_copy import WORD, copy_block, in_words, step_along
from tilewright.builder.kernel import Builder
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import Type
from tilewright.tensor.flat import block_of, flattened, moved, pruned, shifted
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View
from tilewright.tensor.window import Slide

LINE_BYTES = 64
_CONFLICT_BYTES = 512  # rows that are multiples of this apart crowd into few sets of a cache


def spaced(type_: Type, order: Tile, unbroken: str = "") -> Layout:
    """Dense, outermost first, but for a line after rows that would conflict. There is no such
    gap between the steps of `unbroken`."""
    blocks: list[Block] = []
    stride = 1
    for dim in reversed(list(order)):
        if order[dim] != 1 and dim != unbroken and stride * type_.bytes % _CONFLICT_BYTES == 0:
            stride += LINE_BYTES // type_.bytes
        blocks.append(Block(dim, order[dim], stride))
        stride *= order.extent(dim)
    return Layout(type_, tuple(blocks))


def layout_like(view: View, type_: Type, innermost: str, lanes: int, unbroken: str = "") -> Layout:
    """In the view's order in memory, or that of its sizes if one is `unbroken`, but for one."""
    order = view.sizes
    if not unbroken:
        order = order.only(
            sorted(order, key=lambda dim: -(abs(typical(step_along(view, dim))) or float("inf")))
        )
    others = order.without([innermost])
    if not unbroken and len(order) > len(others) > 1 and others.extent(list(others)[-1]) < lanes:
        unbroken = list(others)[-2]  # so that a transposing copy can take the two as one
    return spaced(type_, others | order.only([innermost]), unbroken)


def laid_at(name: str, pointer: Expr, layout: Layout) -> View:
    return flattened(View.of(name, pointer, layout))


def scratch(k: Builder, name: str, layout: Layout) -> View:
    return laid_at(name, k.staging(name, layout.size_bytes(LINE_BYTES), LINE_BYTES), layout)


def overlapping(windows: Sequence[Slide], block: Mapping[str, Index]) -> list[Slide]:
    """Those whose span is no more to copy than each of their rows' terms."""
    extents = ((w, int(block.get(w.row, 1)), int(block.get(w.term, 1))) for w in windows)
    return [
        window
        for window, rows, terms in extents
        if 1 in window[2:] and min(rows, terms) > 1 and window.span(rows, terms) <= rows * terms
    ]


def spans(block: Mapping[str, int], windows: Sequence[Slide]) -> dict[str, int]:
    """The extents of a staged block, in which each window's row stands for its whole span."""
    staged = dict(block)
    for window in windows:
        staged[window.row] = window.span(block[window.row], staged.pop(window.term))
    return staged


def stage_block(
    k: Builder,
    a: View,
    block: Tile,
    at: Coord,
    windows: Sequence[Slide],
    type_: Type,
    innermost: str,
    unbroken: str = "",
    needed: Tile | None = None,
) -> View:
    """A copy of a block, with its padding written out, that holds each window's span only once.

    With no `innermost` dimension, it keeps the order of its source. Only so much of some dimensions
    may be `needed`.
    """
    shared = [dim for window in windows for dim in (window.row, window.term)]
    source = shifted(a, block, at, unbounded=shared)
    extents = Tile(spans({dim: block.extent(dim) for dim in source.sizes}, windows))
    steps: dict[str, Index] = {}
    for row, term, row_step, _ in windows:
        if row_step != 1:
            steps |= {row: 0, term: index_of(row)}
    source = pruned(moved(source, extents, steps))
    layout, name = layout_like(source, type_, innermost, k.caps.lanes, unbroken), f"staged_{a.name}"
    staged = View.of(name, k.staging(name, layout.size_bytes(LINE_BYTES), LINE_BYTES), layout)
    ends = needed or Tile()
    for row, term, row_step, term_step in (w for w in windows if w.row in ends or w.term in ends):
        rows, terms = ((block | ends)[dim] - 1 for dim in (row, term))
        ends = ends.without([term]) | {row: rows * row_step + terms * term_step + 1}
    copy_block(k, source, flattened(staged), needed=ends)
    k.barrier(1)
    reads = {w.row: index_of(w.row) * w.row_step + index_of(w.term) * w.term_step for w in windows}
    return staged.compose(block.only(a.sizes), **reads)


def panel_layout(type_: Type, terms: Tile, width: int, word: int = 1) -> Layout:
    """The order in which a multiply reads `b`: each lane has `word` neighbouring terms."""
    inner = [("k", terms["k"] // word), ("n", width), ("k", word)]
    return Layout.dense(type_, [*terms.without(["k"]).items(), *inner]).normalised()


def strips_layout(type_: Type, terms: Tile, columns: int, lanes: int, word: int = 1) -> Layout:
    """Panels of one vector, one after another, with a line between those that would conflict."""
    inner = [("k", terms["k"] // word), ("n", lanes), ("k", word)]
    strip = Layout.dense(type_, [*terms.without(["k"]).items(), *inner])
    pitch_bytes = strip.size_bytes(LINE_BYTES)
    pitch_bytes += LINE_BYTES * (pitch_bytes % _CONFLICT_BYTES == 0)
    return strip.repeated("n", -(-columns // lanes), pitch_bytes // type_.bytes)


def stage_panel(
    k: Builder, b: View, at: Coord, panel: View, word: int = 1, needed: Tile | None = None
) -> None:
    source = block_of(b, panel.sizes, at)
    if word > 1:
        source, panel = (in_words(view, "k", word) for view in (source, panel))
        assert WORD in panel.sizes
    if needed and "k" in needed:
        needed |= {"k": arith.ceil_div(needed["k"], word)}
    copy_block(k, source, panel, needed=needed)
    k.barrier(1)
