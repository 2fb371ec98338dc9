"""Forms that only a weight gradient takes, which random draws seldom reach."""

import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.bench import reference
from tilewright.bench.contract import assert_close
from tilewright.schedules import select
from tilewright.targets.cuda.table import SM90
from tilewright.targets.cuda.target import CudaTarget
from tilewright.targets.interpreter.target import InterpreterTarget

CASES = [
    (" over ", (2, 64, 8, 16), (32, 64, 3, 3), 1),
    (" over ", (1, 32, 2, 8, 8), (32, 32, 3, 3, 3), 1),
    (" over ", (2, 16, 6, 8), (24, 16, 3, 3), 2),
    (" over ", (2, 48, 64), (80, 48, 5), 1),
    (" over od", (1, 32, 8, 1, 8), (32, 32, 3, 1, 1), 1),
    (" over od", (2, 32, 16, 3, 8), (16, 32, 3, 1, 1), 2),
    ("merged", (2, 128, 5, 7), (128, 16, 3, 1), 1),
    ("merged", (1, 80, 6, 5), (80, 8, 1, 3), 1),
    ("mb8", (8, 24, 3, 6), (16, 24, 3, 3), 1),
    ("oh2 mb8", (16, 32, 2, 7), (32, 16, 3, 3), 2),
    ("mb16", (16, 32, 5), (16, 32, 3), 1),
    ("mb8.*2 merged", (8, 48, 2, 5), (48, 8, 3, 3), 1),
    (" over .*4 merged", (1, 32, 6, 8), (64, 4, 3, 3), 1),
]


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def run_interpreted(grad_y, x, w_shape, **geometry):
    target = InterpreterTarget(SM90)
    return tw.conv_backward_weights(grad_y, x, w_shape, **geometry, target=target)


def run_on_gpu(grad_y, x, w_shape, **geometry):
    import torch

    arrays = (torch.from_numpy(a.astype(np.float32)).cuda().bfloat16() for a in (grad_y, x))
    result = tw.conv_backward_weights(*arrays, w_shape, **geometry, target=CudaTarget("cuda", 0))
    return result.float().cpu().numpy().astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("run", [run_interpreted, pytest.param(run_on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("pattern", "x_shape", "w_shape", "dilation"), CASES)
@pytest.mark.one_in(2)
def test_is_right_and_spreads_no_infinity(run, pattern, x_shape, w_shape, dilation, monkeypatch):
    def only_with_pattern(*arguments, offer=select.contraction_candidates):
        return [c for c in offer(*arguments) if re.search(pattern, c.label) and "wgmma" in c.label][
            :1
        ]

    monkeypatch.setattr(select, "contraction_candidates", only_with_pattern)
    chance = np.random.default_rng(0)
    x, grad_y = (
        channels_last(chance.standard_normal(shape).astype(ml_dtypes.bfloat16))
        for shape in (x_shape, (x_shape[0], w_shape[0], *x_shape[2:]))
    )
    x[(-1,) * x.ndim] = np.inf
    padding = [dilation * (taps // 2) for taps in w_shape[2:]]
    geometry = {"padding": padding, "dilation": dilation, "groups": x_shape[1] // w_shape[1]}
    want = reference.conv_backward_weights(grad_y, x, w_shape, **geometry)
    assert_close(run(grad_y, x, w_shape, **geometry), want)


def test_a_batch_of_matrices_is_not_taken_for_taps(monkeypatch):
    labels = []

    def noting(*arguments, offer=select.contraction_candidates):
        choices = offer(*arguments)
        labels.extend(choice.label for choice in choices)
        return choices

    monkeypatch.setattr(select, "contraction_candidates", noting)
    a = np.zeros((3, 384, 304), ml_dtypes.bfloat16).swapaxes(1, 2)
    tw.explain(tw.matmul, a, np.zeros((384, 64), ml_dtypes.bfloat16), target="cuda-sm90")
    assert labels
    assert not [label for label in labels if label.startswith("halo")]


@pytest.mark.parametrize("run", [run_interpreted, pytest.param(run_on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("height", "dilation"), [(4, 1), (3, 2)])
def test_the_halo_counts_taps_where_the_result_is_one_wide(run, height, dilation, monkeypatch):
    def halos(*arguments, offer=select.contraction_candidates):
        return [c for c in offer(*arguments) if " over " in c.label]

    monkeypatch.setattr(select, "contraction_candidates", halos)
    chance = np.random.default_rng(0)
    x, grad_y = (
        channels_last(chance.standard_normal((16, channels, height, 1)).astype(ml_dtypes.bfloat16))
        for channels in (64, 24)
    )
    w_shape, geometry = (24, 64, 3, 3), {"padding": dilation, "dilation": dilation}
    want = reference.conv_backward_weights(grad_y, x, w_shape, **geometry)
    assert_close(run(grad_y, x, w_shape, **geometry), want)
