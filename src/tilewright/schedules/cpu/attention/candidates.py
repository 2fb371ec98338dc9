"""The forms of attention that are worth trying on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir.estimate import typical
from tilewright.problems.operations import Attention, AttentionBackward
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.attention.backward import add_backward
from tilewright.schedules.cpu.attention.forward import forward
from tilewright.schedules.cpu.attention.search import Search
from tilewright.schedules.cpu.attention.strips import Strips
from tilewright.schedules.generic.attention.candidates import forward_views, new_parts
from tilewright.schedules.generic.attention.forward import NAME


def _candidate(config: Strips, clocks: float, build: Callable[[Assembly], None]) -> Candidate:
    kind = kind_of(NAME, "strips", config.instruction.family, split=config.splits > 1)
    return Candidate(f"{NAME} {config}", kind, clocks, build)


def _add_forward(step: Attention, views: ScoreViews, config: Strips, assembly: Assembly) -> None:
    if config.splits == 1:
        assembly.add(forward(step, views, config, None))
        return
    parts, add_join = new_parts(assembly, step, views, config.splits)
    assembly.add(forward(step, views, config, parts))
    add_join(assembly)


def _forward(assembly: Assembly, step: Attention) -> Iterator[Candidate]:
    caps, views, size = assembly.caps, forward_views(step), int(step.v.shape[-1])
    search = Search(caps, views, int(step.scores.q.shape[-1]) + size)
    result_bytes = typical(views.rows.elements) * size * views.real.bytes
    for whole in search.configs():
        tiles, blocks = search.tiles(whole), -(-typical(views.keys) // whole.keys)
        for splits in search.splits(tiles, blocks):
            config = replace(whole, splits=splits)
            clocks = search.clocks(config, tiles * splits, blocks / splits)
            clocks += traffic.adding_clocks(caps, result_bytes * splits) * (splits > 1)
            yield _candidate(config, clocks, partial(_add_forward, step, views, config))


def _backward(assembly: Assembly, step: AttentionBackward) -> Iterator[Candidate]:
    caps, views = assembly.caps, ScoreViews(step.scores)
    size, value_size = int(step.scores.q.shape[-1]), int(step.v.shape[-1])
    search = Search(caps, views, 3 * size + 2 * value_size)
    heads = typical(views.key_heads.elements)
    result_bytes = heads * typical(views.keys) * (size + value_size) * views.real.bytes
    for whole in search.configs(sums_queries=True):
        for splits in search.splits(heads, search.tiles(whole) // heads):
            clocks = search.clocks(whole, heads * splits, search.tiles(whole) // heads / splits)
            clocks += 2 * traffic.adding_clocks(caps, result_bytes * splits) * (splits > 1)
            config = replace(whole, splits=splits)
            yield _candidate(config, clocks, partial(add_backward, step, views, config))


def attention_candidates(
    assembly: Assembly, step: Attention | AttentionBackward, to_beat: float
) -> list[Candidate]:
    """The gradients of masks and of a score function's operands are left to the generic kernels."""
    if isinstance(step, Attention):
        return list(_forward(assembly, step))
    return [] if step.sums else list(_backward(assembly, step))
