"""The operations on one array: reduce and reorder."""

from __future__ import annotations

from typing import Any

from tilewright.api import options
from tilewright.api.binding import Binding, shape_of
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.types import BOOL, F32, S32
from tilewright.problems import reduction
from tilewright.problems import reorder as reordering
from tilewright.problems.dimensions import anonymous
from tilewright.problems.stored import Stored
from tilewright.runtime.recipes import Recipe
from tilewright.tiles.combine import Combine


def _source(binding: Binding) -> Stored:
    x = binding.tensor("x")
    if binding.type_of("x") is BOOL:
        raise ArgumentTypeError("x has type bool, but it must hold numbers")
    return x


def reduce(binding: Binding, axis: Any, op: Any) -> Recipe:
    x = _source(binding)
    op = options.choice("op", op, ("sum", "mean", "max", "min"))
    given = range(x.rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    named = [options.integer("axis", entry) for entry in given]
    if any(not -x.rank <= entry < x.rank for entry in named):
        raise ArgumentError(f"axis {axis} is out of range for x of shape {x.shape}")
    axes = tuple(sorted({entry % x.rank for entry in named}))
    if len(axes) < len(named):
        raise ArgumentError(f"axis {axis} names an axis twice")
    if op in ("max", "min") and any(x.shape[entry] == 0 for entry in axes):
        raise ArgumentError(f"x of shape {x.shape} has no {op} along the empty axis {axis}")
    type_ = x.type
    if op == "mean" and type_.is_integer:
        type_ = F32
    elif op in ("sum", "mean") and type_.bits == 8:
        type_ = S32 if type_.is_integer else F32
    result = binding.result(tuple(n for i, n in enumerate(shape_of(x)) if i not in axes), type_)
    combine = Combine.SUM if op == "mean" else Combine(op)
    return binding.recipe(reduction.reduce, x, axes, combine, op == "mean", result)


def reorder(binding: Binding, layout: Any) -> Recipe:
    x, tag = _source(binding), options.text("layout", layout)
    shape = shape_of(x)
    wanted = reordering.named_layout(tag, x.type, shape)
    order = [anonymous(x.rank).index(block.dim) for block in reversed(wanted.blocks)]
    has_strides = binding.first_framework.has_strides or order == sorted(order)
    if len(order) == x.rank and has_strides:
        result = binding.result(shape, x.type, order=order)
    else:
        result = binding.result(shape, x.type, layout=tag)
    return binding.recipe(reordering.reorder, x, result)
