"""The runs, warpgroups and boxes that the thin schedule could take, and what each would cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.builder.long_sums import block_terms_of
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.transposing import WORD_BYTES
from tilewright.problems.operations import Contraction, Terms
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.analysis.windows import WindowAxis, window_axes
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost.group_shapes import StepCosts
from tilewright.schedules.cost.kernels import (
    beside,
    memory_clocks,
    overlapped,
)
from tilewright.schedules.gpu.thin.kernel import DEPTH, NAME, Thin, tile_program
from tilewright.schedules.rewrites.structured import with_tap_at
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES

_RUN = "run"
_MOST_CHANNELS = 15
_MOST_WEIGHT_REGISTERS = 112
_REGISTERS_BESIDE = 44  # weights, sums and the windows' offsets
_SUBGROUPS = 4
_BOX_POSITIONS = (256, 512, 1024)
_MOST_BOX_BYTES = 20 * 1024


class ThinCosts(NamedTuple):
    """A block is one subgroup's rows of a box."""

    slowdown: float
    issues_per_clock: float
    block_issues: float
    narrow_gather_issues: float  # for a load of less than a word
    result_issues: float
    operand_issues: float  # for each result and operand of the epilogue
    stored_bytes_per_clock: float
    exposed_share: float  # of the units' time that the busiest does not hide
    box_clocks: float
    copy_clocks: float
    weight_clocks: float  # for each register of weights
    lone_group_share: float  # what a group loses with no other to hide its waits
    start_boxes: float  # the boxes' time that goes to filling and draining the pipeline
    ragged_positions: float  # the tile at which rows that start anywhere double the traffic
    shared_row_share: float  # more traffic, where groups write parts of a row
    split_row_slowdown: float


def _along_rows(
    problem: Contraction, window: WindowAxis, term: str
) -> tuple[Contraction, int] | None:
    """With the last positions on the contiguous axis, and how many channels share that axis."""
    a, *_, dim = problem.a, *problem.m
    axis = a.indexing.direct_axis(term)
    if problem.k[term] != 1 and distance(a, term) == 1 and axis:
        joined = a.joined(window.axis, axis)
        return (replace(problem, a=joined), problem.k.extent(term)) if joined else None
    return (problem, 1) if distance(a, dim) == window.stride else None


def _in_runs(
    problem: Contraction, window: WindowAxis, channels: int, word: int, unit: int
) -> Contraction:
    """Taps and channels that follow each other become one run, padded to whole words and units."""
    *_, dim = problem.m
    *_, term = problem.k
    first = window.lowest * channels // word * word
    run = Tile({_RUN: arith.round_up((window.highest + 1) * channels - first, unit)})
    gone, read = [*window.steps, *[term] * (channels > 1)], first + index_of(_RUN)
    a, b = problem.a, problem.b
    axis = a.indexing.axes_moved_by(dim)[0]
    axes = {**a.indexing.axes, axis: window.stride * channels * index_of(dim) + read}
    channel = {term: read % channels} if channels > 1 else {}
    is_padded = run[_RUN] != problem.k.only(gone).elements
    stated = replace(
        problem,
        k=problem.k.without(gone) | run,
        a=a.with_axes(a.sizes.without(gone) | run, axes),
        b=with_tap_at(b, b.sizes.without(gone) | run, window, read // channels, **channel),
    )
    return replace(stated, true_terms=Terms.of(stated)) if is_padded else stated


def _forms(
    problem: Contraction, window: WindowAxis, channels: int, size_bytes: int
) -> Iterator[tuple[Contraction, int, bool]]:
    """Each with the elements that a lane loads at once, and whether offsets are all constants."""
    yield problem, 1, False
    if list(map(abs, window.steps.values())) == [1] and window.rest == 0:
        whole = max(1, WORD_BYTES // size_bytes)
        word = math.gcd(whole, window.stride * channels)
        for unit in {word, 4 * whole} - {1}:  # four lanes share a row of the instruction's operand
            yield _in_runs(problem, window, channels, word, unit), word, unit > whole


def _even_part(size: int, most: int, unit: int) -> int:
    """A multiple of `unit`, of about `most` at most, that goes into the size with little over."""
    return arith.round_up(-(-size // -(-size // max(most, 1))), unit)


def _boxes(positions: Tile, step: int) -> Iterator[Tile]:
    """Some whole rows of the image, or parts of them; `step` goes evenly into each box."""
    *outer, inner = positions
    width, height = typical(positions[inner]), typical(positions[outer[-1]]) if outer[1:] else 1
    for count in _BOX_POSITIONS:
        if height == 1:
            yield Tile({inner: _even_part(width, count, step)})
            continue
        fitted = _even_part(width, count, 16)
        for across in sorted({fitted, *(n for n in (32, 64) if n < fitted)}):
            down = _even_part(height, count // across, step // math.gcd(step, across))
            yield Tile({outer[-1]: down, inner: across})


def _plans(instruction: MultiplyInstruction, n: int, length: int) -> Iterator[MultiplyPlan]:
    i, terms = instruction, arith.round_up(length, instruction.k)
    for warpgroup_m, warpgroup_n in itertools.product((32, 64), (16, 32, 64)):
        if (
            warpgroup_m % i.m
            or warpgroup_n % i.n
            or warpgroup_m * warpgroup_n > 2048
            or warpgroup_n >= max(2 * n, i.n + 9)
        ):
            continue
        most = max(count for count in (1, 2, 4) if count == 1 or n % (count * warpgroup_n) == 0)
        for warpgroups_n in sorted({1, most}):
            warpgroups = Tile(m=_SUBGROUPS // warpgroups_n, n=warpgroups_n)
            yield MultiplyPlan(
                i,
                Tile(m=warpgroup_m * warpgroups["m"], n=warpgroup_n * warpgroups_n, k=terms),
                warpgroups,
            )


def _build(problem: Contraction, config: Thin, assembly: Assembly) -> None:
    assembly.add(tile_program(assembly.caps, problem, config))


def _block_clocks(
    costs: ThinCosts, problem: Contraction, plan: MultiplyPlan, word: int, offsets: int
) -> float:
    """For one subgroup's rows, on a processor that has enough others to keep it busy."""
    i, (m, n), terms = (
        plan.instruction,
        map(int, plan.warpgroup_tile.values()),
        plan.tile.extent("k"),
    )
    assert i.a is not None
    gathers = i.a.slots * m * terms / (i.m * i.k * word)
    multiplies = m * n * terms / (i.m * i.n * i.k)
    sums, stored = plan.accumulator.slots, m * n * problem.c.type.bytes
    issues = gathers * (costs.narrow_gather_issues if word * i.a_type.bytes < WORD_BYTES else 1)
    issues += offsets + costs.block_issues
    issues += multiplies * (1 if i.spelling else i.accumulator.slots)
    issues += sums * (costs.result_issues + bool(problem.true_terms))
    issues += sums * costs.operand_issues * len(problem.operands)
    port = gathers + stored / costs.stored_bytes_per_clock
    limits = multiplies * i.clocks, port, issues / costs.issues_per_clock
    return beside(limits, costs.exposed_share)


def _candidates(
    assembly: Assembly,
    problem: Contraction,
    windows: dict[str, WindowAxis],
    channels: int,
    form: tuple[Contraction, int, bool],
    plan: MultiplyPlan,
) -> Iterator[Candidate]:
    (stated, word, is_even), i, tile = form, plan.instruction, plan.tile
    caps, costs, multiple = assembly.caps, assembly.caps.costs[ThinCosts], assembly.known.multiple
    assert i.a is not None and i.b is not None  # noqa: PT018
    steps, size = tile.extent("k") // i.k, problem.a.type.bytes
    weights = (
        i.b.slots * steps * plan.warpgroup_tile.extent("n") // i.n * i.b_type.bytes // WORD_BYTES
    )
    offsets = 0 if is_even else i.a.projected("k").slots * steps // word
    registers = weights + plan.accumulator.slots + offsets + _REGISTERS_BESIDE
    if weights > _MOST_WEIGHT_REGISTERS or registers > caps.registers:
        return
    block, memory = _block_clocks(costs, stated, plan, word, offsets), memory_clocks(caps, problem)
    # Rows of a result that start anywhere leave many sectors half written.
    *_, last = problem.m
    pitches = [b.known_stride for b in problem.c.indexing.layout.normalised().blocks[1:]]
    if distance(problem.c, last) == 1 and any(multiple(n) % 4 for n in pitches):
        memory *= 1 + costs.ragged_positions / tile.extent("m")
    if distance(problem.c, last) != 1:  # groups that share a row write it at different times
        others = max(0, 1 - tile.extent("n") / typical(problem.n.elements))
        memory *= 1 + costs.shared_row_share * others
    columns = typical(problem.batch.elements) * -(-typical(problem.n.elements) // tile.extent("n"))
    planes = problem.k.extent([*problem.k][-1]) // channels
    pitches = [b.known_stride for b in problem.a.indexing.layout.normalised().blocks[1:]]
    unit = SWIZZLE_PIECE_BYTES // size
    copied = math.gcd(unit, *map(multiple, pitches))
    for box in dict.fromkeys(_boxes(problem.m, tile.extent("m"))):
        sides = [
            (box.extent(d) - 1) * t.stride + t.highest - t.lowest + 1 for d, t in windows.items()
        ]
        elements = planes * math.prod(sides[:-1]) * (sides[-1] * channels + 2 * unit)
        copies = elements / (copied * caps.lanes)
        held = copies / _SUBGROUPS * (2 if copied * size < WORD_BYTES else 1)
        if elements * size > _MOST_BOX_BYTES or registers + held > caps.registers:
            continue
        by_staging = caps.staging_bytes // (DEPTH * elements * size + 20 * 1024)
        by_registers = caps.processor_registers // (_SUBGROUPS * int(registers + held))
        resident = max(1, min(by_registers, by_staging, 4))
        boxes = math.prod(-(-typical(n) // box.extent(dim)) for dim, n in problem.m.items())
        resident_blocks = max(1, caps.rates.processors * resident // columns)
        each = (
            int(box.elements) // plan.warpgroup_tile.extent("m") * int(plan.warpgroups["n"]) * block
        )
        # Measured: adjacent windows, read by elements, are slower if a warpgroup spans two rows.
        by_elements = _RUN not in stated.k and windows[last].stride == 1
        if by_elements and box.extent(last) < plan.warpgroup_tile.extent("m"):
            each *= costs.split_row_slowdown
        each += copies * costs.copy_clocks + costs.box_clocks
        each *= 1 + costs.lone_group_share / resident
        sharing = -(-min(resident_blocks, boxes) * columns // caps.rates.processors)
        # Fewer boxes for each group leave more of their loads and stores in the open.
        work = (
            (-(-boxes // resident_blocks) + costs.start_boxes) * sharing * each * costs.slowdown
            + caps.costs[StepCosts].memory_latency_clocks
            + weights * costs.weight_clocks * sharing
        )
        run = f", runs of {stated.k[_RUN]}" * (_RUN in stated.k)
        label = f"{NAME} {box}, {i.family} {plan.warpgroup_tile} of {tile.only('mn')}{run}"
        build = partial(_build, stated, Thin(plan, box, resident))
        yield Candidate(
            label, kind_of(NAME, i.family, runs=run), overlapped(caps, work, memory), build
        )


def thin_candidates(
    assembly: Assembly, original: Contraction, family: list[MultiplyInstruction]
) -> Iterator[Candidate]:
    *_, term = original.k
    sizes, i = original.batch | original.n | original.k, family[0]
    if not isinstance(sizes.elements, int) or i.asynchronous or original.n.elements == 1:
        return
    taps = original.k.without([term])
    if original.k.extent(term) > _MOST_CHANNELS or not taps or original.a.type is not i.a_type:
        return
    if int(original.k.elements) > block_terms_of(i, original.block_terms):
        return  # the whole sum is one multiply
    windows = window_axes(original.a, original.m, taps)
    rows = windows and _along_rows(original, [*windows.values()][-1], term)
    if not windows or not rows:
        return
    (problem, channels), window = rows, [*windows.values()][-1]
    for form in _forms(problem, window, channels, i.a_type.bytes):
        for plan in _plans(i, int(problem.n.elements), int(form[0].k.elements)):
            yield from _candidates(assembly, problem, windows, channels, form, plan)
