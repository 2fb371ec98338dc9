"""Functions that stand in for PyTorch's. What ours cannot take goes to PyTorch's own, which also
raises its usual error for a wrong argument."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.api import options
from tilewright.errors import ArgumentError, ArgumentTypeError, KernelError
from tilewright.problems.geometry import PaddingMode
from tilewright.runtime.tables import remember
from tilewright.torch import kernels, reporting, support
from tilewright.torch.kernels import CONV, MATMUL, TRANSPOSE, Window
from tilewright.torch.operators import Call, compute
from tilewright.torch.support import ACCEPTED

PerAxis: TypeAlias = int | Sequence[int]

_MAX_SIGNATURES = 4096
_PYTORCHS = {
    CONV: (torch.conv1d, torch.conv2d, torch.conv3d),
    TRANSPOSE: (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
}
_LINEAR = torch._C._nn.linear  # `nn.functional.linear` may have been patched to lead here

_calls: dict[Hashable, Call | str] = {}  # or the reason why there is none


class _Refused(Exception):
    pass


def _attempt(
    state: Callable[..., Call], tensors: Sequence[Any], settings: tuple[Any, ...]
) -> Tensor | str:
    """The result, or why there is none. `state` checks a new signature, and gives its call."""
    given = [tensor for tensor in tensors if tensor is not None]
    if torch.compiler.is_compiling():
        if given[0].device.type not in ("cpu", "cuda") or given[0].dtype not in support.FLOATS:
            return "the type or the device is not supported"
        return compute(state(*tensors, *settings), *tensors)
    if tensors[0] is None or tensors[1] is None or any(type(t) not in ACCEPTED for t in given):
        return "an argument is not a plain tensor"
    if reason := support.transform_refusal():
        return reason
    if torch._C._is_any_autocast_enabled():
        device_type = given[0].device.type
        if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
            tensors = support.autocast(tensors, device_type)
            given = [tensor for tensor in tensors if tensor is not None]
    try:
        key: Any = (
            state,
            *settings,
            *[(t.shape, t.stride(), t.dtype, t.device, t.layout) for t in given],
        )
        call = _calls.get(key)
    except (TypeError, RuntimeError):  # a list or a symbol, or a tensor with no strides
        key = call = None
    try:
        if call is None:
            call = support.refusal(given) or state(*tensors, *settings)
            if key is not None:
                remember(_calls, key, call, _MAX_SIGNATURES)
        return call if isinstance(call, str) else compute(call, *tensors)
    except (_Refused, ArgumentError, ArgumentTypeError) as error:
        return str(error)
    except KernelError as error:
        return remember(_calls, key, f"no kernel could be built: {error}", _MAX_SIGNATURES)


def _per_axis(value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(values) not in (1, rank) or not all(isinstance(n, numbers.Integral) for n in values):
        raise _Refused(f"{value!r} is not an integer for each axis")
    return tuple([int(n) for n in values]) * (rank // len(values))


def _padding(padding: Any, weight: Tensor, stride: Any, dilation: Any) -> list[tuple[int, int]]:
    rank = weight.ndim - 2
    if padding == "same" and _per_axis(stride, rank) == (1,) * rank:
        columns = zip(weight.shape[2:], _per_axis(dilation, rank), strict=True)
        totals = [step * (taps - 1) for taps, step in columns]
        return [(total // 2, total - total // 2) for total in totals]
    return [(ends, ends) for ends in _per_axis(0 if padding == "valid" else padding, rank)]


def _state_convolution(x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Call:
    operation, rank, stride, padding, dilation, extra, groups = settings
    transposed = operation == TRANSPOSE
    if not x.ndim == w.ndim == rank + 2 or (transposed and isinstance(padding, str)):
        raise _Refused("the arguments do not suit this convolution")
    pairs = _padding(padding, w, stride, dilation)
    stride, dilation, extra = [_per_axis(each, rank) for each in (stride, dilation, extra)]
    for more, step, gap in zip(extra, stride, dilation, strict=True):
        if not 0 <= more < max(step, gap):
            raise _Refused("output_padding is out of range")
    if torch.compiler.is_compiling():
        is_last = rank > 1 and any(t.stride(1) == 1 and t.stride(-1) != 1 for t in (x, w))
    else:
        widest = [after for _, after in pairs]
        is_last = _is_channels_last(x, w, bias, stride, widest, dilation, transposed, extra, groups)
    ends = [(before, after - more) for (before, after), more in zip(pairs, extra, strict=True)]
    order = kernels.channels_last_order if is_last else kernels.plain_order
    return Call(operation, order(rank + 2), Window(stride, tuple(ends), dilation, groups))


def _is_channels_last(x: Tensor, w: Tensor, *options: Any) -> bool:
    """Whether PyTorch's own result is. Asking makes its checks, too."""
    with torch.no_grad():
        try:
            backend = torch._C._select_conv_backend(x, w, *options)
        except (RuntimeError, TypeError) as error:
            raise _Refused(str(error)) from None
        if x.ndim == 3:
            x, w = x.contiguous().unsqueeze(2), w.unsqueeze(2)
        layout = torch._C._conv_determine_backend_memory_format(x, w, backend)
    return bool(layout != torch.contiguous_format)


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    """`settings` are the operation, rank, stride, padding, dilation, output padding and groups."""
    operation, rank, stride, padding, dilation, extra, groups = settings
    is_unbatched = isinstance(x, Tensor) and x.ndim == rank + 1
    result = _attempt(_state_convolution, (x[None] if is_unbatched else x, w, bias), settings)
    if not isinstance(result, str):
        return result[0] if is_unbatched else result
    rest = (dilation, groups) if operation == CONV else (extra, groups, dilation)
    theirs = _PYTORCHS[operation][rank - 1]
    return reporting.leave(result, theirs, (x, w, bias, stride, padding, *rest))


def _conv_function(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
    ) -> Tensor:
        """As in `torch.nn.functional`, with the `padding_mode` of the `torch.nn` layers."""
        if padding_mode != "zeros":
            options.choice("padding_mode", padding_mode, [mode.value for mode in PaddingMode])
            try:
                pairs = _padding(padding, weight, stride, dilation)
            except _Refused as error:
                raise ArgumentError(f"padding is not valid with this stride: {error}") from None
            ends = [end for pair in reversed(pairs) for end in pair]
            input, padding = torch.nn.functional.pad(input, ends, padding_mode), 0
        return _convolve(input, weight, bias, (CONV, rank, stride, padding, dilation, 0, groups))

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return conv


def _transpose_function(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> Tensor:
        """As in `torch.nn.functional`."""
        settings = (TRANSPOSE, rank, stride, padding, dilation, output_padding, groups)
        return _convolve(input, weight, bias, settings)

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    return conv_transpose


conv1d, conv2d, conv3d = map(_conv_function, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transpose_function, (1, 2, 3))


def _state_matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Call:
    return Call(MATMUL, kernels.plain_order(max(a.ndim, b.ndim)))


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | str:
    if type(a) not in ACCEPTED or type(b) not in ACCEPTED:
        return "an argument is not a plain tensor"
    if a.ndim == b.ndim == 2:
        return _attempt(_state_matmul, (a, b, bias), ())
    if reason := support.refusal([a]) if a.is_nested or a.layout is not torch.strided else None:
        return reason
    if not (a.ndim and b.ndim and a.numel() and b.numel()):
        return "a tensor is empty, or has no axis"
    if b.ndim == 1:
        result = _multiply(a, b[:, None], bias)
        return result if isinstance(result, str) else result.squeeze(-1)
    if b.ndim == 2:  # one kernel then serves every way of counting the rows
        result = _multiply(a.reshape(-1, a.shape[-1]), b, bias)
        return result if isinstance(result, str) else result.view(*a.shape[:-1], b.shape[1])
    result = _attempt(_state_matmul, (a[None] if a.ndim == 1 else a, b, bias), ())
    return result if isinstance(result, str) or a.ndim > 1 else result.squeeze(-2)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.matmul`."""
    result = _multiply(input, other, None)
    is_left = isinstance(result, str)
    return reporting.leave(result, torch.matmul, (input, other)) if is_left else result


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As in `torch.nn.functional`."""
    result: Tensor | str = "the weight is not a plain matrix, or the bias not a vector"
    is_matrix = type(weight) in ACCEPTED and weight.ndim <= 2
    if is_matrix and (bias is None or getattr(bias, "ndim", 2) < weight.ndim):
        result = _multiply(input, weight.t(), bias)
    is_left = isinstance(result, str)
    return reporting.leave(result, _LINEAR, (input, weight, bias)) if is_left else result
