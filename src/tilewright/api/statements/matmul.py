"""The matrix product."""

from __future__ import annotations

import numpy as np

from tilewright.api import factors
from tilewright.api.binding import Binding, check_broadcasts, shape_of
from tilewright.errors import ArgumentError
from tilewright.problems import matmul as problems
from tilewright.problems.factors import Factor
from tilewright.runtime.arrays import Shape
from tilewright.runtime.recipes import FIRST, RESULT, SECOND, Recipe, Stretch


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
    stretches = _stretches(shape_of(a.values), shape_of(b.values), shape)
    is_constant = b.values.pointer in map(binding.pointer, binding.constant_arrays)
    if is_constant or b != Factor(b.values) or b.values.is_blocked:
        stretches = [stretch for stretch in stretches if not stretch.moves(SECOND)]
    arguments = a, b, result, binding.common.reduced_precision
    return binding.recipe(problems.matmul, *arguments, stretches=stretches)


def _stretches(a: Shape, b: Shape, shape: Shape) -> list[Stretch]:
    """One for each axis of the result, and one for the terms."""
    stack, found = max(len(a), len(b), 2) - 2, []
    inputs = [
        [
            (side, at)
            for side, sizes in ((FIRST, a), (SECOND, b))
            if (at := axis - stack + len(sizes) - 2) >= 0 and sizes[at] == shape[axis]
        ]
        for axis in range(stack)
    ]
    inputs += [[(FIRST, len(a) - 2)]] * (len(a) > 1) + [[(SECOND, len(b) - 1)]] * (len(b) > 1)
    for axis, places in enumerate(inputs):
        found.append(Stretch(axis, tuple(places), ((RESULT, axis),), dict(places).get(FIRST)))
    terms = ((FIRST, len(a) - 1),), ((SECOND, max(0, len(b) - 2)),)
    return [*found, Stretch(len(shape), *terms, len(a) - 1)]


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
