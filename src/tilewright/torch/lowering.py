"""Teaching Inductor to call our kernels, and to write their inputs in the layouts they like."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import make_fallback, register_lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from tilewright.api.ahead import Precompiled
from tilewright.runtime.arrays import Shape
from tilewright.torch import kernels
from tilewright.torch.attention import launching
from tilewright.torch.graphs import attention, launches, nodes, vectors

# The calls of the graph that is being compiled.
TO_PRECOMPILE: ContextVar[list[Precompiled]] = ContextVar("to_precompile")


def _launch(
    *tensors: Any, site: str, shape: Shape, lacks_bias: bool, packs: bool, layouts: str = ""
) -> torch.Tensor:
    if lacks_bias:
        tensors = (*tensors[:2], None, *tensors[2:])
    return launches.launch(tensors, shape, site, packs, layouts)


extern_kernels.tilewright = _launch
extern_kernels.tilewright_attention = attention.launch
make_fallback(vectors.JOIN)


def _in_order(tensor: Any, order: Shape) -> Any:
    ranks = [order[::-1].index(axis) for axis in range(len(order))]
    return ir.ExternKernel.require_stride_order(tensor, ranks, allow_padding=True)


def _stored(tensor: Any, liked_order: Shape) -> Any:
    """In memory: as it lies if it is there already, and otherwise in the order that is liked."""
    is_free = not ir.is_storage_and_layout(tensor) or isinstance(
        tensor.get_layout(), ir.FlexibleLayout
    )
    if is_free and not isinstance(getattr(tensor, "data", None), ir.BaseView):
        tensor = _in_order(tensor, liked_order)
    return tensor


def _settled(tensor: Any) -> Any:
    tensor = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(tensor, freeze=True)
    return tensor


def _like(tensor: Any) -> torch.Tensor:
    """A fake tensor with the same strides."""
    with V.fake_mode:
        return ir.ir_node_to_tensor(tensor)


def _is_fixed(argument: Any) -> bool:
    """Whether Inductor's guards leave only its address open."""
    if isinstance(argument, torch.Tensor):
        return nodes.has_numbers(argument) and not argument.is_neg()
    return argument is None


@register_lowering(launches.LAUNCH, type_promotion_kind=None)
def _lower(tensors: Sequence[Any], shape: Sequence[Any], text: str, packs: bool) -> Any:
    node, site = V.graph.current_node, launches.site_of(text)
    result, placed = nodes.value(node), []
    for position, (tensor, traced) in enumerate(zip(tensors, node.args[0], strict=True)):
        if position in launches.activations_of(node):
            tensor = _in_order(tensor, kernels.channels_last_order(result.ndim))
        elif tensor is not None:
            is_operand = position > 1 and len(tensor.get_size()) == result.ndim
            order = site.order if is_operand else kernels.order_of(nodes.value(traced))
            tensor = _stored(tensor, order)
        placed.append(None if tensor is None else _settled(tensor))
    likes = [None if tensor is None else _like(tensor) for tensor in placed]
    precompiled = kernels.precompiled_call(site, likes, nodes.values(node.args[1]), packs)
    TO_PRECOMPILE.get([]).append(precompiled)
    is_fixed = all(map(_is_fixed, [*likes, *map(nodes.value, node.all_input_nodes)]))
    sizes, strides = map(convert_shape_to_inductor, (result.shape, result.stride()))
    given = [tensor for tensor in placed if tensor is not None]
    call = ir.ExternKernelAlloc(
        ir.FixedLayout(result.device, result.dtype, sizes, strides),
        given,
        kwargs={
            "site": text,
            "shape": list(shape),
            "lacks_bias": len(given) < len(placed),
            "packs": packs,
            "layouts": hashlib.sha256(repr(precompiled).encode()).hexdigest()[:32]
            if is_fixed
            else "",
        },
        python_kernel_name="extern_kernels.tilewright",
    )
    return ir.TensorBox.create(call)


@register_lowering(attention.LAUNCH, type_promotion_kind=None)
def _lower_attention(tensors: Sequence[Any], text: str) -> Any:
    placed = [
        None if x is None else _settled(_stored(x, kernels.order_of(nodes.value(traced))))
        for x, traced in zip(tensors, V.graph.current_node.args[0], strict=True)
    ]
    likes = [None if x is None else _like(x) for x in placed]
    TO_PRECOMPILE.get([]).append(launching.precompiled_call(likes, attention.options_of(text)))
    results = ir.FallbackKernel.create(attention.LAUNCH, placed, text)
    # The dispatcher would only add to a call's cost.
    results[0].inputs[0].python_kernel_name = "extern_kernels.tilewright_attention"
    return [ir.TensorBox.create(result) for result in results]
