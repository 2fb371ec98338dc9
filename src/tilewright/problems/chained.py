"""A product of another's result, as the two layers of a perceptron are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.problems import convolution
from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry, Slide
from tilewright.problems.matmul import matmul
from tilewright.problems.operations import Chained, Contraction, Link, Problem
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
    second = _contraction(matmul, Factor(hidden), c, result)
    steps.add(Chained(first, second, Link.FACTOR, keeps_hidden))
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
    steps.add(Chained(first, second, Link.IMAGE))
    return steps.problem()


def gated_matmuls(
    a: Factor, b: Factor, inner: Result, c: Factor, result: Result, gate: int
) -> Problem:
    """`result(a @ c)`, whose operand number `gate` is `inner(a @ b)`. That and `inner`'s output
    give only a shape and a type."""
    steps = Steps()
    hidden = steps.dense("hidden", inner.output.shape, inner.output.type)
    operands = *result.operands[:gate], hidden, *result.operands[gate + 1 :]
    first = _contraction(matmul, a, b, replace(inner, output=hidden))
    second = _contraction(matmul, a, c, replace(result, operands=operands))
    steps.add(Chained(first, second, Link.OPERAND))
    return steps.problem()
