import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.errors import ArgumentError
from tilewright.problems.descriptor import Case, parse_descriptor


def test_every_field_of_a_named_depthwise_layer():
    case = parse_descriptor('g32mb1_ic32oc32_ih112oh56kh3sh2ph1_n"net:layer*3"')
    shapes = (1, 32, 112, 112), (32, 1, 3, 3), (1, 32, 56, 56)
    assert case == Case("net:layer*3", "conv", *shapes, (2, 2), ((1, 0), (1, 0)), (1, 1), 32)
    assert case.flops == 2 * 32 * 56 * 56 * 9


@pytest.mark.parametrize(
    ("text", "output", "padding", "dilation"),
    [
        ("ic3oc16_ih5kh3", 3, (0, 0), 1),
        ("ic3oc17_ih8oh4kh3ph1sh2", 4, (1, 0), 1),
        ("ic16oc16_ih10oh10kh4", 10, (1, 2), 1),
        ("ic4ih8oc6kh3ph1dh1", 6, (1, 1), 2),
        ("ic4oc4_iw9ow2kw3sw2pw0", 2, (0, -4), 1),
        ("ic4oc4iw9ow3kw3", 3, (-2, -2), 1),
        ("ic1oc1iw9ow4kw3", 4, (-1, -2), 1),  # -3 / 2 is -1
        ("ic1oc1iw2kw3sw2", 1, (0, 1), 1),  # -1 / 2 is 0
        ("ic1oc1iw5ow0kw3", 3, (0, 0), 1),
    ],
)
def test_output_and_padding_are_deduced(text, output, padding, dilation):
    case = parse_descriptor(text)
    assert (case.y_shape[-1], case.padding[-1], case.dilation[-1]) == (output, padding, dilation)


def test_transposed_weights_start_with_the_input_channels():
    case = parse_descriptor("g2ic64iw112oc6ow224kw7sw2pw3", transposed=True)
    assert (case.op, case.w_shape, case.y_shape) == ("conv_transpose", (64, 3, 7), (2, 6, 224))
    assert case.padding == ((3, 2),)


@pytest.mark.parametrize(
    ("text", "stride"),
    [
        ("ic1oc1iw8kw3sw2", (2,)),
        ("ic1oc1ih8kh3sh2sw1", (2, 2)),
        ("ic1oc1ih8iw8kh3kw3sh2", (2, 1)),
        ("ic1oc1id8kd3sd2", (2, 2, 2)),
        ("ic1oc1id8ih8iw8kd1kh1kw1sh3sh2", (1, 2, 1)),
    ],
)
def test_axes_are_copied_all_or_nothing(text, stride):
    assert parse_descriptor(text).stride == stride


def test_matmul_batches_broadcast_and_ignore_the_batch_size():
    case = parse_descriptor('7x32x16:1x16x8:7x32x8_n"attention"')
    assert case == Case("attention", "matmul", (7, 32, 16), (1, 16, 8), (7, 32, 8))
    assert case.with_batch(3) == case


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "ic is missing"),
        ("ic3oc4ih5", "kh is missing"),
        ("ic3oc4", "found none"),
        ("ic3oc4id5kd1ih5kh1", "found d and h"),
        ("ic3oc4ih5kh3zz1", "unknown key 'zz'"),
        ("ic3oc4ih5kh3ph-1", "ph needs a whole number"),
        ("ic3__oc4ih5kh3", "expected a key"),
        ("ic3oc4ih5kh3sh0", "sh must be at least 1"),
        ("g2ic3oc4ih5kh3", "multiples of g2"),
        ("ic3oc4ih2kh5", "no output is left"),
        ("ic3oc4ih99999999999kh1", "too large"),
        ("3x4", "MxK:KxN"),
        ("3x4:5x6", "K is 4 on the left but 5"),
        ("2x3x4:4x5", "same number of axes"),
        ("2x3x4:3x4x5", "do not broadcast"),
        ("3x4:4x5:3x6", "the result is"),
        ("0x4:4x5", "at least 1"),
    ],
)
def test_a_bad_descriptor_is_refused_with_its_reason(text, reason):
    with pytest.raises(ArgumentError, match=reason):
        parse_descriptor(text)


@given(st.dictionaries(st.sampled_from(["g", "ow", "sw", "pw", "dw", "kw"]), st.integers(0, 9)))
def test_whatever_is_accepted_has_consistent_sizes(entries):
    with contextlib.suppress(ArgumentError):
        case = parse_descriptor("ic6oc6iw9kw2" + "".join(f"{k}{v}" for k, v in entries.items()))
        covered = (case.y_shape[2] - 1) * case.stride[0] + (case.w_shape[2] - 1) * case.dilation[0]
        assert covered + 1 == case.x_shape[2] + sum(case.padding[0])
