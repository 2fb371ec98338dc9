"""The tiles of the pipelined schedule where operands go from global memory straight to registers.

There the multiply's layouts decide which messages can be had, so each way to group the dimensions
is put to the planner. Its plans give the time of a step, and the registers that a tile needs (A11).
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilewright.builder.multiply import operand_request
from tilewright.ir import arith
from tilewright.ir.expr import variable
from tilewright.ir.stmt import Action
from tilewright.ir.types import INDEX
from tilewright.plan.access import plan_access
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.copy import contiguous_dim
from tilewright.plan.multiply import MultiplyPlan, usable_instructions
from tilewright.plan.request import AccessPlan, MessageKind, Request
from tilewright.problems.operations import Contraction
from tilewright.schedules import lanewise
from tilewright.schedules.assembly import LAUNCH_CLOCKS, Assembly, Choice, tensor_bytes, typical
from tilewright.schedules.matrices import Grouping, as_matrices, innermost, loop_counts
from tilewright.schedules.order import contiguous_run, significant
from tilewright.schedules.pipelined import Pipelined, build_kernel
from tilewright.schedules.repack import Repack, repack_clocks, with_contiguous_axis
from tilewright.schedules.split import split_counts, with_partial_sums
from tilewright.tensor.fragment import LANE, FragmentLayout
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import View

_DEPTH = 3
_TEAMS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4), (8, 2), (4, 4), (8, 4))
_TEAM_ROWS = (1, 2, 4, 8, 16, 32)
_TEAM_VECTORS = (1, 2, 4)
_FMA_STEP = 4
_SHORTEST_RUN = 8
# For what no plan counts: positions, masks, prefetches, and the compiler's own temporaries.
_SPARE_REGISTERS = 20
_ISSUE_CLOCKS = 2
_REGISTER_BYTES_PER_CLOCK = 256
_STEP_LATENCY_CLOCKS = 200
_TILE_CLOCKS = 500

Repacks = tuple[tuple[int, str], ...]  # an operand, 0 or 1, and the axis to make contiguous


@dataclass(frozen=True)
class _Cost:
    """Of moving one instruction's share of an operand, for one step."""

    clocks: float
    register_bytes: int
    is_2d: bool


@dataclass(frozen=True)
class _Form:
    grouping: Grouping
    step: int
    a: _Cost
    b: _Cost
    store: _Cost


def _cost(plan: AccessPlan, caps: Capabilities) -> _Cost:
    """A scattered message whose lanes go across the rows touches a cache line for each."""
    along = contiguous_dim(plan.request.view)
    across = any(
        d.level is LANE and d.dim in plan.layout.tile.without([along or ""])
        for d in plan.layout.digits
    )
    is_2d = plan.kind is MessageKind.BLOCK_2D
    each = caps.lanes if across and plan.kind is MessageKind.SCATTERED else _ISSUE_CLOCKS
    clocks = plan.payload_bytes / _REGISTER_BYTES_PER_CLOCK + (not is_2d) * each * len(
        plan.messages
    )
    return _Cost(clocks, plan.register_cost_bytes, is_2d)


def _probe(assembly: Assembly, action: Action, view: View, layout: FragmentLayout) -> _Cost:
    """Plans the tile that `layout` holds, wherever in the view that lies."""
    caps, tile = assembly.caps, layout.tile
    counts = {d: arith.as_index(arith.ceil_div(size, tile[d])) for d, size in view.sizes.items()}
    at = Coord((d, tile[d] * variable(d, low=0, high=n.high - 1)) for d, n in counts.items())
    lane = variable("lane", INDEX.with_lanes(caps.lanes), 0, caps.lanes - 1)
    own = layout.projected(view.sizes)
    request = Request(action, view.tile(tile, at), lane, 0, own, known=assembly.known)
    return _cost(plan_access(operand_request(request) if "k" in tile else request, caps), caps)


def _distinct(options: list[Tile]) -> list[Tile]:
    return list({tuple(significant(parts)): parts for parts in reversed(options)}.values())[::-1]


def _parts_to_fuse(parts: Tile, view: View) -> list[Tile]:
    """All of them, their contiguous run, or either end alone: a 2D message needs a single stride.

    The outer end is a convolution's batch, whose rows suit images too narrow to fill a tile.
    """
    ends = [contiguous_run(view, parts), innermost(parts), parts.only(list(significant(parts))[:1])]
    return _distinct([parts, *(end for end in ends if typical(end.elements) >= _SHORTEST_RUN // 2)])


def _forms(assembly: Assembly, problem: Contraction, i: MultiplyInstruction) -> Iterator[_Form]:
    assert i.a is not None
    assert i.b is not None
    a, b = problem.a, problem.b
    fusings = itertools.product(
        _parts_to_fuse(problem.m, a), _parts_to_fuse(problem.n, b), _parts_to_fuse(problem.k, a)
    )
    for m, n, k in fusings:
        for swapped in (False, True):
            grouping = Grouping(m, n, k, swapped)
            matrices = as_matrices(problem, grouping)
            # The lanes of an instruction lie along n, and of its `a` along k.
            if swapped and contiguous_dim(matrices.c) != "n" and contiguous_dim(matrices.b) != "n":
                continue
            store = _probe(assembly, Action.STORE, matrices.c, i.sums)
            length = grouping.shape[2]
            steps = [2 * i.k, i.k] if i.spelling else [_FMA_STEP, 1]
            for step in steps[length % steps[0] != 0 and length < 4 * steps[0] :]:
                costs = [
                    _probe(assembly, Action.LOAD, view, layout.covering(layout.tile | {"k": step}))
                    for view, layout in ((matrices.a, i.a), (matrices.b, i.b))
                ]
                yield _Form(grouping, step, costs[0], costs[1], store)
                if all(cost.is_2d for cost in costs):
                    break


def _repacked(
    assembly: Assembly, problem: Contraction, repacks: Repacks, i: MultiplyInstruction
) -> tuple[Contraction, list[Repack]]:
    operands, copies = [problem.a, problem.b], []
    for side, axis in repacks:
        copies.append(with_contiguous_axis(assembly, operands[side], axis, i.a_type))
        operands[side] = copies[-1].view
    return replace(problem, a=operands[0], b=operands[1]), copies


def _axis_to_pack(view: View, candidates: list[Tile]) -> str | None:
    axes = (
        view.indexing.direct_axis(dim)
        for parts in candidates
        for dim in innermost(parts)
        if dim in view.sizes and typical(parts[dim]) >= _SHORTEST_RUN
    )
    return next(filter(None, axes), None)


def _repackings(problem: Contraction, forms: list[_Form]) -> Iterator[Repacks]:
    """None if both operands already have 2D plans; otherwise each operand, and both."""
    if any(form.a.is_2d and form.b.is_2d for form in forms):
        return
    # The operand that is spread across the lanes may lie either way, but the other only along k.
    axes = (_axis_to_pack(problem.a, [problem.k]), _axis_to_pack(problem.b, [problem.n, problem.k]))
    possible = tuple((side, axis) for side, axis in enumerate(axes) if axis is not None)
    for count in (1, 2):
        yield from itertools.combinations(possible, count)


def _build(
    problem: Contraction,
    repacks: Repacks,
    grouping: Grouping,
    config: Pipelined,
    assembly: Assembly,
) -> None:
    problem, copies = _repacked(assembly, problem, repacks, config.plan.instruction)
    for copy in copies:
        copy.add_to(assembly)
    finish = None
    if config.splits > 1:
        problem, finish = with_partial_sums(assembly, problem, config.splits)
    assembly.kernels.append(build_kernel(assembly, as_matrices(problem, grouping), config))
    if finish:
        lanewise.add_sum(assembly, finish)


def _team_tiles(
    caps: Capabilities, form: _Form, i: MultiplyInstruction
) -> Iterator[tuple[int, int]]:
    """How often a subgroup can repeat the instruction down and across, and not spill."""
    m, n, _ = form.grouping.shape
    room_bytes = (caps.registers - _SPARE_REGISTERS) * caps.register_bytes
    downs = [rows // i.m for rows in _TEAM_ROWS if rows % i.m == 0 and rows < 2 * max(m, i.m)]
    for down, across in itertools.product(downs, _TEAM_VECTORS):
        sum_bytes = down * across * i.m * i.n * i.sum_type.bytes
        load_bytes = down * form.a.register_bytes + across * form.b.register_bytes
        fits = sum_bytes + max(load_bytes, across * form.store.register_bytes) <= room_bytes
        if (fits and across * i.n < 2 * max(n, i.n)) or (down, across) == (downs[0], 1):
            yield down, across


def _timed_configs(
    caps: Capabilities, problem: Contraction, form: _Form, i: MultiplyInstruction
) -> Iterator[tuple[float, Tile, Tile, int]]:
    """The clocks, tile, teams and splits of each that fits."""
    rates, (m, n, length) = caps.rates, form.grouping.shape
    products, outer_steps = loop_counts(problem, form.grouping)
    steps, sum_bytes = -(-length // form.step), products * m * n * problem.sum_type.bytes
    seats = caps.processor_registers // caps.registers
    can_split, terms = isinstance(form.grouping.k.elements, int), typical(problem.k.elements)
    for (down, across), teams in itertools.product(_team_tiles(caps, form, i), _TEAMS):
        rows, columns, count = down * i.m * teams[0], across * i.n * teams[1], teams[0] * teams[1]
        if (
            count > caps.subgroups
            or (teams[0] > 1 and rows >= 2 * m)
            or (teams[1] > 1 and columns >= 2 * n)
        ):
            continue
        multiplies = count * down * across * form.step / i.k * i.clocks
        loads = count * (down * form.a.clocks + across * form.b.clocks)
        feed = (rows + columns) * form.step * i.a_type.bytes / rates.cache_bytes_per_clock
        work = max(multiplies, loads, feed) + 0.15 * (multiplies + loads + feed)
        tiles = products * -(-m // rows) * -(-n // columns)
        for splits in split_counts(steps, terms, tiles, rates.processors) if can_split else [1]:
            waves = -(-tiles * splits // rates.processors)
            together = min(waves, max(1, seats // count))
            step = max(work, _STEP_LATENCY_CLOCKS / together)
            store = _TILE_CLOCKS / together + count * down * across * form.store.clocks
            clocks = waves * (outer_steps * -(-steps // splits) * step + store)
            if splits > 1:
                clocks += LAUNCH_CLOCKS + 2 * splits * sum_bytes / rates.memory_bytes_per_clock
            tile = Tile(m=rows, n=columns, k=form.step)
            yield clocks, tile, Tile(m=teams[0], n=teams[1]), splits


def _choices(
    assembly: Assembly, problem: Contraction, repacks: Repacks, form: _Form, i: MultiplyInstruction
) -> Iterator[Choice]:
    caps, operands = assembly.caps, (problem.a, problem.b)
    traffic_bytes = sum(map(tensor_bytes, (*operands, problem.c, *problem.operands)))
    memory = traffic_bytes / caps.rates.memory_bytes_per_clock
    before = LAUNCH_CLOCKS + sum(repack_clocks(assembly, operands[side]) for side, _ in repacks)
    remarks = ", swapped" * form.grouping.swapped
    remarks += "".join(f", repack {'ab'[side]}" for side, _ in repacks)
    for clocks, tile, teams, splits in _timed_configs(caps, problem, form, i):
        config = Pipelined(MultiplyPlan(i, tile, teams), _DEPTH, splits=splits)
        yield Choice(
            f"{i.family} {tile} by {teams}, rows {form.grouping.m}, {splits} splits{remarks}",
            before + max(clocks, memory) + 0.2 * min(clocks, memory),
            partial(_build, problem, repacks, form.grouping, config),
        )


def choices(assembly: Assembly, problem: Contraction) -> Iterator[Choice]:
    usable = usable_instructions(
        assembly.caps, problem.product_type, problem.sum_type, problem.reduced_precision
    )
    for i in [i for i in usable if i.spelling] or usable:
        forms: dict[Repacks, list[_Form]] = {(): list(_forms(assembly, problem, i))}
        for repacks in _repackings(problem, forms[()]) if i.spelling else ():
            packed, _ = _repacked(assembly.fork(), problem, repacks, i)
            forms[repacks] = list(_forms(assembly, packed, i))
        for repacks, found in forms.items():
            for form in found:
                yield from _choices(assembly, problem, repacks, form, i)
