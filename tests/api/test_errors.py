"""A wrong argument is named, with the cause, before anything is written."""

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw
from tilewright.runtime.arrays import Placeholder

X, W, Y = draw((2, 4, 8, 8)), draw((6, 4, 3, 3)), draw((2, 6, 6, 6))
A, B, B8 = draw((3, 4)), draw((4, 5)), draw((4, 5), "int8")


def add(y, operand):
    return y + operand


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x must have 4 axes"),
        ({"x": X[:, :3]}, ValueError, r"x has 3 channels, but w .* takes 4"),
        ({"x": X[..., :2]}, ValueError, r"kernel spans 3 along spatial axis 1"),
        ({"x": X.tolist()}, TypeError, r"x must be a NumPy.* not list"),
        ({"x": None}, TypeError, r"x must be an array"),
        ({"x": X.astype(np.complex64)}, TypeError, r"x has type complex64"),
        ({"x": X.astype(np.int32)}, TypeError, r"x has type int32"),
        ({"x": X.astype(np.float16)}, TypeError, r"x is float16 but w is float32"),
        ({"x": X.astype(np.int8)}, TypeError, r"tw.Quantized"),
        ({"x": np.ma.masked_array(X)}, TypeError, r"x is a masked array"),
        ({"x": Placeholder(X.shape, "float32")}, TypeError, r"x is a placeholder"),
        ({"x": tw.Tensor(X, "nChw8c", X.shape)}, ValueError, r"x.buffer must .* 1024 elements"),
        ({"w": W[0, 0]}, ValueError, r"w must have 3, 4 or 5 axes"),
        ({"w": W[..., :0]}, ValueError, r"w has an empty kernel"),
        ({"w": tw.Quantized(W)}, TypeError, r"w.values has type float32"),
        ({"w": tw.Quantized(W.astype("i1"), draw((6,)))}, ValueError, r"w.scale has shape \(6,\)"),
        ({"w": tw.Quantized(W.astype("i1"), group_size=2)}, ValueError, r"w has a group_size"),
        ({"bias": draw((5,))}, ValueError, r"bias must have shape \(6,\)"),
        ({"bias": draw((6,), "float64")}, TypeError, r"bias has type float64"),
        ({"stride": 0}, ValueError, r"stride must be at least 1"),
        ({"stride": 1.0}, TypeError, r"stride must be an integer"),
        ({"stride": {1}}, TypeError, r"stride must be an integer"),
        ({"stride": [1, 1, 1]}, ValueError, r"stride has 3 entries"),
        ({"dilation": (1, -1)}, ValueError, r"dilation must be at least 1"),
        ({"padding": "full"}, ValueError, r"padding must be 'valid' or 'same'"),
        ({"padding": [(1, 1, 1), 0]}, ValueError, r"padding must have \(before, after\)"),
        ({"padding_mode": "edge"}, ValueError, r"padding_mode must be 'zeros' or"),
        ({"padding_mode": "reflect", "padding": 8}, ValueError, r"needs a longer input"),
        ({"groups": 4}, ValueError, r"groups=4 does not divide"),
        ({"groups": True}, TypeError, r"groups must be an integer"),
        ({"channels_last": "yes"}, TypeError, r"channels_last must be True or False"),
        ({"operands": (Y,)}, ValueError, r"no epilogue"),
        ({"operands": Y, "epilogue": add}, TypeError, r"operands must be a tuple"),
        ({"operands": (2.0,), "epilogue": add}, TypeError, r"operands\[0\] must be"),
        ({"operands": (None,), "epilogue": add}, TypeError, r"operands\[0\] must be"),
        ({"operands": (X,), "epilogue": add}, ValueError, r"operands\[0\] has shape"),
        ({"out": X}, ValueError, r"out has shape"),
        ({"out": np.broadcast_to(Y[:1], Y.shape)}, ValueError, r"out has strides"),
        ({"out_dtype": np.float16}, TypeError, r"out has type float32, but out_dtype is float16"),
        ({"out_dtype": "real"}, TypeError, r"out_dtype must be an element type"),
        ({"precision": "fast"}, ValueError, r"precision must be 'tf32'"),
        ({"target": "tpu"}, ValueError, r"target 'tpu' is not one of"),
        ({"target": "cuda"}, ValueError, r"target 'cuda' needs cuda arrays, but these are on cpu"),
    ],
)
def test_conv(changed, error, message):
    out = np.zeros_like(Y)
    tw.conv(X, W, out=out.copy())  # a check must not be skipped because a like call has passed
    with pytest.raises(error, match=message) as raised:
        tw.conv(**{"x": X, "w": W, "out": out} | changed)
    assert isinstance(raised.value, tw.TilewrightError)
    assert not out.any()


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "message"),
    [
        (tw.conv_transpose, (X, W), {}, r"x has 4 channels"),
        (tw.conv_transpose, (Y, W), {"padding": 4}, r"crops away the whole output"),
        (tw.conv_backward_data, (Y, W, (2, 4, 9, 8)), {}, r"grad_y has shape .* \(2, 6, 7, 6\)"),
        (tw.conv_backward_data, (Y, W, (4, 8, 8)), {}, r"x_shape must have 4 axes"),
        (tw.conv_backward_data, (Y, W, 8), {}, r"x_shape must be a sequence"),
        (tw.conv_backward_data, (Y, tw.Quantized(W), X.shape), {}, r"w must be an array"),
        (tw.conv_backward_weights, (Y, X, (6, 2, 3, 3)), {}, r"x has 4 channels, but w_shape"),
        (tw.matmul, (A, A), {}, r"differ in the summed axis: 4 and 3"),
        (tw.matmul, (X, draw((3, 8, 8))), {}, r"do not broadcast"),
        (tw.matmul, (A, draw(())), {}, r"b must have at least one axis"),
        (tw.matmul, (A, B, draw((3,))), {}, r"bias has shape \(3,\)"),
        (tw.matmul, (A, tw.Quantized(B8, B, group_size=2)), {}, r"b.scale .* groups of 2"),
        (tw.reduce, (A, 2), {}, r"axis 2 is out of range"),
        (tw.reduce, (A, (1, -1)), {}, r"twice"),
        (tw.reduce, (A, 0, "prod"), {}, r"op must be"),
        (tw.reduce, (A[:0], 0, "max"), {}, r"no max along the empty axis"),
        (tw.Conv, (W,), {"stride": 0}, r"stride must be at least 1"),
        (tw.Conv, (W, B[0]), {}, r"bias must have shape"),
        (tw.Conv, (W,), {"epilogue": "relu"}, r"epilogue must be a function"),
        (tw.ConvTranspose, (W,), {"output_padding": 1}, r"output_padding must be less"),
        (tw.Matmul, (X,), {}, r"b must have shape \(K, N\)"),
        (tw.Matmul, (None,), {}, r"b must be an array"),
        (tw.explain, (np.matmul, A, B), {}, r"explain takes an operation"),
        (tw.explain, (tw.matmul, A), {}, r"missing a required argument: 'b'"),
        (tw.set_num_threads, (0,), {}, r"threads must be at least 1"),
    ],
)
def test_the_other_functions(function, arguments, keywords, message):
    with pytest.raises((tw.ArgumentError, tw.ArgumentTypeError), match=message):
        function(*arguments, **keywords)
