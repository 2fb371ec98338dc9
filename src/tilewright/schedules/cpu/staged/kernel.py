"""The loops that every staged kernel has.

    for each block of the sum:
        stage a block of rows
        for each of the group's panels of columns:
            stage the panel, unless it was packed
            multiply, into staged sums
            after the last block: finish the sums, and copy them out through the epilogue

Only the copies meet masks, types and the user's strides. The multiply has constant strides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tilewright.builder.block_multiply import Summing, longest_step, shorter_tiles
from tilewright.builder.kernel import Builder
from tilewright.builder.long_sums import MOST_PLAIN_BLOCKS
from tilewright.builder.nest import nest
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import U8
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.staged.balancing import (
    dealt,
    in_even_blocks,
    panels_for_each,
    varying_rows,
)
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM, Split
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tiles import ir
from tilewright.tiles.nest import (
    SPLIT,
    TILE_NUMBER,
    Nest,
    origin_of,
    step_of,
    tile_counts,
)
from tilewright.tiles.place import Place
from tilewright.tiles.products import BlockProduct
from tilewright.tiles.staging import AsPanel, AsResults, AsRows, Copying
from tilewright.tiles.writer import Writer

_SHARE, _STEP, _PANEL = "share", "step", "panel"
IS_FIRST = arith.less(step_of(_STEP), 1)  # of the steps of one split


@dataclass(frozen=True)
class Blocking:
    """`block` has extents of rows and terms. A group takes one block of rows, and `panels` panels.

    If it `packs`, a kernel of its own prepares all the panels. If it `keeps_panels`, neighbouring
    groups, which one thread runs, have the same panels and not the same rows. If it `fetches`, each
    panel is prefetched while the one before it is multiplied.

    Where the rows vary, a group takes only its `share` of the `panels`.
    """

    plan: MultiplyPlan
    block: Tile
    panels: int
    packs: bool
    keeps_panels: bool = False
    splits: int = 1
    fetches: bool = False
    share: Index | None = None

    def split(self, problem: Contraction) -> Split:
        """Of the sum's blocks."""
        steps = tile_counts(problem.k, self.block).elements
        longest = max(1, LONGEST_SUM // int(self.block.only(problem.k).elements))
        return Split.of(steps, self.splits, longest)

    def balanced(self, caps: Capabilities, form: Form, grain: int) -> tuple[Form, Blocking]:
        """For rows that vary, in blocks that are multiples of `grain`. See `balancing`."""
        problem, threads = form.problem, caps.rates.processors
        products = problem.batch.elements * self.splits
        panels = tile_counts(problem.n, self.plan.tile.only("n")).elements
        blocks = tile_counts(problem.m, self.block)
        if isinstance(products * problem.m.elements, int):
            return form, self
        if (dim := varying_rows(form)) is None:
            share = panels_for_each(threads, products * blocks.elements, panels, self.panels)
            return form, replace(self, share=share)
        sizes, most = (
            Tile(rows=problem.m[dim], panels=panels),
            Tile(rows=self.block[dim], panels=self.panels),
        )
        deal = dealt(threads, products * blocks.without([dim]).elements, sizes, most, grain)
        return in_even_blocks(form, dim, deal), replace(self, share=deal.panels)


class Method(BlockProduct):
    """How a contraction's blocks are multiplied."""

    panel_bytes: int
    sums_bytes: int
    summing: Summing

    def __init__(self, form: Form, blocking: Blocking) -> None:
        self.form, self.problem, self.blocking = form, form.problem, blocking
        self.plan, self.width = blocking.plan, blocking.plan.tile.extent("n")
        self.rows = Tile((dim, blocking.block[dim]) for dim in self.problem.m)
        self.terms = Tile((dim, blocking.block[dim]) for dim in self.problem.k)
        self.split = blocking.split(self.problem)
        self.share = blocking.panels if blocking.share is None else blocking.share

    @cached_property
    def all_steps(self) -> Nest:
        """The blocks of the sum."""
        return _numbered(Nest.over(self.problem.k, self.terms), _STEP)

    @property
    def steps(self) -> Nest:
        """Those that belong to the current split."""
        return self.split.own_steps(self.all_steps, _STEP)

    @property
    def panels(self) -> Nest:
        return _numbered(Nest.over(self.problem.n, Tile(n=self.width)), _PANEL)

    @property
    def panels_to_next(self) -> Index:
        """Among packed ones, to the one that the group multiplies after the current one."""
        is_last = arith.less(self.share - 2, step_of(_PANEL))
        return values.select(is_last, self.panels.counts[_PANEL] - self.share + 1, 1)

    @property
    def steps_per_split(self) -> Index:
        return self.split.length

    def packed_panel(self, assembly: Assembly) -> Expr | None:
        """Where the current panel lies ready. None if each group fills its own."""
        if not self.blocking.packs:
            return None
        return pack(assembly, self, self.panel_bytes, partial(AsPanel, self))

    def summing_of(self, terms: Tile, sums_bytes: int) -> Summing:
        """For staged sums of this size, to which each step adds so many terms."""
        block, steps = self.problem.block_terms, arith.as_index(self.steps_per_split).high
        length, additions = steps * int(terms.elements), steps * -(-int(terms.elements) // block)
        carries = length > block and additions > MOST_PLAIN_BLOCKS
        carries |= length > longest_step(self.plan.instruction, block)
        return Summing(block, sums_bytes * (carries and not self.problem.sum_type.is_integer))

    @contextmanager
    def steps_again(self, k: Builder, place: Place) -> Iterator[Place]:
        """From within the last of the `steps`."""
        start = replace(place, origin=place.origin.without(self.steps.extents))
        with nest(k, start.counts(self.steps)) as step:
            yield start.enter(k, self.steps, step)[0]

    def multiply_rows(
        self, k: Builder, rows: Index, multiply: Callable[[MultiplyPlan], None]
    ) -> None:
        """With the plan, or if the rows vary and only so many are left, with a shorter one."""
        if isinstance(self.problem.m.elements, int):
            multiply(self.plan)
            return
        for plan, fits in shorter_tiles(self.plan, k.named("rows", rows)):
            with k.guarded(fits):
                multiply(plan)

    def needed(self, extents: Tile, at: Coord, grain: Tile) -> Tile:
        """How much of a block is read, in steps of `grain`, along the dimensions that vary."""
        sizes = self.problem.m | self.problem.k
        return Tile(
            (dim, arith.ceil_div(n, grain[dim]) * grain[dim])
            for dim, n in self.live(extents, at).items()
            if not isinstance(sizes[dim], int)
        )

    def live(self, extents: Tile, at: Coord) -> Tile:
        """How much of a block lies within the problem."""
        sizes = self.problem.m | self.problem.k
        return Tile(
            (dim, 1 if n == 1 else values.minimum(n, sizes[dim] - at[dim]))
            for dim, n in extents.items()
        )


def _numbered(blocks: Nest, counter: str) -> Nest:
    """With one counter, which is also a dimension, so that packed panels can be found by it."""
    blocks = blocks.flattened(counter, clamped=False).placing(**{counter: step_of(counter)})
    return replace(blocks, names_positions=True)


def pack(
    assembly: Assembly, method: Method, size_bytes: int, form: Callable[[Expr], Copying]
) -> Expr:
    """Adds the kernel that stores each panel in a `form`, and returns where the current one is."""
    t, b, steps, panels = Writer(), method.problem.b, method.all_steps, method.panels
    tiles = Nest.over(method.problem.batch.only(b.sizes)).around(steps).around(panels)
    layout = Layout.dense(U8, tiles.counts | {"byte": size_bytes})
    start = assembly.workspace(f"packed_{b.name}", layout)
    panel = start + layout.offset(Coord((dim, origin_of(dim)) for dim in tiles.counts))
    t.stage(b, form(start + TILE_NUMBER * size_bytes))
    assembly.add(t.program("pack", tiles))
    return panel


def _tiles(caps: Capabilities, method: Method) -> Nest:
    problem, blocking, panels = method.problem, method.blocking, method.panels.counts[_PANEL]
    shares = {_SHARE: arith.ceil_div(panels, method.share)}
    tiles = Nest.over(problem.batch | {SPLIT: method.split.count} | problem.m | shares, method.rows)
    count = typical(problem.batch.elements * panels * method.all_steps.counts[_STEP])
    turns = traffic.inner_batch(caps, problem, count * method.panel_bytes)
    inner = [*turns, _SHARE, *problem.m] if blocking.keeps_panels else [*problem.m, *turns, _SHARE]
    return replace(tiles.ordered(inner), names_positions=True)


def _sweeps(method: Method) -> tuple[int, int]:
    """The kernel's `weight_sweeps`. All the panels of a group count as one."""
    blocks = typical(tile_counts(method.problem.m, method.rows).elements)
    shares = -(-typical(method.panels.counts[_PANEL]) // max(1, typical(method.share)))
    return 1 if method.blocking.keeps_panels else blocks, shares


def add_kernels(assembly: Assembly, method: Method) -> None:
    t, problem, blocking = Writer(), method.problem, method.blocking
    packed = method.packed_panel(assembly)
    first = origin_of(_SHARE) * method.share
    count = values.minimum(method.share, method.panels.counts[_PANEL] - first)
    kept = 1 if method.steps_per_split == 1 else blocking.panels
    sums_bytes = method.sums_bytes + method.summing.carry_bytes
    all_sums = t.buffer("sums", kept * sums_bytes)
    with t.loop(method.steps):
        rows = t.stage(problem.a, AsRows(method))
        with t.loop(method.panels.within(_PANEL, first, count)):
            if packed is None:
                panel = t.stage(problem.b, AsPanel(method, t.buffer("panel", method.panel_bytes)))
            else:
                panel = t.memory_at("panel", packed)
            sums = t.memory_at("sums", all_sums + step_of(_PANEL) * sums_bytes * (kept > 1))
            t.multiply(sums, rows, panel, method)
            with t.when(arith.less(method.steps.counts[_STEP] - 2, step_of(_STEP))):
                results = t.load_staged(t.stage(sums, AsResults(method)), problem.sum_type)
                term = problem.epilogue(results, *map(t.load, problem.operands))
                t.store(problem.c, term, ir.AsCopy(method.rows | {"n": method.width}))
    note = f"blocks of {blocking.block}, {blocking.panels} panels to a group"
    program = t.program(method.name, _tiles(assembly.caps, method), notes=(method.plan, note))
    assembly.add(program, _sweeps(method))
