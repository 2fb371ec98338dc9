"""The ways to run a chain of asynchronous products, and how long each would take.

A warpgroup multiplies, waits, works on the result and multiplies again, so alone it leaves each
unit idle for much of the time. Others fill those gaps: its group's, or those of further groups that
are resident on the same processor.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.builder.ring import even_registers, most_consumer_registers
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.multiply import MultiplyPlan
from tilewright.schedules.cost.kernels import KernelCosts
from tilewright.schedules.generic.fused.counting import (
    Counts,
    Level,
    chain_order,
    copied_bytes,
    requests,
    splits_sectors,
    tile_count,
)
from tilewright.schedules.generic.fused.kernel import Fetch, Tiling
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles import ir
from tilewright.tiles.nest import Nest
from tilewright.tiles.passes.stage_operands import can_be_held, resident_period
from tilewright.tiles.staging import is_same_tile, staged_extents

_OUTPUT_BUFFER_BYTES = 8192
_GROUP_BYTES = 3072  # of staging memory: mbarriers, what alignment loses, and the driver's own
_MOST_STAGES, _MOST_WARPGROUPS = 4, 4
_MOST_AHEAD_BYTES = 72 * 1024  # of whole tiles on a processor; memory is slower with more
# ptxas spills unless it has so many registers, and a share of the first result's, for all else.
_OTHER_REGISTERS, _WORKING_SHARE = 14, 3 / 8
_EARLY_SHARE = 9 / 16  # of the registers of early loads; the rest are lent by later operands
# Beside its accumulator, one instruction must fit in the registers that a kernel starts with.
_ISSUING_REGISTERS = 30
_COPIED_REGISTERS = 32  # a producer that holds more spills
_SPECIAL_CLOCKS = 8  # for a subgroup's exponentials
_UNFIT = 100  # times slower, so that a tiling which spills or cannot be staged is tried last


class ChainCosts(NamedTuple):
    """Clocks, but for the shares and the `sharpness`: the norm in which the units' times add."""

    instruction_clocks: float
    chain_instruction_clocks: float  # where nothing else runs between them
    wait_clocks: float  # for each product's result
    switch_clocks: float  # in which the matrix unit goes from one product to the next
    staging_bytes_per_clock: float
    step_clocks: float
    tile_clocks: float
    step_instructions: float
    tile_instructions: float
    stored_clocks: float  # for each element of a lane
    request_clocks: float
    split_request_clocks: float  # for a row that starts inside a sector
    copy_clocks: float  # by each of the producers' lanes
    slow_copy_clocks: float  # through their registers
    fetch_clocks: float  # from asking for a stage to its first byte
    join_clocks: float  # for the kernel that finishes a split sum, beyond its launch and its bytes
    memory_passes: float
    sharpness: float
    memory_sharpness: float


@dataclass
class _Work:
    """Of one step at some level. Clocks are one warpgroup's, and bytes the group's."""

    steps: float = 1
    products: int = 0
    multiplying: float = 0
    instructions: float = 0
    special: float = 0
    fetched_bytes: int = 0
    read_bytes: float = 0  # of staging memory, by one warpgroup
    # How many of each kind of copy, by the name of its cost.
    fetching: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class Chain:
    def __init__(
        self,
        counts: Counts,
        extents: Tile,
        plans: tuple[MultiplyPlan, ...],
        caps: Capabilities,
        fetching: Fetch = Fetch.USUAL,
        resident: int = 1,
    ) -> None:
        """What a group can keep for all its tiles depends on how many are `resident` together."""
        self._kept: dict[View, bool] = {}  # of the views that move only with the tile
        self._resident = resident
        self._fetching, self.variants = fetching, set[Fetch]()  # those that would differ
        stepping = [x for each in counts.products for x in counts.stepping(each.loops, extents)]
        tiles = Nest.over(counts.draft.tiles.sizes, extents)
        self._tiles = chain_order(tiles, counts.products, stepping, caps)
        self._counts, self._extents, self._plans, self._caps = counts, extents, plans, caps
        self._warpgroups, self._lanes = (
            int(plans[0].warpgroups.elements),
            plans[0].subgroups * caps.lanes,
        )
        self._levels: defaultdict[Level, _Work] = defaultdict(_Work, {None: _Work()})
        self._outer: set[ir.Loop] = set()
        self._own_bytes, self._warpgroup_lanes = 0, self._lanes // self._warpgroups
        fed: list[tuple[View, Level]] = []
        for product, plan in zip(counts.products, plans, strict=True):
            work, i = self._work_in(product.loops), plan.instruction
            size = int(extents.only(product.roles.values()).elements) / self._warpgroups
            is_held = product.is_chained and product.computed == ["m"] and i.name in caps.chained
            work.multiplying += (
                size / (i.m * i.n * i.k) * (caps.chained[i.name] if is_held else i).clocks
            )
            work.products += 1
            work.read_bytes += size / (i.m * i.n) * (i.n + i.m * (not is_held)) * i.a_type.bytes
            for side in product.computed * (not is_held):
                self._own_bytes += int(plan.tile.only([side, "k"]).elements) * i.a_type.bytes
            for view in product.sources:
                self._fetch(view, product.loops, fed)
        for view, loops in counts.fetched_loads:
            self._fetch(view, loops, fed)
        for (loops, dims, is_special), count in counts.arithmetic.items():
            each = count * max(1, int(extents.only(dims).elements) / self._lanes)
            self._work_in(loops).special += each * is_special
            self._work_in(loops).instructions += each * (not is_special)
        sizes = (
            x.target.sizes
            for x, _ in counts.statements
            if isinstance(x, ir.Store) and isinstance(x.target, View)
        )
        self._stored = [n for x in sizes if (n := int(extents.only(x).elements) // self._lanes) > 2]

    def _work_in(self, loops: tuple[ir.Loop, ...]) -> _Work:
        stepping = self._counts.stepping(loops, self._extents)
        self._outer.update(stepping[:-1])
        work = self._levels[stepping[-1] if stepping else None]
        work.steps = math.prod(self._counts.steps(x, self._extents) for x in stepping)
        return work

    def _fetch(self, view: View, loops: tuple[ir.Loop, ...], fed: list[tuple[View, Level]]) -> None:
        stepping, extents = self._counts.stepping(loops, self._extents), self._extents
        level = next((x for x in reversed(stepping) if x.nest.sizes.only(view.sizes)), None)
        if level and can_be_held(view, stepping, extents):
            self.variants.add(Fetch.HELD)
            if self._fetching is Fetch.HELD:
                extents, level = extents | level.nest.sizes, None
        run = copied_bytes(view)
        if not run and splits_sectors(view):
            self.variants.add(Fetch.COPIED)
        if not run and self._fetching is Fetch.COPIED:
            run = max(self._caps.async_copy_bytes)
        if not any(
            at is level and is_same_tile(view, x, self._extents) is not None for x, at in fed
        ):
            fed.append((view, level))
            size = int(staged_extents(view, extents).elements) * view.type.bytes
            if level is None and self._kept.setdefault(view, self._keeps(view, self._resident)):
                self._own_bytes += size
                return
            work = self._work_in(loops[: loops.index(level) + 1] if level else ())
            work.fetched_bytes += size
            if run:
                copies = size / run / self._warpgroup_lanes
                is_asynchronous = run in self._caps.async_copy_bytes
                copies *= 1 if is_asynchronous else max(1, copies / _COPIED_REGISTERS) ** 2
                work.fetching["copy_clocks" if is_asynchronous else "slow_copy_clocks"] += copies
            else:
                kind = "split_request_clocks" if splits_sectors(view) else "request_clocks"
                work.fetching[kind] += requests(view, staged_extents(view, extents))

    def _keeps(self, view: View, resident: int) -> bool:
        return bool(resident_period(view, self._tiles, self._caps, resident))

    def _among(self, resident: int) -> Chain:
        if all(self._keeps(view, resident) == is_kept for view, is_kept in self._kept.items()):
            return self
        return Chain(self._counts, self._extents, self._plans, self._caps, self._fetching, resident)

    def _depths(self, resident: int) -> tuple[int, int, int] | None:
        """Of the innermost pipelines, of the tiles' own, and of the output; None if too much."""
        output = self._warpgroups * _OUTPUT_BUFFER_BYTES * len(self._stored)
        room = self._caps.staging_bytes // resident - _GROUP_BYTES - self._own_bytes - output
        room -= sum(self._levels[x].fetched_bytes * (x.depth or 2) for x in self._outer)
        inner = [x for x in self._levels if x and x not in self._outer]
        stage, tile = (
            sum(self._levels[x].fetched_bytes for x in inner),
            self._levels[None].fetched_bytes,
        )
        pinned = max((x.depth for x in inner), default=0)
        depths = [pinned or 2, 1, 1]

        def fits(stages: int, tile_stages: int, buffers: int) -> bool:
            return stages * stage + tile_stages * tile + (buffers - 1) * output <= room

        if not fits(*depths):
            return None
        main = 0 if stage else 1
        for which, depth in ((1, 2), (main, 3), (2, 2), (main, _MOST_STAGES)):
            if which == 1 and depth > 2 and depth * tile * resident > _MOST_AHEAD_BYTES:
                continue
            deeper = [depth if n == which else x for n, x in enumerate(depths)]
            if fits(*deeper) and depth == depths[which] + 1 and not (pinned and which == 0):
                depths = deeper
        return depths[0], depths[1], depths[2]

    def clocks(self, tiling: Tiling, costs: ChainCosts) -> float:
        rates, tiles = self._caps.rates, tile_count(self._counts.draft.tiles.sizes, self._extents)
        each = -(-tiles // rates.processors)
        resident = min(tiling.resident_groups, each)
        rounds: float = -(-each // resident)
        together = self._warpgroups * each / rounds
        if self._counts.draft.is_uneven:  # they even out, but the longest is twice the mean
            rounds = max(2, tiles / rates.processors / resident)
            together = self._warpgroups * max(1, tiles / rates.processors / rounds)

        def norm(power: float, *times: float) -> float:
            total: float = sum(x**power for x in times if x) ** (1 / power)
            return total

        total = 0.0
        for level, work in self._levels.items():
            stored = 0 if level else sum(self._stored) * costs.stored_clocks
            fetching = sum(count * getattr(costs, name) for name, count in work.fetching.items())
            special = work.special * _SPECIAL_CLOCKS
            alone = work.multiplying + work.products * costs.wait_clocks + stored
            alone += norm(2, work.instructions * costs.chain_instruction_clocks, special)
            alone += costs.step_clocks if level else costs.tile_clocks
            own = costs.step_instructions if level else costs.tile_instructions
            depth = tiling.stages if level else tiling.tile_stages
            arrival = (costs.fetch_clocks + fetching) * bool(fetching)
            issuing = (own + work.instructions) * costs.instruction_clocks + stored / 2
            multiplying = work.multiplying + work.products * costs.switch_clocks
            staged_bytes = work.read_bytes + work.fetched_bytes / self._warpgroups
            reading = staged_bytes / costs.staging_bytes_per_clock
            units = [together * x for x in (multiplying, special, issuing, reading)]
            units += [fetching * together / self._warpgroups, arrival / max(1, depth - 1)]
            step = norm(costs.sharpness, alone + arrival * (depth == 1), *units)
            total += work.steps * step
        memory = costs.memory_passes * self._counts.memory_bytes / rates.memory_bytes_per_clock
        launch = self._caps.costs[KernelCosts].launch_clocks
        return launch + norm(costs.memory_sharpness, total * rounds, memory)

    @property
    def can_be_staged(self) -> bool:
        return self._depths(1) is not None

    def _overlaps(self, stages: int, resident: int) -> bool:
        """It hides a wait, but keeps an operand's registers and its slot for longer. That pays
        where few warpgroups fill each other's gaps, and the products are not the longer work."""
        loops = [work for level, work in self._levels.items() if level]
        if len(loops) != 1 or not self._counts.keeps_last_operand:
            return False
        has_gaps = self._warpgroups * resident < _MOST_WARPGROUPS
        return (
            has_gaps and stages > 2 and loops[0].multiplying <= loops[0].special * _SPECIAL_CLOCKS
        )

    def _early_slots(self) -> int:
        """For the staged loads beside the products. Where no test of an edge comes between, they
        are all made before the wait for the products, and so are held at once."""
        loops = (level.nest.sizes for level in self._levels if level)
        has_edge = any(size % self._extents[dim] != 0 for x in loops for dim, size in x.items())
        if has_edge or self._counts.draft.is_uneven:
            return 0
        accumulator = self._plans[0].accumulator
        rows = self._counts.products[0].roles["m"]
        # A lane has two rows of each column.
        return sum(
            accumulator.slots * view.type.bytes // (4 if rows in view.sizes else 8)
            for view, _ in self._counts.fetched_loads
        )

    def tilings(self, slots: int, cut: tuple[str, ...]) -> Iterator[tuple[Tiling, float]]:
        """`slots` are the registers that each lane's accumulators take."""
        caps, subgroups = self._caps, self._plans[0].subgroups
        producers = self._plans[0].instruction.subgroups
        copies = self._counts.has_copies or self._fetching is Fetch.COPIED
        widest = (
            max(plan.instruction.accumulator.slots for plan in self._plans) + _ISSUING_REGISTERS
        )
        working = self._plans[0].accumulator.slots * _WORKING_SHARE
        needed = slots + _OTHER_REGISTERS + max(working, self._early_slots() * _EARLY_SHARE)
        for resident in range(1, max(1, _MOST_WARPGROUPS // self._warpgroups) + 1):
            spare = most_consumer_registers(caps, subgroups, producers, copies, resident) - needed
            own = self._among(resident)
            depths = own._depths(resident)
            if widest > even_registers(caps, (subgroups + producers) * resident):
                return
            if resident > 1 and (spare < 0 or not depths):
                return
            stages, tile_stages, buffers = depths or (2, 1, 1)
            tiling = Tiling(
                self._extents,
                subgroups,
                self._plans,
                stages=stages,
                tile_stages=tile_stages,
                output_buffers=buffers,
                cut=cut,
                resident_groups=resident,
                fetching=self._fetching,
                overlaps=self._overlaps(stages, resident),
            )
            slowdown = (1 + max(0, -spare) / 32) * (1 if depths else _UNFIT)
            yield tiling, own.clocks(tiling, caps.costs[ChainCosts]) * slowdown
