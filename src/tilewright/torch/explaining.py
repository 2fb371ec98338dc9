"""`tw.explain` of a model: it is called, and each graph that runs adds the times of its kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from tilewright.api.explain import MODEL_EXPLAINERS
from tilewright.errors import ArgumentError
from tilewright.graph.nodes import Node, View
from tilewright.graph.partition.launches import Launch
from tilewright.graph.partition.reasons import reasons_for
from tilewright.ir import arith
from tilewright.ir.expr import Var
from tilewright.ir.rewrite import substitute
from tilewright.report.cuts import ModelExplanation, TimedGraph, TimedKernel
from tilewright.runtime.plans import Plan
from tilewright.torch import reporting, traced

GRAPHS: list[list[TimedGraph]] = []  # for each call that is being explained


class Source(NamedTuple):
    layer: str
    operations: str


def source_of(launch: Launch, origins: Mapping[Node, fx.Node]) -> Source:
    """The model's operators that a launch computes. Views count only where there are no others."""
    known = [x for x in launch.nodes if x in origins]
    own = [origins[x] for x in [x for x in known if not isinstance(x, View)] or known]
    names = ", ".join(dict.fromkeys(map(traced.name_of, own))) or "copy"
    return Source(traced.layer_of(own[0]) if own else "", names)


def graph_of(
    plan: Plan, sources: Mapping[Launch, Source], sizes: Mapping[Var, int], times: Sequence[float]
) -> TimedGraph:
    kernels, reasons = [], reasons_for([step.launch for step in plan.steps])
    for step, seconds, reason in zip(plan.steps, times, reasons, strict=True):
        buffers = {x.buffer for x in step.launch.arrays}
        size_bytes = int(substitute(arith.as_index(sum(x.size_bytes for x in buffers)), sizes))
        schedule = ", ".join(dict.fromkeys(x["name"] for x in step.stage.host["launches"]))
        kernels.append(TimedKernel(*sources[step.launch], schedule, seconds, size_bytes, reason))
    starts = plan.layout((*sizes.values(),))
    assert starts
    return TimedGraph(kernels, starts[-1])


def _explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> ModelExplanation:
    GRAPHS.append(graphs := list[TimedGraph]())
    try:
        entries = reporting.report(model, *args, **kwargs).entries
    finally:
        GRAPHS.pop()
    if not graphs:
        raise ArgumentError(
            "this call ran no graph: give a model that torch.compile has compiled with our "
            "backend, or the result of tilewright.torch.optimize with no gradient needed"
        )
    left = [x for x in entries if x.status == reporting.LEFT]
    described = [f"{x.operation} in {x.layer or 'the model'}: {x.detail}" for x in left]
    return ModelExplanation(type(getattr(model, "_orig_mod", model)).__name__, graphs, described)


def register() -> None:
    MODEL_EXPLAINERS[nn.Module] = _explain
