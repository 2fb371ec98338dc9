"""The boxes that the halo schedule could take, and what each would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly, Choice, memory_clocks, overlapped
from tilewright.schedules.group_shapes import (
    MEMORY_LATENCY_CLOCKS,
    PIECE_BYTES,
    SIGNAL_BYTES,
    Shape,
    fetch_clocks,
    operand_clocks,
    step_clocks,
    store_clocks,
)
from tilewright.schedules.halo import NAME, RUN, Halo, build_kernel, tap_steps
from tilewright.schedules.matrices import as_matrices
from tilewright.schedules.operand_forms import Fetch, Form, Supply, add_repacks
from tilewright.schedules.order import distance, significant
from tilewright.schedules.pipelined import Pipelined
from tilewright.schedules.split import LONGEST_SUM
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile

_MOST_MULTIPLIES = 256  # in one step; the compile time grows with them
_STEP_BYTES = 24 * 1024
_DEEPEST = 4
_MOST_WASTE = 1.6


def _reaches(problem: Contraction, form: Form) -> dict[str, int] | None:
    """How far the taps overhang each dimension of positions, if all of those step by one."""
    taps = problem.k.without(form.grouping.k)
    reaches = {
        dim: sum(abs(step) * (taps.extent(tap) - 1) for tap, step in moves.items())
        for dim, moves in (tap_steps(problem.a, significant(problem.m), taps) or {}).items()
    }
    return reaches if any(reaches.values()) else None


def _boxes(dims: list[str], count: int, block: int) -> Iterator[dict[str, int]]:
    """A row; runs down a second dimension; or blocks of those along a third."""
    yield {dims[-1]: count}
    if len(dims) > 1 and count > RUN:
        yield {dims[-2]: count // RUN, dims[-1]: RUN}
    if len(dims) > 2 and count > block > RUN:
        yield {dims[-3]: count // block, dims[-2]: block // RUN, dims[-1]: RUN}


def _build(problem: Contraction, form: Form, config: Halo, assembly: Assembly) -> None:
    problem = add_repacks(assembly, problem, form, config.base.plan.instruction)
    matrices = as_matrices(problem, replace(form.grouping, m=Tile()))
    assembly.kernels.append(build_kernel(assembly, matrices, config))


def _choices(
    caps: Capabilities,
    problem: Contraction,
    form: Form,
    reaches: dict[str, int],
    memory: float,
    shape: Shape,
) -> Iterator[Choice]:
    grouping, tile_k, rates, i = form.grouping, form.tile_k, caps.rates, shape.instruction
    rows, count, width, block = (
        ("n", shape.n, shape.m, i.n) if grouping.swapped else ("m", shape.m, shape.n, i.m)
    )
    n, chunks = typical(grouping.n.elements), -(-typical(grouping.k.elements) // tile_k)
    if arith.round_up(n, width) > _MOST_WASTE * max(n, RUN):
        return
    per_sum = operand_clocks(problem, problem.m if grouping.swapped else problem.n)
    side = i.m if grouping.swapped else i.n
    all_taps = problem.k.without(grouping.k)
    taps, row_bytes = int(all_taps.elements), tile_k * i.a_type.bytes
    columns = typical((problem.batch | problem.n.without(grouping.n)).elements) * -(-n // width)
    tap_bytes, multiplies = width * row_bytes, shape.team_m // i.m * tile_k // i.k
    room = caps.staging_bytes - SIGNAL_BYTES - shape.teams * PIECE_BYTES
    last = list(significant(all_taps))[-1]
    together = max(
        d for d in divisors(all_taps.extent(last)) if d == 1 or d * tap_bytes <= _STEP_BYTES
    )
    for box in _boxes(list(reaches), count, block):
        tiles = columns * math.prod(-(-typical(problem.m[d]) // box.get(d, 1)) for d in reaches)
        sides = [box.get(dim, 1) + reach for dim, reach in reaches.items()]
        box_bytes = arith.round_up(math.prod(sides) * row_bytes, RUN * row_bytes)
        if caps.box is None or max(sides) > caps.box.max_side:
            continue
        keeps = columns <= rates.processors and taps * multiplies <= _MOST_MULTIPLIES
        keeps &= chunks * taps * tap_bytes + 2 * box_bytes <= room and isinstance(
            grouping.n.elements, int
        )
        ring_bytes = together * tap_bytes
        tap_depth = 0 if keeps else min(2 * _DEEPEST, (room - 2 * box_bytes) // ring_bytes)
        if not keeps and tap_depth < 3:
            continue
        left = room - (chunks * taps * tap_bytes if keeps else tap_depth * ring_bytes)
        depth = min(_DEEPEST, left // box_bytes)
        buffers = 1 + (left - depth * box_bytes) // (shape.teams * PIECE_BYTES)
        fetched = box_bytes + (not keeps) * taps * tap_bytes
        steps = 1 if keeps else taps // together
        latency = MEMORY_LATENCY_CLOCKS * max(
            1 / (depth - 1), 0 if keeps else steps / (tap_depth - 1)
        )
        weights = fetch_clocks(
            caps, form.supplies[1], taps * width * tile_k, side, tile_k, i.a_type
        )
        boxes = fetch_clocks(
            caps, Supply(Fetch.BOX, False), math.prod(sides) * tile_k, 1, tile_k, i.a_type
        )
        chunk = step_clocks(
            shape, taps * tile_k, fetched, boxes + weights * (not keeps), latency, steps
        )
        store = store_clocks(shape, problem.c.type) + count * width * per_sum
        if distance(problem.c, list(reaches)[-1]) == 1 and len(box) > 1:
            store *= 3  # rows of one run fill half a sector each
        seats = rates.processors // columns * columns if keeps else rates.processors
        clocks = -(-tiles // seats) * (chunks * chunk + store)
        clocks += (
            (box_bytes + keeps * chunks * taps * tap_bytes) / rates.cache_bytes_per_clock * 1.5
        )
        base = Pipelined(shape.plan(tile_k), depth, buffers)
        step_taps = all_taps if keeps else Tile(dict.fromkeys(all_taps, 1)) | {last: together}
        config = Halo(base, rows, problem.m, Tile(box), step_taps, tap_depth)
        label = f"{NAME} {Tile(box)}, {shape}, {form}{', resident' * keeps}"
        clocks = overlapped(clocks, memory) + form.repack_clocks
        yield Choice(label, clocks, partial(_build, problem, form, config))


def choices(
    assembly: Assembly, problem: Contraction, form: Form, options: list[Shape]
) -> Iterator[Choice]:
    length, inner = problem.k.elements, list(significant(form.grouping.k))
    if not isinstance(length, int) or length > 4 * LONGEST_SUM or len(inner) != 1:
        return
    reaches = _reaches(problem, form)
    contiguous = distance(problem.a, inner[0]) == 1 or 0 in dict(form.repacked)
    if reaches is None or not contiguous:
        return
    narrower = [replace(form, tile_k=form.tile_k // 2)] * (
        form.tile_k >= 4 * options[0].instruction.k
    )
    memory = memory_clocks(assembly.caps, problem)
    for each in (form, *narrower):
        for shape in options:
            yield from _choices(assembly.caps, problem, each, reaches, memory, shape)
