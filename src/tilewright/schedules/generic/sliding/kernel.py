"""The sliding contraction, for products too thin for a matrix instruction.

A lane keeps a small tile of results, over any of the problem's dimensions, and takes a small tile
of the sum at each step. Where windows overlap it loads their bounding box once: 8 results of 3
taps need 10 elements, not 24. Every lane has a tile of its own. On a CPU those are neighbours
along one dimension, so that the lanes' loads make one vector.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from tilewright.builder.lane_multiply import own_tiles
from tilewright.ir.expr import TRUE, Index
from tilewright.ir.types import F32, Type
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.tensor.mask import Mask
from tilewright.tensor.tile import Coord, Tile, index_of
from tilewright.tiles import ir
from tilewright.tiles.nest import (
    LANE_NUMBER,
    SPLIT,
    TILE_NUMBER,
    Nest,
    origin_of,
    step_of,
)
from tilewright.tiles.products import Distribution, LaneProduct
from tilewright.tiles.writer import Writer

NAME = "sliding"
SUBGROUPS = 4


@dataclass(frozen=True)
class Sliding:
    """`tile` is one lane's. `spread` counts the tiles that go to different lanes, outermost first;
    a dimension of the sum that is among them makes partial sums.

    `vectors` gives, for `a` and `b`, an axis and how many of its elements one load should take.
    If it `has_interior`, tiles that meet no border get code of their own. A CPU's group takes
    a `run` of tiles along its lanes' dimension, which share their masks.
    """

    tile: Tile
    spread: Tile
    vectors: tuple[tuple[str, int], ...]
    lane_dim: str | None = None
    resident_groups: int = 1
    has_interior: bool = False
    run: int = 1


def factor_type(problem: Contraction) -> Type:
    """What is multiplied. Where that is not the sum's type, each step has a sum of its own."""
    return F32 if problem.product_type is F32 and problem.sum_type.is_integer else problem.sum_type


def split_number(counts: Tile) -> Index:
    """Of a tile among those that share a sum, from the counters of the dimensions that are cut."""
    split: Index = 0
    for dim, count in counts.items():
        split = split * count + step_of(dim)
    return split


def home(caps: Capabilities, problem: Contraction, config: Sliding) -> Distribution:
    return Distribution(own_tiles(caps.lanes, config.tile.without(problem.k)))


def _add_steps(t: Writer, steps: Nest, ragged: str | None, multiply: Callable[[], None]) -> None:
    """What whole steps leave over of a `ragged` dimension goes term by term. A mask would not do:
    it leaves a window's elements, which may be infinite, to meet the other operand's zeros."""
    if ragged is None:
        with t.loop(steps):
            multiply()
        return
    size, step = steps.sizes.only([ragged]), steps.extents.only([ragged])
    whole, left = size[ragged] // step[ragged], size[ragged] % step[ragged]
    with t.loop(Nest.over(steps.sizes.without(size), steps.extents)):
        with t.loop(Nest.over(size, step).within(ragged, 0, whole)):
            multiply()
        with t.loop(Nest.over(size).within(ragged, whole * step[ragged], left)):
            multiply()


def sum_tile(
    t: Writer,
    problem: Contraction,
    config: Sliding,
    steps: Nest,
    busy: Mask,
    sources: Sequence[ir.Source],
    target: ir.Staged | None = None,
    run: Nest | None = None,
) -> None:
    """Sums the sources over the steps, and stores the results of `busy` lanes.

    Those that go to a staged `target` have not been through the epilogue.
    """
    results = problem.batch | problem.m | problem.n
    point = Coord((dim, index_of(dim)) for dim in results | problem.k)
    exists = problem.true_terms.has_term(point) if problem.true_terms else TRUE
    product = LaneProduct((*config.tile,), config.vectors, factor_type(problem), exists)
    varying = (dim for dim in steps.sizes if not isinstance(problem.k[dim], int))
    ragged = next((dim for dim in varying if steps.extents[dim] != 1), None)
    versioned = t.scope(ir.Versioned) if config.has_interior else nullcontext()
    with versioned, t.loop(run) if run else nullcontext():
        sums = t.accumulator(results, problem.sum_type, problem.block_terms)
        _add_steps(t, steps, ragged, lambda: t.multiply(sums, sources[0], sources[1], product))
        term = sums if target else problem.epilogue(sums, *map(t.load, problem.operands))
        t.store(target or problem.c, term, mask=busy)


def tile_program(caps: Capabilities, problem: Contraction, config: Sliding) -> ir.TileProgram:
    t, spread, dim = Writer(), config.spread, config.lane_dim
    sizes = problem.batch | problem.m | problem.n | problem.k
    positions, run = Coord((each, step_of(each)) for each in spread), None
    if dim and config.run > 1:
        run = Nest.over(Tile({dim: config.run})).within(dim, 0, config.run, caps.lanes)
        spread |= {dim: spread[dim] // config.run}
    tiles = Nest(sizes, Tile((each, config.tile[each]) for each in sizes), spread, positions)
    tiles = tiles.placing(**{SPLIT: split_number(spread.only(problem.k))})
    busy, fields = Mask("surplus", TILE_NUMBER, spread.elements), {}
    if dim is None:
        fields = {
            "owner": ir.Owner.LANE,
            "subgroups": SUBGROUPS,
            "resident_groups": config.resident_groups,
        }
    else:
        tiles = tiles.placing(**{dim: LANE_NUMBER + positions[dim] * config.run * caps.lanes})
        busy = Mask("surplus", origin_of(dim), sizes[dim])
    steps = Nest.over(problem.k.without(spread), config.tile)
    sum_tile(t, problem, config, steps, busy, (problem.a, problem.b), run=run)
    note = f"each lane has {config.tile}"
    return t.program(NAME, tiles, home=home(caps, problem, config), notes=(note,), **fields)
