"""The shapes that a GPU group's tile of sums can take, and what its steps cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.builder.output import is_large
from tilewright.builder.ring import SLOT_ALIGNMENT
from tilewright.ir import arith
from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.assembly import SECTOR_BYTES
from tilewright.schedules.rewrites.operand_forms import Fetch, Supply
from tilewright.tensor.fragment import SLOT
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES

PIECE_BYTES = 8192  # of one buffer for staging results
MBARRIER_BYTES = 1024
_PIECE_SIDE = 64
_LONGEST_SIDE = 256
_DEEPEST = 8
_MOST_RESIDENT = 8


class StepCosts(NamedTuple):
    """Of one step of a pipeline: multiplying operands that are in staging memory."""

    memory_latency_clocks: float
    multiply_slowdown: float  # beside the instruction's peak rate
    fma_slowdown: float  # likewise, for plain multiply-adds
    staging_bytes_per_clock: float  # read through descriptors
    register_bytes_per_clock: float  # read into registers
    fill_share: float  # of a read's time, for a byte that is written to staging
    wait_clocks: float
    drain_clocks: float  # to wait for a short sum
    drain_slot_clocks: float  # to add each of its registers to the total
    exposed_staging: float  # the share that the multiplies do not hide
    exposed_fetching: float
    fma_bytes_per_clock: float  # read into registers, for plain multiply-adds


class FetchCosts(NamedTuple):
    """Of bringing an operand to staging memory, as multiples of its bytes' time from the cache."""

    tile: float
    im2col: float
    runs: float
    elements: float
    ragged: float  # im2col rows that are not whole sectors
    straddling: float  # for each further cache line that an im2col row reaches into
    full_rate_row_bytes: float  # shorter rows come no faster


class EpilogueCosts(NamedTuple):
    """Of finishing a tile and storing it."""

    tile_clocks: float
    piece_clocks: float
    bytes_per_clock: float
    exposed_share: float  # where other warpgroups go on multiplying
    staged_operand_clocks: float  # for each element of a large operand
    paired_operand_clocks: float
    single_operand_clocks: float


@dataclass(frozen=True)
class Shape:
    """A group's tile: `warpgroups_m` by `warpgroups_n` warpgroups, each with `warpgroup_m` by
    `warpgroup_n` sums."""

    instruction: MultiplyInstruction
    warpgroup_m: int
    warpgroup_n: int
    warpgroups_m: int
    warpgroups_n: int

    @property
    def m(self) -> int:
        return self.warpgroup_m * self.warpgroups_m

    @property
    def n(self) -> int:
        return self.warpgroup_n * self.warpgroups_n

    @property
    def warpgroups(self) -> int:
        return self.warpgroups_m * self.warpgroups_n

    @property
    def sum_registers(self) -> int:
        i = self.instruction
        count = self.warpgroup_m * self.warpgroup_n // (i.m * i.n) + bool(i.longest_sum)
        return i.accumulator.slots * count * i.sum_type.bytes // 4

    @property
    def fits_registers(self) -> bool:
        i = self.instruction
        if i.longest_sum and self.sum_registers - i.accumulator.slots > 128:  # ptxas would spill
            return False
        asynchronous = (96 if self.warpgroups > 2 else 160) + 32 * bool(i.longest_sum)
        return self.sum_registers <= (asynchronous if i.asynchronous else 64)

    def suits(self, supplies: tuple[Supply, ...]) -> bool:
        """Whether the instruction reads operands that are staged so, and at full width."""
        i = self.instruction
        if i.asynchronous:
            return not supplies[1].transposed or i.n * i.b_type.bytes > SWIZZLE_PIECE_BYTES
        adjacent = [i.accumulator.digits_of(dim)[0].level is SLOT for dim in "mn"]
        return bool(i.spelling) or adjacent == [supply.transposed for supply in supplies]

    def plan(self, tile_k: int) -> MultiplyPlan:
        warpgroups = Tile(m=self.warpgroups_m, n=self.warpgroups_n)
        return MultiplyPlan(self.instruction, Tile(m=self.m, n=self.n, k=tile_k), warpgroups)

    def __str__(self) -> str:
        count = f"{self.warpgroups_m}x{self.warpgroups_n} warpgroups"
        return f"{self.instruction.family} {count} of {self.warpgroup_m}x{self.warpgroup_n}"


def shapes(instructions: list[MultiplyInstruction]) -> Iterator[Shape]:
    """Those whose sums leave registers for the rest."""
    for i in instructions:
        if i.asynchronous:
            repeats = [(1, 1), (2, 1), (3, 1), (4, 1)]
            warpgroups = [(1, 1), (2, 1), (1, 2), (3, 1)]
        else:
            repeats = list(itertools.product((1, 2, 4, 8) if i.m == 1 else (1, 2, 4), (1, 2, 4, 8)))
            warpgroups = [(2, 1), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4), (8, 1)]
        for (down, across), (warpgroups_m, warpgroups_n) in itertools.product(repeats, warpgroups):
            shape = Shape(i, i.m * down, i.n * across, warpgroups_m, warpgroups_n)
            if shape.fits_registers and max(shape.m, shape.n) <= _LONGEST_SIDE:
                yield shape


def slot_bytes(*tile_bytes: int) -> int:
    return sum(arith.round_up(size, SLOT_ALIGNMENT) for size in tile_bytes)


def staging_budget(
    caps: Capabilities,
    shape: Shape,
    stage_bytes: int,
    slow_elements: int = 0,
    has_total: bool = False,
) -> tuple[int, int, int]:
    """The depth of the pipeline, the output buffers of each warpgroup, and the resident groups.

    A sum that is taken in blocks `has_total` registers beside its accumulator.
    """
    if not shape.instruction.asynchronous:
        output_bytes = shape.warpgroups * min(
            PIECE_BYTES, shape.sum_registers * caps.register_bytes
        )
        depth = min(3, (caps.staging_bytes - output_bytes) // stage_bytes)
        # An element that goes through a register holds that, and its address, until it is staged.
        registers = (2 + has_total) * shape.sum_registers + 40
        registers += 2 * slow_elements // (shape.warpgroups * caps.lanes)
        by_registers = caps.processor_registers // (
            shape.warpgroups * min(registers, caps.registers)
        )
        by_staging = caps.rates.near_cache_bytes * 7 // 8 // (depth * stage_bytes + output_bytes)
        return depth, 1, max(1, min(by_registers, by_staging, _MOST_RESIDENT))
    room = caps.staging_bytes - MBARRIER_BYTES - shape.warpgroups * PIECE_BYTES
    depth = min(_DEEPEST * max(1, 16384 // stage_bytes), room // stage_bytes)
    if depth > 4 and room - depth * stage_bytes < shape.warpgroups * PIECE_BYTES:
        depth -= 1
    return depth, 1 + (room - depth * stage_bytes) // (shape.warpgroups * PIECE_BYTES), 1


def step_clocks(
    caps: Capabilities,
    shape: Shape,
    length: int,
    fetched_bytes: float,
    fetching: float,
    latency: float,
    waits: int = 1,
) -> float:
    """For `length` terms of each sum, whose operands are `fetched_bytes` in all."""
    i, costs = shape.instruction, caps.costs[StepCosts]
    work = shape.m * shape.n * length / (i.m * i.n * i.k) * i.clocks
    work *= costs.multiply_slowdown if i.spelling else costs.fma_slowdown
    if i.asynchronous:
        # Operands are read from the staging memory that the next ones are being written to.
        reads = shape.m * shape.n / (i.m * i.n) * (i.m + i.n) * length * i.a_type.bytes
        staging = (reads + fetched_bytes * costs.fill_share) / costs.staging_bytes_per_clock
        if i.longest_sum:
            # A warpgroup waits for each short sum and adds it up, while only the others multiply.
            sums = shape.warpgroup_m // i.m * max(waits, length / i.longest_sum)
            drain = costs.drain_clocks + costs.drain_slot_clocks * i.accumulator.slots
            work = max(work, work / shape.warpgroups + sums * drain)
        work = max(work, staging) + costs.exposed_staging * staging
        work += waits * costs.wait_clocks / shape.warpgroups
    else:
        # Operands that pass through registers are read by every warpgroup that needs them.
        reads = shape.warpgroups * (shape.warpgroup_m + shape.warpgroup_n) * length * i.a_type.bytes
        rate = costs.register_bytes_per_clock if i.spelling else costs.fma_bytes_per_clock
        work += reads / rate + costs.wait_clocks
    return max(work, fetching, latency) + costs.exposed_fetching * min(work, fetching)


def _straddling(caps: Capabilities, row_bytes: int, alignment_bytes: int) -> float:
    """A gathered row costs more for each further cache line that it reaches into."""
    lines = (row_bytes - math.gcd(row_bytes, alignment_bytes)) / caps.cache_line_bytes
    return 1 + caps.costs[FetchCosts].straddling * lines


def fetch_clocks(
    caps: Capabilities, supply: Supply, elements: int, side: int, tile_k: int, type_: Type
) -> float:
    """For an operand that an instruction takes `side` at a time. Short rows come no faster."""
    row_bytes = (
        math.gcd(side, caps.cache_line_bytes // type_.bytes) if supply.transposed else tile_k
    ) * type_.bytes
    costs = caps.costs[FetchCosts]
    slowdowns = {Fetch.TILE: costs.tile, Fetch.IM2COL: costs.im2col, Fetch.RUNS: costs.runs}
    slowdown = slowdowns.get(supply.fetch, costs.elements)
    slowdown *= max(1, costs.full_rate_row_bytes / row_bytes)
    if supply.alignment_bytes and supply.alignment_bytes % SECTOR_BYTES:
        slowdown *= costs.ragged
    elif supply.alignment_bytes and type_.bits > 8:  # float8's other candidates may spill registers
        slowdown *= _straddling(caps, row_bytes, supply.alignment_bytes)
    return elements * type_.bytes * slowdown / caps.rates.cache_bytes_per_clock


def store_clocks(caps: Capabilities, shape: Shape, type_: Type) -> float:
    costs = caps.costs[EpilogueCosts]
    pieces = -(-shape.warpgroup_m // _PIECE_SIDE) * -(-shape.warpgroup_n // _PIECE_SIDE)
    moved = shape.m * shape.n * type_.bytes / costs.bytes_per_clock
    # Warpgroups drift apart, so one's multiplies go on under some of another's stores.
    exposed = 1 if shape.warpgroups == 1 else costs.exposed_share
    return (costs.tile_clocks + pieces * costs.piece_clocks + moved) * exposed


def operand_clocks(caps: Capabilities, problem: Contraction, columns: Tile, staged: bool) -> float:
    """For each sum, to read the epilogue's large operands: unless `staged`, in pairs at best."""
    large = [view for view in problem.operands if is_large(view, problem.c)]
    paired = (any(distance(view, dim) == 1 for dim in columns) for view in large)
    costs = caps.costs[EpilogueCosts]
    if staged:
        return len(large) * costs.staged_operand_clocks
    return sum(costs.paired_operand_clocks if x else costs.single_operand_clocks for x in paired)
