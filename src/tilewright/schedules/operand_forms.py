"""Ways to present a contraction's operands to a GPU: how to group dimensions, what to repack."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

from tilewright.builder.multiply import operand_feed
from tilewright.ir import arith
from tilewright.ir.expr import variable
from tilewright.ir.stmt import Action
from tilewright.ir.types import INDEX, Space, pointer_type
from tilewright.plan.access import plan_access
from tilewright.plan.box import plan_box
from tilewright.plan.capabilities import MultiplyInstruction
from tilewright.plan.multiply import MultiplyPlan
from tilewright.plan.request import MessageKind, Refused, Request
from tilewright.plan.run import prove_run
from tilewright.problems.operations import Contraction
from tilewright.schedules.assembly import Assembly, typical
from tilewright.schedules.matrices import Grouping, Matrices, as_matrices, innermost
from tilewright.schedules.order import contiguous_run, distance, significant
from tilewright.schedules.repack import Repack, repack_clocks, with_contiguous_axis
from tilewright.tensor.tile import Coord, Tile
from tilewright.tensor.view import SWIZZLE_PIECE_BYTES, View

_SHORTEST_RUN = 16
_PROBE_SIDE = 64
_STEP_OVERHEAD_BYTES = 32


@dataclass(frozen=True)
class Form:
    """`slow` says, for the problem's `a` and `b`, whether it moves element by element.

    `repacked` maps an operand, 0 or 1, to the axis that is to become its contiguous one.
    """

    grouping: Grouping
    tile_k: int
    slow: tuple[bool, bool]
    repacked: tuple[tuple[int, str], ...] = ()
    repack_clocks: float = 0

    def __str__(self) -> str:
        repacks = "".join(f", repack {'ab'[side]}" for side, _ in self.repacked)
        return f"k{self.tile_k}{', swapped' * self.grouping.swapped}{repacks}"


def _group(parts: Tile, *views: View, shortest: int = _SHORTEST_RUN) -> Tile:
    """A contiguous run stays a dimension of its own; otherwise everything is fused."""
    runs = (contiguous_run(view, parts) for view in views)
    return next((run for run in runs if typical(run.elements) >= shortest), parts)


def _is_fast(assembly: Assembly, form: Matrices, dim: str, plan: MultiplyPlan) -> bool:
    caps = assembly.caps
    view = form.a if dim == "m" else form.b
    tile = plan.tile.only([dim, "k"])
    counts = {d: arith.as_index(arith.ceil_div(size, tile[d])) for d, size in view.sizes.items()}
    at = Coord((d, tile[d] * variable(d, low=0, high=n.high - 1)) for d, n in counts.items())
    feed = operand_feed(plan, view.tile(tile, at), dim)
    lane = variable("lane", INDEX.with_lanes(caps.lanes), 0, caps.lanes - 1)
    request = Request(Action.LOAD, feed.view, lane, known=assembly.known, loose=feed.loose)
    if not caps.async_copy_bytes:
        kind = plan_access(request, caps).kind
        return kind is MessageKind.BLOCK_2D or (kind is MessageKind.BLOCK and not caps.block_2d)
    memory = variable("staging", pointer_type(Space.STAGING), multiple=feed.staging.alignment)
    with suppress(Refused):
        if caps.box is not None and plan_box(request, feed.staging.at("probe", memory), caps.box):
            return True
    row_dim, type_ = feed.staging.layout.blocks[0].dim, feed.staging.layout.type
    run = Tile({row_dim: SWIZZLE_PIECE_BYTES // type_.bytes})
    return view.type is type_ and bool(
        prove_run(request, run, SWIZZLE_PIECE_BYTES, request.prover())
    )


def _best_form(assembly: Assembly, problem: Contraction, instruction: MultiplyInstruction) -> Form:
    a, b = problem.a, problem.b
    # One aligned piece of the sum is enough for an asynchronous instruction to be worth its zeros.
    shortest = SWIZZLE_PIECE_BYTES // a.type.bytes if instruction.asynchronous else _SHORTEST_RUN
    terms = _group(problem.k, a, b, shortest=shortest)
    natural = Grouping(_group(problem.m, a), _group(problem.n, b), terms)
    groupings = [natural]
    if assembly.caps.block_2d and typical(innermost(natural.m).elements) >= instruction.m:
        groupings.append(replace(natural, m=innermost(natural.m)))
    size, length = instruction.a_type.bytes, natural.shape[2]
    row_bytes = (128, 64, 32) if instruction.asynchronous else (64, 32)
    steps = sorted(
        (n // size for n in row_bytes),
        key=lambda step: -(-length // step) * (step * size + _STEP_OVERHEAD_BYTES),
    )
    forms = []
    for grouping in groupings:
        matrices = as_matrices(problem, grouping)
        for step in (
            steps[:1] + [step for step in steps[1:] if length % step == 0 < length % steps[0]][:1]
        ):
            plan = MultiplyPlan(instruction, Tile(m=_PROBE_SIDE, n=_PROBE_SIDE, k=step), Tile())
            a_fast, b_fast = (_is_fast(assembly, matrices, dim, plan) for dim in "mn")
            forms.append(Form(grouping, step, (not a_fast, not b_fast)))
            if a_fast and b_fast:
                return forms[-1]
    return min(forms, key=lambda form: sum(form.slow))


def _axis_to_pack(view: View, own: Tile, reduction: Tile, must_be_k: bool) -> str | None:
    """The end of the sum or of the operand's own dimensions, whichever has fewer parts to fuse."""
    options = [
        (
            parts is not reduction and must_be_k,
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


def repacked(
    assembly: Assembly, problem: Contraction, form: Form, instruction: MultiplyInstruction
) -> tuple[Contraction, list[Repack]]:
    operands, repacks = [problem.a, problem.b], []
    for side, axis in form.repacked:
        repacks.append(with_contiguous_axis(assembly, operands[side], axis, instruction.a_type))
        operands[side] = repacks[-1].view
    return replace(problem, a=operands[0], b=operands[1]), repacks


def operand_forms(
    assembly: Assembly, problem: Contraction, instruction: MultiplyInstruction
) -> list[Form]:
    """The operands as they are; then with the slow ones repacked, weights first, if that helps."""
    forms = [_best_form(assembly, problem, instruction)]
    must_be_k = instruction.asynchronous and not instruction.transposes
    for _ in range(2):
        last = forms[-1]
        sides = [s for s in (1, 0) if last.slow[s] and s not in dict(last.repacked)]
        views, own = (problem.a, problem.b), (problem.m, problem.n)
        axes = [(s, _axis_to_pack(views[s], own[s], problem.k, must_be_k)) for s in sides]
        possible = [(side, axis) for side, axis in axes if axis is not None]
        if not possible:
            break
        trial = replace(last, repacked=(*last.repacked, possible[0]))
        better = _best_form(
            assembly, repacked(assembly.fork(), problem, trial, instruction)[0], instruction
        )
        clocks = last.repack_clocks + repack_clocks(assembly, views[possible[0][0]])
        forms.append(replace(better, repacked=trial.repacked, repack_clocks=clocks))
    return forms
