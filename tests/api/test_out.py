"""`out`: its layouts, and sharing memory with the inputs."""

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import Call, draw, every_device, every_operation, laid_out, on, to_numpy
from tilewright.bench import reference
from tilewright.bench.contract import assert_close


@every_operation
def test_out_is_written_in_its_own_layout_and_nothing_around_it(call):
    arrays = call.draw()
    want = call.expect(arrays)
    memory = np.full((*want.shape[:-1], 2 * want.shape[-1] + 1), 7, np.float32)
    out = memory[::-1, ..., 1::2]
    assert call.run(arrays, out=out) is out
    assert_close(out, want)
    assert np.count_nonzero(memory == 7) == memory.size - want.size


@every_device
@every_operation
def test_a_residual_is_added_in_place(call, device):
    arrays = call.draw()
    y = call.expect(arrays)
    skip = laid_out(draw(y.shape), "channels_last")
    out = on(device, skip.copy("K"))
    for _ in range(2):
        call.run(arrays, device, epilogue=lambda y, skip: y + skip, operands=(out,), out=out)
    assert_close(to_numpy(out), 2 * y + skip)


@every_device
def test_in_place_where_some_outputs_get_no_tap(device):
    call = Call("conv_transpose", ((2, 3, 4, 9), (3, 5, 1, 2)), (), {"stride": (2, 3)})
    arrays = call.draw()
    y = call.expect(arrays)
    skip = draw(y.shape)
    out = on(device, skip.copy())
    call.run(arrays, device, epilogue=lambda y, skip: y + 2 * skip, operands=(out,), out=out)
    assert_close(to_numpy(out), y + 2 * skip)


@every_device
def test_out_may_be_an_input(device):
    x, w = draw((2, 5, 40)), draw((5, 5, 3))
    tw.conv(on(device, x), on(device, w), padding=1, out=on(device, x.copy()))
    both = on(device, x.copy())  # the same signature as above, so only the addresses tell
    assert tw.conv(both, on(device, w), padding=1, out=both) is both
    assert_close(to_numpy(both), reference.conv(x, w, padding=1))


def test_an_operand_may_overlap_out_in_another_order():
    a, square = draw((40, 40)), draw((40, 40), seed=1)
    want = reference.matmul(a, a) + square.T
    tw.matmul(a, a, epilogue=lambda y, t: y + t, operands=(square.T,), out=square)
    assert_close(square, want)


def test_out_may_be_shifted_against_its_input():
    memory = np.arange(100, dtype=np.float32)
    tw.reorder(memory[:-1], "a", out=memory[1:])
    assert memory.tolist() == [0, *range(99)]


def test_a_read_only_out_is_refused_even_after_a_writable_one():
    x, out = draw((5,)), np.zeros(5, np.float32)
    tw.reorder(x, "a", out=out)
    out.flags.writeable = False
    with pytest.raises(tw.ArgumentError, match="read-only"):
        tw.reorder(2 * x, "a", out=out)
    assert (out == x).all()
