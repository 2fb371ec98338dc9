"""One call of a graph, as its part of a model's explanation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.graph.nodes import Node, View
from tilewright.graph.partition.launches import Launch
from tilewright.graph.partition.reasons import reasons_for
from tilewright.ir import arith
from tilewright.report.cuts import TimedGraph, TimedKernel
from tilewright.runtime.graph_runners import GraphRunner, Sized


class Origin(NamedTuple):
    """Where a node comes from, in the model's own words."""

    layer: str
    operator: str


def _source_of(launch: Launch, origins: Mapping[Node, Origin]) -> tuple[str, str]:
    """Its layer and its operators. Views count only where there are no others."""
    known = [x for x in launch.nodes if x in origins]
    own = [origins[x] for x in [x for x in known if not isinstance(x, View)] or known]
    return own[0].layer if own else "", ", ".join(dict.fromkeys(x.operator for x in own)) or "copy"


def timed_graph(
    runner: GraphRunner,
    sized: Sized,
    addresses: Sequence[int],
    constants: Sequence[int],
    origins: Mapping[Node, Origin],
) -> TimedGraph:
    """Times each kernel of the call that `runner.run` would make, for a `ModelExplanation`."""
    plan, times = runner.plan, runner.seconds(sized, addresses, constants)
    kernels, reasons = [], reasons_for([step.launch for step in plan.steps])
    for step, seconds, reason in zip(plan.steps, times, reasons, strict=True):
        total = arith.plain(sum(x.size_bytes for x in {x.buffer for x in step.launch.arrays}))
        (size_bytes,) = runner.numbers((total,), sized.sizes)
        schedule = ", ".join(dict.fromkeys(x["name"] for x in step.stage.host["launches"]))
        source = _source_of(step.launch, origins)
        kernels.append(TimedKernel(*source, schedule, seconds, size_bytes, reason))
    return TimedGraph(kernels, plan.temporary_bytes(sized.sizes))
