"""`torch.ops.tilewright.attention`, and its derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilewright.errors import ArgumentTypeError, KernelError
from tilewright.torch import reporting, support, work
from tilewright.torch.attention import launching, unfused
from tilewright.torch.attention.launching import Options
from tilewright.torch.operators import LIBRARY

_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed"
_OPTIONS = "float dropout_p, str? causal, float? scale"
LIBRARY.define(
    f"attention({_TENSORS}, {_OPTIONS}, int[]? order) -> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
LIBRARY.define(
    f"attention_backward({_TENSORS}, Tensor grad, Tensor result, Tensor lse, {_OPTIONS},"
    " bool of_mask) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
FORWARD = torch.ops.tilewright.attention.default
BACKWARD = torch.ops.tilewright.attention_backward.default


def gathered(op: Any, args: Sequence[Any]) -> tuple[Sequence[Any], Options]:
    """The tensors and the options among an operator's arguments."""
    dropout_p, causal, scale, last = args[-4:]
    if op is BACKWARD:
        return args[:-4], Options(dropout_p, causal, scale, None, True, last)
    return args[:-4], Options(dropout_p, causal, scale, last and tuple(last), False, True)


def _launch(tensors: Sequence[Any], options: Options) -> Sequence[Tensor]:
    results = launching.launch(tensors, options)
    if reporting.RECORDINGS:
        reporting.announce_kernel(
            work.ATTENTION, work.attention_flops(tensors, options.is_backward)
        )
    return results


def attend(tensors: Sequence[Any], options: Options) -> Tensor:
    """The result, without the dispatcher's cost where nothing needs to see it."""
    if support.is_traced(*tensors):
        return FORWARD(*tensors, *options[:4])[0]
    if support.needs_gradient(*tensors):
        return _Differentiable.apply(*tensors, options)
    return _launch(tensors, options)[0]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *args: Any) -> Tensor:
        tensors, options = args[:-1], args[-1]
        results = _launch(tensors, Options(*options[:4], False, True))  # type: ignore[call-arg]
        _remember(context, tensors, options, results)
        return results[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(context, gradient)


def _remember(context: Any, tensors: Sequence[Any], options: Options, results: Any) -> None:
    context.save_for_backward(*tensors, *results)
    context.options, context.layer = options, reporting.current_layer()


def _backward(context: Any, gradient: Tensor, of_lse: None = None) -> tuple[Tensor | None, ...]:
    *inputs, result, lse = context.saved_tensors
    needed = context.needs_input_grad
    options = context.options._replace(order=None, is_backward=True, has_extra=needed[3])
    if gradient.stride(-1) != 1:  # as after `sum`: a GPU could not copy it by tiles
        gradient = gradient.contiguous()
    tensors = (*inputs, gradient, result, lse)
    if reporting.RECORDINGS:
        with reporting.scope(layer=context.layer):
            found = _gradients(tensors, options)
    else:
        found = _gradients(tensors, options)
    return *found, *[None] * (len(needed) - len(found))


def _gradients(tensors: Sequence[Any], options: Options) -> Sequence[Tensor]:
    reason = support.gradient_refusal(tensors[5])
    if support.needs_gradient(*tensors):
        reason = "attention's gradients are to be differentiated again"
    try:
        if not reason and support.is_traced(*tensors):
            return BACKWARD(*tensors, *options[:3], options.has_extra)  # type: ignore[no-any-return]
        if not reason:
            return _launch(tensors, options)
    except (ArgumentTypeError, KernelError) as error:  # autograd's zeros may have no memory
        reason = str(error)
    return reporting.leave(reason, unfused.gradients, (tensors, options))  # type: ignore[no-any-return]


def _set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    _remember(ctx, *gathered(FORWARD, inputs), output)


def _real(op: Any, *args: Any) -> Sequence[Tensor]:
    return _launch(*gathered(op, args))


def _fake(op: Any, *args: Any) -> Sequence[Tensor]:
    results = launching.fake(*gathered(op, args))
    return tuple(results) if op is FORWARD else results


def _flops(op: Any, *args: Any, **keywords: Any) -> Any:
    return work.attention_flops(args, op is BACKWARD)


for _op in (FORWARD, BACKWARD):
    for _key in ("CPU", "CUDA"):
        LIBRARY.impl(_op, partial(_real, _op), _key)
    torch.library.register_fake(_op, partial(_fake, _op), lib=LIBRARY)
    register_flop_formula(_op.overloadpacket, get_raw=True)(partial(_flops, _op))
torch.library.register_autograd(FORWARD, _backward, setup_context=_set_up, lib=LIBRARY)
