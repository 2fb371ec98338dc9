"""The strips that the expanding kernel could take, and what each would cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.ir.estimate import typical
from tilewright.ir.expr import variable
from tilewright.ir.rewrite import nodes_of
from tilewright.plan.capabilities import Capabilities
from tilewright.plan.multiply import usable_instructions
from tilewright.problems.operations import Chained, Contraction, Link
from tilewright.schedules.analysis.order import distance
from tilewright.schedules.analysis.windows import window_axes
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.cost.kernels import overlapped
from tilewright.schedules.gpu.expanding.kernel import (
    NAME,
    STRIPS,
    SUBGROUPS,
    Expanding,
    tile_program,
)

_SHARERS, _WIDTHS, _HEIGHTS = (1, 2, 3, 4, 6, 9), (4, 6, 7, 8, 14), (4, 7, 8, 14, 16, 28)
_MOST_SUBGROUPS, _OTHER_REGISTERS = 20, 30  # on a processor; beside those of tiles
_LANE_CHANNELS = 2


class ExpandingCosts(NamedTuple):
    """Clocks are a subgroup's, of which one for each of a processor's quarters runs at a time."""

    issue_clocks: float  # of an arithmetic instruction
    multiply_clocks: float
    access_clocks: float  # of a load or a store
    step_latency_clocks: float
    tile_latency_clocks: float


def _instructions(x: Contraction) -> int:
    """Of its epilogue, for one element."""
    loaded = (variable(f"input{n}", view.type) for n, view in enumerate(x.operands))
    term = x.epilogue(variable("sum", x.sum_type), *loaded)
    return sum(bool(node.operands) for node in nodes_of([term]))


def _registers(config: Expanding) -> int:
    first, second, tile = config.step.first, config.step.second, config.plan.tile
    each_channel = int(second.k.elements) + len(first.operands) + len(second.operands)
    each_channel += config.span + config.width * config.carried + tile.extent("k") // 8
    return each_channel * _LANE_CHANNELS + config.span * tile.extent("k") // 16


def _work(caps: Capabilities, config: Expanding, before: int, after: int) -> float:
    """The busiest processor's clocks, with so many instructions in the two epilogues."""
    costs, tile, i = caps.costs[ExpandingCosts], config.plan.tile, config.instruction
    second, stride, channels = config.step.second, config.windows["oh"].stride, _LANE_CHANNELS
    arithmetic = stride * config.span * (before + 1) + config.width * int(second.k.elements)
    multiplies = stride * tile.extent("n") * tile.extent("k") / (i.n * i.k)
    loads = stride * tile.extent("n") // i.n * -(-tile.extent("k") // 32)
    step = arithmetic * channels * costs.issue_clocks + multiplies * costs.multiply_clocks
    step += loads * costs.access_clocks
    store = config.width * (after * channels * costs.issue_clocks + costs.access_clocks)
    steps = config.height + config.carried
    busy = steps * step + config.height * store
    alone = busy + steps * costs.step_latency_clocks + costs.tile_latency_clocks
    tiles = -(-typical(config.strips.elements) // STRIPS)
    tiles *= -(-config.step.first.n.extent("oc") // tile.extent("m")) * config.sharers
    groups = -(-tiles // (config.subgroups * caps.rates.processors))
    busy *= groups * config.subgroups / SUBGROUPS
    return max(busy, -(-groups // config.resident_groups) * alone)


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
    moved = (first.a, *first.operands, *second.operands, second.c)
    memory = sum(x.touched_bytes for x in moved) / caps.rates.memory_bytes_per_clock
    before, after = _instructions(first), _instructions(second)
    for sharers, height, width in itertools.product(_SHARERS, _HEIGHTS, _WIDTHS):
        config = Expanding(step, windows, usable[0], sharers, height, width)
        registers = _registers(config) + _OTHER_REGISTERS
        resident = min(_MOST_SUBGROUPS, caps.processor_registers // registers) // config.subgroups
        if resident and registers <= caps.registers:
            config = replace(config, resident_groups=resident)
            clocks = overlapped(caps, _work(caps, config, before, after), memory)
            label = f"{NAME} by {sharers}, strips of {height}x{width}"
            yield Candidate(label, (NAME,), clocks, partial(_build, config))
