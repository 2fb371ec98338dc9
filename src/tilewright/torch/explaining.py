"""`tw.explain` of a model: it is called, and each graph that runs adds the times of its kernels."""

from __future__ import annotations

from typing import Any

from torch import nn

from tilewright.api.explain import MODEL_EXPLAINERS
from tilewright.errors import ArgumentError
from tilewright.report.cuts import ModelExplanation, TimedGraph
from tilewright.torch import reporting

GRAPHS: list[list[TimedGraph]] = []  # for each call that is being explained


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
