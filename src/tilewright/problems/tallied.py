"""A product, and then a pass that sums its result in chunks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilewright.problems.operations import Contraction, Problem, Tallied


def with_tally(a: Any, b: Any, result: Any, *others: Any) -> Problem:
    """The last four are the function that makes a problem of those before, the result with the
    further operands that the `Tally` needs, that, and the `Rows` of the pass."""
    *options, make, extended, tally, sums = others
    problem: Problem = make(a, b, result, *options)
    *prologues, step = problem.steps
    if not isinstance(step, Contraction) or len(prologues) != len(step.computed):
        return replace(problem, steps=(*problem.steps, sums))
    wider = make(a, b, extended, *options).steps[-1]
    return replace(problem, steps=(*prologues, Tallied(step, sums, wider, tally)))
