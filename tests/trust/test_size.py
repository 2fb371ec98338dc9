"""What is planned for huge arrays and long filters. Nothing here needs their memory."""

import math
import re
import sys
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as tw
from tests.api.support import Call
from tilewright import lang
from tilewright.ir.stmt import TmaCopy
from tilewright.ir.walk import statements_of
from tilewright.runtime.arrays import Placeholder, dense_strides
from tilewright.targets.cfamily.expressions import is_wide

every_target = pytest.mark.parametrize("target", ["cpu-avx512", "cuda-sm90"])


def array(shape, is_last=False):
    order = (0, *range(2, len(shape)), 1) if is_last else None
    return Placeholder(shape, "bfloat16", dense_strides(shape, order))


class Layer(NamedTuple):
    direction: str
    channels: int
    w: tuple[int, ...]
    is_last: bool = False
    stride: int = 1

    def plan(self, target, batch, side):
        taps, rank = self.w[-1], len(self.w) - 2
        padding = 0 if self.stride == taps else taps // 2
        outputs = (side + 2 * padding - taps) // self.stride + 1
        x = array((batch, self.channels, *[side] * rank), self.is_last)
        y = array((batch, self.w[0], *[outputs] * rank), self.is_last)
        w = array(self.w, self.is_last)
        call = {
            "forward": (tw.conv, x, w),
            "data": (tw.conv_backward_data, y, w, x.shape),
            "weights": (tw.conv_backward_weights, y, x, w.shape),
        }[self.direction]
        groups = self.channels // self.w[1]
        return tw.explain(*call, stride=self.stride, padding=padding, groups=groups, target=target)


def layers(*given, **keywords):
    return [Layer(direction, *given, **keywords) for direction in ("forward", "data", "weights")]


def some(step, cases):
    """Every so many of them, and the rest as slow tests."""
    return [
        pytest.param(case, id=str(tuple(case)), marks=[pytest.mark.slow] * bool(number % step))
        for number, case in enumerate(cases)
    ]


def within_calls(most, plan):
    """Python's calls measure the compiler's time, and are the same on every machine."""

    def count(frame, event, _):
        nonlocal most
        most -= 1

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        explanation = plan()
        assert explanation.source
    finally:
        sys.settrace(tracer)
    assert most > 0
    return explanation


# For any layer. Sizes change the choice of tiles, and so the figures, but only below these.
MOST_CALLS, MOST_STATEMENTS = 3_000_000, 8000


def statements(explanation):
    return [x for kernel in explanation._lowered.kernels for x in statements_of(kernel.body)]


def assert_fits_the_gpu(explanation):
    """The emitter sizes other indices by their bounds; these have a width that CUDA fixes."""
    for kernel in explanation._lowered.kernels:
        assert kernel.groups.high < 2**31
        for tensor_map in kernel.tensor_maps:
            assert all(size.high <= 2**32 for size in tensor_map.sizes)
            assert all(stride.high < 2**40 for stride in tensor_map.strides_bytes)
    for copy in statements(explanation):
        if isinstance(copy, TmaCopy):
            assert not any(map(is_wide, copy.coordinates))
            assert all(0 <= shift.low <= shift.high < 2**16 for shift in copy.shifts)


def uses(explanation):
    """Matrix instructions or not, and TMA copies or not."""
    has_tma = any(isinstance(x, TmaCopy) for x in statements(explanation))
    return explanation.schedule.partition("/")[2], has_tma


IMAGE_LAYERS = [
    layer
    for is_last in (True, False)
    for layer in (
        *layers(64, (64, 64, 3, 3), is_last),
        *layers(64, (64, 1, 3, 3), is_last),
        *layers(3, (64, 3, 7, 7), is_last, stride=2),
        *layers(64, (128, 64, 1, 1), is_last),
        *layers(64, (128, 64, 3, 3), is_last, stride=2),
    )
]


@every_target
@pytest.mark.parametrize("layer", some(30, IMAGE_LAYERS))
def test_an_image_past_32_bits_gets_a_kernel_like_a_small_ones(layer, target):
    side = 256 * layer.stride
    small = layer.plan(target, 4, side)
    # One huge image, and a batch above 65,535 of small ones.
    for batch, size in ((1, 33 * side), (70_000, side // 8)):
        huge = within_calls(MOST_CALLS, lambda: layer.plan(target, batch, size))  # noqa: B023
        assert len(statements(huge)) < MOST_STATEMENTS
        assert huge.schedule != "plain"
        if target == "cuda-sm90":
            assert_fits_the_gpu(huge)
            assert uses(huge) == uses(small) or size < side


@every_target
def test_256_times_the_pixels_add_no_code(target):
    layer = Layer("forward", 64, (64, 64, 3, 3), is_last=True)
    first, second = (len(statements(layer.plan(target, 1, side))) for side in (2**12, 2**16))
    assert second < 1.1 * first


@every_target
@pytest.mark.parametrize("layer", some(3, layers(16, (16, 16, 3), True)[::-1]))
@pytest.mark.parametrize("length", [2**20, pytest.param(2**32 + 64, marks=pytest.mark.slow)])
def test_a_long_signal_is_planned_as_quickly_as_a_short_one(layer, length, target):
    explanation = within_calls(MOST_CALLS // 4, lambda: layer.plan(target, 1, length))
    if target == "cuda-sm90":
        assert_fits_the_gpu(explanation)


@pytest.mark.parametrize("long", [2**26 + 8, 2**32 + 8])
@pytest.mark.parametrize("axis", range(3))
def test_a_matrix_past_32_bits_keeps_the_tensor_cores(axis, long):
    m, n, k = (long if position == axis else 64 for position in range(3))
    explanation = tw.explain(tw.matmul, array((m, k)), array((k, n)), target="cuda-sm90")
    assert_fits_the_gpu(explanation)
    instruction, has_tma = uses(explanation)
    assert instruction == "wgmma"
    assert has_tma or long > 2**31  # which TMA's coordinates cannot reach


@pytest.mark.parametrize("target", ["cuda-sm90", "xe-pvc"])
def test_a_groups_number_is_as_wide_as_its_arithmetic_expects(target):
    @lang.kernel(dynamic={"x": (0, 1), "y": (0, 1)})
    def copy(x, y):
        m, n = lang.dims(m=x.shape[0], n=x.shape[1])
        for tile in lang.tiles(m, n):
            lang.store(y[m, n][tile], lang.load(x[m, n][tile]))

    x = array((2**17, 2**16))
    explanation = tw.explain(copy, x, x, target=target)
    (kernel,) = explanation._lowered.kernels
    declared = re.search(r"const ([\w ]+) group_ =", explanation.source)[1]
    assert (declared.split()[0], is_wide(kernel.group)) == ("long", True)


LONG_FILTERS = [
    (Layer("forward", 3, (32, 3, 64, 64), stride=64), 512),
    *((layer, 20_000) for layer in layers(64, (64, 1, 4096))),
    *((layer, 20_000) for layer in layers(64, (64, 64, 4096), True)),
    *((layer, 200_000) for layer in layers(1, (512, 1, 4096), stride=1024)),
    *((layer, 200) for layer in layers(32, (32, 1, 64, 64), True)),
    *((layer, 200) for layer in layers(16, (32, 16, 64, 64))),
    *((layer, 512) for layer in layers(3, (32, 3, 64, 64), True, stride=7)),
    *((layer, 40) for layer in layers(4, (8, 4, 16, 16, 16))),
]


@every_target
@pytest.mark.parametrize("case", some(22, LONG_FILTERS))
def test_4096_taps_are_not_unrolled(case, target):
    layer, side = case
    assert math.prod(layer.w[2:]) == 4096
    explanation = within_calls(MOST_CALLS, lambda: layer.plan(target, 2, side))
    assert len(statements(explanation)) < MOST_STATEMENTS
    assert len(explanation.source) < 600_000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_dot_product(dtype):
    call = Call("matmul", ((65536,), (65536,)))
    call.check([np.abs(x) for x in call.draw(dtype)])
