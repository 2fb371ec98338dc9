"""The tiles of the pipelined schedule, on a target that prefetches and has no asynchronous copy.

Operands go from global memory straight to registers if they can, so the multiply's layouts decide
which messages exist. Each way to group the dimensions is put to the planner, whose plans give the
time of a step and the registers that a tile needs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tilewright.ir.estimate import typical
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan, usable_instructions
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import contiguous_run, distance, significant
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost.kernels import (
    memory_clocks,
    overlapped,
)
from tilewright.schedules.cost.message_costs import Cost, load_cost, staged_costs, store_cost
from tilewright.schedules.gpu.pipelined.kernel import Pipelined, tile_program
from tilewright.schedules.rewrites.matrices import Grouping, as_matrices, innermost, loop_counts
from tilewright.schedules.rewrites.operand_forms import features_of
from tilewright.schedules.rewrites.partial_sums import finishing_clocks, needs_total, split_counts
from tilewright.schedules.rewrites.repack import (
    repack_clocks,
    with_repacked_operands,
)
from tilewright.schedules.rewrites.split_k import split_k
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View

_PREFETCHED_DEPTH = 3
_STAGED_DEPTH = 2
_WARPGROUPS = (
    (1, 1),
    (2, 1),
    (1, 2),
    (2, 2),
    (4, 1),
    (1, 4),
    (4, 2),
    (2, 4),
    (8, 2),
    (4, 4),
    (8, 4),
)
_WARPGROUP_ROWS = (1, 2, 4, 8, 16, 32)
_WARPGROUP_VECTORS = (1, 2, 4)
_FMA_STEP = 4
_SHORTEST_RUN = 8
# For what no plan counts: positions, masks, prefetches, and the compiler's own temporaries.
_SPARE_REGISTERS = 20

Answer = TypeVar("Answer")
Repacks = tuple[tuple[int, str], ...]  # an operand, 0 or 1, and the axis to make contiguous


class PrefetchedCosts(NamedTuple):
    """What a step and a tile cost beside their messages and multiplies."""

    step_latency_clocks: float
    tile_clocks: float
    exposed_share: float  # of the units' times, added to the longest


@dataclass(frozen=True)
class _Form:
    """`a` and `b` are for one instruction's share of a step. If the operands are staged, those
    are loads from staging memory, and `copies` put such shares there."""

    grouping: Grouping
    step: int
    a: Cost
    b: Cost
    store: Cost
    copies: tuple[Cost, Cost] | None = None

    @property
    def is_2d(self) -> bool:
        return self.a.is_2d and self.b.is_2d


@dataclass(frozen=True)
class _Shape:
    """Each of `warpgroups_m` by `warpgroups_n` subgroups repeats the instruction `down` by `across`
    times."""

    form: _Form
    down: int
    across: int
    warpgroups_m: int
    warpgroups_n: int

    @property
    def warpgroups(self) -> int:
        return self.warpgroups_m * self.warpgroups_n

    @property
    def _moves(self) -> list[tuple[float, Cost]]:
        """What one subgroup does in a step, and how many times."""
        form = self.form
        shares = (self.down / self.warpgroups_n, self.across / self.warpgroups_m)
        copies = zip(shares, form.copies or (), strict=False)
        return [(self.down, form.a), (self.across, form.b), *copies]

    @property
    def load_clocks(self) -> float:
        return self.warpgroups * sum(count * cost.clocks for count, cost in self._moves)

    @property
    def message_bytes(self) -> float:
        """The registers that a step's loads take, or those of a row of stores."""
        loads = sum(count * cost.register_bytes for count, cost in self._moves)
        return max(loads, self.across * self.form.store.register_bytes)


def _parts_to_fuse(parts: Tile, options: list[Tile], shortest: int) -> list[Tile]:
    """The options that are long enough, and all the parts unless an option pads nothing."""
    long = [option for option in options if typical(option.elements) >= shortest // 2]
    exact = any(typical(option.elements) % shortest == 0 for option in long)
    kept = long if exact else [*long, parts]
    return list({tuple(significant(option)): option for option in kept}.values())


def _groupings(caps: Capabilities, problem: Contraction, i: MultiplyInstruction) -> list[Grouping]:
    """A 2D message needs one stride for its rows, which either end of the dimensions has alone.

    The outer end is a convolution's batch, whose rows suit images too narrow to fill a tile.
    """

    def sides(parts: Tile, view: View) -> list[Tile]:
        ends = [innermost(parts), parts.only(list(significant(parts))[:1])] * bool(caps.block_2d)
        run = [contiguous_run(view, parts)]
        return _parts_to_fuse(parts, [parts, *run, *ends], _SHORTEST_RUN)

    terms = [contiguous_run(problem.a, problem.k), innermost(problem.k)]
    fusings = itertools.product(
        sides(problem.m, problem.a),
        sides(problem.n, problem.b),
        _parts_to_fuse(problem.k, terms, max(i.k, _SHORTEST_RUN)),
    )
    # Lanes lie along n, so swap the operands where results are contiguous along m.
    swapped = any(distance(problem.c, dim) == 1 for dim in significant(problem.m))
    return [Grouping(m, n, k, swapped) for m, n, k in fusings]


class _Forms:
    """Groupings share most of their plans, and each is made once."""

    def __init__(self, assembly: Assembly, instruction: MultiplyInstruction) -> None:
        self._assembly, self._instruction = assembly, instruction
        self._known: dict[Hashable, Any] = {}

    def _once(self, ask: Callable[..., Answer], view: View, *arguments: Hashable) -> Answer:
        parts = tuple((dim, tuple(view.indexing.parts_of(dim))) for dim in view.sizes)
        key = (ask, view.name, view.indexing.layout, parts, *arguments)
        if key not in self._known:
            self._known[key] = ask(self._assembly, view, self._instruction, *arguments)
        answer: Answer = self._known[key]
        return answer

    def of(self, problem: Contraction) -> list[_Form]:
        """Only those that 2D messages feed, if there are any: the hardware is built for them."""
        groupings = _groupings(self._assembly.caps, problem, self._instruction)
        forms = [form for grouping in groupings for form in self._grouped(problem, grouping)]
        return [form for form in forms if form.is_2d] or forms

    def _grouped(self, problem: Contraction, grouping: Grouping) -> Iterator[_Form]:
        """Staging is worth trying only where 2D messages cannot be had."""
        i, matrices, length = self._instruction, as_matrices(problem, grouping), grouping.shape[2]
        longer, shorter = (2 * i.k, i.k) if i.spelling else (_FMA_STEP, 1)
        step = shorter if length % longer != 0 and length < 4 * longer else longer
        operands = ((matrices.a, "m", step), (matrices.b, "n", step))
        store = self._once(store_cost, matrices.c)
        a, b = (self._once(load_cost, *operand) for operand in operands)
        yield _Form(grouping, step, a, b, store)
        if i.spelling and not (a.is_2d and b.is_2d):
            (a, copy_a), (b, copy_b) = (self._once(staged_costs, *x) for x in operands)
            yield _Form(grouping, step, a, b, store, (copy_a, copy_b))


def _axis_to_pack(view: View, candidates: list[Tile]) -> str | None:
    axes = (
        view.indexing.direct_axis(dim)
        for parts in candidates
        for dim in innermost(parts)
        if dim in view.sizes and typical(parts[dim]) >= _SHORTEST_RUN
    )
    return next(filter(None, axes), None)


def _repackings(caps: Capabilities, problem: Contraction, forms: list[_Form]) -> Iterator[Repacks]:
    """None if both operands already have 2D plans; otherwise each operand, and both."""
    if forms[0].is_2d:
        return
    # Both want k contiguous, but a 2D message can pack the operand that lies across the lanes.
    swapped, packs = forms[0].grouping.swapped, caps.block_2d is not None
    axes = (
        _axis_to_pack(problem.a, [problem.m] * (packs and swapped) + [problem.k]),
        _axis_to_pack(problem.b, [problem.n] * (packs and not swapped) + [problem.k]),
    )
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
    problem, copies = with_repacked_operands(
        assembly, problem, repacks, config.plan.instruction.a_type
    )
    for copy in copies:
        copy.add_to(assembly)
    with split_k(assembly, problem, config.splits) as part:
        assembly.add(tile_program(as_matrices(part, grouping), config))


def _shapes(
    caps: Capabilities, form: _Form, i: MultiplyInstruction, has_total: bool
) -> Iterator[_Shape]:
    """Those that are not mostly padding, and whose plans leave no register to spill."""
    m, n, _ = form.grouping.shape
    room_bytes = (caps.registers - _SPARE_REGISTERS) * caps.register_bytes
    downs = [rows // i.m for rows in _WARPGROUP_ROWS if rows % i.m == 0]
    for down, across, (warpgroups_m, warpgroups_n) in itertools.product(
        downs, _WARPGROUP_VECTORS, _WARPGROUPS
    ):
        shape = _Shape(form, down, across, warpgroups_m, warpgroups_n)
        sides = ((down * warpgroups_m, i.m, m), (across * warpgroups_n, i.n, n))
        snug = all(count == 1 or count * side < 2 * size for count, side, size in sides)
        sum_bytes = down * across * i.m * i.n * i.sum_type.bytes * (1 + has_total)
        if (
            snug
            and shape.warpgroups <= caps.subgroups
            and sum_bytes + shape.message_bytes <= room_bytes
        ):
            yield shape


def _timed_configs(
    caps: Capabilities, problem: Contraction, form: _Form, i: MultiplyInstruction
) -> Iterator[tuple[float, Tile, Tile, int]]:
    """The clocks, tile, warpgroups and splits of each that fits."""
    rates, (m, n, length) = caps.rates, form.grouping.shape
    products, outer_steps = loop_counts(problem, form.grouping)
    steps = -(-length // form.step)
    costs = caps.costs[PrefetchedCosts]
    resident_subgroups = caps.processor_registers // caps.registers
    can_split, terms = isinstance(form.grouping.k.elements, int), typical(problem.k.elements)
    for shape in _shapes(caps, form, i, needs_total(i, problem)):
        rows, columns = (
            shape.down * shape.warpgroups_m * i.m,
            shape.across * shape.warpgroups_n * i.n,
        )
        repeats = shape.warpgroups * shape.down * shape.across
        multiplies, loads = repeats * form.step / i.k * i.clocks, shape.load_clocks
        feed = (rows + columns) * form.step * i.a_type.bytes / rates.cache_bytes_per_clock
        work = max(multiplies, loads, feed) + costs.exposed_share * (multiplies + loads + feed)
        tiles = products * -(-m // rows) * -(-n // columns)
        for splits in split_counts(steps, terms, tiles, rates.processors) if can_split else [1]:
            waves = -(-tiles * splits // rates.processors)
            together = min(waves, max(1, resident_subgroups // shape.warpgroups))
            step = max(work, costs.step_latency_clocks / together)
            store = costs.tile_clocks / together + repeats * form.store.clocks
            clocks = waves * (outer_steps * -(-steps // splits) * step + store)
            if splits > 1:
                clocks += finishing_clocks(caps, problem, splits)
            tile = Tile(m=rows, n=columns, k=form.step)
            yield clocks, tile, Tile(m=shape.warpgroups_m, n=shape.warpgroups_n), splits


def _candidates(
    assembly: Assembly, problem: Contraction, repacks: Repacks, form: _Form, i: MultiplyInstruction
) -> Iterator[Candidate]:
    caps, operands = assembly.caps, (problem.a, problem.b)
    memory, staged = memory_clocks(caps, problem), form.copies is not None
    copying = sum(repack_clocks(assembly, operands[side]) for side, _ in repacks)
    features = kind_of(*features_of(form.grouping, repacks), staged=staged)
    remarks = "".join(f", {word}" for word in features)
    for clocks, tile, warpgroups, splits in _timed_configs(caps, problem, form, i):
        depth = _STAGED_DEPTH if staged else _PREFETCHED_DEPTH
        config = Pipelined(MultiplyPlan(i, tile, warpgroups), depth, splits=splits, staged=staged)
        yield Candidate(
            f"{i.family} {tile} by {warpgroups}, rows {form.grouping.m}, {splits} splits{remarks}",
            kind_of(i.family, *features, splits=splits > 1),
            copying + overlapped(caps, clocks, memory),
            partial(_build, problem, repacks, form.grouping, config),
        )


def prefetched_candidates(assembly: Assembly, problem: Contraction) -> Iterator[Candidate]:
    usable = usable_instructions(
        assembly.caps, problem.product_type, problem.sum_type, problem.reduced_precision
    )
    for i in [i for i in usable if i.spelling] or usable:
        search = _Forms(assembly, i)
        forms: dict[Repacks, list[_Form]] = {(): search.of(problem)}
        for repacks in _repackings(assembly.caps, problem, forms[()]) if i.spelling else ():
            packed, _ = with_repacked_operands(assembly.fork(), problem, repacks, i.a_type)
            forms[repacks] = search.of(packed)
        for repacks, found in forms.items():
            for form in found:
                yield from _candidates(assembly, problem, repacks, form, i)
