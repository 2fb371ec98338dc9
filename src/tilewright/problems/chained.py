"""A matmul of another's result, as the two layers of a perceptron are."""

from __future__ import annotations

from dataclasses import replace

from tilewright.problems.factors import Factor
from tilewright.problems.matmul import matmul
from tilewright.problems.operations import Chained, Contraction, Problem
from tilewright.problems.result import Result
from tilewright.problems.steps import Steps


def chained_matmuls(
    a: Factor, b: Factor, inner: Result, c: Factor, result: Result, keeps_hidden: bool
) -> Problem:
    """`result(inner(a @ b) @ c)`, of plain matrices. Unless it `keeps_hidden`, `inner`'s output
    gives only a shape and a type."""
    steps, hidden = Steps(), inner.output
    if not keeps_hidden:
        hidden = steps.dense("hidden", hidden.shape, hidden.type)
    (first,) = matmul(a, b, replace(inner, output=hidden)).steps
    (second,) = matmul(Factor(hidden), c, result).steps
    assert isinstance(first, Contraction)
    assert isinstance(second, Contraction)
    steps.add(Chained(first, second, keeps_hidden))
    return steps.problem()
