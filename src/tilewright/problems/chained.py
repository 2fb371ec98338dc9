"""A product of another's result, as the two layers of a perceptron are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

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


def joint_products(
    make: Callable[..., Problem], first: tuple[Any, ...], second: tuple[Any, ...], place: int
) -> Problem:
    """Of two sets of arguments. The first's output is the second's operand at that `place`, and
    both give only its shape, its type and its order."""
    steps, (a, b, inner, *before), (c, d, result, *after) = Steps(), first, second
    hidden = steps.workspace("hidden", inner.output, inner.output.type)
    operands = *result.operands[:place], hidden, *result.operands[place + 1 :]
    made = _contraction(make, a, b, replace(inner, output=hidden), *before)
    reader = _contraction(make, c, d, replace(result, operands=operands), *after)
    steps.add(Chained(made, reader, Link.OPERAND))
    return steps.problem()
