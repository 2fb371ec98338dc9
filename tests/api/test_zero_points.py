"""8-bit integers with zero points, which the integer instructions multiply as they are."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.lang.support import aligned
from tilewright.runtime.arrays import Placeholder


def drawn(dtype, *shape):
    return aligned(np.random.default_rng(shape).integers(0, 256, shape), dtype)


def exact(q):
    return torch.tensor(q.values.astype(np.float64) - q.zero_point)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("of_w", [0, -7, "channels"])
@pytest.mark.parametrize("of_x", [0, 131, "images"])
@pytest.mark.parametrize("options", [{"padding": (1, 2), "stride": 2, "groups": 2}, {}])
def test_a_convolution_is_exact_beside_its_padding(options, of_x, of_w, target):
    groups = options.get("groups", 1)
    x = tw.Quantized(
        drawn(np.uint8, 2, 8, 6, 7), None, {"images": drawn(np.uint8, 2, 1, 1, 1)}.get(of_x, of_x)
    )
    w = tw.Quantized(
        drawn(np.int8, 32, 8 // groups, 3, 3),
        None,
        {"channels": drawn(np.int8, 32, 1, 1, 1)}.get(of_w, of_w),
    )
    want = torch.conv2d(exact(x), exact(w), **options).numpy()
    assert (tw.conv(x, w, target=target, **options) == want).all()


def test_a_layer_serves_other_sizes_and_zero_points():
    w = tw.Quantized(drawn(np.int8, 16, 4, 3, 3), None, 3)
    layer = tw.Conv(w, padding=1)
    for size in (5, 6, 9, 4, 12):
        x = tw.Quantized(drawn(np.uint8, 1, 4, size, size + 1), None, 100 + size)
        assert (layer(x) == torch.conv2d(exact(x), exact(w), padding=1).numpy()).all()


def test_a_matmul_takes_a_zero_point_for_each_row_and_column():
    a = tw.Quantized(drawn(np.uint8, 3, 5, 40), None, drawn(np.uint8, 3, 5, 1))
    b = tw.Quantized(drawn(np.int8, 40, 24), None, drawn(np.int8, 24))
    assert (tw.matmul(a, b) == (exact(a) @ exact(b)).numpy()).all()


@pytest.mark.parametrize(
    ("target", "instruction"), [("cpu-amx", "amx"), ("cuda-sm90", "wgmma"), ("cuda-sm80", "mma")]
)
def test_they_reach_the_matrix_units(target, instruction):
    x = tw.Quantized(Placeholder((8, 28, 28, 128), "uint8"), 0.5, 128)
    w = tw.Quantized(Placeholder((128, 128, 3, 3), "int8"), 0.25)
    plan = str(tw.explain(tw.conv, x, w, padding=1, channels_last=True, target=target))
    assert f": {instruction}." in plan


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 1])
def test_on_a_gpu(padding):
    x = tw.Quantized(drawn(np.uint8, 4, 64, 20, 20), None, 131)
    w = tw.Quantized(drawn(np.int8, 96, 64, 3, 3), None, -5)
    moved = (tw.Quantized(torch.tensor(q.values).cuda(), None, q.zero_point) for q in (x, w))
    want = torch.conv2d(exact(x), exact(w), padding=padding)
    assert (tw.conv(*moved, padding=padding).cpu() == want).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_layer_of_few_rows_is_exact_over_the_whole_range(rows, dtype):
    a, b = tw.Quantized(drawn(np.int8, rows, 301), None, -9), drawn(dtype, 301, 75)
    assert (tw.Matmul(b)(a) == exact(a).numpy() @ b).all()
