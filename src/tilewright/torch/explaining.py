"""`tw.explain` of a model: it is called, and each graph that runs adds the times of its kernels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from tilewright.api.explain import MODEL_EXPLAINERS
from tilewright.errors import ArgumentError
from tilewright.report.cuts import ModelExplanation
from tilewright.torch import reporting
from tilewright.torch.aten.watching import SEEN, Seen


def _explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> ModelExplanation:
    done: list[Any] = []

    def call() -> None:
        done.extend((model(*args, **kwargs), [*reporting.RECORDINGS[-1].outside]))

    SEEN.append(seen := Seen())
    try:
        entries = reporting.report(call).entries
    finally:
        SEEN.pop()
    if not seen.graphs:
        raise ArgumentError(
            "this call ran no graph: give a model that torch.compile has compiled with our "
            "backend, or the result of tilewright.torch.optimize with no gradient needed"
        )
    plain = getattr(model, "_orig_mod", model)

    def export(path: Path, title: str, target: str | None) -> list[Path]:
        from tilewright.export import models
        from tilewright.torch.aten.exporting import ModelCall, graph_of

        graph = graph_of(ModelCall(plain, args, kwargs, *done), seen)
        return models.export(graph.varying, [graph], path, title, target)

    left = [x for x in entries if x.status == reporting.LEFT]
    described = [f"{x.operation} in {x.layer or 'the model'}: {x.detail}" for x in left]
    return ModelExplanation(type(plain).__name__, seen.graphs, described, export)


def register() -> None:
    MODEL_EXPLAINERS[nn.Module] = _explain
