"""A contraction that applies its operands' prologues itself, so that no copy reaches memory."""

from __future__ import annotations

from tilewright.problems.operations import Contraction, Prologue
from tilewright.schedules.rewrites.matrices import fuse_groups, part_name
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest
from tilewright.tiles.writer import Writer

NAME = "prologue"


def tile_program(
    problem: Contraction, prologues: tuple[Prologue | None, ...], extents: Tile
) -> ir.TileProgram:
    t, groups = Writer(), {"m": problem.m, "n": problem.n}
    batch, terms = (
        Tile((part_name(d), n) for d, n in x.items()) for x in (problem.batch, problem.k)
    )
    results = batch | {name: dims.elements for name, dims in groups.items()}

    def operand(view: View, prologue: Prologue | None) -> ir.Operand:
        view = fuse_groups(view, groups)
        if prologue is None:
            return view
        loaded = (t.load(fuse_groups(source, groups)) for source in prologue.inputs)
        return ir.padded_like(view, prologue.function(*loaded), terms)

    sums = t.accumulator(results, problem.sum_type, problem.block_terms)
    with t.loop(Nest.over(terms, extents)):
        a, b = map(operand, (problem.a, problem.b), prologues)
        t.add(ir.Multiply(sums, a, b, reduced_precision=problem.reduced_precision))
    operands = (t.load(fuse_groups(view, groups)) for view in problem.operands)
    t.store(fuse_groups(problem.c, groups), problem.epilogue(sums, *operands))
    return t.program(NAME, Nest.over(results, extents))
