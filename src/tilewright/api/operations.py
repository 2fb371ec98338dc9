"""The public operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.api.dispatch import Dispatcher, Operation
from tilewright.api.options import DType, Padding, PerAxis
from tilewright.api.statements import convolution, unary
from tilewright.api.statements import matmul as product
from tilewright.api.tracing import Epilogue
from tilewright.runtime.arrays import Array

CONV = Operation(
    ("x", "w", "bias"),
    ("stride", "padding", "dilation", "groups", "padding_mode", "channels_last"),
    convolution.conv,
    convolution.conv_weights,
)
CONV_TRANSPOSE = Operation(
    ("x", "w", "bias"),
    ("stride", "padding", "output_padding", "dilation", "groups", "channels_last"),
    convolution.conv_transpose,
    convolution.conv_transpose_weights,
)
MATMUL = Operation(("a", "b", "bias"), (), product.matmul, product.matmul_weights)
_FORWARD_OPTIONS = ("stride", "padding", "dilation", "groups", "channels_last")

_conv = Dispatcher(CONV)
_conv_transpose = Dispatcher(CONV_TRANSPOSE)
_backward_data = Dispatcher(
    Operation(("grad_y", "w"), ("x_shape", *_FORWARD_OPTIONS), convolution.conv_backward_data)
)
_backward_weights = Dispatcher(
    Operation(("grad_y", "x"), ("w_shape", *_FORWARD_OPTIONS), convolution.conv_backward_weights)
)
_matmul = Dispatcher(MATMUL)
_reduce = Dispatcher(Operation(("x",), ("axis", "op"), unary.reduce))
_reorder = Dispatcher(Operation(("x",), ("layout",), unary.reorder))


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Array:
    """Convolution (cross-correlation, as in PyTorch) in one, two or three dimensions.

    Arrays are NumPy's, PyTorch's, CuPy's or JAX's, anything with DLPack, or a `Tensor`, with any
    strides. The result is the same kind of array as `x`, on the same device, computed on that
    framework's current stream. It is channels-last in memory where `x` clearly is.

    Args:
        x: `(N, C, *spatial)`. It may be a `Quantized`, and so may `w`.
        w: `(O, C / groups, *kernel)`.
        bias: `(O,)`, of the inputs' type or float32.
        stride: An int, or one for each spatial axis.
        padding: An int, one for each axis, a `(before, after)` pair for each axis (negative
            crops), `"valid"`, or `"same"`, which gives `ceil(n / stride)` outputs.
        dilation: An int, or one for each axis; 1 is a dense kernel.
        groups: The number of independent sets of channels.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        channels_last: Whether `x` and the result are shaped `(N, *spatial, C)`.
        epilogue: A function of the sum, bias added, and of `operands`, which is traced and fused:
            `lambda y, skip: tw.relu(y + skip)`. Floats that it captures are read on every call.
        operands: Arrays that broadcast against the result; per channel, that is `(O, 1, 1)`.
        out: Where to write the result, in any layout. It may be one of `operands`.
        out_dtype: The result's type. By default it is the inputs', but int32 for 8-bit integers
            and float32 for float8. Narrowing rounds to nearest even; integers and float8 saturate.
        precision: `"tf32"` allows float32 to be multiplied as TF32.
        deterministic: False allows sums whose order changes from call to call.
        target: Normally read from the arrays. `"interpreter"` checks every access.

    Raises:
        ArgumentError, ArgumentTypeError: For a wrong argument, before anything is written.
    """
    own = (stride, padding, dilation, groups, padding_mode, channels_last)
    settings = (*own, out_dtype, precision, deterministic, target)
    return _conv.call(settings, (x, w, bias), epilogue, operands, out)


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
    channels_last: bool = False,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Array:
    """Transposed convolution, which multiplies none of the zeros that its stride inserts.

    `w` is `(C, O / groups, *kernel)`. `padding` crops the output, and `"same"` gives `n * stride`.
    `output_padding`, which is less than the stride or the dilation, lengthens the output's end.
    The other arguments are those of `conv`.
    """
    own = (stride, padding, output_padding, dilation, groups, channels_last)
    settings = (*own, out_dtype, precision, deterministic, target)
    return _conv_transpose.call(settings, (x, w, bias), epilogue, operands, out)


def conv_backward_data(
    grad_y: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Array:
    """The gradient of `conv(x, w)` with respect to an `x` of shape `x_shape`.

    It is channels-last in memory where `grad_y` clearly is. The keywords are those of `conv`.
    """
    own = (x_shape, stride, padding, dilation, groups, channels_last)
    settings = (*own, out_dtype, precision, deterministic, target)
    return _backward_data.call(settings, (grad_y, w), epilogue, operands, out)


def conv_backward_weights(
    grad_y: Array,
    x: Array,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Array:
    """The gradient of `conv(x, w)` with respect to a `w` of shape `w_shape`.

    The keywords are those of `conv`. The bias's gradient is `reduce(grad_y, (0, 2, 3))`.
    """
    own = (w_shape, stride, padding, dilation, groups, channels_last)
    settings = (*own, out_dtype, precision, deterministic, target)
    return _backward_weights.call(settings, (grad_y, x), epilogue, operands, out)


def matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Array:
    """`a @ b + bias`, with NumPy's rules for batches, broadcasting and vectors.

    Either input may be a `Quantized`. `bias` broadcasts against the result, which is
    C-contiguous. The keywords are those of `conv`.
    """
    settings = (out_dtype, precision, deterministic, target)
    return _matmul.call(settings, (a, b, bias), epilogue, operands, out)


def reduce(
    x: Array,
    axis: int | Sequence[int] | None,
    op: str = "sum",
    *,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Array:
    """The `"sum"`, `"mean"`, `"max"` or `"min"` over one axis, several, or all (None).

    The result lacks those axes. It has the type of `x`, except that sums of 8-bit integers are
    int32, and means of integers and sums of float8 are float32. The keywords are those of `conv`.
    """
    settings = (axis, op, out_dtype, precision, deterministic, target)
    return _reduce.call(settings, (x,), epilogue, operands, out)


def reorder(
    x: Array,
    layout: str,
    *,
    epilogue: Epilogue | None = None,
    operands: Sequence[Array] = (),
    out: Array | None = None,
    out_dtype: DType = None,
    precision: str | None = None,
    deterministic: bool = True,
    target: str | None = None,
) -> Array:
    """A copy of `x` with the same logical shape in another layout, and `out_dtype` if given.

    `layout` lists the axes from outermost to innermost, as `"nhwc"`, `"ohwi"` or `"acdb"` do. An
    axis in upper case is blocked, as in `"nChw16c"`. Where the framework's strides cannot express
    the layout the result is a `Tensor`, whose padding is zero. The keywords are those of `conv`;
    an `out` keeps its own layout.
    """
    settings = (layout, out_dtype, precision, deterministic, target)
    return _reorder.call(settings, (x,), epilogue, operands, out)


DISPATCHERS: dict[Callable[..., Array], Dispatcher] = {
    conv: _conv,
    conv_transpose: _conv_transpose,
    conv_backward_data: _backward_data,
    conv_backward_weights: _backward_weights,
    matmul: _matmul,
    reduce: _reduce,
    reorder: _reorder,
}
