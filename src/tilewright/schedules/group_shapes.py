"""The shapes that a GPU group's tile of sums can take, and what its steps cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.operand_forms import Supply
from tilewright.tensor.tile import Tile

MEMORY_LATENCY_CLOCKS = 1100
PIECE_BYTES = 8192  # of one buffer for staging results
SIGNAL_BYTES = 1024
_STAGING_BYTES_PER_CLOCK = 128
_SHORTEST_FULL_RATE_ROW_BYTES = 96
_WAIT_CLOCKS = 30
_TILE_CLOCKS = 300
_PIECE_SIDE = 64
_PIECE_CLOCKS = 150
_STORE_BYTES_PER_CLOCK = 64
_LONGEST_SIDE = 256


@dataclass(frozen=True)
class Shape:
    """A group's tile: `teams_m` by `teams_n` teams, each with `team_m` by `team_n` sums."""

    instruction: MultiplyInstruction
    team_m: int
    team_n: int
    teams_m: int
    teams_n: int

    @property
    def m(self) -> int:
        return self.team_m * self.teams_m

    @property
    def n(self) -> int:
        return self.team_n * self.teams_n

    @property
    def teams(self) -> int:
        return self.teams_m * self.teams_n

    def plan(self, tile_k: int) -> MultiplyPlan:
        teams = Tile(m=self.teams_m, n=self.teams_n)
        return MultiplyPlan(self.instruction, Tile(m=self.m, n=self.n, k=tile_k), teams)

    def __str__(self) -> str:
        teams = f"{self.teams_m}x{self.teams_n} teams of {self.team_m}x{self.team_n}"
        return f"{self.instruction.family} {teams}"


def shapes(caps: Capabilities, instructions: list[MultiplyInstruction]) -> Iterator[Shape]:
    """Those whose sums leave registers for the rest."""
    for i in instructions:
        if i.asynchronous:
            repeats = [(1, 1), (2, 1), (3, 1), (4, 1)]
            teams = [(1, 1), (2, 1), (1, 2), (3, 1)]
        else:
            repeats = list(itertools.product((1, 2, 4, 8) if i.m == 1 else (1, 2, 4), (1, 2, 4, 8)))
            teams = [(2, 1), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4), (8, 1)]
        for (down, across), (teams_m, teams_n) in itertools.product(repeats, teams):
            shape = Shape(i, i.m * down, i.n * across, teams_m, teams_n)
            sum_registers = i.sums.slots * down * across * i.sum_type.bytes // 4
            most = (96 if shape.teams > 2 else 160) if i.asynchronous else 64
            if sum_registers <= most and max(shape.m, shape.n) <= _LONGEST_SIDE:
                yield shape


def step_clocks(
    shape: Shape,
    length: int,
    fetched_bytes: int,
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
        work = max(work, staging) + 0.02 * staging + waits * _WAIT_CLOCKS / shape.teams
    else:
        # Operands that pass through registers are read by every team that needs them.
        reads = shape.teams * (shape.team_m + shape.team_n) * length * i.a_type.bytes
        work += reads / (2 * _STAGING_BYTES_PER_CLOCK) + _WAIT_CLOCKS
    return max(work, fetching, latency) + 0.1 * min(work, fetching)


def fetch_clocks(
    caps: Capabilities, supply: Supply, elements: int, side: int, tile_k: int, type_: Type
) -> float:
    """For an operand that an instruction takes `side` at a time. Short rows come no faster."""
    row_bytes = (
        math.gcd(side, caps.cache_line_bytes // type_.bytes) if supply.turned else tile_k
    ) * type_.bytes
    slowdown = supply.fetch.value * max(1, _SHORTEST_FULL_RATE_ROW_BYTES / row_bytes)
    return elements * type_.bytes * slowdown / caps.rates.cache_bytes_per_clock


def store_clocks(shape: Shape, type_: Type) -> float:
    pieces = -(-shape.team_m // _PIECE_SIDE) * -(-shape.team_n // _PIECE_SIDE)
    moved = shape.m * shape.n * type_.bytes / _STORE_BYTES_PER_CLOCK
    # Teams drift apart, so one's multiplies go on under some of another's stores.
    return (_TILE_CLOCKS + pieces * _PIECE_CLOCKS + moved) * (1 if shape.teams == 1 else 0.75)
