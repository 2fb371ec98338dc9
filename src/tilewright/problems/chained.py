"""A product of another's result, as the two layers of a perceptron are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.problems import convolution
from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry, Slide
from tilewright.problems.matmul import matmul
from tilewright.problems.operations import Chained, Contraction, Problem
from tilewright.problems.result import Result
from tilewright.problems.steps import Steps


def _contraction(make: Callable[..., Problem], *arguments: object) -> Contraction:
    (step,) = make(*arguments).steps
    assert isinstance(step, Contraction)
    return step


def chained_matmuls(
    a: Factor, b: Factor, inner: Result, c: Factor, result: Result, keeps_hidden: bool
) -> Problem:
    """`result(inner(a @ b) @ c)`, of plain matrices. Unless it `keeps_hidden`, `inner`'s output
    gives only a shape and a type."""
    steps, hidden = Steps(), inner.output
    if not keeps_hidden:
        hidden = steps.dense("hidden", hidden.shape, hidden.type)
    first = _contraction(matmul, a, b, replace(inner, output=hidden))
    steps.add(Chained(first, _contraction(matmul, Factor(hidden), c, result), keeps_hidden))
    return steps.problem()


def chained_convolutions(
    x: Factor, w: Factor, inner: Result, filters: Factor, result: Result, geometry: Geometry
) -> Problem:
    """A pointwise one, whose output gives only a shape, a type and an order, and then a depthwise
    one with this `geometry`."""
    steps, forward = Steps(), partial(_contraction, convolution.forward)
    hidden = steps.workspace("hidden", inner.output, inner.output.type)
    first = forward(x, w, replace(inner, output=hidden), Geometry((Slide(),) * geometry.rank))
    second = forward(Factor(hidden), filters, result, geometry)
    steps.add(Chained(first, second, keeps_hidden=False, has_windows=True))
    return steps.problem()
