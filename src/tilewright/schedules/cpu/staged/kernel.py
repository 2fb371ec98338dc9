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

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.builder.block_copy import copy_block
from tilewright.builder.kernel import Builder
from tilewright.builder.long_sums import MOST_PLAIN_BLOCKS
from tilewright.ir import arith, values
from tilewright.ir.estimate import typical
from tilewright.ir.expr import TRUE, Expr, Index
from tilewright.ir.types import U8
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Contraction, unchanged
from tilewright.schedules.assembly import Assembly
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.staged.form import Form
from tilewright.schedules.cpu.staged.product import Summing, longest_step
from tilewright.schedules.cpu.staged.scratch import LINE_BYTES
from tilewright.schedules.rewrites.matrices import SPLIT
from tilewright.tensor.flat import block_of, moved
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tensor.view import View

_SHARE = "share"


@dataclass(frozen=True)
class Blocking:
    """`block` has extents of rows and terms. A group takes one block of rows, and `panels` panels.

    If it `packs`, a kernel of its own prepares all the panels. If it `keeps_panels`, neighbouring
    groups, which one thread runs, have the same panels and not the same rows. If it `fetches`, each
    panel is prefetched while the one before it is multiplied.
    """

    plan: MultiplyPlan
    block: Tile
    panels: int
    packs: bool
    keeps_panels: bool = False
    splits: int = 1
    fetches: bool = False


class Step(NamedTuple):
    at: Coord
    number: Index
    is_first: Expr
    is_last: Expr


class Method(ABC):
    """How a block is multiplied."""

    name: str
    panel_bytes: int
    sums_bytes: int
    summing: Summing

    def __init__(self, form: Form, blocking: Blocking) -> None:
        self.form, self.problem, self.blocking = form, form.problem, blocking
        self.plan, self.width = blocking.plan, blocking.plan.tile.extent("n")
        self.rows = Tile((dim, blocking.block[dim]) for dim in self.problem.m)
        self.terms = Tile((dim, blocking.block[dim]) for dim in self.problem.k)

    @abstractmethod
    def stage_rows(self, k: Builder, at: Coord, is_first: Expr) -> View: ...

    @abstractmethod
    def fill_panel(self, k: Builder, at: Coord, panel: Expr) -> None: ...

    @abstractmethod
    def multiply(
        self, k: Builder, at: Coord, rows: View, panel: Expr, sums: Expr, is_first: Expr
    ) -> None: ...

    @abstractmethod
    def results(self, k: Builder, at: Coord, sums: Expr) -> View:
        """The finished sums, over the block's rows and `n`."""

    @property
    def steps_per_split(self) -> Index:
        return arith.ceil_div(_counts(self.problem.k, self.terms).elements, self.blocking.splits)

    def summing_of(self, terms: Tile, sums_bytes: int) -> Summing:
        """For staged sums of this size, to which each step adds so many terms."""
        block, steps = self.problem.block_terms, arith.as_index(self.steps_per_split).high
        length, additions = steps * int(terms.elements), steps * -(-int(terms.elements) // block)
        carries = length > block and additions > MOST_PLAIN_BLOCKS
        carries |= length > longest_step(self.plan.instruction, block)
        return Summing(block, sums_bytes * (carries and not self.problem.sum_type.is_integer))

    @contextmanager
    def each_step(self, k: Builder, origin: Coord) -> Iterator[Step]:
        """The blocks of the sum that belong to the origin's split."""
        steps, splits = _counts(self.problem.k, self.terms), self.blocking.splits
        each = self.steps_per_split
        first = origin[SPLIT] * each
        count = each if splits == 1 else values.minimum(each, steps.elements - first)
        with k.loop("step", count) as step:
            at = origin | block_origin(k, steps, first + step, self.terms)
            yield Step(at, first + step, arith.less(step, 1), arith.less(count - 2, step))

    def live(self, extents: Tile, at: Coord) -> Tile:
        """How much of a block lies within the problem."""
        sizes = self.problem.m | self.problem.k
        return Tile(
            (dim, 1 if n == 1 else values.minimum(n, sizes[dim] - at[dim]))
            for dim, n in extents.items()
        )


def _counts(sizes: Tile, block: Tile) -> Tile:
    return Tile((dim, arith.ceil_div(size, block[dim])) for dim, size in sizes.items())


def named(k: Builder, name: str, value: Index) -> Index:
    """Under a name, so that the planner has less to rewrite."""
    return k.let(name, value) if isinstance(value, Expr) and value.operands else value


def block_origin(k: Builder, counts: Tile, number: Index, block: Tile) -> Coord:
    return Coord((d, named(k, d, x) * block[d]) for d, x in counts.unravel(number).items())


def _packed_panels(assembly: Assembly, method: Method, panels: Tile, steps: Tile) -> View:
    """Adds the kernel that fills them. The view has the bytes of each panel and step."""
    problem = method.problem
    counts = problem.batch.only(problem.b.sizes) | {
        "step": steps.elements,
        "panel": panels.elements,
    }
    layout = Layout.dense(U8, counts | {"byte": method.panel_bytes})
    name = f"packed_{problem.b.name}"
    packed = View.of(name, assembly.workspace(name, layout), layout)
    k = Builder("pack", assembly.caps, counts.elements, known=assembly.known)
    place = block_origin(k, counts, k.group, Tile())
    at = place | block_origin(k, panels, place["panel"], Tile(n=method.width))
    at |= block_origin(k, steps, place["step"], method.terms)
    method.fill_panel(k, at, packed.pointer + k.group * method.panel_bytes)
    assembly.kernels.append(k.finish())
    return packed


def write_out(k: Builder, problem: Contraction, results: View, wanted: Tile, at: Coord) -> None:
    """Copies a block of finished sums through the epilogue."""
    sizes = problem.batch | problem.m | problem.n
    extents = Tile((d, min(int(n), arith.as_index(sizes[d]).high)) for d, n in wanted.items())
    c, *operands = (block_of(view, extents, at) for view in (problem.c, *problem.operands))
    results = moved(results, c.sizes, {})
    for dim in c.sizes:  # what lies past the end may have no sum
        if arith.less(at[dim] + extents[dim] - 1, sizes[dim]) is not TRUE:
            results = results.where(dim, at[dim] + index_of(dim), sizes[dim])
    epilogue = None if problem.epilogue is unchanged else problem.epilogue
    k.barrier(1)
    copy_block(k, results, c, epilogue, operands)


def add_kernels(assembly: Assembly, method: Method) -> None:
    problem, blocking = method.problem, method.blocking
    panels, steps = _counts(problem.n, Tile(n=method.width)), _counts(problem.k, method.terms)
    packed = _packed_panels(assembly, method, panels, steps) if blocking.packs else None

    row_blocks = _counts(problem.m, method.rows)
    shares = Tile({_SHARE: arith.ceil_div(panels.elements, blocking.panels)})
    weight_bytes = typical((problem.batch | panels | steps).elements) * method.panel_bytes
    turns = problem.batch.only(traffic.inner_batch(assembly.caps, problem, weight_bytes))
    inner = turns | shares | row_blocks if blocking.keeps_panels else row_blocks | turns | shares
    order = problem.batch.without(turns) | {SPLIT: blocking.splits} | inner
    k = Builder(method.name, assembly.caps, order.elements, known=assembly.known)
    k.note(method.plan, f"blocks of {blocking.block}, {blocking.panels} panels to a group")
    origin = block_origin(k, order, k.group, method.rows)
    first_panel = origin[_SHARE] * blocking.panels
    panel_count = values.minimum(blocking.panels, panels.elements - first_panel)
    kept = 1 if method.steps_per_split == 1 else blocking.panels
    sums_bytes = method.sums_bytes + method.summing.carry_bytes
    all_sums = k.staging("sums", kept * sums_bytes, LINE_BYTES)
    with method.each_step(k, origin) as (at, step, is_first, is_last):
        rows = method.stage_rows(k, at, is_first)
        with k.loop("panel", panel_count) as number:
            at |= block_origin(k, panels, first_panel + number, Tile(n=method.width))
            if packed is None:
                panel = k.staging("panel", method.panel_bytes, LINE_BYTES)
                method.fill_panel(k, at, panel)
            else:
                place = {"panel": first_panel + number, "step": step}
                panel = packed.pointer + packed.offset_bytes(origin.only(problem.batch) | place)
            sums = all_sums + (number * sums_bytes if kept > 1 else 0)
            method.multiply(k, at, rows, panel, sums, is_first)
            with k.guarded(is_last):
                block = method.rows | {"n": method.width}
                write_out(k, problem, method.results(k, at, sums), block, at)
            k.barrier(1)
    assembly.kernels.append(k.finish())
