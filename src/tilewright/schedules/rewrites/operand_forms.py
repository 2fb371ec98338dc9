"""Ways to present a contraction's operands to a GPU: how to group dimensions, what to repack."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from tilewright.builder.multiply import operand_feed
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import variable
from tilewright.ir.stmt import Action
from tilewright.ir.types import INDEX, Space, pointer_type
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.request import Refused, Request
from tilewright.plan.run import prove_run
from tilewright.plan.tma import plan_tma
from tilewright.problems.operations import Contraction
from tilewright.schedules.analysis.order import (
    contiguous_run,
    distance,
    in_memory_order,
    significant,
)
from tilewright.schedules.assembly import Assembly, Kind, Packing, kind_of
from tilewright.schedules.rewrites.matrices import Grouping, Matrices, as_matrices, innermost
from tilewright.schedules.rewrites.repack import (
    Repack,
    is_sparse,
    repack_clocks,
    with_repacked_operands,
)
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES, View

_SHORTEST_RUN = 16
_PROBE_SIDE = 64
_STEP_OVERHEAD_BYTES = 32


class Fetch(Enum):
    """How an operand's tiles reach staging memory.

    The value ranks a problem's forms before any is estimated. It is not fitted, so that a label
    always stands for the same form.
    """

    TILE = 1.0
    IM2COL = 1.2
    RUNS = 1.5
    TRANSPOSED = 1.55  # by the producers, whose time is counted apart
    ELEMENTS = 1.6  # and issue slots, which are counted apart


@dataclass(frozen=True)
class Supply:
    """`transposed` says that the operand's rows in memory do not lie along the sum. Gathered rows
    start and end at multiples of `alignment_bytes`."""

    fetch: Fetch
    transposed: bool
    alignment_bytes: int | None = None


@dataclass(frozen=True)
class Form:
    """`supplies` are those of the problem's `a` and `b`.

    `repacked` maps an operand, 0 or 1, to the axis that is to become its contiguous one; with no
    axis, the view itself is copied in the order in which it is read.
    """

    grouping: Grouping
    tile_k: int
    supplies: tuple[Supply, Supply]
    repacked: tuple[tuple[int, str], ...] = ()
    repack_clocks: float = 0

    @property
    def slow(self) -> tuple[bool, ...]:
        return tuple(supply.fetch is Fetch.ELEMENTS for supply in self.supplies)

    @property
    def in_multiply_order(self) -> tuple[Supply, ...]:
        return self.supplies[::-1] if self.grouping.swapped else self.supplies

    @property
    def packing(self) -> Packing:
        return Packing.SHARED if 1 in dict(self.repacked) else Packing.NONE

    @cached_property
    def features(self) -> Kind:
        return features_of(self.grouping, self.repacked)

    def __str__(self) -> str:
        return ", ".join((f"k{self.tile_k}", *self.features))


def features_of(grouping: Grouping, repacked: Iterable[tuple[int, object]]) -> Kind:
    return kind_of(swapped=grouping.swapped) + tuple(f"repack {'ab'[s]}" for s, _ in repacked)


def _group(parts: Tile, *views: View, shortest: int = _SHORTEST_RUN) -> Tile:
    """A contiguous run stays a dimension of its own; otherwise everything is fused."""
    runs = (contiguous_run(view, parts) for view in views)
    return next((run for run in runs if typical(run.elements) >= shortest), parts)


def _supply(assembly: Assembly, form: Matrices, dim: str, plan: MultiplyPlan) -> Supply:
    caps = assembly.caps
    view = form.a if dim == "m" else form.b
    tile = plan.tile.only([dim, "k"])
    counts = {d: arith.as_index(arith.ceil_div(size, tile[d])) for d, size in view.sizes.items()}
    at = Coord(
        (d, tile[d] * variable(d, low=0, high=n.high - 1) * (n.high > 1)) for d, n in counts.items()
    )
    feed = operand_feed(plan, view.tile(tile, at), dim)
    lane = variable("lane", INDEX.with_lanes(caps.lanes), 0, caps.lanes - 1)
    request = Request(Action.LOAD, feed.view, lane, known=assembly.known, loose=feed.loose)
    memory = variable("staging", pointer_type(Space.STAGING), multiple=feed.staging.alignment)
    row_dim, type_ = feed.staging.layout.blocks[0].dim, feed.staging.layout.type
    # A descriptor cannot read rows as short as one piece.
    if (
        plan.instruction.asynchronous
        and row_dim == dim
        and typical(view.sizes[dim]) < _SHORTEST_RUN
    ):
        return Supply(Fetch.ELEMENTS, True)
    if caps.tma is not None and plan.instruction.asynchronous:
        with suppress(Refused):
            mapped = plan_tma(request, feed.staging.at("probe", memory), caps.tma).tensor_map
            if not mapped.gather:
                return Supply(Fetch.TILE, row_dim == dim)
            row_bytes = (mapped.sizes[0] * type_.bytes, mapped.strides_bytes[0])
            return Supply(Fetch.IM2COL, row_dim == dim, math.gcd(*map(typical, row_bytes)))
    run = Tile({row_dim: SWIZZLE_PIECE_BYTES // type_.bytes})
    runs = view.type is type_ and prove_run(request, run, SWIZZLE_PIECE_BYTES, request.prover())
    return Supply(Fetch.RUNS if runs else Fetch.ELEMENTS, row_dim == dim)


def _as_stored(parts: Tile, operand: View, result: View) -> Tile:
    """In the result's order, if that makes its stores contiguous and the loads no worse."""
    ordered = parts.without(order := in_memory_order(result, parts)) | order
    (old,), (new,) = innermost(parts), innermost(ordered)
    gains = distance(result, new) == 1 and distance(operand, new) < distance(operand, old)
    return ordered if gains else parts


def _groupings(problem: Contraction, instruction: MultiplyInstruction) -> list[Grouping]:
    a, b = problem.a, problem.b
    # One aligned piece of the sum is enough for an asynchronous instruction to be worth its zeros.
    shortest = SWIZZLE_PIECE_BYTES // a.type.bytes if instruction.asynchronous else _SHORTEST_RUN
    terms, columns = _group(problem.k, a, b, shortest=shortest), _group(problem.n, b)
    if problem.true_terms:  # its last dimension was made to be multiplied
        return [Grouping(_group(problem.m, a), problem.n, innermost(problem.k))]
    # Columns that leave out the result's contiguous dimension would scatter its stores.
    if innermost(columns) != innermost(problem.n):
        columns = problem.n
    rows = _as_stored(_group(problem.m, a), a, problem.c)
    natural = Grouping(rows, _as_stored(columns, b, problem.c), terms)
    inner = innermost(terms)
    narrower = inner != terms and distance(a, next(iter(inner))) == 1
    narrower &= typical(inner.elements) >= 2 * _SHORTEST_RUN
    # Padded windows keep their taps apart, for the halo schedule's sake.
    others = [inner] * narrower
    if terms != problem.k and not a.indexing.masks:
        as_read = problem.k.without(order := in_memory_order(a, problem.k)) | order
        others += [problem.k, *[as_read] * ([*as_read] != [*problem.k])]
    return [natural, *(replace(natural, k=other) for other in others)]


def _steps(instruction: MultiplyInstruction, length: int) -> list[int]:
    """The terms that one step could take of a sum of this length, best first."""
    size = instruction.a_type.bytes
    steps = (n // size for n in ((128, 64, 32) if instruction.asynchronous else (64, 32)))
    return sorted(steps, key=lambda step: _padded_bytes(length, step, size))


def _best_form(assembly: Assembly, problem: Contraction, instruction: MultiplyInstruction) -> Form:
    size, forms = instruction.a_type.bytes, []
    for grouping in _groupings(problem, instruction):
        matrices, length = as_matrices(problem, grouping), grouping.shape[2]
        best, *others = _steps(instruction, length)
        whole = [step for step in others if length % step == 0 < length % best]
        for step in (best, *whole[:1]):
            plan = MultiplyPlan(instruction, Tile(m=_PROBE_SIDE, n=_PROBE_SIDE, k=step), Tile())
            a, b = (_supply(assembly, matrices, dim, plan) for dim in "mn")
            forms.append(Form(grouping, step, (a, b)))
            by_tma = {a.fetch, b.fetch} <= {Fetch.TILE, Fetch.IM2COL}
            if by_tma or not (instruction.asynchronous or any(forms[-1].slow) or length % step):
                return forms[-1]
    return min(forms, key=lambda form: (sum(form.slow), _cost_of_a_term(form, size)))


def _cost_of_a_term(form: Form, size_bytes: int) -> float:
    length = form.grouping.shape[2]
    fetches = sum(supply.fetch.value for supply in form.supplies)
    return _padded_bytes(length, form.tile_k, size_bytes) / length * fetches


def _padded_bytes(length: int, step: int, size_bytes: int) -> int:
    return -(-length // step) * (step * size_bytes + _STEP_OVERHEAD_BYTES)


def _axis_to_pack(view: View, own: Tile, reduction: Tile, must_be_k: bool) -> str | None:
    """The end of the sum or of the operand's own dimensions, whichever has fewer parts to fuse."""
    options = [
        (
            parts is not reduction and (must_be_k or typical(own.elements) < _SHORTEST_RUN),
            len(significant(parts)),
            distance(view, dim) != 1,
            axis,
        )
        for parts in (reduction, own)
        for dim in innermost(parts)
        if dim in view.sizes
        and typical(parts[dim]) >= _SHORTEST_RUN // 2
        and (axis := view.indexing.direct_axis(dim)) is not None
    ]
    return min(options, key=lambda option: option[:3])[3] if options else None


def _repacks(
    assembly: Assembly, problem: Contraction, form: Form, instruction: MultiplyInstruction
) -> tuple[Contraction, list[Repack]]:
    type_ = None if instruction.a_type.bits == 8 else instruction.a_type
    return with_repacked_operands(assembly, problem, form.repacked, type_, joins_groups=True)


def add_repacks(
    assembly: Assembly, problem: Contraction, form: Form, instruction: MultiplyInstruction
) -> Contraction:
    """Adds the form's copying kernels, and gives the problem over their copies."""
    problem, repacks = _repacks(assembly, problem, form, instruction)
    for repack in repacks:
        repack.add_to(assembly)
    return problem


def operand_forms(
    assembly: Assembly, problem: Contraction, instruction: MultiplyInstruction
) -> list[Form]:
    """The operands as they are; then with the slow ones repacked, weights first, if that helps."""
    forms = [_best_form(assembly, problem, instruction)]
    must_be_k = not instruction.transposes
    for _ in range(2):
        last = forms[-1]
        sides = [s for s in (1, 0) if last.slow[s] and s not in dict(last.repacked)]
        views, own = (problem.a, problem.b), (problem.m, problem.n)
        axes = [(s, _axis_to_pack(views[s], own[s], problem.k, must_be_k)) for s in sides]
        if 1 in sides and len(significant(problem.n)) > 1 and not problem.b.indexing.masks:
            axes[0] = (1, "")
        if 0 in sides and is_sparse(problem.a):
            axes[-1] = (0, "")
        possible = [(side, axis) for side, axis in axes if axis is not None]
        if not possible:
            break
        trial = replace(last, repacked=(*last.repacked, possible[0]))
        better = _best_form(
            assembly, _repacks(assembly.fork(), problem, trial, instruction)[0], instruction
        )
        clocks = last.repack_clocks + repack_clocks(assembly, views[possible[0][0]])
        forms.append(replace(better, repacked=trial.repacked, repack_clocks=clocks))
    return forms


def transposing_form(
    assembly: Assembly, problem: Contraction, instruction: MultiplyInstruction
) -> Form | None:
    """For producers that transpose `a` themselves. Only `b` may need repacking."""
    grouping = Grouping(problem.m, problem.n, innermost(problem.k))
    step = _steps(instruction, grouping.shape[2])[0]
    plan = MultiplyPlan(instruction, Tile(m=_PROBE_SIDE, n=_PROBE_SIDE, k=step), Tile())
    transposed = Supply(Fetch.TRANSPOSED, False)
    form = Form(grouping, step, (transposed, transposed))
    whole = len(significant(problem.n)) > 1 and not problem.b.indexing.masks
    axis = "" if whole else _axis_to_pack(problem.b, problem.n, problem.k, must_be_k=True)
    for repacked in ((), ((1, axis or ""),)):
        form = replace(form, repacked=repacked)
        copied = _repacks(assembly.fork(), problem, form, instruction)[0]
        supply = _supply(assembly, as_matrices(copied, grouping), "n", plan)
        if supply.fetch is Fetch.TILE:
            clocks = repack_clocks(assembly, problem.b) * bool(repacked)
            return replace(form, supplies=(transposed, supply), repack_clocks=clocks)
    return None
