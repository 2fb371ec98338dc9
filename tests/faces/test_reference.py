"""The reference against PyTorch's float64 convolution and its autograd."""

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from tilewright.bench import reference
from tilewright.bench.calls import call_for
from tilewright.errors import ArgumentError
from tilewright.problems.descriptor import parse_descriptor
from tilewright.problems.tasks import Task

torch = pytest.importorskip("torch")


@st.composite
def cases(draw):
    groups = draw(st.integers(1, 3))
    inputs, outputs = (groups * draw(st.integers(1, 3)) for _ in range(2))
    text = f"g{groups}ic{inputs}oc{outputs}"
    ranges = {"i": (1, 7), "o": (0, 7), "k": (1, 3), "s": (1, 3), "d": (0, 2)}
    for axis in draw(st.sampled_from(["w", "hw", "dhw"])):
        text += "".join(f"{key}{axis}{draw(st.integers(*ends))}" for key, ends in ranges.items())
        text += draw(st.sampled_from(["", f"p{axis}0", f"p{axis}1", f"p{axis}4"]))
    try:
        return parse_descriptor(text, transposed=draw(st.booleans()))
    except ArgumentError:
        return assume(False)


def pad(tensor, pairs):
    """Extends before it crops, since PyTorch cannot crop more than there is."""
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    extended = torch.nn.functional.pad(tensor, [max(amount, 0) for amount in amounts])
    return torch.nn.functional.pad(extended, [min(amount, 0) for amount in amounts])


def pytorch_forward(case, x, w):
    zeros, transposed = [0] * len(case.stride), case.op == "conv_transpose"
    x = x if transposed else pad(x, case.padding)
    y = torch.convolution(
        x, w, None, case.stride, zeros, case.dilation, transposed, zeros, case.groups
    )
    return pad(y, [(-before, -after) for before, after in case.padding]) if transposed else y


@pytest.mark.parametrize("library", ["numpy", "torch"])
@given(case=cases())
@example(case=parse_descriptor("g2ic4oc6ih11iw9kh9kw9sh2ph1pw0oh2ow1"))  # few, large windows
@example(case=parse_descriptor("ic2oc3iw80kw40dw1pw3sw5ow2"))
def test_every_direction_of_a_task_agrees_with_autograd(library, case):
    torch.manual_seed(0)
    x, w, grad_y = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in (case.x_shape, case.w_shape, case.y_shape)
    )
    y = pytorch_forward(case, x, w)
    grad_x, grad_w = torch.autograd.grad(y, (x, w), grad_y)
    for direction, inputs, want in (
        ("fwd", (x, w), y),
        ("bwd_d", (grad_y, w), grad_x),
        ("bwd_w", (grad_y, x) if case.op == "conv" else (x, grad_y), grad_w),
    ):
        call = call_for(Task(case, direction, "f64"))
        arrays = [t.detach().numpy() if library == "numpy" else t.detach() for t in inputs]
        assert [operand.shape for operand in call.inputs] == [array.shape for array in arrays]
        got = getattr(reference, call.function)(*call.arguments(arrays), **call.geometry)
        assert got.shape == call.result.shape == want.shape
        np.testing.assert_allclose(got.tolist(), want.tolist(), atol=1e-12)


def test_bias_and_plain_numbers_mean_what_they_do_in_pytorch():
    x, w, bias = (torch.randn(shape).double() for shape in ((2, 3, 6, 5), (3, 3, 3, 2), (3,)))
    window = {"stride": 2, "padding": (1, 0)}
    torch.testing.assert_close(
        reference.conv(x, w, bias, **window), torch.conv2d(x, w, bias, **window)
    )
    torch.testing.assert_close(
        reference.conv_transpose(x, w, bias, output_padding=1, **window),
        torch.conv_transpose2d(x, w, bias, output_padding=1, **window),
    )


def test_matmul_widens_before_it_multiplies():
    a = np.full((2, 300), 127, np.int8)
    assert reference.matmul(a, a[0], np.float32(0.5)).tolist() == [300 * 127 * 127 + 0.5] * 2


def test_a_nan_reaches_only_the_outputs_that_read_it():
    x = np.ones((1, 1, 6), np.float32)
    x[0, 0, 0] = np.nan
    y = reference.conv(x, np.ones((1, 1, 3), np.float32), padding=2)
    np.testing.assert_array_equal(y[0, 0], [np.nan, np.nan, np.nan, 3, 3, 3, 2, 1])


@given(case=cases(), value=st.sampled_from([np.nan, np.inf]))
def test_padding_times_what_is_not_finite_is_nan_as_with_explicit_zeros(case, value):
    assume(case.op == "conv")
    torch.manual_seed(0)
    x, w, grad_y = (torch.randn(s).double() for s in (case.x_shape, case.w_shape, case.y_shape))
    w.view(-1)[0] = grad_y.view(-1)[-1] = value
    y = pytorch_forward(case, x, w.requires_grad_())
    (grad_w,) = torch.autograd.grad(y, w, grad_y)
    geometry = call_for(Task(case)).geometry
    for got, want in (
        (reference.conv(x, w.detach(), **geometry), y),
        (reference.conv_backward_weights(grad_y, x, w.shape, **geometry), grad_w),
    ):
        torch.testing.assert_close(got, want, equal_nan=True)


def test_a_transposed_window_reads_zeros_past_the_edge_but_none_between_inputs():
    w = np.array([[[np.inf, 1, 1]]])
    y = reference.conv_transpose(np.ones((1, 1, 2)), w, stride=2)
    np.testing.assert_array_equal(y[0, 0], [np.inf, 1, np.inf, 1, np.nan])
