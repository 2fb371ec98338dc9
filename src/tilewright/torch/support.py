"""What our kernels can take, and the reason where they cannot."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from tilewright.errors import ArgumentError, DeviceError
from tilewright.runtime.machines import machine_for
from tilewright.torch import reporting
from tilewright.torch.kernels import device_named, hint

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PLAIN = (Tensor, torch.nn.Parameter)
ACCEPTED = (*PLAIN, FakeTensor, FunctionalTensor)
RECORDS_GRADIENTS = "gradients are being recorded"


def narrow_format(weights: object, freeze: bool, parameters: Iterable[Tensor]) -> str | None:
    """The checked `weights=`."""
    if weights is None:
        return None
    from tilewright.graph.quantizing import checked_format

    if not freeze:
        raise ArgumentError("weights= is for a frozen model: ask for freeze too")
    if any(x.is_inference() for x in parameters):
        raise ArgumentError(
            "weights= cannot follow parameters that were made under torch.inference_mode(): "
            "load the model outside it"
        )
    return checked_format("weights", weights)


def refusal(tensors: Sequence[Tensor]) -> str | None:
    """Why a product of these, and its bias, is left to PyTorch."""
    first = tensors[0]
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "a tensor is sparse or nested"
        if tensor.dtype != first.dtype or tensor.device != first.device:
            return "the tensors differ in type or device"
        if not hint(tensor.numel()):
            return "a tensor is empty"
    if first.dtype not in FLOATS:
        return f"{first.dtype} is not supported"
    return device_refusal(first.device)


@cache
def device_refusal(place: torch.device) -> str | None:
    device = device_named(place)
    if device.kind not in ("cpu", "cuda"):
        return f"there is no target for the device {device.kind}"
    try:
        target = machine_for(None, device, to_run=True).native
        return None if target and target.toolchain else f"{device} has no compiler"
    except DeviceError as error:
        message = f"tilewright leaves all work on {device} to PyTorch: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return str(error)


def transform_refusal() -> str | None:
    """Why nothing can be taken at this moment."""
    if torch._C._are_functorch_transforms_active():
        return "it runs under a torch.func transform"
    if forward_ad._current_level >= 0:
        return "it runs under forward-mode differentiation"
    if torch._C._get_tracing_state():
        return "it runs under torch.jit.trace"
    return None


def gradient_refusal(*tensors: Tensor) -> str | None:
    """Why a backward pass cannot give these to our kernels."""
    if any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
        return "the gradients are batched"
    return transform_refusal()


def is_watched() -> bool:
    """Whether a tracer or a mode has to see each operation, so that none may go round it."""
    return bool(torch._C._len_torch_dispatch_stack() > len(reporting.RECORDINGS))


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a call on these has to go through an operator, for a tracer or a mode to see."""
    if torch.compiler.is_compiling() or is_watched():
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator would double the cost)
        if tensor is not None and type(tensor) not in PLAIN:
            return True
    return False


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def autocast(tensors: Sequence[Tensor | None], device_type: str) -> list[Tensor | None]:
    """The tensors in the type that `torch.autocast` multiplies in."""
    dtype = torch.get_autocast_dtype(device_type)
    return [t.to(dtype) if t is not None and t.dtype in FLOATS[:3] else t for t in tensors]
