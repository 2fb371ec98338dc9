"""The GPU contraction: a group multiplies one tile at a time, fed by a pipeline.

Nothing here names an instruction. On Hopper it becomes TMA and `wgmma` with producer
warps; on sm80, `cp.async` and `mma.sync`; on Xe, prefetches, 2D loads and DPAS.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.builder.multiply import operand_layout
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Prologue
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM, Split
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile
from tilewright.tiles import ir
from tilewright.tiles.masked_steps import skip_masked_steps
from tilewright.tiles.nest import (
    BAND,
    SPLIT,
    Nest,
)
from tilewright.tiles.passes.estimate_exponentials import quick_gelu
from tilewright.tiles.products import Distribution, MatrixProduct
from tilewright.tiles.writer import Writer

_WIDEST_BAND = 12


@dataclass(frozen=True)
class Pipelined:
    plan: MultiplyPlan
    depth: int
    output_buffers: int = 1
    splits: int = 1
    resident_groups: int = 1
    staged: bool = False  # even on a target that would prefetch
    producer_warpgroups: int = 1
    skip: tuple[str, str] | None = (
        None  # an operand's side, m or n, and a tap that its tiles can skip
    )

    def split(self, terms: Index) -> Split:
        """Of the steps along the innermost sum."""
        step = self.plan.tile.extent("k")
        return Split.of(arith.ceil_div(terms, step), self.splits, LONGEST_SUM // step)


def group_program(
    t: Writer, name: str, tiles: Nest, config: Pipelined, *notes: str
) -> ir.TileProgram:
    plan, count = config.plan, tiles.counts.elements
    return t.program(
        f"{name}/{plan.instruction.family}",
        tiles,
        subgroups=plan.subgroups,
        resident_groups=config.resident_groups,
        producers=ir.Producers(config.producer_warpgroups),
        notes=(f"{count} tiles, {config.depth} stages, split-K in {config.splits}", *notes),
    )


def tiles_of(form: Matrices, tile: Tile, splits: Index) -> Nest:
    """Neighbouring groups take a band of the shorter side, and so share tiles in the cache."""
    tiles = Nest.over(form.batch | {SPLIT: splits} | form.sizes.only("mn"), tile)
    short, long = sorted("nm", key=lambda dim: typical(form.sizes[dim]))
    whole = tiles.counts[short]
    bands = [n for n in divisors(whole) if 3 < n <= _WIDEST_BAND] if isinstance(whole, int) else []
    # Products that interleave in the largest tensor, as groups and phases do, run side by side.
    largest = max((form.a, form.b, form.c), key=lambda view: view.touched_bytes)
    sweep = typical(largest.indexing.shape.elements) // _WIDEST_BAND
    inner = [dim for dim, n in form.batch.items() if distance(largest, dim) * typical(n) < sweep]
    tiles = tiles.banded(short, max(bands)) if bands else tiles
    return tiles.ordered([SPLIT, BAND, long, *inner, short])


def _computed(t: Writer, form: Matrices, prologue: Prologue, product: MatrixProduct) -> Expr:
    """`a`, in the registers from which the instruction takes it."""
    held, terms = Distribution(operand_layout(product.plan, "m"), product), form.sizes.only("k")
    first, *others = prologue.inputs
    loaded = [
        t.load(first, held, ahead=True),
        *(t.load(x, ahead=[*x.sizes] == ["k"]) for x in others),
    ]
    ends = terms if terms["k"] % product.plan.tile["k"] != 0 else Tile()
    return t.map(ir.padded_like(first, quick_gelu(prologue.function(*loaded)), ends), held)


def tile_program(form: Matrices, config: Pipelined) -> ir.TileProgram:
    t, plan = Writer(), config.plan
    split = config.split(form.sizes["k"])
    tiles = tiles_of(form, plan.tile, split.count)
    steps = split.own_steps(Nest.over(form.sum_sizes, plan.tile), "k")
    if config.skip:
        side, tap = config.skip
        steps = skip_masked_steps(steps, form.a if side == "m" else form.b, tiles.extents, [tap])
    sums = t.accumulator("mn", plan.instruction.sum_type, form.block_terms)
    with t.loop(steps, config.depth, config.staged):
        product = MatrixProduct.of(plan)
        a = _computed(t, form, form.prologue, product) if form.prologue else form.a
        t.multiply(sums, a, form.b, product, form.true_terms)
    form.store(t, sums, ir.InPieces(config.output_buffers))
    return group_program(t, "pipelined", tiles, config)
