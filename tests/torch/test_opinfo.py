"""PyTorch's own samples for its convolutions, matmuls and attention, with their gradients."""

import random

import pytest
import torch

import tilewright.torch as ours
from tests.torch.support import assert_near, in_float64, with_gradients

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
NAMES += ["linear", "matmul"]


@pytest.fixture(scope="module")
def infos(op_db):
    return {info.name.removeprefix("nn.functional."): info for info in op_db}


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


def by_hand(q, k, v, kept, dropout_p, **keywords):
    """PyTorch's weights, which one-hot values give, with the given ones kept."""
    weights = torch.nn.functional.scaled_dot_product_attention(q, k, one_hot(v), **keywords)
    return weights * kept / (1 - dropout_p) @ v


def one_hot(v):
    return torch.eye(v.shape[-2], dtype=v.dtype, device=v.device).expand(*v.shape[:-2], -1, -1)


@pytest.mark.parametrize("count", [1, pytest.param(None, marks=pytest.mark.slow, id="all")])
def test_attention_samples(infos, count, device):
    info, function = infos["scaled_dot_product_attention"], ours.scaled_dot_product_attention
    samples = list(info.sample_inputs(device, torch.float32, requires_grad=True))
    for sample in random.Random(0).sample(samples, count or len(samples)):
        (q, k, v), keywords = (sample.input, *sample.args), sample.kwargs
        torch.manual_seed(1)
        kept = function(q, k, one_hot(v), **keywords) != 0 if keywords["dropout_p"] else 1
        torch.manual_seed(1)
        actual = with_gradients(function, (q, k, v), keywords)
        expected = with_gradients(by_hand, *in_float64(((q, k, v, kept), keywords)))
        assert [x.shape for x in actual] == [x.shape for x in expected]
        # Where one weight is nearly 1, the gradients of q and k are differences of equal terms.
        assert_near(*(torch.cat([x.flatten() for x in each]) for each in (actual, expected)))
        assert ours.report(with_gradients, function, (q, k, v), keywords).share == 1


@pytest.mark.parametrize("name", NAMES[:3])
def test_error_samples(infos, name):
    for case in infos[name].error_inputs("cpu"):
        sample = case.sample_input
        with pytest.raises(case.error_type, match=case.error_regex):
            getattr(ours, name)(sample.input, *sample.args, **sample.kwargs)
