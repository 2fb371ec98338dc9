"""A product of another's result, as the two layers of a perceptron are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from tilewright.problems import convolution
from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry, Slide
from tilewright.problems.matmul import matmul
from tilewright.problems.operations import Chained, Contraction, Link, Problem
from tilewright.problems.result import Result
from tilewright.problems.steps import Steps

Arguments: TypeAlias = tuple[Any, ...]


def _contraction(make: Callable[..., Problem], *arguments: object) -> Contraction:
    (step,) = make(*arguments).steps
    assert isinstance(step, Contraction)
    return step


def _joint(
    steps: Steps, make: Callable[..., Problem], first: Arguments, second: Arguments, place: int
) -> tuple[Contraction, Contraction]:
    (a, b, inner, *before), (c, d, result, *after) = first, second
    hidden = steps.workspace("side", inner.output, inner.output.type)
    operands = *result.operands[:place], hidden, *result.operands[place + 1 :]
    made = _contraction(make, a, b, replace(inner, output=hidden), *before)
    return made, _contraction(make, c, d, replace(result, operands=operands), *after)


def joint_products(
    make: Callable[..., Problem], first: Arguments, second: Arguments, place: int
) -> Problem:
    """Of two sets of arguments. The first's output is the second's operand at that `place`, and
    both give only its shape, its type and its order."""
    steps = Steps()
    steps.add(Chained(*_joint(steps, make, first, second, place), Link.OPERAND))
    return steps.problem()


def chained_matmuls(
    a: Factor,
    b: Factor,
    inner: Result,
    c: Factor,
    result: Result,
    keeps_hidden: bool,
    side: tuple[Arguments, int] | None = None,
) -> Problem:
    """`result(inner(a @ b) @ c)`, of plain matrices. Unless it `keeps_hidden`, `inner`'s output
    gives only a shape and a type. A `side` matmul is joint with the first, at some place."""
    steps, hidden = Steps(), inner.output
    if not keeps_hidden:
        hidden = steps.dense("hidden", hidden.shape, hidden.type)
    own = a, b, replace(inner, output=hidden)
    made, first = (
        _joint(steps, matmul, side[0], own, side[1]) if side else (None, _contraction(matmul, *own))
    )
    second = _contraction(matmul, Factor(hidden), c, result)
    steps.add(Chained(first, second, Link.FACTOR, keeps_hidden, made))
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
