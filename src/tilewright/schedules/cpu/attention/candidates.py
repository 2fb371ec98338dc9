"""The forms of attention that are worth trying on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.problems.operations import Attention, AttentionBackward
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.attention.backward import add_backward
from tilewright.schedules.cpu.attention.decoding import Decoding, decoding
from tilewright.schedules.cpu.attention.forward import forward
from tilewright.schedules.cpu.attention.score_gradient import score_gradient
from tilewright.schedules.cpu.attention.search import (
    Search,
    decoding_work,
    shared_clocks,
    splits_of,
)
from tilewright.schedules.cpu.attention.strips import Strips
from tilewright.schedules.generic.attention.backward import Rows
from tilewright.schedules.generic.attention.candidates import forward_views, new_parts
from tilewright.schedules.generic.attention.forward import NAME
from tilewright.tensor.layout import Layout
from tilewright.tensor.tile import Tile
from tilewright.tensor.view import View
from tilewright.tiles.nest import tile_counts

_MOST_DECODED, _DECODED_KEYS = 8, 128
_SUMS_PASSES = 4  # the gradients of keys are also cleared, and added to in place


def _candidate(
    config: Strips | Decoding, clocks: float, build: Callable[[Assembly], None]
) -> Candidate:
    words = ("strips", config.instruction.family) if isinstance(config, Strips) else ("decoding",)
    return Candidate(
        f"{NAME} {config}", kind_of(NAME, *words, split=config.splits > 1), clocks, build
    )


def _add_forward(
    step: Attention, views: ScoreViews, config: Strips | Decoding, assembly: Assembly
) -> None:
    parts, add_join = None, None
    if config.splits > 1:
        parts, add_join = new_parts(assembly, step, views, config.splits)
    if isinstance(config, Strips):
        assembly.add(forward(step, views, config, parts))
    else:
        assembly.add(decoding(assembly.caps, step, views, config, parts))
    if add_join:
        add_join(assembly)


def _forward(assembly: Assembly, step: Attention) -> Iterator[Candidate]:
    caps, views, size = assembly.caps, forward_views(step), int(step.v.shape[-1])
    sizes, queries = int(step.scores.q.shape[-1]) + size, typical(views.rows["i"])
    search, configs = Search(caps, views, sizes), list[Strips | Decoding]()
    configs += search.configs()
    if (most := arith.as_index(views.rows["i"]).high) <= _MOST_DECODED:
        configs.append(Decoding(most, _DECODED_KEYS))
    result_bytes = typical(views.rows.elements) * size * views.real.bytes
    for whole in configs:
        tiles = typical(views.heads.elements) * -(-queries // whole.queries)
        blocks = -(-typical(views.keys) // whole.keys)
        for splits in splits_of(caps, tiles, blocks):
            config = replace(whole, splits=splits)
            if isinstance(config, Strips):
                work = search.work(config)
            else:
                work = decoding_work(caps, views, config, sizes)
            clocks = shared_clocks(caps, work, tiles, blocks, splits)
            clocks += traffic.adding_clocks(caps, result_bytes * splits) * (splits > 1)
            yield _candidate(config, clocks, partial(_add_forward, step, views, config))


def _add_backward(
    step: AttentionBackward, views: ScoreViews, config: Strips, assembly: Assembly
) -> None:
    def statistic(name: str) -> View:
        layout = Layout.dense(views.real, views.rows)
        return View.of(name, assembly.workspace(name, layout), layout)

    if not step.sums:
        add_backward(assembly, step, views, config, None)
        return
    rows = Rows(
        statistic("shift"),
        statistic("mean"),
        None if step.scores.is_plain else statistic("inverse"),
    )
    add_backward(assembly, step, views, config, rows)
    for wanted in step.sums:
        groups = tile_counts(
            views.of_scores(wanted.target).sizes, Tile(i=config.queries, j=config.keys)
        )
        is_few = typical(groups.elements) < 2 * assembly.caps.rates.processors
        own = replace(config, queries=min(config.queries, config.width)) if is_few else config
        assembly.add(score_gradient(step, views, own, rows, wanted))


def _backward(assembly: Assembly, step: AttentionBackward) -> Iterator[Candidate]:
    caps, views = assembly.caps, ScoreViews(step.scores)
    if any(len(views.of_scores(x.target).sizes.only("ij")) < 2 for x in step.sums):
        return  # the generic kernels can sum along the queries or the keys
    size, value_size = int(step.scores.q.shape[-1]), int(step.v.shape[-1])
    search = Search(caps, views, 3 * size + 2 * value_size)
    heads = typical(views.key_heads.elements)
    result_bytes = heads * typical(views.keys) * (size + value_size) * views.real.bytes
    for whole in search.configs(sums_queries=True):
        blocks = search.tiles(whole) // heads
        for splits in splits_of(caps, heads, blocks):
            clocks = shared_clocks(caps, search.work(whole), heads, blocks, splits)
            clocks += traffic.adding_clocks(caps, _SUMS_PASSES * result_bytes * splits) * (
                splits > 1
            )
            config = replace(whole, splits=splits)
            yield _candidate(config, clocks, partial(_add_backward, step, views, config))


def attention_candidates(
    assembly: Assembly, step: Attention | AttentionBackward, to_beat: float
) -> list[Candidate]:
    if isinstance(step, Attention):
        return list(_forward(assembly, step))
    return list(_backward(assembly, step))
