"""PyTorch's own samples for its convolutions and matmuls, with their gradients."""

import random

import pytest
import torch

import tilewright.torch as ours
from tests.torch.support import assert_near, in_float64

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
NAMES += ["linear", "matmul"]


@pytest.fixture(scope="module")
def infos():
    pytest.importorskip("expecttest")
    with pytest.MonkeyPatch.context() as patch:  # or no later test could set a backend's flags
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db

    return {info.name.removeprefix("nn.functional."): info for info in op_db}


def with_gradients(function, arguments, keywords):
    y = function(*arguments, **keywords)
    inputs = [x for x in (*arguments, *keywords.values()) if getattr(x, "requires_grad", False)]
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    return y, *torch.autograd.grad(y, inputs, weights)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("count", [1, pytest.param(None, marks=pytest.mark.slow, id="all")])
@pytest.mark.parametrize("name", NAMES)
def test_samples(infos, name, count, device):
    info, function = infos[name], getattr(ours, name)
    samples = list(info.sample_inputs(device, torch.float32, requires_grad=True))
    for sample in random.Random(0).sample(samples, count or len(samples)):
        arguments = sample.input, *sample.args
        actual = with_gradients(function, arguments, sample.kwargs)
        expected = with_gradients(info.op, in_float64(arguments), in_float64(sample.kwargs))
        assert [x.shape for x in actual] == [x.shape for x in expected]
        assert_near(*([x for x in each if x.numel()] for each in (actual, expected)))
        if all(x.numel() for x in arguments[:2]):
            assert ours.report(with_gradients, function, arguments, sample.kwargs).share == 1


@pytest.mark.parametrize("name", NAMES[:3])
def test_error_samples(infos, name):
    for case in infos[name].error_inputs("cpu"):
        sample = case.sample_input
        with pytest.raises(case.error_type, match=case.error_regex):
            getattr(ours, name)(sample.input, *sample.args, **sample.kwargs)
