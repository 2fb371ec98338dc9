"""What it costs to move one multiply instruction's share of a matrix, by the planner's messages."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.builder.multiply import operand_feed, operand_request
from tilewright.ir import arith
from tilewright.ir.expr import variable
from tilewright.ir.stmt import Action
from tilewright.ir.types import INDEX, Space, pointer_type
from tilewright.plan.access import plan_access
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.plan.copy import LinearCopy, contiguous_dim, plan_copy
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.request import AccessPlan, MessageKind, Request
from tilewright.schedules.assembly import Assembly
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.grid import Grid
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View


class MessageCosts(NamedTuple):
    """Of a load or store between registers and memory."""

    issue_clocks: float
    register_bytes_per_clock: float


@dataclass(frozen=True)
class Cost:
    clocks: float
    register_bytes: int
    is_2d: bool = False


def _cost(assembly: Assembly, plan: AccessPlan) -> Cost:
    """Lanes that lie across the rows of a global tensor each touch a cache line of their own."""
    costs = assembly.caps.costs[MessageCosts]
    clocks = plan.payload_bytes / costs.register_bytes_per_clock
    if plan.kind is MessageKind.BLOCK_2D:
        return Cost(clocks, plan.register_cost_bytes, is_2d=True)
    view = plan.request.view
    across = view.extents.without([contiguous_dim(view) or ""])
    lines = math.prod(d.size for d in plan.layout.digits if d.level is LANE and d.dim in across)
    each = max(costs.issue_clocks, lines * (view.space is Space.GLOBAL))
    return Cost(clocks + each * len(plan.messages), plan.register_cost_bytes)


def _any_tile(view: View, tile: Tile) -> View:
    counts = {d: arith.as_index(arith.ceil_div(size, tile[d])) for d, size in view.sizes.items()}
    at = Coord((d, tile[d] * variable(d, low=0, high=n.high - 1)) for d, n in counts.items())
    return view.tile(tile, at)


def _request(
    assembly: Assembly, action: Action, view: View, layout: FragmentLayout | None = None
) -> Request:
    lanes = assembly.caps.lanes
    lane = variable("lane", INDEX.with_lanes(lanes), 0, lanes - 1)
    own = layout and layout.projected(view.sizes)
    return Request(action, view, lane, layout=own, known=assembly.known)


def store_cost(assembly: Assembly, view: View, instruction: MultiplyInstruction) -> Cost:
    sums = instruction.accumulator
    request = _request(assembly, Action.STORE, _any_tile(view, sums.tile), sums)
    return _cost(assembly, plan_access(request, assembly.caps))


def load_cost(
    assembly: Assembly, view: View, instruction: MultiplyInstruction, dim: str, step: int
) -> Cost:
    """Of `step` terms of the operand whose own dimension is `dim`."""
    one = instruction.a if dim == "m" else instruction.b
    assert one is not None
    layout = one.covering(one.tile | {"k": step})
    request = _request(assembly, Action.LOAD, _any_tile(view, layout.tile), layout)
    return _cost(assembly, plan_access(operand_request(request), assembly.caps))


def staged_costs(
    assembly: Assembly, view: View, instruction: MultiplyInstruction, dim: str, step: int
) -> tuple[Cost, Cost]:
    """Of loading the same from staging memory, and of copying it there."""
    plan = MultiplyPlan(instruction, instruction.accumulator.tile | {"k": step}, Tile())
    feed = operand_feed(plan, _any_tile(view, plan.tile.only([dim, "k"])), dim)
    memory = variable("staging", pointer_type(Space.STAGING), multiple=feed.staging.alignment)
    staged = feed.staging.at("probe", memory)
    request = replace(_request(assembly, Action.LOAD, feed.view), loose=feed.loose)
    copy = plan_copy(request, staged, Grid.of([1], [arith.as_index(0)]), assembly.caps)
    assert isinstance(copy, LinearCopy)
    read, write = _cost(assembly, copy.in_global), _cost(assembly, copy.in_staging)
    both = Cost(read.clocks + write.clocks, read.register_bytes + copy.in_staging.header_bytes)
    return load_cost(assembly, staged, instruction, dim, step), both
