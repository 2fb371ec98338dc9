"""`keep_parameters=False`: freeing the parameters of a frozen model on a CPU.

Their values move to a mapped file, where they take memory only while they are read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.api.options import flag
from tilewright.build_lock import BUILD_LOCK
from tilewright.errors import ArgumentError
from tilewright.runtime import mapped_files


def is_asked(freeze: bool, keep_parameters: object) -> bool:
    if not (flag("keep_parameters", keep_parameters) or freeze):
        raise ArgumentError("keep_parameters=False is for a frozen model: ask for freeze too")
    return not keep_parameters


def refuse(*args: Any, **kwargs: Any) -> Any:
    raise ArgumentError("the parameters were freed by keep_parameters=False: load the model again")


def _can_release(x: Any) -> bool:
    if type(x) is not Parameter or not x.is_cpu or x.layout is not torch.strided:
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
        memory, starts = mapped_files.written([_bytes_of(x)] for x in parameters)
        for x, start in zip(parameters, starts, strict=True):
            flat = torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=start)
            x.data = flat.as_strided(x.shape, x.stride())
            x.detach = x.copy_ = refuse  # as `state_dict` and `load_state_dict` call them
    return True


def _bytes_of(x: Tensor) -> Any:
    return x.data.as_strided([x.numel()], [1]).view(torch.uint8).numpy()


def releasing(run: Callable[..., Any], example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A graph that first frees its parameters, since models of one class share it."""
    positions = [n for n, x in enumerate(example_inputs) if _can_release(x)]

    def released(*inputs: Any) -> Any:
        if any(_is_held(inputs[position]) for position in positions):
            release(inputs)
        return run(*inputs)

    return released
