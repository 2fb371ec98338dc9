"""The tiles that the pipelined schedule could take, and what each would cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilewright.ir.types import Type
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan, usable_instructions
from tilewright.problems.operations import Contraction
from tilewright.schedules import lanewise
from tilewright.schedules.assembly import LAUNCH_CLOCKS, Assembly, Choice, tensor_bytes, typical
from tilewright.schedules.matrices import as_matrices, loop_counts
from tilewright.schedules.operand_forms import Form, operand_forms, repacked
from tilewright.schedules.pipelined import Pipelined, build_kernel
from tilewright.schedules.split import split_counts, with_partial_sums
from tilewright.tensor.tile import Tile

_MEMORY_LATENCY_CLOCKS = 1100
_STAGING_BYTES_PER_CLOCK = 128
_TILE_CLOCKS = 500
_STORE_BYTES_PER_CLOCK = 48
_SLOW_CLOCKS_PER_ELEMENT = 0.15
_PIECE_BYTES = 8192
_SIGNAL_BYTES = 1024
_DEEPEST = 8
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

    def multiply_clocks(self, tile_k: int) -> float:
        i = self.instruction
        clocks = self.m * self.n * tile_k / (i.m * i.n * i.k) * i.clocks
        if i.asynchronous:
            # Operands are read from the staging memory that the next ones are being written to.
            reads = self.m * self.n / (i.m * i.n) * (i.m + i.n)
            staging = (reads + self.m + self.n) * tile_k * i.a_type.bytes / _STAGING_BYTES_PER_CLOCK
            return max(clocks, staging) + 0.05 * staging
        # Operands that pass through registers are read by every team that needs them.
        read_bytes = self.teams * (self.team_m + self.team_n) * tile_k * i.a_type.bytes
        return clocks + read_bytes / (2 * _STAGING_BYTES_PER_CLOCK) + 30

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
            if i.asynchronous:
                most = 96 if shape.teams > 2 else 160
            else:
                most = 128 if caps.prefetches else 64
            if sum_registers <= most and max(shape.m, shape.n) <= _LONGEST_SIDE:
                yield shape


def staging_budget(caps: Capabilities, shape: Shape, stage_bytes: int) -> tuple[int, int, int]:
    """The depth of the pipeline, the output buffers of each team, and the resident groups."""
    if not shape.instruction.asynchronous:
        room = min(caps.staging_bytes, 100 * 1024) - shape.teams * _PIECE_BYTES // 2
        return min(3, room // stage_bytes), 1, 2
    room = caps.staging_bytes - _SIGNAL_BYTES - shape.teams * _PIECE_BYTES
    depth = min(_DEEPEST * max(1, 16384 // stage_bytes), room // stage_bytes)
    if depth > 4 and room - depth * stage_bytes < shape.teams * _PIECE_BYTES:
        depth -= 1
    return depth, 1 + (room - depth * stage_bytes) // (shape.teams * _PIECE_BYTES), 1


def with_memory_time(caps: Capabilities, problem: Contraction, clocks: float) -> float:
    """Arithmetic and memory traffic overlap, but never perfectly."""
    views = (problem.a, problem.b, problem.c, *problem.operands)
    memory = sum(map(tensor_bytes, views)) / caps.rates.memory_bytes_per_clock
    return LAUNCH_CLOCKS + max(clocks, memory) + 0.2 * min(clocks, memory)


def store_clocks(shape: Shape, type_: Type) -> float:
    return _TILE_CLOCKS + shape.m * shape.n * type_.bytes / _STORE_BYTES_PER_CLOCK


def _build(
    problem: Contraction,
    form: Form,
    shape: Shape,
    budget: tuple[int, int, int],
    splits: int,
    assembly: Assembly,
) -> None:
    problem, repacks = repacked(assembly, problem, form, shape.instruction)
    for repack in repacks:
        repack.add_to(assembly)
    finish = None
    if splits > 1:
        problem, finish = with_partial_sums(assembly, problem, splits)
    config = Pipelined(shape.plan(form.tile_k), budget[0], budget[1], splits, budget[2])
    assembly.kernels.append(build_kernel(assembly, as_matrices(problem, form.grouping), config))
    if finish:
        lanewise.add_sum(assembly, finish)


def _choices(
    caps: Capabilities, problem: Contraction, form: Form, options: list[Shape]
) -> Iterator[Choice]:
    rates, tile_k = caps.rates, form.tile_k
    m, n, length = form.grouping.shape
    products, outer_steps = loop_counts(problem, form.grouping)
    slow_m, slow_n = form.slow[::-1] if form.grouping.swapped else form.slow
    steps, sum_bytes = -(-length // tile_k), products * m * n * problem.sum_type.bytes
    memory = with_memory_time(caps, problem, 0) - LAUNCH_CLOCKS
    can_split = isinstance(form.grouping.k.elements, int)
    for shape in options:
        stage_bytes = (shape.m + shape.n) * tile_k * shape.instruction.a_type.bytes
        depth, _, resident = budget = staging_budget(caps, shape, stage_bytes)
        if depth < 2:
            continue
        tiles = products * -(-m // shape.m) * -(-n // shape.n)
        slow = (slow_m * shape.m + slow_n * shape.n) * tile_k * _SLOW_CLOCKS_PER_ELEMENT
        work, feed = shape.multiply_clocks(tile_k) + slow, stage_bytes / rates.cache_bytes_per_clock
        for splits in (
            split_counts(steps, typical(problem.k.elements), tiles, rates.processors)
            if can_split
            else [1]
        ):
            waves = -(-tiles * splits // rates.processors)
            together = min(
                waves, resident * max(1, 8 // (shape.teams * shape.instruction.subgroups))
            )
            overlap = (depth - 1) * (together if resident > 1 else 1)
            latency = _MEMORY_LATENCY_CLOCKS / (together if slow else overlap)
            step = max(work, feed, latency) + 0.15 * min(work, feed)
            store = store_clocks(shape, problem.c.type if splits == 1 else problem.sum_type)
            clocks = waves * (outer_steps * -(-steps // splits) * step + store)
            clocks = (
                LAUNCH_CLOCKS + max(clocks, memory) + 0.2 * min(clocks, memory) + form.repack_clocks
            )
            if splits > 1:
                clocks += LAUNCH_CLOCKS + splits * (20 + sum_bytes / rates.memory_bytes_per_clock)
            label = f"{shape}, k{tile_k}, {splits} splits{', swapped' * form.grouping.swapped}"
            label += "".join(f", repack {'ab'[side]}" for side, _ in form.repacked)
            yield Choice(label, clocks, partial(_build, problem, form, shape, budget, splits))


def instruction_families(
    caps: Capabilities, problem: Contraction
) -> list[list[MultiplyInstruction]]:
    """The matrix instructions that fit, or else the plain multiply-add."""
    usable = usable_instructions(
        caps, problem.product_type, problem.sum_type, problem.reduced_precision
    )
    usable = [i for i in usable if i.spelling] or usable
    return [list(group) for _, group in itertools.groupby(usable, lambda i: i.family)]


def choices(assembly: Assembly, problem: Contraction) -> Iterator[Choice]:
    caps = assembly.caps
    for family in instruction_families(caps, problem):
        options = list(shapes(caps, family))
        forms = operand_forms(assembly, problem, family[-1])
        # A few loaders cannot keep up element by element; there every subgroup must help.
        usable = [form for form in forms if not (family[0].asynchronous and any(form.slow))]
        for form, swapped in itertools.product(usable, (False, True)):
            turned = replace(form, grouping=replace(form.grouping, swapped=swapped))
            yield from _choices(caps, problem, turned, options)
        if usable and usable[0] is forms[0] and family[0].asynchronous:
            return
