"""The rows and boxes that the summing halo schedule could take, and what each would cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.ir import arith
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import significant
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost.group_shapes import (
    Shape,
    StepCosts,
    fetch_clocks,
    slot_bytes,
    staging_budget,
    step_clocks,
    store_clocks,
)
from tilewright.schedules.cost.kernels import (
    memory_clocks,
    overlapped,
)
from tilewright.schedules.gpu.halo.kernel import NAME, RUN
from tilewright.schedules.gpu.halo_sum.kernel import HaloSum, tile_program
from tilewright.schedules.gpu.pipelined.kernel import Pipelined
from tilewright.schedules.rewrites.matrices import as_matrices
from tilewright.schedules.rewrites.operand_forms import Fetch, Form, Supply, add_repacks
from tilewright.schedules.rewrites.partial_sums import finishing_clocks, split_counts
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View

_BOX_POSITIONS = range(48, 257)
_MOST_BOXES = 3
_MOST_TAPS = 12  # along one dimension
_TRANSPOSED = Supply(Fetch.TILE, transposed=True)


class HaloSumCosts(NamedTuple):
    """What the summing halo schedule adds to its steps and stores."""

    slowdown: float


def _tap_steps(view: View, positions: Tile, taps: Tile) -> dict[str, dict[str, int]] | None:
    """How far each tap moves the axis of each position, if positions all move theirs by one.

    A tap that goes with no position, as where the result is one wide, stands for its own axis.
    """
    found: dict[str, dict[str, int]] = {}
    for dim in positions | taps:
        if any(moves.get(dim) for moves in found.values()):
            continue
        axes = view.indexing.axes_moved_by(dim)
        steps = [view.step(axis, d) for axis in axes for d in (dim, *taps)]
        known = [step for step in steps if isinstance(step, int) and step >= 0]
        if len(axes) != 1 or len(known) != len(steps) or (dim in positions and known[0] != 1):
            return None
        found[dim] = dict(zip(taps, known[1:], strict=True))
    return found


def _boxes(positions: Tile, step: int, reaches: Mapping[str, int]) -> list[Tile]:
    """Those that tile the positions exactly, each `step` of them being one or two even runs."""
    *outer, inner = positions
    orders = [[*outer[-1:], inner], *([dim, inner] for dim in outer[:-1] if reaches[dim])]
    if outer and reaches[images := outer[0]] == 0:
        orders += ([*sides, images] for sides in itertools.permutations([*outer[1:][-1:], inner]))
    best = []
    for run in dict.fromkeys(order[-1] for order in orders):
        fitting = {
            frozenset(box.items()): box
            for order in orders
            for box in _even_boxes(positions.only(order), step)
            if order[-1] == run
        }
        by_border = sorted(
            fitting.values(), key=lambda box: _halo_size(box, reaches) / int(box.elements)
        )
        best += by_border[:_MOST_BOXES]
    return best


def _even_boxes(positions: Tile, step: int) -> Iterator[Tile]:
    for sides in itertools.product(*map(divisors, map(int, positions.values()))):
        *_, height, width = 1, *sides
        is_even = width % step == 0 or (width == RUN and width * height % step == 0)
        if is_even and math.prod(sides) in _BOX_POSITIONS:
            yield Tile(zip(positions, sides, strict=True))


def _halo_size(box: Tile, reaches: Mapping[str, int]) -> int:
    return math.prod(box.extent(dim) + reach for dim, reach in reaches.items())


def _rows(taps: Tile, channels: Tile, block: int) -> Iterator[Tile]:
    """Some inner taps by some channels, in whole blocks."""
    (channel,), (*outer, inner) = channels, taps
    count = channels.extent(channel)
    narrowest = max(2 * RUN, min(block, 1 << (count - 1).bit_length()))
    counts = [n for n in divisors(taps.extent(inner)) if 1 < n <= _MOST_TAPS]
    for width, along in itertools.product({narrowest, max(2 * RUN, narrowest // 2)}, counts):
        padded = arith.round_up(along, block // width)
        if padded == along or along == taps[inner]:
            for depth in range(len(outer) + 1):
                yield taps.only(outer[len(outer) - depth :]) | {inner: padded, channel: width}


def _shapes(rows: Tile, columns: int, family: list[MultiplyInstruction]) -> Iterator[Shape]:
    outermost = rows.extent(next(iter(rows)))
    for i, (warpgroups_m, warpgroups_n) in itertools.product(
        family, [(1, 1), (2, 1), (3, 1), (1, 2)]
    ):
        shape = Shape(i, int(rows.elements) // warpgroups_m, i.n, warpgroups_m, warpgroups_n)
        even = (
            outermost % warpgroups_m == 0 and shape.warpgroup_m % i.m == 0 and i.n % (2 * RUN) == 0
        )
        if even and shape.fits_registers and shape.n < columns + 2 * RUN * warpgroups_n:
            yield shape


def _build(problem: Contraction, form: Form, config: HaloSum, assembly: Assembly) -> None:
    problem = add_repacks(assembly, problem, form, config.base.plan.instruction)
    outside = form.grouping.batch_of(problem)
    with split_k(assembly, problem, config.base.splits, outside, always=True) as part:
        assembly.add(
            tile_program(as_matrices(part, replace(form.grouping, m=Tile(), k=Tile())), config)
        )


def _costed(
    caps: Capabilities, problem: Contraction, rows: Tile, box: Tile, halo: int, shape: Shape
) -> Iterator[tuple[HaloSum, float]]:
    type_, length, channels = shape.instruction.a_type, int(box.elements), int([*rows.values()][-1])
    stage_bytes = slot_bytes(halo * channels * type_.bytes, length * shape.n * type_.bytes)
    depth, buffers, _ = staging_budget(caps, shape, stage_bytes)
    if depth < 3:
        return
    fetching = fetch_clocks(caps, _TRANSPOSED, halo * channels, channels, length, type_)
    fetching += fetch_clocks(caps, _TRANSPOSED, length * shape.n, shape.warpgroup_n, length, type_)
    step = step_clocks(
        caps,
        shape,
        length,
        stage_bytes,
        fetching,
        caps.costs[StepCosts].memory_latency_clocks / (depth - 1),
    )
    row_tiles = math.prod(-(-int(n) // rows.extent(d)) for d, n in problem.m.items())
    tiles = int(problem.batch.elements) * row_tiles * -(-int(problem.n.elements) // shape.n)
    terms, processors = int(problem.k.elements), caps.rates.processors
    for splits in split_counts(terms // length, terms, tiles, processors):
        each = -(-terms // length // splits) * step + store_clocks(caps, shape, problem.sum_type)
        config = HaloSum(Pipelined(shape.plan(length), depth, buffers, splits), rows, box)
        yield config, -(-tiles * splits // processors) * each * caps.costs[HaloSumCosts].slowdown


def halo_sum_candidates(
    assembly: Assembly, problem: Contraction, form: Form, family: list[MultiplyInstruction]
) -> Iterator[Candidate]:
    caps, channels = assembly.caps, significant(form.grouping.m)
    taps, positions = significant(problem.m.without(channels)), significant(problem.k)
    constant = isinstance((problem.batch | problem.m | problem.n | problem.k).elements, int)
    transposed = all(supply.transposed for supply in form.supplies) and form.grouping.n == problem.n
    if not (caps.tma and constant and transposed and taps and positions and len(channels) == 1):
        return
    steps = _tap_steps(problem.a, positions, taps)
    if steps is None:
        return

    def reaches(rows: Tile) -> dict[str, int]:
        return {
            dim: sum(step * (rows.extent(tap) - 1) for tap, step in moves.items())
            for dim, moves in steps.items()
        }

    if not any(reaches(taps)[dim] for dim in positions):  # no window, as in a batch of matrices
        return
    memory, boxes = memory_clocks(caps, problem), _boxes(positions, family[0].k, reaches(taps))
    for rows, box in itertools.product(_rows(taps, channels, family[0].m), boxes):
        sides = [box.extent(dim) + reach for dim, reach in reaches(rows).items()]
        if max(sides) > caps.tma.max_side:
            continue
        for shape in _shapes(rows, int(problem.n.elements), family):
            for config, work in _costed(caps, problem, rows, box, math.prod(sides), shape):
                splits = config.base.splits
                clocks = overlapped(caps, work, memory) + finishing_clocks(caps, problem, splits)
                label = f"{NAME} {rows} over {box}, {shape}, {splits} splits, {form}"
                build = partial(_build, problem, form, config)
                kind = kind_of(NAME, family[0].family, "summing", *form.features, splits=splits > 1)
                yield Candidate(label, kind, clocks + form.repack_clocks, build)
