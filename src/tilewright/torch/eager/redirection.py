"""Running a model's own code as it is, with its convolutions, matmuls and attention on our kernels.

This serves training, and whatever Dynamo does not capture. Nothing is traced, so nothing can be
missed; nor is anything fused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _len_torch_function_stack,
    _pop_mode_temporarily,
)
from torch.utils._device import DeviceContext

from tilewright.torch import functional, patches, reporting, support
from tilewright.torch.attention import function as attention
from tilewright.torch.attention import layers

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _addmm(*args: Any, **kwargs: Any) -> Tensor:
    if kwargs or [getattr(x, "ndim", 0) for x in args] != [1, 2, 2]:
        return torch.addmm(*args, **kwargs)
    bias, a, b = args
    return functional.linear(a, b.t(), bias)


_OURS: dict[Any, Callable[..., Tensor]] = {
    getattr(torch._C._VariableFunctions, name): getattr(functional, name)
    for name in (f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
} | {torch._C._nn.linear: functional.linear, torch.addmm: _addmm}
_OURS |= {attention.PYTORCHS: attention.routed, layers.MULTI_HEAD: layers.multi_head}

# The position of each function's `dropout_p`.
_DROPOUTS = {attention.PYTORCHS: 4, layers.MULTI_HEAD: 10}
_MAY_RUN_AGAIN = "it has dropout, and may be in a reentrant checkpoint, which PyTorch runs again"


class Redirection(TorchFunctionMode):
    """Within it, PyTorch's functions for convolutions, linear layers and attention call ours."""

    def __init__(self, is_training: bool) -> None:
        super().__init__()
        self._is_training = is_training

    def __enter__(self) -> Any:
        self._hooks = _saved_tensor_hooks(False)
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the graph is rewritten instead
            return func(*args, **(kwargs or {}))
        if (hooks := _saved_tensor_hooks(False)) and hooks != self._hooks:
            _redirect_unpacking(*hooks)
        if func in _DROPOUTS and self._is_training and not torch.is_grad_enabled():
            # That second run is not redirected, and both have to drop the same weights.
            kwargs, position = kwargs or {}, _DROPOUTS[func]
            if args[position] if len(args) > position else kwargs.get("dropout_p"):
                return reporting.leave(_MAY_RUN_AGAIN, partial(func, **kwargs), args)
        return _OURS.get(func, func)(*args, **(kwargs or {}))


def _redirect_unpacking(pack: Any, unpack: Any) -> None:
    """For an activation checkpoint inside the model, which runs its code again as it unpacks.

    That is in the backward pass, and it must save the same tensors as the first run did.
    """
    if not isinstance(unpack, _Unpacking):
        torch._C._autograd._pop_saved_tensors_default_hooks()
        torch._C._autograd._push_saved_tensors_default_hooks(pack, _Unpacking(unpack))


class _Unpacking:
    def __init__(self, unpack: Callable[[Any], Tensor]) -> None:
        self._unpack = unpack

    def __call__(self, packed: Any) -> Tensor:
        with Redirection(is_training=True):
            return self._unpack(packed)


def _modes() -> Sequence[object]:
    return _get_current_function_mode_stack() if _len_torch_function_stack() else ()


def lifted() -> contextlib.AbstractContextManager[Any]:
    """Within it there is no redirection, where one of the model's methods had entered one."""
    modes = _modes()
    is_inside = modes and type(modes[-1]) is Redirection
    return _pop_mode_temporarily() if is_inside else contextlib.nullcontext()


def has_foreign_mode() -> bool:
    """Whether someone else's function mode expects to see PyTorch's functions being called."""
    return not {DeviceContext, Redirection}.issuperset(map(type, _modes()))


def can_enter(encoders: Iterable[nn.Module]) -> bool:
    """Not twice, nor where a function mode would change what the model computes.

    Under one, an `nn.TransformerEncoder` in inference no longer gives zeros at padded positions.
    """
    for encoder in encoders:
        is_learning = encoder.training or support.needs_gradient(*encoder.layers[0].parameters())
        if encoder.use_nested_tensor and not is_learning:
            return False
    return all(type(mode) is DeviceContext for mode in _modes()) and not patches.replaced_names()
