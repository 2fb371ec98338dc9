"""ONNX's own node tests, through an adapter from each node to a call."""

import importlib

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import every_device, on, to_numpy

onnx = pytest.importorskip("onnx")


def per_axis(parameter, axis, values):
    """ONNX gives a scale or a zero point as one number, or one for each index of an axis."""
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter.reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim))


def quantized(values, axis, scale, zero_point):
    zero_point = 0 if zero_point is None else per_axis(zero_point, axis, values)
    return tw.Quantized(values, per_axis(scale, axis, values), zero_point)


def requantised(scale, zero_point):
    return {
        "epilogue": lambda y, scale, zero_point: tw.round(y / scale) + zero_point,
        "operands": (scale, zero_point),
        "out_dtype": zero_point.dtype,
    }


def window(w, attributes):
    rank = w.ndim - 2
    pads = attributes.get("pads", [0] * 2 * rank)
    return {
        "stride": attributes.get("strides", [1] * rank),
        "dilation": attributes.get("dilations", [1] * rank),
        "padding": list(zip(pads[:rank], pads[rank:], strict=True)),
        "groups": attributes.get("group", 1),
    }


def spans(w, keywords):
    return (np.array(w.shape[2:]) - 1) * keywords["dilation"] + 1


def halves(totals, odd_one_after):
    return [(n // 2, n - n // 2)[:: 1 if odd_one_after else -1] for n in totals.tolist()]


def conv_keywords(x, w, attributes):
    keywords, automatic = window(w, attributes), attributes.get("auto_pad", b"NOTSET")
    if automatic.startswith(b"SAME"):
        sizes, stride = np.array(x.shape[2:]), np.array(keywords["stride"])
        totals = (-(-sizes // stride) - 1) * stride + spans(w, keywords) - sizes
        keywords["padding"] = halves(totals.clip(0), automatic == b"SAME_UPPER")
    return keywords


def conv(attributes, x, w, bias=None):
    return tw.conv(x, w, bias, **conv_keywords(x, w, attributes))


def conv_transpose(attributes, x, w, bias=None):
    keywords, automatic = window(w, attributes), attributes.get("auto_pad", b"NOTSET")
    extra = attributes.get("output_padding", 0)
    sizes, stride = np.array(x.shape[2:]), np.array(keywords["stride"])
    if "output_shape" in attributes or automatic.startswith(b"SAME"):
        wanted = attributes.get("output_shape", sizes * stride)
        totals = (sizes - 1) * stride + spans(w, keywords) + extra - wanted
        cropped = halves(totals.clip(0), automatic == b"SAME_UPPER")
        pairs = zip(cropped, totals.clip(None, 0).tolist(), strict=True)
        keywords["padding"] = [(before, after + short) for (before, after), short in pairs]
    return tw.conv_transpose(x, w, bias, output_padding=extra, **keywords)


def conv_integer(attributes, x, w, x_zero=None, w_zero=None):
    inputs = quantized(x, 1, None, x_zero), quantized(w, 0, None, w_zero)
    return tw.conv(*inputs, **conv_keywords(x, w, attributes))


def qlinear_conv(attributes, x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero):
    inputs = quantized(x, 1, x_scale, x_zero), quantized(w, 0, w_scale, w_zero)
    return tw.conv(*inputs, **conv_keywords(x, w, attributes), **requantised(y_scale, y_zero))


def gemm(attributes, a, b, *c):
    alpha, beta = attributes.get("alpha", 1.0), attributes.get("beta", 1.0)
    a, b = (x.mT if attributes.get(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    return tw.matmul(a, b, epilogue=lambda y, c=0: alpha * y + beta * c, operands=c)


def matmul_integer(attributes, a, b, a_zero=None, b_zero=None):
    return tw.matmul(quantized(a, -2, None, a_zero), quantized(b, -1, None, b_zero))


def qlinear_matmul(attributes, a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero):
    inputs = quantized(a, -2, a_scale, a_zero), quantized(b, -1, b_scale, b_zero)
    return tw.matmul(*inputs, **requantised(y_scale, y_zero))


ADAPTERS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "ConvInteger": conv_integer,
    "QLinearConv": qlinear_conv,
    "MatMul": lambda attributes, a, b: tw.matmul(a, b),
    "Gemm": gemm,
    "MatMulInteger": matmul_integer,
    "QLinearMatMul": qlinear_matmul,
}


def node_cases():
    """Importing an operator's module registers its cases."""
    package = importlib.import_module("onnx.backend.test.case.node")
    for operator in ADAPTERS:
        importlib.import_module(f"{package.__name__}.{operator.lower()}")
    return [case for case in package._NodeTestCases if len(case.model.graph.node) == 1]


CASES = node_cases()


def test_every_case_was_found():
    assert len(CASES) == 58


@every_device
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, device):
    (node,), ((inputs, (want,)),) = case.model.graph.node, case.data_sets
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    got = ADAPTERS[node.op_type](attributes, *(on(device, np.asarray(x)) for x in inputs))
    np.testing.assert_allclose(to_numpy(got), want, case.rtol, case.atol, strict=True)
