"""The shapes that a GPU group's tile of sums can take, and what its steps cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.builder.ring import SLOT_ALIGNMENT
from tilewright.ir import arith
from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.assembly import SECTOR_BYTES
from tilewright.schedules.rewrites.operand_forms import Supply
from tilewright.schedules.storing import is_large
from tilewright.tensor.fragment import SLOT
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES

MEMORY_LATENCY_CLOCKS = 1100
PIECE_BYTES = 8192  # of one buffer for staging results
MBARRIER_BYTES = 1024
_STAGING_BYTES_PER_CLOCK = 128
_SHORTEST_FULL_RATE_ROW_BYTES = 96
_RAGGED_SLOWDOWN = 2.5
_WAIT_CLOCKS = 30
_DRAIN_CLOCKS = 120
_TILE_CLOCKS = 300
_PIECE_SIDE = 64
_PIECE_CLOCKS = 150
_STORE_BYTES_PER_CLOCK = 64
_LONGEST_SIDE = 256
_DEEPEST = 8
_MOST_RESIDENT = 8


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
        return i.sums.slots * count * i.sum_type.bytes // 4

    @property
    def fits_registers(self) -> bool:
        asynchronous = (96 if self.warpgroups > 2 else 160) + 32 * bool(
            self.instruction.longest_sum
        )
        return self.sum_registers <= (asynchronous if self.instruction.asynchronous else 64)

    def suits(self, supplies: tuple[Supply, ...]) -> bool:
        """Whether the instruction reads operands that are staged so, and at full width."""
        i = self.instruction
        if i.asynchronous:
            return not supplies[1].turned or i.n * i.b_type.bytes > SWIZZLE_PIECE_BYTES
        adjacent = [i.sums.digits_of(dim)[0].level is SLOT for dim in "mn"]
        return bool(i.spelling) or adjacent == [supply.turned for supply in supplies]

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
    shape: Shape,
    length: int,
    fetched_bytes: float,
    fetching: float,
    latency: float,
    waits: int = 1,
) -> float:
    """For `length` terms of each sum, whose operands are `fetched_bytes` in all."""
    i = shape.instruction
    work = shape.m * shape.n * length / (i.m * i.n * i.k) * i.clocks
    if i.asynchronous:
        # Operands are read from the staging memory that the next ones are being written to.
        reads = shape.m * shape.n / (i.m * i.n) * (i.m + i.n) * length * i.a_type.bytes
        staging = (reads + fetched_bytes / 2) / _STAGING_BYTES_PER_CLOCK
        if i.longest_sum:
            # A warpgroup waits for each short sum and adds it up, while only the others multiply.
            sums = shape.warpgroup_m // i.m * max(waits, length / i.longest_sum)
            work = max(work, work / shape.warpgroups + sums * (_DRAIN_CLOCKS + 1.5 * i.sums.slots))
        work = max(work, staging) + 0.02 * staging + waits * _WAIT_CLOCKS / shape.warpgroups
    else:
        # Operands that pass through registers are read by every warpgroup that needs them.
        reads = shape.warpgroups * (shape.warpgroup_m + shape.warpgroup_n) * length * i.a_type.bytes
        work += reads / (2 * _STAGING_BYTES_PER_CLOCK) + _WAIT_CLOCKS
    return max(work, fetching, latency) + 0.1 * min(work, fetching)


def _straddling(caps: Capabilities, row_bytes: int, alignment_bytes: int) -> float:
    """A gathered row costs as much again for each further cache line that it reaches into."""
    return 1 + (row_bytes - math.gcd(row_bytes, alignment_bytes)) / caps.cache_line_bytes


def fetch_clocks(
    caps: Capabilities, supply: Supply, elements: int, side: int, tile_k: int, type_: Type
) -> float:
    """For an operand that an instruction takes `side` at a time. Short rows come no faster."""
    row_bytes = (
        math.gcd(side, caps.cache_line_bytes // type_.bytes) if supply.turned else tile_k
    ) * type_.bytes
    slowdown = supply.fetch.value * max(1, _SHORTEST_FULL_RATE_ROW_BYTES / row_bytes)
    if supply.alignment_bytes and supply.alignment_bytes % SECTOR_BYTES:
        slowdown *= _RAGGED_SLOWDOWN
    elif supply.alignment_bytes and type_.bits > 8:  # float8's other choices may spill registers
        slowdown *= _straddling(caps, row_bytes, supply.alignment_bytes)
    return elements * type_.bytes * slowdown / caps.rates.cache_bytes_per_clock


def store_clocks(shape: Shape, type_: Type) -> float:
    pieces = -(-shape.warpgroup_m // _PIECE_SIDE) * -(-shape.warpgroup_n // _PIECE_SIDE)
    moved = shape.m * shape.n * type_.bytes / _STORE_BYTES_PER_CLOCK
    # Warpgroups drift apart, so one's multiplies go on under some of another's stores.
    return (_TILE_CLOCKS + pieces * _PIECE_CLOCKS + moved) * (1 if shape.warpgroups == 1 else 0.75)


def operand_clocks(problem: Contraction, columns: Tile, staged: bool) -> float:
    """For each sum, to read the epilogue's large operands: unless `staged`, in pairs at best."""
    large = [view for view in problem.operands if is_large(view, problem.c)]
    paired = (any(distance(view, dim) == 1 for dim in columns) for view in large)
    return sum(0.015 if staged else 0.04 if pairs else 0.12 for pairs in paired)
