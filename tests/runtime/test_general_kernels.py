"""One kernel for many shapes. Results are checked, and so is the number of kernels."""

import copy
import random
import re

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import draw, laid_out
from tests.schedules.forcing import machine_taking
from tilewright.api import dispatch
from tilewright.api.operations import DISPATCHERS
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.runtime.arrays import Placeholder, dense_strides
from tilewright.runtime.families import Families
from tilewright.targets.cpu.target import CpuTarget

W = draw((8, 4, 3, 3))
IMAGES = [(2, 12, 13), (1, 7, 20), (3, 16, 6), (1, 3, 3), (2, 9, 8)]


def kernels():
    return sum(tw.cache_info()[:2])


def check_images(layer, compute, layout, channels=4):
    """Only the first image may need kernels."""
    counts = set()
    for batch, *sizes in IMAGES:
        x = laid_out(draw((batch, channels, *sizes)), layout)
        assert_close(layer(x), compute(x))
        counts.add(kernels())
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("layout", "geometry"),
    [
        ("channels_last", {"padding": 1}),
        ("channels_last", {"padding": 1, "stride": 2}),
        ("contiguous", {"stride": 2}),
        ("sliced", {"padding": 2}),
    ],
)
def test_dynamic_axes_share_the_first_kernel(layout, geometry):
    layer = tw.Conv(W, dynamic=(0, 2, 3), **geometry)
    check_images(layer, lambda x: reference.conv(x, W, **geometry), layout)


def test_depthwise_convolution():
    w = draw((16, 1, 3, 3))
    layer = tw.Conv(w, groups=16, padding=1, dynamic=(0, 2, 3))
    check_images(layer, lambda x: reference.conv(x, w, groups=16, padding=1), "channels_last", 16)


@pytest.mark.parametrize("geometry", [{"stride": 2, "padding": 1}, {"padding": 2}])
def test_transposed_convolution(geometry):
    layer = tw.ConvTranspose(W, dynamic=(0, 2, 3), **geometry)
    check_images(layer, lambda x: reference.conv_transpose(x, W, **geometry), "channels_last", 8)


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_padding_modes(mode):
    layer = tw.Conv(W, padding=1, padding_mode=mode, dynamic=(0, 2, 3))
    widths, name = [(0, 0), (0, 0), (1, 1), (1, 1)], mode.replace("circular", "wrap")
    check_images(layer, lambda x: reference.conv(np.pad(x, widths, name), W), "channels_last")


@pytest.mark.parametrize("batches", [(3,) * 9, (5, 3, 2, 6, 2, 7, 4, 1, 5)])
def test_rows_whose_pitch_keeps_changing_share_a_kernel(batches):
    b, counts = draw((8, 10)), []
    layer = tw.Matmul(b)
    for batch, length in zip(batches, (9, 4, 7, 5, 12, 3, 8, 6, 1), strict=True):
        first_tokens = draw((batch, length, 8))[:, 0]
        assert_close(layer(first_tokens), reference.matmul(first_tokens, b))
        counts.append(kernels())
    assert counts[2] == counts[-1]


def test_crops_of_changing_images_share_a_kernel():
    layer, counts = tw.Conv(W, padding=1), []
    for height, width in ((9, 12), (7, 10), (11, 14), (8, 9), (12, 17), (6, 11)):
        x = draw((2, 4, height, width))[:, :, :5, :8]
        assert_close(layer(x), reference.conv(x, W, padding=1))
        counts.append(kernels())
    assert counts[2] == counts[-1]


def test_operands_and_out_stretch_with_the_result():
    b, bias, counts = draw((6, 10)), draw((10,)), set()
    layer = tw.Matmul(b, bias, epilogue=lambda y, skip, gain: y * gain + skip, dynamic=(0, -2))
    for stack in ((2, 9), (1, 30), (5, 1)):
        a, out, gain = draw((*stack, 6)), draw((*stack, 10)), draw((stack[1], 1))
        want = reference.matmul(a, b, bias) * gain + out
        assert_close(layer(a, (out, gain), out), want)
        counts.add(kernels())
    assert len(counts) == 1


def test_windows_of_one_long_recording():
    w, recording, counts = draw((8, 2, 5)), draw((1, 2, 400)), set()
    layer = copy.deepcopy(tw.Conv(w, dynamic=(2,)))
    for start, end in ((0, 50), (7, 20), (100, 400), (0, 400)):
        x = recording[..., start:end]
        assert_close(layer(x), reference.conv(x, w))
        counts.add(kernels())
    assert len(counts) == 1


def test_random_shapes_need_few_kernels_and_keep_their_bits(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_LAYER_SIGNATURES", 16)
    layer, chance, before = tw.Conv(W, padding=1, channels_last=True), random.Random(0), kernels()
    sizes = [(chance.randint(1, 4), *chance.sample(range(4, 40), 2), 4) for _ in range(200)]
    results = [layer(draw(shape)) for shape in sizes]
    assert kernels() - before <= 8
    assert len(layer._dispatcher.table) == 16
    for shape, result in list(zip(sizes, results, strict=True))[:20]:
        want = reference.conv(np.moveaxis(draw(shape), 3, 1), W, padding=1)
        assert_close(np.moveaxis(result, 3, 1), want)
        assert np.array_equal(layer(draw(shape)), result)
    assert "size0" not in str(tw.explain(layer, draw(sizes[0])))
    assert "size0" in str(tw.explain(layer, draw(sizes[9])))


def test_a_function_generalises_too():
    b, counts = draw((3, 2), "float64"), []
    for rows in range(2, 2 * dispatch.SPECIALISED_SHAPES):
        a = draw((rows, 3), "float64")
        assert_close(tw.matmul(a, b), reference.matmul(a, b))
        counts.append(kernels())
    assert len(set(counts[dispatch.SPECIALISED_SHAPES :])) == 1


@pytest.fixture
def soon_general(monkeypatch):
    """The functions generalise at their second shape."""
    for function in (tw.matmul, tw.conv_backward_weights):
        monkeypatch.setattr(DISPATCHERS[function], "families", Families(1, ()))


@pytest.mark.usefixtures("soon_general")
@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (1, 2), (16, 1)])
def test_weight_gradients_share_a_kernel(groups, stride):
    shape, geometry = (16, 16 // groups, 3, 3), {"padding": 1, "stride": stride, "groups": groups}
    counts = []
    for batch, *sizes in IMAGES:
        outputs = (-(-size // stride) for size in sizes)
        x, grad_y = (laid_out(draw((batch, 16, *n)), "channels_last") for n in (sizes, outputs))
        want = reference.conv_backward_weights(grad_y, x, shape, **geometry)
        assert_close(tw.conv_backward_weights(grad_y, x, shape, **geometry), want)
        counts.append(kernels())
    assert counts[1] == counts[-1]


@pytest.mark.usefixtures("soon_general")
@pytest.mark.parametrize(
    "shapes",
    [
        [((12, n), (n, 20)) for n in (9, 40, 1, 3, 130, 1001)],
        [
            ((s, m, k), (s, k, n))
            for s, m, k, n in ((2, 9, 8, 7), (3, 5, 20, 33), (1, 1, 1, 1), (7, 30, 3, 2))
        ],
        [((2, 3, n, 8), (3, 8, n)) for n in (5, 17, 2, 40)],
    ],
)
def test_matmuls_whose_second_input_varies_share_a_kernel(shapes):
    counts = []
    for a, b in (map(draw, pair) for pair in shapes):
        assert_close(tw.matmul(a, b), reference.matmul(a, b))
        counts.append(kernels())
    assert counts[1] == counts[-1]


@pytest.mark.usefixtures("soon_general")
def test_the_matrices_of_different_layers_keep_kernels_of_their_own():
    for terms, columns in ((3, 4), (5, 6), (7, 2)):
        a, b = draw((9, terms)), draw((terms, columns))
        assert not re.search(r"size[0-9]", str(tw.explain(tw.matmul, a, b)))
        assert_close(tw.matmul(a, b), reference.matmul(a, b))


def test_winograd_fills_its_blocks_from_any_images():
    w = draw((32, 16, 3, 3))
    layer = tw.Conv(w, padding=1, dynamic=(0, 2, 3), target=machine_taking(CpuTarget(), "winograd"))
    for batch, *sizes in (*IMAGES, (2, 41, 37)):
        x = laid_out(draw((batch, 16, *sizes)), "channels_last")
        x[-1, 0, -1, -1] = np.inf  # so that a tile is multiplied again
        assert_close(layer(x), reference.conv(x, w, padding=1))


def test_a_shape_beyond_a_kernels_range_gets_a_wider_one():
    b = draw((3, 5))
    layer, counts = tw.Matmul(b, dynamic=(0,)), []
    for rows in (2, 100, 1000, 5000):
        a = draw((rows, 3))
        assert_close(layer(a), reference.matmul(a, b))
        counts.append(kernels())
    assert counts[0] == counts[1] < counts[2] == counts[3]


@pytest.mark.parametrize("padding", [0, 1])
def test_hopper_gathers_strided_windows_of_any_image(padding):
    """The interpreter checks every access, and the requirements."""
    w = laid_out(draw((64, 64, 3, 3), "bfloat16"), "channels_last")
    layer = tw.Conv(w, stride=2, padding=padding, dynamic=(0, 2, 3), target="interpreter")
    shape = (8, 64, 28, 28)
    large = Placeholder(shape, "bfloat16", dense_strides(shape, (0, 2, 3, 1)))
    assert "x TMA im2col" in str(tw.explain(layer, large))
    for shape in ((1, 64, 12, 12), (2, 64, 7, 4), (1, 64, 4, 5)):
        x = laid_out(draw(shape, "bfloat16"), "channels_last")
        assert_close(layer(x), reference.conv(x, w, stride=2, padding=padding))
    assert "x TMA im2col" in str(tw.explain(layer, x))


def test_hopper_copies_aligned_rows_of_three_channels_whole():
    w = laid_out(draw((32, 3, 3, 3), "bfloat16"), "channels_last")
    layer = tw.Conv(w, stride=2, padding=1, dynamic=(0, 2, 3), target="interpreter")
    shape = (32, 3, 224, 224)
    large = Placeholder(shape, "bfloat16", dense_strides(shape, (0, 2, 3, 1)))
    assert "asynchronous copies" in str(tw.explain(layer, large))
    for shape in ((2, 3, 18, 72), (1, 3, 5, 8), (1, 3, 9, 11)):
        x = laid_out(draw(shape, "bfloat16"), "channels_last")
        assert_close(layer(x), reference.conv(x, w, stride=2, padding=1))


def test_rows_that_break_a_requirement_get_another_kernel():
    w = draw((64, 64, 1), "bfloat16")
    layer, counts = tw.Conv(w, dynamic=(2,), target="interpreter"), []
    for length in (64, 24, 21):
        x = np.empty(64 * length + 32, w.dtype)
        x = x[-x.ctypes.data % 64 // 2 :][: 64 * length].reshape(1, 64, length)
        x[...] = draw(x.shape)
        assert_close(layer(x), reference.conv(x, w))
        counts.append(kernels())
    assert counts[0] == counts[1] < counts[2]


@pytest.mark.parametrize(
    ("dynamic", "cause"),
    [
        (0, "sequence of axes"),
        ((0.0,), "integer"),
        ((1,), r"only the axes \(0, 2, 3\)"),
        ((4,), "4-D"),
    ],
)
def test_wrong_dynamic_axes_are_named(dynamic, cause):
    with pytest.raises(tw.TilewrightError, match=f"dynamic.*{cause}"):
        tw.Conv(W, dynamic=dynamic)(draw((1, 4, 5, 5)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stride", "padding", "groups", "channels"),
    [(1, 1, 1, 64), (2, 1, 1, 64), (2, 0, 1, 64), (1, 1, 64, 64), (2, 1, 1, 3)],
)
@pytest.mark.parametrize("layout", ["channels_last", "contiguous_format"])
def test_general_kernels_on_a_gpu(stride, padding, groups, channels, layout):
    import torch

    def normal(*shape):
        values = torch.randn(shape, device="cuda").bfloat16()
        return values.contiguous(memory_format=getattr(torch, layout))

    w, before = normal(64, channels // groups, 3, 3), kernels()
    geometry = {"stride": stride, "padding": padding, "groups": groups}
    layer = tw.Conv(w, dynamic=(0, 2, 3), **geometry)
    width = 32 if channels == 3 else 28  # rows of three channels start out aligned
    for batch, *sizes in [(8, 28, width), *IMAGES, (5, 61, 40)]:
        x = normal(batch, channels, *sizes)
        assert_close(layer(x), reference.conv(x, w, **geometry))
    assert kernels() - before <= 8
