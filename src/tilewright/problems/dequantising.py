"""What a quantised factor stands for: as a map into a workspace, or as a product's prologue."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.ir.expr import Expr, Op
from tilewright.ir.rewrite import substitute
from tilewright.ir.types import F16, S4, S16, S32, Type
from tilewright.ir.values import binary
from tilewright.problems.access import Access
from tilewright.problems.arithmetic.numbers import convert
from tilewright.problems.factors import Factor, sum_type
from tilewright.problems.operations import Map, Prologue
from tilewright.problems.result import epilogue_input
from tilewright.problems.steps import Steps
from tilewright.problems.stored import Stored
from tilewright.tensor.tile import index_of
from tilewright.tensor.view import View


def ready_to_multiply(factor: Factor, product: Type, steps: Steps) -> Stored:
    """The factor's values, or a workspace that a new step fills with what they stand for."""
    values = factor.values
    plain = factor.scale is None and factor.zero_point is None and factor.nibble is None
    converts_on_load = product.is_integer or (product is F16 and not values.type.is_integer)
    if plain and not factor.function and (values.type is product or converts_on_load):
        return values
    stored_type = S16 if product is S32 else product
    prepared = steps.workspace(f"{values.name}_dequantised", values, stored_type)
    access = Access.elementwise(prepared.name, prepared)
    whole = prologue(factor, product, access)
    assert whole
    steps.add(Map(access.loops, whole.inputs, access.view(prepared), whole.function))
    return prepared


def prologue(factor: Factor, product: Type, access: Access) -> Prologue | None:
    """What the factor stands for, at the places that an access reads, if it can be said there."""
    shares = factor.group_size > 1
    if (shares or factor.packed_axis is not None) and (access.moves or access.grouped):
        return None
    inputs = _value_views(factor, replace(access, role=factor.values.name))
    if shares:
        k = access.axes[-2]
        access = replace(access, moves={k: index_of(k) // factor.group_size})
    inputs += map(access.broadcast_view, factor.tensors[1:])
    if factor.function:
        leaves = [epilogue_input(number, view.type) for number, view in enumerate(inputs)]
        term = factor.function.term
        return Prologue(
            tuple(inputs), lambda *x: substitute(term, dict(zip(leaves, x, strict=True))), True
        )
    return Prologue(tuple(inputs), _dequantiser(factor, sum_type(product)))


def _value_views(factor: Factor, access: Access) -> list[View]:
    """A map's function sees no index, so packed bytes come twice: at even places, and at odd."""
    values, axis = factor.values, factor.packed_axis
    if axis is None:
        return [access.view(values)]
    dim = access.axes[axis]
    halved = replace(access, moves={dim: index_of(dim) // 2})
    pairs, parity = halved.view(values.resized(axis, values.shape[axis] // 2)), index_of(dim) % 2
    return [pairs.where("even", parity, 1), pairs.where("odd", 1 - parity, 1)]


def _dequantiser(factor: Factor, type_: Type) -> Callable[..., Expr]:
    def dequantise(value: Expr, *loaded: Expr) -> Expr:
        pending = iter(loaded)
        if factor.packed_axis is not None:
            value = convert(value, S32) | binary(Op.SHR, convert(next(pending), S32), 4)
        scale, zero_point = (
            next(pending) if isinstance(p, Stored) else p for p in (factor.scale, factor.zero_point)
        )
        if factor.nibble is not None:
            value = convert(value, S32) & 15
            value = (value ^ 8) - 8 if factor.nibble is S4 else value
        value = convert(value, type_)
        if zero_point is not None:
            value = value - convert(zero_point, type_)
        return value if scale is None else value * convert(scale, type_)

    return dequantise
