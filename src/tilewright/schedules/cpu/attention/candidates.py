"""The forms of attention that are worth trying on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir.estimate import typical
from tilewright.problems.operations import Attention, AttentionBackward
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.assembly import Assembly, Candidate, kind_of
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.attention.forward import forward
from tilewright.schedules.cpu.attention.search import Search
from tilewright.schedules.cpu.attention.strips import Strips
from tilewright.schedules.generic.attention.candidates import forward_views, new_parts
from tilewright.schedules.generic.attention.forward import NAME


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
        for splits in search.key_splits(whole):
            config = replace(whole, splits=splits)
            clocks = search.clocks(config, search.tiles(config) * splits)
            clocks += traffic.adding_clocks(caps, result_bytes * splits) * (splits > 1)
            kind = kind_of(NAME, "strips", config.instruction.family, split=splits > 1)
            build = partial(_add_forward, step, views, config)
            yield Candidate(f"{NAME} {config}", kind, clocks, build)


def attention_candidates(
    assembly: Assembly, step: Attention | AttentionBackward, to_beat: float
) -> list[Candidate]:
    return list(_forward(assembly, step)) if isinstance(step, Attention) else []
