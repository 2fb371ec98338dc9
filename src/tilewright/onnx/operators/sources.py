"""Operators that make a tensor from nothing but sizes: fills, ranges and random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.graph.nodes import Node, position
from tilewright.graph.ops import functions, maps
from tilewright.graph.ops.draws import drawn
from tilewright.ir import arith, values
from tilewright.ir.expr import Expr, Index
from tilewright.ir.types import ELEMENT_TYPES, F32, F64, S32, S64, Kind, Type
from tilewright.onnx.rules import Call, Seed, in_type, require, rule
from tilewright.onnx.source import TYPES, HostArray, number_of
from tilewright.problems.arithmetic.draws import BITS


@rule("ConstantOfShape", sizes="shape")
def _fill(call: Call, shape: Sequence[Index], *, value: HostArray | None = None) -> Node:
    value = np.zeros(1, np.float32) if value is None else value
    sizes = [*map(call.sizes.extent, shape)]
    return maps.filled(value.item(), ELEMENT_TYPES[value.dtype.name], sizes)


def _is_whole(x: Any) -> bool:
    return isinstance(x, Expr) or float(x).is_integer()


@rule("Range", sizes="start limit", constants="delta")
def _range(call: Call, start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Node:
    (first,), (end,), (step,), type_ = start, limit, delta, call.types[0] or F32
    require(step, "its step is 0")
    if all(map(_is_whole, (first, end, step))):
        first, end = (x if isinstance(x, Expr) else int(x) for x in (first, end))
        step = int(step)
        length = end - first if step > 0 else first - end
        count = arith.ceil_div(length, abs(step)) if call.sizes.holds(length > 0) else 0
        term = maps.number(first + step * position(0), S64)
    else:
        first, end = map(call.sizes.pinned, (first, end))
        count = max(math.ceil((end - first) / step), 0)
        term = first + step * maps.number(position(0), F64)
    shape = [call.sizes.extent(count)]
    return maps.mapped(lambda: maps.converted(term, type_), type=type_, shape=shape)


@rule("EyeLike")
def _eye(call: Call, x: Node, *, dtype: int = 0, k: int = 0) -> Node:
    require(x.rank == 2, "it takes a matrix")
    type_, is_one = TYPES[dtype] if dtype else x.type, arith.equal(position(0) + k, position(1))
    return maps.mapped(lambda: maps.converted(is_one, type_), type=type_, shape=x.shape)


def _uniform(call: Call, shape: Sequence[Index], seed: float | None, count: int) -> list[Node]:
    """So many tensors of float32 from 0 up to 1."""
    entropy = None if seed is None else int(np.float32(seed).view(np.uint32))
    seeds = Seed((count, 2), S32, (), np.random.default_rng(entropy))
    sizes = tuple(map(call.sizes.extent, shape))

    def scaled(draw: Expr) -> Expr:
        return values.cast(draw, F32) * 2.0**-BITS

    return [drawn(scaled, sizes, seeds, number) for number in range(count)]


def _float_type(dtype: int) -> Type:
    require(TYPES[dtype].kind is Kind.FLOAT, "it draws only floats")
    return TYPES[dtype]


@rule("RandomUniform", draws=True)
def _random_uniform(
    call: Call, *, shape: Any, dtype: int = 1, low: float = 0, high: float = 1, seed: Any = None
) -> Node:
    draws = maps.mapped(lambda x: low + (high - low) * x, *_uniform(call, shape, seed, 1))
    return in_type(draws, _float_type(dtype))


@rule("RandomNormal", draws=True)
def _random_normal(
    call: Call, *, shape: Any, dtype: int = 1, mean: float = 0, scale: float = 1, seed: Any = None
) -> Node:
    def term(radius: Expr, angle: Expr) -> Expr:  # Box and Muller's
        length = functions.sqrt(-2 * functions.log(1 - radius))
        return mean + scale * length * functions.sin(2 * math.pi * angle)

    return in_type(maps.mapped(term, *_uniform(call, shape, seed, 2)), _float_type(dtype))


@rule("RandomUniformLike", draws=True)
def _random_uniform_like(call: Call, x: Node, *, dtype: int = 0, **options: Any) -> Node:
    return _random_uniform(call, shape=x.shape, dtype=dtype or number_of(x.type), **options)


@rule("RandomNormalLike", draws=True)
def _random_normal_like(call: Call, x: Node, *, dtype: int = 0, **options: Any) -> Node:
    return _random_normal(call, shape=x.shape, dtype=dtype or number_of(x.type), **options)
