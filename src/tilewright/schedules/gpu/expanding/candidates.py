"""The strips that the expanding kernel could take, and what each would cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.ir.estimate import instructions_in, typical
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.multiply import usable_instructions
from tilewright.problems.operations import Chained, Link
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.analysis.windows import window_axes
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cost.kernels import beside, bytes_clocks, overlapped
from tilewright.schedules.gpu.expanding.kernel import (
    NAME,
    STRIPS,
    SUBGROUPS,
    Expanding,
    tile_program,
)

_WIDTHS, _HEIGHTS = (4, 6, 7, 8, 14), (4, 7, 8, 10, 12, 14)
_LANE_CHANNELS = 2
_MOST_RESIDENT, _OTHER_REGISTERS = 5, 30


class ExpandingCosts(NamedTuple):
    """Clocks are a subgroup's, of which one for each of a processor's quarters runs at a time."""

    issue_clocks: float  # of an arithmetic instruction
    slow_issues: float  # of a function or a division
    multiply_clocks: float
    access_clocks: float  # of a load or a store
    step_latency_clocks: float
    tile_latency_clocks: float
    exposed_waits: float


def _registers(config: Expanding) -> int:
    first, second, tile = config.step.first, config.step.second, config.plan.tile
    each_channel = int(second.k.elements) + len(first.operands) + len(second.operands)
    each_channel += config.span + config.width * config.carried + tile.extent("k") // 8
    return each_channel * _LANE_CHANNELS + config.span * tile.extent("k") // 16


def _work(caps: Capabilities, config: Expanding, before: float, after: float) -> float:
    """The busiest processor's clocks, with so many instructions in the two epilogues."""
    costs, tile, i = caps.costs[ExpandingCosts], config.plan.tile, config.instruction
    second, stride = config.step.second, config.windows["oh"].stride
    each = _LANE_CHANNELS * costs.issue_clocks
    arithmetic = stride * config.span * (before + 1) + config.width * int(second.k.elements)
    multiplies = stride * int(tile.elements) / (i.m * i.n * i.k)
    loads = stride * tile.extent("n") // i.n * -(-tile.extent("k") // 32)
    step = arithmetic * each + multiplies * costs.multiply_clocks
    step += loads * costs.access_clocks
    store = config.width * (after * each + costs.access_clocks)
    steps = config.height + config.carried
    busy = steps * step + config.height * store
    alone = busy + steps * costs.step_latency_clocks + costs.tile_latency_clocks
    tiles = -(-typical(config.strips.elements) // STRIPS)
    tiles *= -(-config.step.first.n.extent("oc") // i.m)
    groups = -(-tiles // (SUBGROUPS * caps.rates.processors))
    return beside(
        (groups * busy, -(-groups // config.resident_groups) * alone), costs.exposed_waits
    )


def _build(config: Expanding, assembly: Assembly) -> None:
    assembly.add(tile_program(assembly.caps, config))


def chained_candidates(assembly: Assembly, step: Chained, to_beat: float) -> Iterator[Candidate]:
    caps, first, second = assembly.caps, step.first, step.second
    if step.link is not Link.IMAGE:
        return
    usable = usable_instructions(caps, first.product_type, first.sum_type)
    usable = [i for i in usable if i.spelling and not i.asynchronous]
    if not (caps.async_copy_bytes and usable and distance(first.a, "ic") == 1):
        return
    windows = window_axes(second.a, second.m.only(["oh", "ow"]), second.k.only(["kh", "kw"]))
    if not windows or windows["oh"].steps.get("kh", 1) != 1:
        return
    memory = bytes_clocks(caps, (first.a, *first.operands, *second.operands, second.c))
    slow = caps.costs[ExpandingCosts].slow_issues
    before, after = (
        instructions_in(x.epilogue, (x.sum_type, *(y.type for y in x.operands)), slow)
        for x in (first, second)
    )
    for height, width in itertools.product(_HEIGHTS, _WIDTHS):
        config = Expanding(step, windows, usable[0], height, width)
        registers = _registers(config) + _OTHER_REGISTERS
        resident = min(_MOST_RESIDENT, caps.processor_registers // (SUBGROUPS * registers))
        if registers <= caps.registers:
            config = replace(config, resident_groups=resident)
            clocks = overlapped(caps, _work(caps, config, before, after), memory)
            label = f"{NAME} strips of {height}x{width}"
            yield Candidate(label, (NAME,), clocks, partial(_build, config))
