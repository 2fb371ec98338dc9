"""`reorder`, and blocked tensors as the inputs and outputs of every operation."""

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, every_device, every_operation, on, to_numpy
from tilewright.bench import reference
from tilewright.bench.contract import assert_close


def by_hand(array, size):
    """The buffer of the layout `aBx<size>b`."""
    padded = np.pad(array, [(0, 0), (0, -array.shape[1] % size), *[(0, 0)] * (array.ndim - 2)])
    split = padded.reshape(len(array), -1, size, *array.shape[2:])
    return np.moveaxis(split, 2, -1).ravel()


def blocked(array, device, size=4):
    return tw.Tensor(on(device, by_hand(array, size)), f"aBx{size}b", array.shape)


@pytest.mark.parametrize(
    ("layout", "order"), [("nhwc", (0, 2, 3, 1)), ("hwio", (2, 3, 1, 0)), ("axb", (0, 2, 3, 1))]
)
def test_a_plain_layout_gives_a_strided_array(layout, order):
    x = draw((2, 3, 4, 5))
    got = tw.reorder(x, layout)
    assert (got == x).all()
    assert got.transpose(order).flags.c_contiguous


@every_device
def test_padding_stays_zero_under_an_epilogue(device):
    x = draw((2, 19, 3, 5))
    out = tw.Tensor(on(device, np.full(2 * 32 * 15, np.nan, np.float32)), "aBcd16b", x.shape)
    assert tw.reorder(on(device, x), "nChw16c", epilogue=lambda y: y + 1, out=out) is out
    assert (to_numpy(out.buffer) == by_hand(x + 1, 16)).all()


@every_device
def test_two_blocked_axes_there_and_back(device):
    w = draw((10, 7, 3, 2))
    packed = tw.reorder(on(device, w), "OIhw2i8o2i", out_dtype="float16")
    assert (packed.layout, packed.shape) == ("OIhw2i8o2i", w.shape)
    split = np.pad(w, [(0, 6), (0, 1), (0, 0), (0, 0)]).reshape(2, 8, 2, 2, 2, 3, 2)
    want = split.transpose(0, 2, 5, 6, 3, 1, 4).astype(np.float16)
    assert (to_numpy(packed.buffer) == want.ravel()).all()
    assert (to_numpy(tw.reorder(packed, "oihw")) == w.astype(np.float16)).all()


@every_device
@every_operation
def test_every_operation_reads_blocked_tensors(call, device):
    arrays = call.draw()
    got = call.run([blocked(array, device) for array in arrays], device)
    assert_close(to_numpy(got), call.expect(arrays))


@every_device
@every_operation
def test_every_operation_writes_a_blocked_tensor_in_place(call, device):
    arrays = call.draw()
    y = call.expect(arrays)
    skip = draw(y.shape, seed=5)
    out = blocked(skip, device)
    call.run(arrays, device, epilogue=lambda y, skip: y + skip + 1, operands=(out,), out=out)
    assert_close(to_numpy(out.buffer), by_hand(y + skip + 1, 4))


def test_one_channel_is_not_spread_over_its_block():
    out = tw.Tensor(np.full(8, np.nan, np.float32), "aB4b", (2, 1))
    tw.matmul(np.ones((2, 3), np.float32), np.ones((3, 1), np.float32), out=out)
    assert out.buffer.tolist() == [3, 0, 0, 0] * 2


def test_a_layer_keeps_no_workspace_that_its_calls_write():
    x, w, bias = draw((1, 2, 4)), draw((2, 3, 1)), draw((3,))
    layer, out = tw.ConvTranspose(w, bias, stride=2), blocked(draw((1, 3, 7)), "cpu")
    assert "unblocked" in str(plan := tw.explain(layer, x, out=out))
    assert not any("store unblocked" in part for part in once_only(plan))
    assert_close(
        layer(x, out=out).buffer, by_hand(reference.conv_transpose(x, w, bias, stride=2), 4)
    )


def once_only(explanation):
    return [part for part in str(explanation).split("\nkernel ") if "run once" in part]


@pytest.mark.parametrize("layout", ["nhwc", "nCw", "ncw8c", "abb", "nCw8b", ""])
def test_a_wrong_layout_is_named(layout):
    with pytest.raises(tw.ArgumentError, match=f"layout {layout!r}"):
        tw.reorder(draw((2, 3, 4)), layout)


def test_numpy_is_told_that_a_blocked_tensor_needs_reordering():
    with pytest.raises(TypeError, match=r"'aB2b'.*tw\.reorder"):
        np.asarray(tw.Tensor(np.zeros(8), "aB2b", (2, 4)))
