"""The boxes that the halo schedule could take, and what each would cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from tilewright.builder.ring import register_budgets
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.requirements import Requirements
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.transposing import ROUND_LOADS, WORD_BYTES
from tilewright.problems.operations import Contraction, Prologue
from tilewright.schedules.analysis.order import distance, significant
from tilewright.schedules.analysis.windows import WindowAxis, window_axes
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost.group_shapes import (
    MBARRIER_BYTES,
    PIECE_BYTES,
    Shape,
    StepCosts,
    fetch_clocks,
    operand_clocks,
    slot_bytes,
    step_clocks,
    store_clocks,
)
from tilewright.schedules.cost.kernels import (
    KernelCosts,
    memory_clocks,
    overlapped,
    sliver_clocks,
)
from tilewright.schedules.gpu.halo.kernel import NAME, RUN, Halo, tile_program
from tilewright.schedules.gpu.halo.patches import FLAT, Patch
from tilewright.schedules.gpu.pipelined.kernel import Pipelined
from tilewright.schedules.rewrites.matrices import as_matrices
from tilewright.schedules.rewrites.operand_forms import Fetch, Form, Supply, add_repacks
from tilewright.schedules.rewrites.partial_sums import LONGEST_SUM
from tilewright.tensor.algebra import divisors
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View

_MOST_MULTIPLIES = 256  # in one step; the compile time grows with them
_STEP_BYTES = 24 * 1024
_DEEPEST = 4
_MOST_WASTE = 1.6
_MOST_BEHIND = 1.1  # multiplies alone that take this much of the best time so far are left out
_MOST_IDLE = 8  # one processor in so many may be left without columns of its own
_TRANSPOSING_REGISTERS = 30  # beside those that the loads fill
_REWRITES_IN_FLIGHT = 4
_MOST_BESIDE_REWRITING = 2  # warpgroups, which leave the producers enough registers

Axes = Mapping[str, WindowAxis]


class HaloCosts(NamedTuple):
    """What the halo schedule adds to its steps and stores."""

    slowdown: float
    start_passes: float  # over the first stage's bytes, at the rate of the cache
    transpose_clocks: float  # for a producer to issue one load, and its share of the stores
    transpose_latency_clocks: float  # for each batch of loads in flight
    transpose_port_bytes: float  # what those take from staging's ports, for each element
    transpose_start_share: float  # of a chunk's transposing, before the first multiply
    flat_store_clocks: float  # for each result
    short_row_slowdown: float  # of stores whose rows fill half a sector each
    check_clocks: float  # of testing a result for a NaN
    tap_registers: float  # beside short sums, for each tap of a step
    partial_registers: float  # likewise, for each register of a short sum
    transposing_registers: float  # likewise, what the producers take away
    spill_slowdown: float  # more, if twice the registers that there are would be needed
    rewrite_clocks: float  # for a producer to issue one instruction of a prologue
    rewrite_share: float  # of a prologue's issue slots, which the multiplies do not hide


@dataclass(frozen=True)
class _Tiling:
    """`rows` are staged for each of `tiles` boxes."""

    box: Tile
    tiles: int
    rows: int
    patch: Patch | None = None


def _boxes(positions: Tile, count: int, block: int) -> Iterator[Tile]:
    """A row; runs or whole blocks down a second dimension; or blocks of those along a third."""
    dims = list(positions)
    yield Tile({dims[-1]: count})
    if len(dims) > 1 and count > RUN:
        yield Tile({dims[-2]: count // RUN, dims[-1]: RUN})
    if len(dims) > 1 and count > block > RUN:
        yield Tile({dims[-2]: count // block, dims[-1]: block})
    if len(dims) > 2 and count > block > RUN:
        yield Tile({dims[-3]: count // block, dims[-2]: block // RUN, dims[-1]: RUN})
    if len(dims) > 2 and count == 4 * block > 4 * RUN:
        yield Tile({dims[-3]: 2, dims[-2]: 2, dims[-1]: block})


def _tile_count(positions: Tile, box: Tile) -> int:
    return math.prod(-(-typical(size) // box.extent(dim)) for dim, size in positions.items())


def _fetched_boxes(
    caps: Capabilities, positions: Tile, windows: Axes, count: int, block: int
) -> Iterator[_Tiling]:
    for box in _boxes(significant(positions), count, block):
        sides = [box.extent(dim) + t.highest - t.lowest for dim, t in windows.items()]
        if caps.tma is not None and max(sides) <= caps.tma.max_side:
            yield _Tiling(box, _tile_count(positions, box), math.prod(sides))


def _patches(
    positions: Tile, windows: Axes, unit: int, count: int, block: int
) -> Iterator[_Tiling]:
    *_, last = positions
    boxes = [box for box in _boxes(significant(positions), count, block) if box[last] != RUN]
    sizes = [size for dim, window in windows.items() for size in (positions[dim], window.size)]
    if all(isinstance(size, int) for size in sizes[2:]):
        boxes.append(Tile({FLAT: count}))
    for box in boxes:
        patch = Patch(windows, positions, box, unit)
        rows = patch.rows * int(patch.phases.elements)
        yield _Tiling(box, _tile_count(patch.positions, box), rows, patch)


def _build(problem: Contraction, form: Form, config: Halo, assembly: Assembly) -> None:
    problem = add_repacks(assembly, problem, form, config.base.plan.instruction)
    matrices = as_matrices(problem, replace(form.grouping, m=Tile()), problem.prologues[0])
    assembly.add(tile_program(assembly.caps, matrices, config))


@dataclass(frozen=True)
class _Producing:
    """What the producers take to transpose or rewrite one chunk of a halo, what they use of
    staging's ports, and what of their work is `exposed`."""

    warpgroups: int = 1
    in_flight: int = 0
    clocks: float = 0
    port_bytes: float = 0
    exposed: float = 0


def _producer_registers(caps: Capabilities, shape: Shape) -> Iterator[tuple[int, int]]:
    """How many warpgroups of producers there can be, with the registers of each one's lanes."""
    i = shape.instruction
    for warpgroups in (1, 2)[: 4 - shape.warpgroups]:
        subgroups = shape.warpgroups * i.subgroups, warpgroups * i.subgroups
        # The assembler wants one instruction to fit the registers that the kernel starts with.
        even = register_budgets(caps, 0, *subgroups, True)[0]
        if i.accumulator.slots + _TRANSPOSING_REGISTERS <= even:
            yield warpgroups, register_budgets(caps, shape.sum_registers, *subgroups, True)[0]


def _transposings(
    caps: Capabilities, patch: Patch, shape: Shape, tile_k: int, streams: bool
) -> Iterator[_Producing]:
    warpgroup, *_, window = shape.instruction.subgroups, *patch.tracks.values()
    along = patch.unit if window.stride == 1 else 1
    word = patch.unit if window.stride == 1 or window.phases % patch.unit == 0 else 1
    loads, costs = min(tile_k, ROUND_LOADS), caps.costs[HaloCosts]
    blocks = -(-patch.rows // (caps.lanes * along)) * int(patch.phases.elements) * along // word
    blocks *= tile_k // loads
    for warpgroups, registers in _producer_registers(caps, shape):
        rounds = -(-blocks // (warpgroups * warpgroup - streams))
        # Each round also keeps its addresses and its mask.
        in_flight = (registers - _TRANSPOSING_REGISTERS - 2 * rounds) // loads
        if in_flight > 0:
            clocks = (
                rounds * loads * costs.transpose_clocks * window.stride / word**0.5
                + -(-rounds // in_flight) * costs.transpose_latency_clocks
            )
            port_bytes = blocks * loads * costs.transpose_port_bytes * word
            yield _Producing(warpgroups, in_flight, clocks, port_bytes)


def _rewritings(
    caps: Capabilities, prologue: Prologue, shape: Shape, elements: int, streams: bool
) -> Iterator[_Producing]:
    """One producer issues the boxes, and another the weights if those are streamed."""
    costs, i = caps.costs[HaloCosts], shape.instruction
    issues = elements * prologue.instructions / caps.lanes
    exposed, port_bytes = issues * costs.rewrite_share / i.subgroups, 3 * elements * i.a_type.bytes
    for warpgroups, _ in _producer_registers(caps, shape):
        clocks = issues * costs.rewrite_clocks / (warpgroups * i.subgroups - 1 - streams)
        yield _Producing(warpgroups, _REWRITES_IN_FLIGHT, clocks, port_bytes, exposed)


class _Model:
    def __init__(self, assembly: Assembly, problem: Contraction, form: Form, memory: float) -> None:
        caps, self._assembly = assembly.caps, assembly
        self._caps, self._problem, self._form, self._memory = caps, problem, form, memory
        grouping, self._least = form.grouping, math.inf
        self._costs, self._launch = caps.costs[HaloCosts], caps.costs[KernelCosts].launch_clocks
        self._n = typical(grouping.n.elements)
        self._chunks = -(-typical(grouping.k.elements) // form.tile_k)
        self._taps = problem.k.without(grouping.k)
        self._tap_count, self._label = int(self._taps.elements), str(form)
        self._products = typical((problem.batch | problem.n.without(grouping.n)).elements)
        *_, inner = significant(problem.m)
        self._cuts_rows = distance(problem.c, inner) <= 2 and typical(problem.m[inner]) > RUN
        columns = problem.m if grouping.swapped else problem.n
        self._per_sum = [operand_clocks(caps, problem, columns, staged) for staged in (False, True)]

    def _store_clocks(self, shape: Shape, tiling: _Tiling, shares_ring: bool) -> float:
        clocks = store_clocks(self._caps, shape, self._problem.c.type)
        if tiling.patch and tiling.patch.is_flat:
            clocks += shape.m * shape.n * self._costs.flat_store_clocks / tiling.patch.unit
            shares_ring = False
        elif self._cuts_rows and [*tiling.box.values()][-1] == RUN:
            clocks *= self._costs.short_row_slowdown
        checks = self._costs.check_clocks * bool(self._problem.true_terms)
        return clocks + shape.m * shape.n * (self._per_sum[shares_ring] + checks)

    def _staging(self, shape: Shape, tiling: _Tiling, width: int, columns: int) -> Halo | None:
        """The weights stay if they fit. Otherwise they come a few taps at a time."""
        caps, form, i, all_taps = self._caps, self._form, shape.instruction, self._taps
        taps, row_bytes = self._tap_count, form.tile_k * i.a_type.bytes
        tap_bytes, box_bytes = width * row_bytes, slot_bytes(tiling.rows * row_bytes)
        room = caps.staging_bytes - MBARRIER_BYTES - shape.warpgroups * PIECE_BYTES
        weight_bytes, step_taps, tap_depth = (
            slot_bytes(self._chunks * taps * tap_bytes),
            all_taps,
            0,
        )
        keeps = taps * (shape.warpgroup_m // i.m) * form.tile_k // i.k <= _MOST_MULTIPLIES
        keeps &= columns <= caps.rates.processors and weight_bytes + 2 * box_bytes <= room
        idle = caps.rates.processors % columns * _MOST_IDLE > caps.rates.processors
        if not keeps or idle or not isinstance(form.grouping.n.elements, int):
            last = [*(significant(all_taps) or all_taps)][-1]
            counts = divisors(all_taps.extent(last))
            together = max(n for n in counts if n == 1 or n * tap_bytes <= _STEP_BYTES)
            step_taps = Tile(dict.fromkeys(all_taps, 1)) | {last: together}
            ring_bytes = slot_bytes(together * tap_bytes)
            spare = (room - 2 * box_bytes) // ring_bytes
            tap_depth = min(2 * _DEEPEST if taps > together else _DEEPEST, spare)
            if tap_depth < 3:
                return None
            weight_bytes = tap_depth * ring_bytes
        depth = min(_DEEPEST, (room - weight_bytes) // box_bytes)
        buffers = 1 + (room - weight_bytes - depth * box_bytes) // (shape.warpgroups * PIECE_BYTES)
        base = Pipelined(shape.plan(form.tile_k), depth, buffers)
        rows, patch = "n" if form.grouping.swapped else "m", tiling.patch
        positions = patch.positions if patch else self._problem.m
        return Halo(base, rows, positions, tiling.box, step_taps, tap_depth, patch)

    def _spilling(self, shape: Shape, config: Halo) -> float:
        """Short sums are added up between a step's taps, whose descriptors then stay live."""
        costs, i = self._costs, shape.instruction
        needed = shape.sum_registers + costs.tap_registers * int(config.taps.elements)
        needed += costs.partial_registers * i.accumulator.slots
        needed += costs.transposing_registers * bool(config.patch)
        subgroups = (shape.warpgroups + config.base.producer_warpgroups) * i.subgroups
        return 1 + costs.spill_slowdown * max(
            0, needed * subgroups / self._caps.processor_registers - 1
        )

    def _clocks(
        self, shape: Shape, tiling: _Tiling, config: Halo, columns: int, producing: _Producing
    ) -> float:
        caps, form, i, streams = self._caps, self._form, shape.instruction, config.tap_depth > 0
        width, side = (shape.m, i.m) if form.grouping.swapped else (shape.n, i.n)
        tile_k, taps, type_ = form.tile_k, self._tap_count, i.a_type
        box_bytes, weight_bytes = (n * tile_k * type_.bytes for n in (tiling.rows, taps * width))
        steps = taps // int(config.taps.elements)
        exposed = max(1 / (config.base.depth - 1), steps / (config.tap_depth - 1) * streams)
        weights = fetch_clocks(caps, form.supplies[1], taps * width * tile_k, side, tile_k, type_)
        boxes = fetch_clocks(
            caps, Supply(Fetch.TILE, False), tiling.rows * tile_k, 1, tile_k, type_
        )
        fetched = (producing.port_bytes or box_bytes) + streams * weight_bytes
        latency = max(caps.costs[StepCosts].memory_latency_clocks * exposed, producing.clocks)
        chunk = producing.exposed + step_clocks(
            caps, shape, taps * tile_k, fetched, boxes + weights * streams, latency, steps
        )
        if i.longest_sum:
            chunk *= self._spilling(shape, config)
        store = self._store_clocks(shape, tiling, streams or not producing.clocks)
        resident_blocks = (
            caps.rates.processors // (1 if streams else columns) * (1 if streams else columns)
        )
        first_bytes = box_bytes + (not streams) * self._chunks * weight_bytes
        start = first_bytes / caps.rates.cache_bytes_per_clock * self._costs.start_passes
        start += producing.clocks * self._costs.transpose_start_share
        work = (
            -(-tiling.tiles * columns // resident_blocks) * (self._chunks * chunk + store) + start
        )
        return overlapped(caps, work * self._costs.slowdown, self._memory) + form.repack_clocks

    def _producings(self, shape: Shape, tiling: _Tiling, streams: bool) -> Iterable[_Producing]:
        caps, tile_k, prologue = self._caps, self._form.tile_k, self._problem.prologues[0]
        if tiling.patch:
            return _transposings(caps, tiling.patch, shape, tile_k, streams)
        if not prologue:
            return [_Producing()]
        rows = tiling.box | self._taps
        if shape.warpgroups > _MOST_BESIDE_REWRITING or any(
            x.sizes.only(rows) for x in prologue.inputs[1:]
        ):
            return []
        return _rewritings(caps, prologue, shape, tiling.rows * tile_k, streams)

    def candidates(
        self, shape: Shape, tilings: Callable[[int, int], list[_Tiling]]
    ) -> Iterator[Candidate]:
        form, i = self._form, shape.instruction
        count, width, block = (
            (shape.n, shape.m, i.n) if form.grouping.swapped else (shape.m, shape.n, i.m)
        )
        if arith.round_up(self._n, width) > _MOST_WASTE * arith.round_up(self._n, RUN):
            return
        columns = self._products * -(-self._n // width)
        terms = self._chunks * form.tile_k * self._tap_count
        multiplying = count * width * terms / (i.m * i.n * i.k) * i.clocks
        for tiling in tilings(count, block):
            waves = -(-tiling.tiles * columns // self._caps.rates.processors)
            is_behind = waves * multiplying > _MOST_BEHIND * self._least
            if is_behind and not (self._assembly.sought and self._assembly.seeks(str(shape))):
                continue
            if (config := self._staging(shape, tiling, width, columns)) is None:
                continue
            patch, streams = tiling.patch, config.tap_depth > 0
            label = f"{NAME} {tiling.box}, {shape}, {self._label}{', resident' * (not streams)}"
            features = {
                "flat": patch and patch.is_flat,
                "resident": not streams,
                "transposed": patch,
            }
            kind = kind_of(NAME, i.family, *form.features, **features)
            for producing in self._producings(shape, tiling, streams):
                base = replace(config.base, producer_warpgroups=producing.warpgroups)
                own = replace(config, base=base, copies_in_flight=producing.in_flight)
                clocks = self._clocks(shape, tiling, own, columns, producing)
                self._least = min(self._least, clocks - form.repack_clocks - self._launch)
                work = "transposed" if patch else "rewritten"
                by = f", {work} by {producing.warpgroups}" * bool(producing.clocks)
                yield Candidate(label + by, kind, clocks, partial(_build, self._problem, form, own))


def _word(problem: Contraction, last: WindowAxis, known: Requirements) -> int:
    """How many neighbouring positions a lane can load at once."""
    view, count = problem.a, max(1, WORD_BYTES // problem.a.type.bytes)
    blocks = view.indexing.layout.normalised().blocks
    whole = all(known.multiple(b.known_stride) % count == 0 for b in blocks[1:])
    aligned = whole and last.rest == 0 and known.multiple(last.size) % count == 0
    return count if aligned and blocks and blocks[0].dim == last.axis else 1


def _ends_with_its_axis(view: View, dim: str) -> bool:
    axis = view.indexing.direct_axis(dim)
    return axis is not None and view.indexing.shape[axis] == view.sizes[dim]


def halo_candidates(
    assembly: Assembly, problem: Contraction, form: Form, options: list[Shape]
) -> Iterator[Candidate]:
    """If the problem has a prologue, `a` is its first input."""
    length, inner = problem.k.elements, list(significant(form.grouping.k))
    taps = problem.k.without(form.grouping.k)
    if not isinstance(length, int) or length > 4 * LONGEST_SUM or len(inner) != 1:
        return
    windows = window_axes(problem.a, problem.m, taps) if taps and significant(problem.m) else None
    if windows is None or not options:
        return
    if not (problem.true_terms or _ends_with_its_axis(problem.a, inner[0])):
        return  # the last chunk would multiply real elements, perhaps infinite ones, by zeros
    if form.supplies[0].fetch is Fetch.TRANSPOSED:
        if any(index_of(inner[0]) in window.rest.free for window in windows.values()):
            return  # a patch's row holds all the terms of one position
        word = _word(problem, [*windows.values()][-1], assembly.known)
        tilings = partial(_patches, problem.m, windows, word)
    else:
        contiguous = distance(problem.a, inner[0]) == 1 or 0 in dict(form.repacked)
        strided = any(windows[dim].stride != 1 for dim in significant(problem.m))
        if not contiguous or strided or taps.elements == 1:
            return
        tilings = partial(_fetched_boxes, assembly.caps, problem.m, windows)
    listed = cache(lambda count, block: list(tilings(count, block)))
    memory = memory_clocks(assembly.caps, problem) + sliver_clocks(assembly.caps, problem)
    narrower = form.tile_k // 2
    for tile_k in (form.tile_k, narrower)[: 1 + (narrower >= 2 * options[0].instruction.k)]:
        model = _Model(assembly, problem, replace(form, tile_k=tile_k), memory)
        for shape in sorted(options, key=lambda shape: -shape.instruction.n):
            yield from model.candidates(shape, listed)
