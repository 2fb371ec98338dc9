"""The drop-in functions and the operators behind them."""

import re

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
import tilewright.torch as ours
from tests.torch.support import assert_near, compiled, in_float64
from tilewright.torch import kernels, report

CASES = [
    ("conv1d", (4, 9), (6, 2, 4), {"padding": "same", "groups": 2}),
    ("conv2d", (2, 3, 7, 6), (4, 3, 3, 2), {"stride": [2, 1], "padding": 1, "dilation": (1, 2)}),
    ("conv_transpose1d", (2, 4, 5), (4, 3, 3), {"output_padding": 1, "dilation": 2, "groups": 2}),
]


def randoms(*shapes, **keywords):
    return [torch.randn(shape, requires_grad=True, **keywords) for shape in shapes]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "x_shape", "w_shape", "keywords"), CASES)
def test_values_and_two_orders_of_derivative(device, name, x_shape, w_shape, keywords):
    outputs = w_shape[1] * keywords["groups"] if "transpose" in name else w_shape[0]
    inputs = randoms(x_shape, w_shape, (outputs,), device=device)

    def with_penalty(module, inputs):
        y = getattr(module, name)(*inputs, **keywords)
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    assert_near(with_penalty(ours, inputs), with_penalty(functional, in_float64(inputs)))
    assert report(with_penalty, ours, inputs).share == 1


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    layer, x = torch.nn.Conv1d(2, 3, 4, padding="same", padding_mode=mode), torch.randn(2, 8)
    with torch.no_grad():
        expected = in_float64(layer)(x.double())
        assert_near(ours.conv1d(x, *layer.parameters(), 1, "same", padding_mode=mode), expected)
        assert_near(ours.optimize(layer)(x), expected)


@pytest.mark.parametrize("last", ["x", "w"])
def test_the_result_has_pytorchs_strides(device, last):
    tensors = {"x": torch.randn(2, 4, 5, 5), "w": torch.randn(3, 4, 2, 2)}
    tensors[last] = tensors[last].to(memory_format=torch.channels_last)
    x, w = (tensor.to(device) for tensor in tensors.values())
    torch.testing.assert_close(ours.conv2d(x, w), functional.conv2d(x, w), check_stride=True)


@pytest.mark.parametrize(("a", "b"), [((5,), (5,)), ((2, 1, 3, 5), (4, 5, 2))])
def test_matmul_follows_pytorchs_rules(a, b):
    def with_gradients(function, inputs):
        y = function(*inputs)
        return y, torch.autograd.grad(y.square().sum(), inputs)

    inputs = randoms(a, b)
    expected = with_gradients(torch.matmul, in_float64(inputs))
    assert_near(with_gradients(ours.matmul, inputs), expected)


@pytest.mark.parametrize(
    ("name", "shapes", "keywords"),
    [
        ("conv2d", [(1, 3, 4, 4), (2, 4, 1, 1)], {}),
        ("conv2d", [(1, 3, 2, 2), (2, 3, 3, 3)], {}),
        ("conv2d", [(1, 3, 4, 4), (2, 3, 1, 1), (5,)], {}),
        ("conv2d", [(1, 3, 4, 4), (2, 3, 1, 1)], {"padding": -1}),
        ("conv2d", [(1, 3, 4, 4), (2, 3, 1, 1)], {"stride": 1.5}),
        ("conv1d", [(1, 3, 4), (2, 3, 1)], {"padding": "same", "stride": 2}),
        ("conv_transpose1d", [(1, 3, 4), (3, 3, 1)], {"output_padding": 1}),
        ("linear", [(2, 3), (4, 5)], {}),
    ],
)
def test_a_wrong_argument_gets_pytorchs_error(name, shapes, keywords):
    inputs = randoms(*shapes)
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        getattr(functional, name)(*inputs, **keywords)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value)[:30])):
        getattr(ours, name)(*inputs, **keywords)


def test_what_is_not_supported_is_left_and_reported():
    x, w = torch.randn(2, 3, 4, dtype=torch.complex64), torch.randn(5, 4, dtype=torch.complex64)
    torch.testing.assert_close(ours.linear(x, w), functional.linear(x, w))
    found = report(ours.linear, x, w)
    assert (found.share, found.entries[0].detail) == (0, "torch.complex64 is not supported")
    assert "0.0% of the FLOPs" in str(found)


def test_transforms_give_pytorchs_results():
    x, w = torch.randn(3, 2, 4), torch.randn(5, 4)
    torch.testing.assert_close(torch.vmap(ours.linear, (0, None))(x, w), x @ w.T)
    with torch.autograd.forward_ad.dual_level():
        y = ours.linear(torch.autograd.forward_ad.make_dual(x, 2 * x), w)
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(y).tangent, 2 * x @ w.T)


def test_a_weight_that_needs_no_gradient_gets_no_kernel():
    x, w = torch.randn(2, 4, 9, requires_grad=True), torch.randn(6, 4, 1)
    found = report(lambda: ours.conv1d(x, w).square().sum().backward())
    assert [entry.operation for entry in found.entries] == ["conv", "conv_backward_data"]


def test_autocast(device):
    x, w, bias = randoms((3, 16), (8, 16), (8,), device=device)
    with torch.autocast(device, torch.bfloat16):
        y, direct = ours.linear(x, w, bias), torch.ops.tilewright.matmul(x, w.T, bias, [0, 1])
    assert y.dtype == direct.dtype == torch.bfloat16
    assert_near([y, direct], [functional.linear(x, w, bias)] * 2)


def test_the_thread_count_is_pytorchs():
    for count in (3, 1):
        torch.set_num_threads(count)
        assert ours.matmul(torch.ones(2, 2), torch.ones(2, 2)).sum() == 8
        assert tw.get_num_threads() == count


@pytest.mark.gpu
@pytest.mark.parametrize("operation", [kernels.CONV, kernels.MATMUL])
def test_tf32_follows_pytorchs_switches(operation):
    is_conv = operation == kernels.CONV
    shapes = [(8, 256, 16, 16), (256, 256, 1, 1)] if is_conv else [(2048, 256), (256, 256)]
    x, w = (torch.randn(shape, device="cuda") for shape in shapes)
    name = "conv2d" if is_conv else "linear"
    switches = torch.backends.cudnn if is_conv else torch.backends.cuda.matmul
    exact, errors = getattr(functional, name)(x.double(), w.double()), {}
    for switches.allow_tf32 in (True, False):
        errors[switches.allow_tf32] = (getattr(ours, name)(x, w) - exact).norm() / exact.norm()
    assert errors[False] < 1e-5 < errors[True] < 1e-3


WINDOW = [2], [1, 0], [1], 1


@pytest.mark.parametrize(
    ("name", "shapes", "rest"),
    [
        ("conv", [(2, 3, 8), (4, 3, 3), (4,)], (*WINDOW, [0, 2, 1])),
        ("conv_transpose", [(2, 4, 4), (4, 3, 3)], (None, *WINDOW, [0, 1, 2])),
        ("conv_backward_data", [(2, 4, 4), (4, 3, 3)], ([2, 3, 8], *WINDOW, [0, 1, 2])),
        ("conv_backward_weights", [(2, 4, 4), (2, 3, 8)], ([4, 3, 3], *WINDOW, [0, 1, 2])),
        ("matmul", [(3, 5), (5, 2), (2,)], ([1, 0],)),
    ],
)
def test_the_operators_pass_opcheck(device, name, shapes, rest):
    arguments = *randoms(*shapes, device=device), *rest
    results = torch.library.opcheck(getattr(torch.ops.tilewright, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_the_functions_compile_whole(fresh_dynamo):
    def function(x, w, v):
        return ours.linear(ours.conv1d(x, w, padding=1), v)

    x, w, v = torch.randn(2, 3, 5), torch.randn(4, 3, 3), torch.randn(6, 5)
    run = compiled(function, fullgraph=True)
    assert_near(run(x, w, v), functional.conv1d(x, w, padding=1) @ v.T)
    assert report(run, x, w, v).share == 1


def test_a_gradient_of_zeros_that_has_no_memory_is_taken():
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4)
    (gradient,) = torch.autograd.grad(ours.linear(x, w).sgn().sum(), x)
    assert gradient.equal(torch.zeros(3, 4))


def test_pytorchs_counter_sees_the_same_flops():
    x, w = (torch.randn(shape, requires_grad=True) for shape in ((1, 2, 5), (3, 2, 2)))
    totals = []
    for functions in (ours, torch.nn.functional):
        with FlopCounterMode(display=False) as counter:
            functions.conv1d(x, w).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals == [3 * 2 * 12 * 4] * 2


@pytest.mark.parametrize("device_name", ["cpu", "meta"])
def test_the_operators_refuse_types_that_their_fakes_would_get_wrong(device_name):
    a = torch.ones(2, 2, dtype=torch.int8, device=device_name)
    with pytest.raises(TypeError, match=r"float, not torch\.int8"):
        torch.ops.tilewright.matmul(a, a, None, [0, 1])
