"""The forms of attention that are worth trying. Each is a `fused` program, whose tiles are
searched as any other's are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tilewright.errors import KernelError
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.problems.operations import Attention, AttentionBackward, Fused
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.assembly import Assembly, Candidate
from tilewright.schedules.generic.attention import backward
from tilewright.schedules.generic.attention.forward import NAME, Parts, forward, join
from tilewright.schedules.generic.fused.candidates import add_best, fused_candidates
from tilewright.schedules.generic.fused.lanes import covering
from tilewright.schedules.rewrites.repack import repack_clocks
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles.nest import SPLIT

_MOST_PACKED_QUERIES = 32
_USUAL_ROWS, _LEAST_SPLIT_KEYS, _MOST_SPLITS = 128, 256, 32
_ROW_ALIGNMENT = 4  # of float32 statistics, so that they can be fetched in 16-byte pieces
_MOST_JOINT_SIZES = 256  # of a key and a value, whose gradients one kernel makes
_KEPT = 24

Build = Callable[[Assembly], None]


def _workspace(assembly: Assembly, name: str, views: ScoreViews, sizes: Tile) -> View:
    *_, last = sizes
    padded = sizes | {last: -(-sizes[last] // _ROW_ALIGNMENT) * _ROW_ALIGNMENT}
    layout = Layout.dense(views.real, padded)
    blocks = tuple(replace(block, size=sizes[block.dim]) for block in layout.blocks)
    return View.of(name, assembly.workspace(name, layout), replace(layout, blocks=blocks), sizes)


def _sharing(assembly: Assembly, own: Assembly, builds: Sequence[Build]) -> None:
    """`own` is a fork of the assembly, which has allocated the workspaces of these builds."""
    assembly.workspaces = list(own.workspaces)
    for build in builds:
        build(assembly)


def _splits(assembly: Assembly, views: ScoreViews) -> set[int]:
    """Keys are split where the queries alone would leave processors idle."""
    tiles = typical(views.heads.elements) * -(-typical(views.rows["i"]) // _USUAL_ROWS)
    most = min(_MOST_SPLITS, typical(views.keys) // _LEAST_SPLIT_KEYS)
    processors = assembly.caps.rates.processors
    if tiles >= 2 * processors:
        return {1}
    return {1, *(max(1, min(waves * processors // tiles, most)) for waves in (1, 2, 4))}


def forward_views(step: Attention) -> ScoreViews:
    queries, heads = typical(step.scores.shape[-2]), step.scores.shape[-3]
    packs = heads != step.scores.k.shape[-3] and queries <= _MOST_PACKED_QUERIES
    return ScoreViews(step.scores, packs)


def new_parts(
    assembly: Assembly, step: Attention, views: ScoreViews, splits: int
) -> tuple[Parts, Build]:
    """Workspaces for the results of so many splits, and what adds the kernel that joins them."""
    rows = Tile({SPLIT: splits}) | views.rows
    sizes = {"best": rows, "total": rows, "sums": rows | {"e": step.v.shape[-1]}}
    parts = Parts(*(_workspace(assembly, name, views, x) for name, x in sizes.items()))
    joining = Fused(partial(join, step, views, parts), {SPLIT: covering(splits, splits * 2)})
    return parts, partial(add_best, joining)


def _forward(assembly: Assembly, step: Attention) -> Iterator[Candidate]:
    views = forward_views(step)
    for splits in sorted(_splits(assembly, views)):
        own, parts, later, more = assembly.fork(), None, list[Build](), 0.0
        if splits > 1:
            parts, joining = new_parts(own, step, views, splits)
            later, more = [joining], repack_clocks(assembly, parts.sums)
        found = fused_candidates(own, Fused(partial(forward, step, views, parts)))
        for x in found[:_KEPT]:
            build = partial(_sharing, own=own, builds=[x.build, *later])
            named = Candidate(f"{NAME} {x.label}", (NAME, *x.kind), x.clocks + more, build)
            yield named.with_feature("split", f"{splits} splits") if parts else named


def _backward(assembly: Assembly, step: AttentionBackward) -> Iterator[Candidate]:
    own, views = assembly.fork(), ScoreViews(step.scores)
    shift, mean = (_workspace(own, name, views, views.rows) for name in ("shift", "mean"))
    inverse = None if step.scores.is_plain else _workspace(own, "inverse", views, views.rows)
    given = step, views, backward.Rows(shift, mean, inverse)
    first = partial(add_best, Fused(partial(backward.row_means, *given)))
    last = [
        partial(add_best, Fused(partial(backward.score_gradient, *given, x))) for x in step.sums
    ]
    of_queries = fused_candidates(own, Fused(partial(backward.query_gradient, *given)))

    def of_keys(dims: str, pins: Mapping[str, int] = {}) -> list[Candidate]:
        return fused_candidates(own, Fused(partial(backward.key_gradients, *given, dims), pins))

    forms = [[of_queries, of_keys("f"), of_keys("c")]]
    sizes = {"c": int(step.scores.k.shape[-1]), "f": int(step.v.shape[-1])}
    if sum(sizes.values()) <= _MOST_JOINT_SIZES and not assembly.caps.stages_in_cache:
        whole = {dim: arith.round_up(size, 16) for dim, size in sizes.items()}
        with suppress(KernelError):  # if registers cannot hold both
            forms.append([of_queries, of_keys("fc", whole)])
    for kernels in forms:
        for rank in range(min(_KEPT, max(map(len, kernels)))):
            taken = [each[min(rank, len(each) - 1)] for each in kernels]
            builds: list[Build] = [first, *(x.build for x in taken), *last]
            label = f"{NAME} {'; '.join(x.label for x in taken)}"
            clocks = sum(x.clocks for x in taken)
            yield Candidate(label, (NAME,), clocks, partial(_sharing, own=own, builds=builds))


def attention_candidates(
    assembly: Assembly, step: Attention | AttentionBackward, to_beat: float
) -> list[Candidate]:
    """None if a kernel of the target's own has taken the step."""
    if to_beat < math.inf:
        return []
    if isinstance(step, Attention):
        return list(_forward(assembly, step))
    return list(_backward(assembly, step))
