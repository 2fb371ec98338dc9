"""`optimize`, which makes a model's twin: the same classes, tensors and hooks, and our forwards."""

from __future__ import annotations

import copy
import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from tilewright.api.options import flag
from tilewright.errors import ArgumentError, ArgumentTypeError
from tilewright.torch.eager import state
from tilewright.torch.eager.blocks import Block, is_opaque
from tilewright.torch.eager.forwards import (
    Convolution,
    Forward,
    Linear,
    Transposed,
)
from tilewright.torch.eager.hugging_face import SelfHooking, hooks_itself

Model = TypeVar("Model", bound=nn.Module)

_LAYERS: dict[type, type[Forward]] = {
    nn.Linear: Linear,
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), Convolution),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), Transposed),
}


def optimize(model: Model, freeze: bool = False) -> Model:
    """A model to use in place of this one, whose convolutions and matmuls run in tilewright.

    It has the same class, outputs and `state_dict` keys, and shares the parameters, buffers and
    hooks of `model`, which is not changed. Weights are read on every call.

    Args:
        model: Any module. Wrap the result, and not `model`, in DistributedDataParallel or FSDP.
        freeze: Takes a copy of the weights, with batch norms folded in and packed, for inference
            only. The model must be in `eval()` mode.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if is_opaque(model):
        raise ArgumentError(
            "model is scripted or compiled, or its forward has been replaced: "
            "pass the module that it was made from"
        )
    if flag("freeze", freeze) and model.training:
        raise ArgumentError("freeze is for inference, but model is training: call model.eval()")
    twins: dict[int, nn.Module] = {}
    result: Model = state.duplicate(model, is_opaque, twins)
    own = set(map(id, twins.values()))
    copies: dict[int, torch.Tensor] = {}
    for path, module in result.named_modules():
        if id(module) in own:
            vars(module).pop("forward", None)
            if kind := _kind_of(module):
                vars(module)["forward"] = kind(module, path, freeze)
            if freeze:
                _take_copies(module, copies)
    originals = [each for each in model.modules() if hooks_itself(each) and id(each) in twins]
    pairs = [(twins[id(each)], weakref.ref(each)) for each in originals]
    for twin, _ in pairs:
        if isinstance(twin.forward, SelfHooking):
            twin.forward.pairs = pairs
    return result


def _kind_of(module: nn.Module) -> type[Forward] | None:
    class_ = type(module)
    for layer, kind in _LAYERS.items():
        methods = [name for name in ("forward", "_conv_forward") if hasattr(layer, name)]
        if isinstance(module, layer) and all(
            getattr(class_, name) is getattr(layer, name) for name in methods
        ):
            return kind
    weights = (
        tensor
        for each in module.modules()
        if not isinstance(each, nn.Embedding)
        for tensor in (*each.parameters(recurse=False), *each.buffers(recurse=False))
    )
    has_weights = any(nn.parameter.is_lazy(weight) or weight.ndim > 1 for weight in weights)
    is_called = class_.forward is not nn.Module.forward
    is_called &= not isinstance(module, nn.utils.parametrize.ParametrizationList)
    if not (has_weights and is_called):
        return None
    return SelfHooking if hooks_itself(module) else Block


def _take_copies(module: nn.Module, copies: dict[int, torch.Tensor]) -> None:
    """Tied weights stay tied."""

    def copy_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is not None and id(tensor) not in copies:
            made = tensor.detach().clone()
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = nn.Parameter(made, requires_grad=False) if is_parameter else made
        return None if tensor is None else copies[id(tensor)]

    attributes = vars(module)
    for name in ("_parameters", "_buffers"):
        attributes[name] = {key: copy_of(tensor) for key, tensor in attributes[name].items()}
    attributes["_load_state_dict_post_hooks"] = copy.copy(module._load_state_dict_post_hooks)
    module.register_load_state_dict_post_hook(_forget)


def _forget(module: nn.Module, incompatible_keys: Any) -> None:
    vars(module)["_tilewright_load"] = object()  # which the modules around it will notice
    if isinstance(forward := vars(module).get("forward"), Forward):
        forward.forget()
