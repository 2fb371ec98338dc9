"""A few rows times narrow weights: each word of codes is loaded once, and unpacked in registers.

for each step of up to 128 terms, which share a scale:
    for each word:
        sums += a[m, term] * (code - zero_point), for each of its terms
    total += sums * scale
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

from tilewright.ir import arith, values
from tilewright.ir.expr import Expr
from tilewright.ir.types import F32
from tilewright.problems.operations import Contraction
from tilewright.schedules.rewrites.matrices import fuse_groups
from tilewright.schedules.rewrites.narrow_weights import NarrowWeights
from tilewright.tensor.flat import flattened, moved
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest, origin_of
from tilewright.tiles.products import Distribution
from tilewright.tiles.writer import Writer

NAME = "narrow"


@dataclass(frozen=True)
class Narrow:
    """Each result of a tile has so many `chains` of sums, to hide a multiply-add's latency."""

    rows: int
    width: int
    chains: int

    def __str__(self) -> str:
        return f"{NAME} {self.rows}x{self.width}, {self.chains} chains"


def tile_program(
    problem: Contraction, a: View, weights: NarrowWeights, config: Narrow, lanes: int
) -> ir.TileProgram:
    """`a` is in float32, over `m` and `k`, and can be read to the end of the last word."""
    t, groups, tile = (
        Writer(),
        {"m": problem.m, "n": problem.n},
        Tile(m=config.rows, n=config.width),
    )
    rows, columns = (
        Tile(m=problem.m.elements),
        Tile(n=arith.round_up(weights.columns, config.width)),
    )
    words, each = Tile(word=weights.word_count), weights.step // weights.word_terms
    steps, first = Tile(step=-(-weights.word_count // each)), origin_of("step") * each
    count = values.minimum(each, words["word"] - first) if words["word"] % each else each
    word, column = index_of("word"), index_of("n")

    def factor(term: int) -> Expr:
        row = values.minimum(index_of("m"), rows["m"] - 1)
        at = {"m": row, "k": word * weights.word_terms + term}
        return t.load(
            moved(
                flattened(a), Tile(m=arith.ceil_div(rows["m"], tile["m"]) * tile["m"]) | words, at
            )
        )

    total = t.accumulator("mn", F32, problem.block_terms)
    with t.loop(Nest.over(steps)):
        start = index_of("step") * weights.step
        scale, zero_point = weights.parameters(t.load, steps | columns, start, column)
        offsets = [t.map(x) if x.free else x for x in weights.offsets(zero_point)]
        chains = [t.accumulator("mn", F32) for _ in range(config.chains)]
        with t.loop(Nest.over(words).narrowed("word", first, count)):
            codes = t.load(weights.word_view(words | columns, word, column))
            differences = weights.differences(codes, offsets, converts_e4m3=False)
            for term, difference in enumerate(differences):
                sums = chains[term % config.chains]
                t.update(sums, values.fma(factor(term), difference, sums))
        part = reduce(operator.add, chains)
        t.update(total, total + part if scale is None else values.fma(part, scale, total))
    operands = (t.load(fuse_groups(view, groups)) for view in problem.operands)
    result = problem.epilogue(total, *operands)
    t.store(fuse_groups(problem.c, groups), result, ir.Directly(ragged="n"))
    home = Distribution(FragmentLayout.of(("n", lanes, LANE)).covering(tile))
    return t.program(NAME, Nest.over(Tile(n=weights.columns) | rows, tile), home=home)
