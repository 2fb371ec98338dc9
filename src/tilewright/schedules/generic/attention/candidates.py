"""The forms of attention that are worth trying. Each is a `fused` program, whose tiles are
searched as any other's are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import BF16, F32, Type
from tilewright.plan.multiply import usable_instructions
from tilewright.problems.operations import Attention, AttentionBackward, Fused
from tilewright.problems.score_function import view_at
from tilewright.problems.scores import Scores
from tilewright.problems.stored import Stored
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.assembly import SECTOR_BYTES, Assembly, Candidate
from tilewright.schedules.cost.kernels import KernelCosts
from tilewright.schedules.generic.attention import backward
from tilewright.schedules.generic.attention.forward import NAME, Parts, forward, join
from tilewright.schedules.generic.attention.splitting import splitting
from tilewright.schedules.generic.fused.candidates import add_best, fused_candidates
from tilewright.schedules.generic.fused.chains import ChainCosts
from tilewright.schedules.generic.fused.counting import copied_bytes
from tilewright.schedules.generic.fused.lanes import covering
from tilewright.tensor.layout import Block, Layout
from tilewright.tensor.tile import Tile, index_of
from tilewright.tensor.view import View
from tilewright.tiles.ir import TileProgram
from tilewright.tiles.nest import SPLIT

_FEW_QUERIES = 32  # up to so many, heads are packed and nothing is copied
_USUAL_ROWS, _LEAST_SPLIT_TERMS, _MOST_SPLITS = 128, 256, 32
_MOST_JOINT_BYTES = 512  # of a key and a value, whose gradients one kernel makes
_FEWEST_MASK_USES, _MOST_KEPT_SIDE = 4, 64
_KEPT = 24

Build = Callable[[Assembly], None]


def _workspace(assembly: Assembly, name: str, type_: Type, sizes: Tile) -> View:
    """Its rows are whole sectors, so that they come quickly in boxes."""
    last, grain = [*sizes][-1], SECTOR_BYTES // type_.bytes
    layout = Layout.dense(type_, sizes | {last: arith.ceil_div(sizes[last], grain) * grain})
    blocks = tuple(replace(block, size=sizes[block.dim]) for block in layout.blocks)
    return View.of(name, assembly.workspace(name, layout), replace(layout, blocks=blocks), sizes)


def _whole(tensor: Stored) -> View:
    """With one element along any axis that it is broadcast in."""
    sizes = Tile(
        (f"axis_{n}", axis.size if axis.varies else 1) for n, axis in enumerate(tensor.axes)
    )
    return view_at(tensor, [*map(index_of, sizes)], sizes)


def _broadcast_like(copy: View, tensor: Stored) -> View:
    axes = {f"axis_{number}": axis for number, axis in enumerate(tensor.axes)}
    layout = copy.indexing.layout
    still = [Block(dim, axis.size, 0) for dim, axis in axes.items() if not axis.varies]
    blocks = (*(block for block in layout.blocks if axes[block.dim].varies), *still)
    return copy.stored_as(copy.name, copy.pointer, replace(layout, blocks=blocks))


def _by_head(views: ScoreViews, program: Callable[[Tile], TileProgram], **pins: int) -> Fused:
    """A tile has one head of one sequence, as its masks take for granted."""
    return Fused(program, dict.fromkeys(views.heads, 1) | pins)


@dataclass
class _Form:
    """The workspaces and the small kernels that go with some main ones. `own` is a fork."""

    own: Assembly
    before: list[Build] = field(default_factory=list)
    after: list[Build] = field(default_factory=list)
    clocks: float = 0
    copies: dict[Expr, list[View]] = field(default_factory=dict)

    def fork(self) -> _Form:
        return _Form(self.own.fork(), [*self.before], [*self.after], self.clocks, {**self.copies})

    def charge(self, *views: View) -> None:
        """For a kernel that only moves these."""
        caps, size_bytes = self.own.caps, sum(view.touched_bytes for view in views)
        self.clocks += size_bytes / caps.rates.memory_bytes_per_clock
        self.clocks += caps.costs[KernelCosts].launch_clocks / 2 if caps.async_copy_bytes else 0

    def beside(self, step: Fused) -> Build:
        self.charge(*step.draft.views)
        return partial(add_best, step)

    def _copy(self, tensor: Stored, type_: Type, count: int) -> None:
        source = _whole(tensor)
        names = (f"{tensor.name}_part{number}" for number in range(count))
        parts = [_workspace(self.own, name, type_, source.sizes) for name in names]
        self.before.append(self.beside(Fused(partial(splitting, source, parts))))
        self.copies[tensor.pointer] = [_broadcast_like(part, tensor) for part in parts]

    def copy_operands(self, tensors: Sequence[Stored], reduced_precision: bool) -> None:
        """Where matrix instructions cannot read them as they are."""
        caps, type_ = self.own.caps, tensors[0].type
        has_matrices = any(i.spelling for i in usable_instructions(caps, BF16, F32, False))
        for tensor in () if caps.stages_in_cache else tensors:
            if type_ is F32 and has_matrices:
                self._copy(tensor, BF16, 3 - reduced_precision)
            elif type_.bits == 16 and caps.tma and copied_bytes(_whole(tensor)):
                self._copy(tensor, type_, 1)

    def copy_mask(self, scores: Scores) -> None:
        """To aligned rows, if it is read many times and no group can keep its part."""
        if (mask := scores.bias or scores.seen) and self.own.caps.tma and mask.rank:
            *_, queries, keys = map(typical, scores.shape)
            own = math.prod(typical(axis.size) for axis in mask.axes if axis.varies)
            is_shared = own * _FEWEST_MASK_USES <= math.prod(map(typical, scores.shape))
            is_small = max(queries, keys) <= _MOST_KEPT_SIDE
            if mask.axes[-1].varies and is_shared and not is_small and copied_bytes(_whole(mask)):
                self._copy(mask, mask.type, 1)

    def candidate(self, kernels: Sequence[Candidate]) -> Candidate:
        def build(assembly: Assembly) -> None:
            assembly.workspaces = list(self.own.workspaces)
            for each in (*self.before, *(x.build for x in kernels), *self.after):
                each(assembly)

        label = f"{NAME} {'; '.join(x.label for x in kernels)}"
        clocks = self.clocks + sum(x.clocks for x in kernels)
        return Candidate(label, (NAME, *kernels[0].kind), clocks, build)


def _splits(assembly: Assembly, heads: Tile, rows: Index, summed: Index) -> set[int]:
    """A sum is split where the tiles of its rows alone would leave processors idle."""
    tiles = typical(heads.elements) * -(-typical(rows) // _USUAL_ROWS)
    most = min(_MOST_SPLITS, typical(summed) // _LEAST_SPLIT_TERMS)
    processors = assembly.caps.rates.processors
    if tiles >= 2 * processors:
        return {1}
    return {1, *(max(1, min(waves * processors // tiles, most)) for waves in (1, 2, 4))}


def _has_rows(scores: Scores) -> bool:
    return typical(scores.shape[-2]) > _FEW_QUERIES


def forward_views(step: Attention) -> ScoreViews:
    is_grouped = step.scores.shape[-3] != step.scores.k.shape[-3]
    return ScoreViews(step.scores, packed=is_grouped and not _has_rows(step.scores))


def new_parts(
    assembly: Assembly, step: Attention, views: ScoreViews, splits: int
) -> tuple[Parts, Build]:
    """Workspaces for the results of so many splits, and what adds the kernel that joins them."""
    rows = Tile({SPLIT: splits}) | views.rows
    sizes = {"best": rows, "total": rows, "sums": rows | {"e": step.v.shape[-1]}}
    parts = Parts(*(_workspace(assembly, name, views.real, x) for name, x in sizes.items()))
    joining = Fused(partial(join, step, views, parts), {SPLIT: covering(splits, splits * 2)})
    return parts, partial(add_best, joining)


def _forward(assembly: Assembly, step: Attention) -> Iterator[Candidate]:
    scores, whole, views = step.scores, _Form(assembly.fork()), forward_views(step)
    if _has_rows(scores):
        whole.copy_operands((scores.q, scores.k, step.v), step.reduced_precision)
        whole.copy_mask(scores)
    for splits in sorted(_splits(assembly, views.heads, views.rows["i"], views.keys)):
        form, parts = whole.fork(), None
        if splits > 1:
            parts, joining = new_parts(form.own, step, views, splits)
            form.after.append(joining)
            form.charge(*parts)
            form.clocks += assembly.caps.costs[ChainCosts].join_clocks if assembly.caps.tma else 0
        main = _by_head(views, partial(forward, step, views, form.copies, parts))
        for each in (form.candidate([x]) for x in fused_candidates(form.own, main)):
            yield each.with_feature("split", f"{splits} splits") if parts else each


def _backward(assembly: Assembly, step: AttentionBackward) -> Iterator[Candidate]:
    scores, form, views = step.scores, _Form(assembly.fork()), ScoreViews(step.scores)
    if _has_rows(scores):
        form.copy_operands((scores.q, scores.k, step.v, step.grad), step.reduced_precision)
        form.copy_mask(scores)
    statistic = partial(_workspace, form.own, type_=views.real, sizes=views.rows)
    inverse = None if scores.is_plain else statistic("inverse")
    rows = backward.Rows(statistic("shift"), statistic("mean"), inverse)
    given = backward.Pass(step, views, form.copies, rows)
    form.before.append(form.beside(Fused(partial(backward.row_means, given))))
    for wanted in step.sums:
        form.after.append(
            form.beside(_by_head(views, partial(backward.score_gradient, given, wanted)))
        )
    of_queries = fused_candidates(
        form.own, _by_head(views, partial(backward.query_gradient, given))
    )

    queries = views.rows.without(views.key_heads).elements
    for splits in sorted(_splits(assembly, views.key_heads, views.keys, queries)):
        own, targets = form.fork(), backward.key_targets(given)
        for dim, target in targets.items() if splits > 1 else ():
            sizes = Tile({SPLIT: splits}) | target.sizes
            targets[dim] = parts = _workspace(own.own, f"parts_{dim}", views.real, sizes)
            own.after.append(own.beside(Fused(partial(backward.total_of_splits, parts, target))))
            own.charge(parts)  # for writing them
        for of_keys in _key_kernels(own.own, given, targets):
            kernels = [of_queries, *of_keys]
            for rank in range(min(_KEPT, max(map(len, kernels)))):
                each = own.candidate([x[min(rank, len(x) - 1)] for x in kernels])
                yield each.with_feature("split", f"{splits} splits") if splits > 1 else each


def _key_kernels(
    assembly: Assembly, given: backward.Pass, targets: dict[str, View]
) -> Iterator[list[list[Candidate]]]:
    """The candidates of a kernel for each target, and then those of one for both."""

    def of(dims: str, **pins: int) -> list[Candidate]:
        program = partial(backward.key_gradients, given, {dim: targets[dim] for dim in dims})
        return fused_candidates(assembly, _by_head(given.views, program, **pins))

    yield [of("f"), of("c")]
    sizes = {dim: int(targets[dim].sizes[dim]) for dim in "cf"}
    is_small = sum(sizes.values()) * given.views.type.bytes <= _MOST_JOINT_BYTES
    if is_small and not assembly.caps.stages_in_cache:
        with suppress(KernelError):  # if registers cannot hold both
            yield [of("fc", **{dim: arith.round_up(size, 16) for dim, size in sizes.items()})]


def attention_candidates(
    assembly: Assembly, step: Attention | AttentionBackward, to_beat: float
) -> list[Candidate]:
    """There are none if a kernel of the target's own has taken the step."""
    if to_beat < math.inf:
        return []
    if isinstance(step, Attention):
        return list(_forward(assembly, step))
    return list(_backward(assembly, step))
