"""Narrow weights on a GPU: the codes go through the pipeline, and become floats in registers.

The product is transposed, since only its first operand can come from registers. A step has 16 words
of each column, laid out as that operand is. Code `j` of word `w` is the step's term `16 * j + w`,
so the codes `j` of all the words are one multiply's operand, and no lane needs another's.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from tilewright.builder.kernel import Builder
from tilewright.builder.multiply import operand_feed, operand_layout
from tilewright.ir import values
from tilewright.ir.expr import Expr
from tilewright.plan.copy import Feed
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.gpu.pipelined.kernel import Pipelined, group_program
from tilewright.schedules.rewrites.matrices import Matrices
from tilewright.schedules.rewrites.narrow_weights import NarrowWeights
from tilewright.schedules.rewrites.partial_sums import Split
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import SPLIT, Nest
from tilewright.tiles.place import Place
from tilewright.tiles.products import Distribution, MatrixProduct
from tilewright.tiles.staging import Copying, Fetching
from tilewright.tiles.writer import Writer

NAME = "narrow"
STEP_WORDS = 16


def step_terms(weights: NarrowWeights) -> int:
    return STEP_WORDS * weights.word_terms


@dataclass(frozen=True)
class _AllTerms(Fetching):
    """The activations of a whole step, whose `k` is the plan's."""

    plan: MultiplyPlan

    def feed(self, source: View, place: Place) -> Feed:
        tile, at = self.plan.tile, place.origin
        own = source.tile(tile.only("nk"), {"n": at["n"], "k": at["step"] * tile["k"]})
        return operand_feed(self.plan, own, "n")


@dataclass(frozen=True)
class _Terms(Copying):
    """Those of a staged step that meet one code of each word."""

    number: int

    def copy(self, k: Builder, source: View, place: Place) -> View:
        return source.tile({"k": STEP_WORDS}, {"k": STEP_WORDS * self.number})


def tile_program(
    form: Matrices, words: View, weights: NarrowWeights, config: Pipelined
) -> ir.TileProgram:
    """`words` is over `step`, `m` and `k`, and `form.b` has the activations."""
    t, plan, terms = Writer(), config.plan, step_terms(weights)
    product, steps = MatrixProduct.of(plan), words.sizes.only(["step"])
    held, split = (
        Distribution(operand_layout(plan, "m"), product),
        Split.of(steps["step"], config.splits),
    )

    def load(view: View) -> Expr:
        return t.load(view, ahead=len(view.sizes) > 1)

    @cache
    def group_at(term: int) -> tuple[Expr | None, list[Expr]]:
        at = index_of("step") * terms + term
        scale, zero_point = weights.parameters(
            load, steps | words.sizes.only("m"), at, index_of("m")
        )
        return scale, [t.map(x) if x.free else x for x in weights.offsets(zero_point)]

    if not weights.has_groups:
        group_at(0)
    sums = t.accumulator("mn", plan.instruction.sum_type, form.block_terms)
    loop = split.own_steps(Nest.over(steps | words.sizes.only("k"), plan.tile), "step")
    with t.loop(loop, config.depth):
        rows = t.stage(form.b, _AllTerms(replace(plan, tile=plan.tile | {"k": terms})))
        codes = t.load(words, held, ahead=True)
        for number, start in enumerate(range(0, terms, STEP_WORDS)):
            scale, offsets = group_at(start - start % weights.step)
            weight = weights.differences(codes, offsets)[number]
            weight = values.cast(
                weight if scale is None else weight * scale, plan.instruction.a_type
            )
            t.multiply(sums, t.map(weight, held), t.stage(rows, _Terms(number)), product)
    form.store(t, sums, ir.InPieces(config.output_buffers))
    tiles = Nest.over(Tile({SPLIT: split.count}) | form.sizes.only("mn"), plan.tile)
    return group_program(t, NAME, tiles, config)
