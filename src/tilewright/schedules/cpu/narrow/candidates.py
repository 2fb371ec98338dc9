"""The register tiles of a product of a few rows with narrow weights, and what each would cost."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tilewright.ir.estimate import typical
from tilewright.ir.types import F32
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.narrow.kernel import NAME, Narrow, tile_program
from tilewright.schedules.rewrites.matrices import fuse_groups
from tilewright.schedules.rewrites.narrow_weights import NarrowWeights
from tilewright.schedules.rewrites.repack import in_order
from tilewright.tensor.tile import Tile

_MOST_ROWS, _BUSY_SUMS = 8, 4
_FLOAT8_SLOWDOWN = 4  # its unpacking has so many times an integer code's instructions
_SPARE_REGISTERS = 4  # for a word, its unpacking and an element of a row


class NarrowCosts(NamedTuple):
    """Clocks are for one term, and one vector of columns or one row."""

    unpacking_clocks: float
    multiply_clocks: float
    row_clocks: float
    step_clocks: float  # for each vector of sums, to scale it


def _build(
    problem: Contraction, weights: NarrowWeights, config: Narrow, assembly: Assembly
) -> None:
    packed, a = weights.packed(assembly), fuse_groups(problem.a, {"m": problem.m, "k": problem.k})
    sizes = Tile(m=problem.m.elements, k=weights.word_count * weights.word_terms)
    if _copies_rows(problem, weights):
        copy = in_order(assembly, a.compose(sizes), sizes, F32)
        copy.add_to(assembly)
        a = copy.view
    assembly.add(tile_program(problem, a, packed, config, assembly.caps.lanes))


def _copies_rows(problem: Contraction, weights: NarrowWeights) -> bool:
    return problem.a.type is not F32 or problem.k.elements % weights.word_terms != 0


def narrow_candidates(
    assembly: Assembly, problem: Contraction, weights: NarrowWeights
) -> Iterator[Candidate]:
    caps, costs = assembly.caps, assembly.caps.costs[NarrowCosts]
    m, terms, cores = (
        typical(problem.m.elements),
        typical(problem.k.elements),
        caps.rates.processors,
    )
    fetching = weights.size_bytes / cores / traffic.far_rate(caps, weights.size_bytes)
    copying = _copies_rows(problem, weights) * traffic.launch_clocks(caps)
    unpacking = costs.unpacking_clocks
    unpacking *= 1 if weights.factor.values.type.is_integer else _FLOAT8_SLOWDOWN
    for vectors in (1, 2, 4):
        width = vectors * caps.lanes
        most = min(_MOST_ROWS, (caps.registers - _SPARE_REGISTERS) // vectors - 1)
        rows = -(-m // -(-m // most))
        each = vectors * (unpacking + rows * costs.multiply_clocks)
        each += rows * (costs.row_clocks + vectors * costs.step_clocks / weights.step)
        tiles = -(-m // rows) * -(-weights.columns // width)
        clocks = traffic.beside(caps, -(-tiles // cores) * terms * each, fetching) + copying
        config = Narrow(rows, width, -(-_BUSY_SUMS // (rows * vectors)))
        yield Candidate(str(config), (NAME,), clocks, partial(_build, problem, weights, config))
