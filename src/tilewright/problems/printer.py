"""Problems as text for people."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.problems.operations import (
    Attention,
    AttentionBackward,
    Chained,
    Contraction,
    Grouped,
    Map,
    Problem,
    Reduction,
    Step,
    Tallied,
)
from tilewright.problems.steps import views_of


def format_problem(problem: Problem) -> str:
    return "\n".join(line for step in problem.steps for line in _lines(step)) or "an empty result"


def _lines(step: Step) -> Iterator[str]:
    match step:
        case Contraction():
            yield (
                f"contraction of {step.product_type} into {step.sum_type}: "
                f"batch ({step.batch}), m ({step.m}), n ({step.n}), k ({step.k})"
            )
        case Reduction():
            yield f"{step.combine.value} in {step.sum_type} over ({step.k}) for each ({step.sizes})"
        case Map():
            yield f"map over ({step.sizes})"
        case Attention() | AttentionBackward():
            what = "attention" if isinstance(step, Attention) else "gradients of attention"
            yield f"{what} of {step.v.type}, with scores of shape {step.scores.shape}"
        case Chained():
            yield f"two products of {step.first.product_type}, through ({step.first.n})"
        case Tallied():
            yield f"a product of {step.first.product_type}, and sums of its result"
        case Grouped():
            yield f"grouped product of {step.a.type}, with {step.b.shape[0]} matrices"
    for view in views_of(step):
        tests = [f"0 <= {mask.name} < {mask.bound}" for mask in view.indexing.masks]
        yield f"  {view}" + (f", where {', '.join(tests)}" if tests else "")
