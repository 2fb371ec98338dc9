"""The operators in `torch.ops.tilewright`, and their derivatives.

A convolution and its two gradients are each other's derivatives, so every order is covered.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilewright.api.derivatives import CONVOLUTION_GRADIENTS
from tilewright.api.sites import Site
from tilewright.errors import ArgumentTypeError, KernelError
from tilewright.runtime.arrays import Shape
from tilewright.torch import kernels, reporting, support
from tilewright.torch.kernels import (
    CONV,
    DATA_GRADIENT,
    GRADIENTS,
    MATMUL,
    TRANSPOSE,
    WEIGHT_GRADIENT,
    Window,
    order_of,
)

LIBRARY = torch.library.Library("tilewright", "DEF")


class Call(NamedTuple):
    """All of an operation but its tensors. `order` is the result's, and `shape` a gradient's."""

    operation: str
    order: Shape
    window: Window = Window()
    shape: Shape = ()


@lru_cache(4096)
def _kernel(operation: str, order: Shape, window: Window) -> kernels.Kernel:
    return kernels.Kernel(Site(operation, order, *window))


def launch(call: Call, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    kernel = _kernel(*call[:3])
    result = kernel(a, b, shape=call.shape) if call.shape else kernel(a, b, bias)
    if reporting.RECORDINGS:
        flops = kernels.flops(call.operation, a.shape, b.shape, result.shape)
        reporting.announce_kernel(call.operation, flops)
    return result


def compute(call: Call, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """The operator's result, without the dispatcher's cost where nothing needs to see it."""
    if support.is_traced(a, b):
        return getattr(torch.ops.tilewright, call.operation)(a, b, *_flattened(call, bias))
    if support.needs_gradient(a, b, bias):
        return _Differentiable.apply(a, b, bias, call)
    return launch(call, a, b, bias)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        _remember(context, call, a, b, bias)
        return launch(call, a, b, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(context, gradient)


def _remember(context: Any, call: Call, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    """Each factor is kept only for the other's gradient."""
    context.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    context.call, context.layer = call, reporting.current_layer()
    context.layouts = [(tuple(t.shape), order_of(t)) if t.requires_grad else None for t in (a, b)]
    context.bias_shape = bias.shape if bias is not None and bias.requires_grad else None


def _backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    if reporting.RECORDINGS:
        with reporting.scope(layer=context.layer):
            return _gradients(context, gradient)
    return _gradients(context, gradient)


def _gradients(context: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    call, (a, b), (a_layout, b_layout) = context.call, context.saved_tensors, context.layouts
    of_a = of_b = of_bias = None
    if call.operation == MATMUL:
        if a_layout:
            of_a = _product(Call(MATMUL, kernels.plain_order(g.ndim)), g, b.mT)
            of_a = of_a.sum_to_size(a_layout[0])
        if b_layout:
            of_b = _matrix_gradient(a, g, *b_layout)
        if context.bias_shape is not None:
            of_bias = g.sum_to_size(context.bias_shape)
    else:
        named, rules = {"a": a, "b": b, "g": g}, CONVOLUTION_GRADIENTS[call.operation]
        of_a, of_b = (
            layout and _convolution(operation, named[left], named[right], call.window, *layout)
            for (operation, left, right), layout in zip(rules, context.layouts, strict=True)
        )
        if context.bias_shape is not None:
            of_bias = g.sum([0, *range(2, g.ndim)])
    return of_a, of_b, of_bias, *[None] * (len(context.needs_input_grad) - 3)


def _convolution(
    operation: str, a: Tensor, b: Tensor, window: Window, shape: Shape, order: Shape
) -> Tensor:
    call = Call(operation, order, window, shape if operation in GRADIENTS else ())
    return _product(call, a, b)


def _matrix_gradient(a: Tensor, g: Tensor, shape: Shape, order: Shape) -> Tensor:
    if len(shape) > 2:
        return _product(Call(MATMUL, kernels.plain_order(g.ndim)), a.mT, g).sum_to_size(shape)
    rows = a.reshape(-1, shape[0]).T, g.reshape(-1, shape[1])
    return _product(Call(MATMUL, order), *rows)


def _product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """One that a backward pass needs."""
    reason = support.gradient_refusal(a, b)
    try:
        if not reason:
            return compute(call, a, b)
    except (ArgumentTypeError, KernelError) as error:  # autograd's zeros may have no memory
        reason = str(error)
    return reporting.leave(reason, _by_pytorch, (call, a, b))


def _by_pytorch(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """PyTorch pads both ends alike, so here the padding is explicit."""
    if call.operation == MATMUL:
        return a @ b
    stride, pairs, dilation, groups = call.window
    padding, none = [end for pair in reversed(pairs) for end in pair], [0] * len(pairs)
    options = stride, none, dilation, False, none, groups
    pad, backward = torch.nn.functional.pad, torch.ops.aten.convolution_backward
    if call.operation == CONV:
        return torch.convolution(pad(a, padding), b, None, *options)
    like = torch.zeros((), dtype=a.dtype, device=a.device).expand(call.shape)
    if call.operation == WEIGHT_GRADIENT:
        return backward(a, pad(b, padding), like, None, *options, (False, True, False))[1]
    padded = backward(a, pad(like, padding), b, None, *options, (True, False, False))[0]
    return pad(padded, [-end for end in padding])


def _flattened(call: Call, bias: Tensor | None) -> tuple[Any, ...]:
    """The operator's arguments after its two factors."""
    if call.operation == MATMUL:
        return bias, call.order
    stride, pairs, dilation, groups = call.window
    third = call.shape if call.operation in GRADIENTS else bias
    return third, stride, [end for pair in pairs for end in pair], dilation, groups, call.order


def _gathered(operation: str, args: Sequence[Any]) -> tuple[Call, Tensor, Tensor, Tensor | None]:
    a, b, third, *options, order = args
    ranks = (a.ndim, b.ndim)
    torch._check_type(
        a.dtype == b.dtype and a.dtype in support.FLOATS,
        lambda: f"the inputs need one type of 16 to 64-bit float, not {a.dtype} and {b.dtype}",
    )
    torch._check(min(ranks) >= 2, lambda: f"the inputs need at least two axes, not {ranks}")
    torch._check(
        sorted(order) == list(range(max(ranks))),
        lambda: f"order must name each of the result's {max(ranks)} axes once, not {order}",
    )
    window = Window()
    if options:
        stride, ends, dilation, groups = options
        torch._check(len(ends) % 2 == 0, lambda: f"padding needs two ends an axis, not {ends}")
        pairs = tuple(zip(ends[::2], ends[1::2], strict=True))
        window = Window(tuple(stride), pairs, tuple(dilation), groups)
    shape, bias = (tuple(third), None) if operation in GRADIENTS else ((), third)
    return Call(operation, tuple(order), window, shape), a, b, bias


def _real(operation: str, *args: Any) -> Tensor:
    return launch(*_gathered(operation, args))


def _fake(operation: str, *args: Any) -> Tensor:
    call, a, b, _ = _gathered(operation, args)
    shape = kernels.result_shape(operation, a, b, call.window, call.shape)
    return a.new_empty_strided(shape, kernels.strides_in(call.order, shape))


def _flops(operation: str, a: Shape, b: Shape, *others: Any, out_shape: Shape) -> int:
    return kernels.flops(operation, a, b, out_shape)


def _set_up(operation: str, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _remember(ctx, *_gathered(operation, inputs))


def _under_autocast(operation: str, device_type: str, *args: Any) -> Tensor:
    count = 2 if operation in GRADIENTS else 3
    tensors = support.autocast(args[:count], device_type)
    with torch.autocast(device_type, enabled=False):
        return getattr(torch.ops.tilewright, operation)(*tensors, *args[count:])


_WINDOW = "int[] stride, int[] padding, int[] dilation, int groups"
for _name, _inputs in {
    CONV: f"Tensor x, Tensor w, Tensor? bias, {_WINDOW}",
    TRANSPOSE: f"Tensor x, Tensor w, Tensor? bias, {_WINDOW}",
    DATA_GRADIENT: f"Tensor grad_y, Tensor w, SymInt[] x_shape, {_WINDOW}",
    WEIGHT_GRADIENT: f"Tensor grad_y, Tensor x, SymInt[] w_shape, {_WINDOW}",
    MATMUL: "Tensor a, Tensor b, Tensor? bias",
}.items():
    LIBRARY.define(f"{_name}({_inputs}, int[] order) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
    for _device in ("cpu", "cuda"):
        LIBRARY.impl(_name, partial(_real, _name), _device.upper())
        LIBRARY.impl(_name, partial(_under_autocast, _name, _device), f"Autocast{_device.upper()}")
    torch.library.register_fake(f"tilewright::{_name}", partial(_fake, _name), lib=LIBRARY)
    torch.library.register_autograd(
        f"tilewright::{_name}", _backward, setup_context=partial(_set_up, _name), lib=LIBRARY
    )
    register_flop_formula(getattr(torch.ops.tilewright, _name))(partial(_flops, _name))
