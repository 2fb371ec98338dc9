"""`keep_parameters=False`: freeing the parameters of a frozen model.

On a CPU their values move to a mapped file, where they take memory only while they are read. On a
GPU, those that graphs read only to pack them move to the host's pinned memory, which kernels can
read too. So whatever meets a freed parameter later is slow, but right.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.api.options import flag
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError
from tilewright.runtime import mapped_files
from tilewright.runtime.pages import trim_heap

# A GPU's parameters that no call has read as they lie, and whether each has moved to the host.
_MOVABLE = WeakIdKeyDictionary()


def is_asked(freeze: bool, keep_parameters: object) -> bool:
    if not (flag("keep_parameters", keep_parameters) or freeze):
        raise ArgumentError("keep_parameters=False is for a frozen model: ask for freeze too")
    return not keep_parameters


def refuse(*args: Any, **kwargs: Any) -> Any:
    raise ArgumentError("the parameters were freed by keep_parameters=False: load the model again")


def _can_release(x: Any) -> bool:
    if type(x) is not Parameter or not (x.is_cpu or x.is_cuda) or x.layout is not torch.strided:
        return False
    is_dense = x.is_contiguous() or torch.empty_like(x, device="meta").stride() == x.stride()
    return is_dense and x.nbytes >= mapped_files.LEAST_BYTES and not x.is_inference()


def _is_held(x: Parameter) -> bool:
    return "detach" not in vars(x)


def release(inputs: Iterable[Any]) -> bool:
    """Whether there was any parameter to free among them. None is freed until all are written."""
    with BUILD_LOCK, _disable_current_modes(), torch.inference_mode(False):
        if not (parameters := [x for x in inputs if _can_release(x) and _is_held(x)]):
            return False
        if on_host := [x for x in parameters if x.is_cpu]:
            memory, starts = mapped_files.written([_bytes_of(x).numpy()] for x in on_host)
            for x, start in zip(on_host, starts, strict=True):
                _point(x, torch.frombuffer(memory, dtype=torch.uint8, count=x.nbytes, offset=start))
            trim_heap()
        for x in parameters:
            x.detach = x.copy_ = refuse  # as `state_dict` and `load_state_dict` call them
            if x.is_cuda:
                _MOVABLE[x] = False
    return True


def move(x: Tensor, is_read: bool) -> None:
    """Puts a released parameter on the host, or for good on its GPU if a plan's calls read it."""
    if x not in _MOVABLE:
        return
    if _MOVABLE[x] == is_read:
        with _disable_current_modes(), torch.inference_mode(False), torch.cuda.device(x.device):
            old = _bytes_of(x)
            new = old.clone() if is_read else _pinned(old)
            torch.cuda.synchronize()  # kernels of any stream may be reading the old memory
            _point(x, new)
    _MOVABLE[x] = True
    if is_read:
        del _MOVABLE[x]


def _pinned(flat: Tensor) -> Tensor:
    """A copy in the host's memory, as a tensor of the GPU."""
    copy = torch.empty(flat.shape, dtype=flat.dtype, device="cpu", pin_memory=True).copy_(flat)
    interface = {"shape": (*flat.shape,), "typestr": "|u1", "data": (copy.data_ptr(), False)}
    view = SimpleNamespace(__cuda_array_interface__=interface | {"version": 2}, owner=copy)
    return torch.as_tensor(view, device=flat.device)


def _bytes_of(x: Tensor) -> Tensor:
    return x.data.as_strided([x.numel()], [1]).view(torch.uint8)


def _point(x: Tensor, flat: Tensor) -> None:
    x.data = flat.view(x.dtype).as_strided(x.shape, x.stride())


def releasing(run: Callable[..., Any], example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A graph that first frees its parameters, since models of one class share it."""
    positions = [n for n, x in enumerate(example_inputs) if _can_release(x)]

    def released(*inputs: Any) -> Any:
        if any(_is_held(inputs[position]) for position in positions):
            release(inputs)
        return run(*inputs)

    return released
