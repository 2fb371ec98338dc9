"""Every operation in float64, sharing no code with the compiler and none with cuDNN or oneDNN.

A convolution is a sum, over the kernel's taps, of matrix products between slices. For `y[j] = sum
of w[t] * x[2j - 1 + t]` with 6 inputs and 3 outputs, tap 0 pairs `y[1:3]` with `x[1:4:2]`. Both
gradients walk the same slices.

A window that passes the edge of its activations reads real zeros. Those add nothing to a sum, so
the slices leave them out, unless the other input holds a NaN or an infinity: times zero, that is
NaN. Then the zeros are written out first. A transposed stride inserts none.

The functions have the signatures of tilewright's own, with padding given in numbers. They take
NumPy arrays or PyTorch tensors of any real type, and compute where the arrays are.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

import numpy as np

from tilewright.bench.arrays import Array, library_of, to_float64

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]
_Index = tuple[EllipsisType | slice, ...]

_allow_nan = np.errstate(invalid="ignore", over="ignore")


@dataclass(frozen=True)
class _Axis:
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def overhang(self) -> int:
        """How much longer one window is than the padding at both ends."""
        return (self.kernel - 1) * self.dilation + 1 - self.before - self.after

    def slices(self, tap: int, inputs: int, outputs: int) -> tuple[slice, slice] | None:
        """The inputs and outputs that `tap` connects, or None if it only ever reads padding."""
        shift = tap * self.dilation - self.before
        first = max(0, -(shift // self.stride))
        last = min(outputs - 1, (inputs - 1 - shift) // self.stride)
        if last < first:
            return None
        read = slice(first * self.stride + shift, last * self.stride + shift + 1, self.stride)
        return read, slice(first, last + 1)


@_allow_nan
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    axes = _axes(w.shape, stride, padding, dilation)
    if not _is_finite(w):
        x, axes = _with_zeros(x, axes)
    outputs = [(n - a.overhang) // a.stride + 1 for n, a in zip(x.shape[2:], axes, strict=True)]
    source = _split_groups(x, groups)
    y = _zeros(x, (groups, w.shape[0] // groups, x.shape[0], *outputs))
    if _has_few_windows(axes, outputs):
        grouped, flat = _grouped(w, groups), _by_position(y)
        for position, read, taps in _windows(axes, x.shape[2:], outputs):
            window = _as_matrices(source[read].swapaxes(1, 2))
            flat[..., position] = _as_matrices(grouped[taps]) @ window.swapaxes(1, 2)
    else:
        filters = _filters_by_tap(w, groups)
        for tap, read, written in _taps(axes, x.shape[2:], outputs):
            y[written] += _mix_channels(filters[tap], source[read])
    return _add_bias(_merge_groups(y), bias)


def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    axes = _axes(w.shape, stride, padding, dilation)
    extras = _per_axis(output_padding, len(axes))
    outputs = [
        (n - 1) * axis.stride + axis.overhang + extra
        for n, axis, extra in zip(x.shape[2:], axes, extras, strict=True)
    ]
    y_shape = (x.shape[0], w.shape[1] * groups, *outputs)
    y = conv_backward_data(
        x, w, y_shape, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    return _add_bias(y, bias)


@_allow_nan
def conv_backward_data(
    grad_y: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    axes = _axes(w.shape, stride, padding, dilation)
    pairs = zip(axes, x_shape[2:], strict=True)
    one_window = all(a.dilation == 1 and 0 <= a.before <= a.kernel - n for a, n in pairs)
    if not (_is_finite(w) or (one_window and math.prod(grad_y.shape[2:]) == 1)):
        grad_y, axes = _with_zeros_for_every_tap(grad_y, x_shape[2:], axes)
    source = _split_groups(grad_y, groups)
    grad_x = _zeros(grad_y, (groups, w.shape[1], x_shape[0], *x_shape[2:]))
    if _has_few_windows(axes, grad_y.shape[2:]):
        grouped, flat = _grouped(w, groups), _by_position(source)
        for position, read, taps in _windows(axes, x_shape[2:], grad_y.shape[2:]):
            spread = _mix_channels(flat[..., position].swapaxes(1, 2), grouped[taps])
            grad_x[read] += spread.swapaxes(1, 2)
    else:
        filters = _filters_by_tap(w, groups)
        for tap, read, written in _taps(axes, x_shape[2:], grad_y.shape[2:]):
            grad_x[read] += _mix_channels(filters[tap].swapaxes(1, 2), source[written])
    return _merge_groups(grad_x)


@_allow_nan
def conv_backward_weights(
    grad_y: Array,
    x: Array,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    axes = _axes(w_shape, stride, padding, dilation)
    if not _is_finite(grad_y):
        x, axes = _with_zeros(x, axes)
    left, right = _split_groups(grad_y, groups), _split_groups(x, groups)
    grad_w = _zeros(x, (groups, w_shape[0] // groups, *w_shape[1:]))
    if _has_few_windows(axes, grad_y.shape[2:]):
        flat = _by_position(left)
        for position, read, taps in _windows(axes, x.shape[2:], grad_y.shape[2:]):
            grad_w[taps] += _mix_channels(flat[..., position], right[read].swapaxes(1, 2))
    else:
        flat = _by_position(grad_w)
        for tap, read, written in _taps(axes, x.shape[2:], grad_y.shape[2:]):
            flat[..., tap] = _as_matrices(left[written]) @ _as_matrices(right[read]).swapaxes(1, 2)
    return grad_w.reshape(tuple(w_shape))


@_allow_nan
def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    product = to_float64(a) @ to_float64(b)
    return product if bias is None else product + to_float64(bias)


def _per_axis(value: PerAxis, rank: int) -> Sequence[int]:
    return (value,) * rank if isinstance(value, int) else value


def _axes(
    w_shape: Sequence[int], stride: PerAxis, padding: Padding, dilation: PerAxis
) -> list[_Axis]:
    rank = len(w_shape) - 2
    ends = (padding,) * rank if isinstance(padding, int) else padding
    columns = zip(
        w_shape[2:], _per_axis(stride, rank), _per_axis(dilation, rank), ends, strict=True
    )
    return [_Axis(kernel, step, gap, *_per_axis(pair, 2)) for kernel, step, gap, pair in columns]


def _taps(
    axes: Sequence[_Axis], inputs: Sequence[int], outputs: Sequence[int]
) -> Iterator[tuple[int, _Index, _Index]]:
    """Each tap's number, with the part of the input it reads and of the output it adds to."""
    by_axis = [
        [axis.slices(tap, input_size, output_size) for tap in range(axis.kernel)]
        for axis, input_size, output_size in zip(axes, inputs, outputs, strict=True)
    ]
    for tap, candidates in enumerate(itertools.product(*by_axis)):
        pairs = [pair for pair in candidates if pair is not None]
        if len(pairs) == len(axes):
            yield tap, (..., *(read for read, _ in pairs)), (..., *(out for _, out in pairs))


def _has_few_windows(axes: Sequence[_Axis], outputs: Sequence[int]) -> bool:
    """Python loops over the taps, unless it has far fewer turns to make over the outputs."""
    return 0 < 16 * math.prod(outputs) < math.prod(axis.kernel for axis in axes)


def _windows(
    axes: Sequence[_Axis], inputs: Sequence[int], outputs: Sequence[int]
) -> Iterator[tuple[int, _Index, _Index]]:
    """Each output's number, with the part of the input it reads and the taps that read it."""
    exchanged = [
        replace(axis, kernel=count, stride=axis.dilation, dilation=axis.stride)
        for axis, count in zip(axes, outputs, strict=True)
    ]
    return _taps(exchanged, inputs, [axis.kernel for axis in axes])


def _grouped(w: Array, groups: int) -> Array:
    return to_float64(w).reshape(groups, w.shape[0] // groups, *w.shape[1:])


def _by_position(array: Array) -> Array:
    """A dense array with its spatial axes as one. It shares the array's memory."""
    return array.reshape(*array.shape[:3], math.prod(array.shape[3:]))


def _is_finite(array: Array) -> bool:
    return bool(library_of(array).isfinite(to_float64(array)).all())


def _with_zeros(x: Array, axes: Sequence[_Axis]) -> tuple[Array, list[_Axis]]:
    """`x` with its padding, and the axes with only their cropping."""
    padded = _padded(x, [(max(a.before, 0), max(a.after, 0)) for a in axes])
    return padded, [replace(a, before=min(a.before, 0), after=min(a.after, 0)) for a in axes]


def _with_zeros_for_every_tap(
    grad_y: Array, inputs: Sequence[int], axes: Sequence[_Axis]
) -> tuple[Array, list[_Axis]]:
    """`grad_y` extended to every window that touches an input, and the axes that go with that."""
    ends, moved = [], []
    for axis, input_size, output_size in zip(axes, inputs, grad_y.shape[2:], strict=True):
        before = max(0, ((axis.kernel - 1) * axis.dilation - axis.before) // axis.stride)
        ends.append(
            (before, max(0, (input_size - 1 + axis.before) // axis.stride + 1 - output_size))
        )
        moved.append(replace(axis, before=axis.before + before * axis.stride))
    return _padded(grad_y, ends), moved


def _padded(array: Array, ends: Sequence[tuple[int, int]]) -> Array:
    columns = list(zip(array.shape[2:], ends, strict=True))
    padded = _zeros(array, (*array.shape[:2], *(size + sum(pair) for size, pair in columns)))
    padded[(..., *(slice(before, before + size) for size, (before, _) in columns))] = array
    return padded


def _zeros(like: Array, shape: Sequence[int]) -> Array:
    library = library_of(like)
    return library.zeros(tuple(shape), dtype=library.float64, device=like.device)


def _dense_copy(array: Array) -> Array:
    copy = _zeros(array, array.shape)
    copy[...] = array
    return copy


def _split_groups(array: Array, groups: int) -> Array:
    """(N, C, *spatial) as (groups, C / groups, N, *spatial), so that a group is one matrix."""
    batch, channels, *spatial = array.shape
    return _dense_copy(array.swapaxes(0, 1)).reshape(groups, channels // groups, batch, *spatial)


def _merge_groups(array: Array) -> Array:
    groups, channels, *rest = array.shape
    return array.reshape(groups * channels, *rest).swapaxes(0, 1)


def _filters_by_tap(w: Array, groups: int) -> Array:
    """(O, C / groups, *kernel) as (taps, groups, O / groups, C / groups)."""
    grouped = w.reshape(groups, w.shape[0] // groups, w.shape[1], math.prod(w.shape[2:]))
    return _dense_copy(library_of(w).moveaxis(grouped, -1, 0))


def _as_matrices(array: Array) -> Array:
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def _mix_channels(matrices: Array, array: Array) -> Array:
    """Multiply each group's channels by that group's matrix."""
    groups, rows, columns = matrices.shape
    if columns == 1:  # depthwise: BLAS is very slow at sums of one term
        return matrices.reshape(groups, rows, *(1,) * (array.ndim - 2)) * array
    return (matrices @ _as_matrices(array)).reshape(groups, rows, *array.shape[2:])


def _add_bias(y: Array, bias: Array | None) -> Array:
    if bias is None:
        return y
    return y + to_float64(bias).reshape(y.shape[1], *(1,) * (y.ndim - 2))
