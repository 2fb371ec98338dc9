"""The matrix product."""

from __future__ import annotations

import numpy as np

from tilewright.api import factors
from tilewright.api.binding import Binding, check_broadcasts, shape_of
from tilewright.errors import ArgumentError
from tilewright.problems import matmul as problems
from tilewright.runtime.arrays import Shape
from tilewright.runtime.recipes import Recipe, Stretch


def matmul_weights(binding: Binding) -> None:
    b = shape_of(factors.factor(binding, "b", may_group=True).values)
    if len(b) != 2:
        raise ArgumentError(f"b must have shape (K, N), not {b}")
    bias = binding.optional_tensor("bias")
    if bias is not None:
        check_broadcasts("the last axis of bias", shape_of(bias)[-1:], "b", b[1:])


def matmul(binding: Binding) -> Recipe:
    a, b = factors.factor(binding, "a"), factors.factor(binding, "b", may_group=True)
    shape = _product_shape(shape_of(a.values), shape_of(b.values))
    bias = binding.optional_tensor("bias")
    if bias is not None:
        check_broadcasts("bias", shape_of(bias), "the result", shape)
    result = binding.result(shape, factors.result_type(binding, a=a, b=b), bias)
    # Against one matrix, every axis of `a` but the last only counts rows.
    rows = range(a.values.rank - 1 if b.values.rank == 2 else 0)
    arguments = a, b, result, binding.common.reduced_precision
    return binding.recipe(problems.matmul, *arguments, stretches=[Stretch(i, i) for i in rows])


def _product_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ArgumentError(f"{'b' if a else 'a'} must have at least one axis")
    depth, columns = (b[-2], b[-1:]) if len(b) > 1 else (b[0], ())
    if a[-1] != depth:
        raise ArgumentError(
            f"a of shape {a} and b of shape {b} differ in the summed axis: {a[-1]} and {depth}"
        )
    try:
        stack = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ArgumentError(
            f"the batch axes of a, {a[:-2]}, and of b, {b[:-2]}, do not broadcast"
        ) from None
    return (*stack, *a[-2:-1], *columns)
