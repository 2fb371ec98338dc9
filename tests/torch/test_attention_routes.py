"""Both routes take a model's attention."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from tests.torch.support import (
    assert_near,
    check_gradients,
    check_outputs,
    compiled,
    frozen,
    holding,
    in_float64,
)
from tilewright.torch import optimize, report
from tilewright.torch.attention import function

slow = pytest.mark.slow


class Attention(nn.Module):
    def __init__(self, has_bias=False, **options):
        super().__init__()
        self.project, self.merge, self.options = nn.Linear(16, 48), nn.Linear(16, 16), options
        self.bias = nn.Parameter(torch.randn(2, 6, 6)) if has_bias else None

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = scaled_dot_product_attention(q, k, v, self.bias, **self.options)
        return self.merge(y.transpose(1, 2).reshape(x.shape))


def attention_in(found):
    """`taken`, or the reason, for each call."""
    entries = (e for e in found.entries if e.operation == "attention")
    return {e.detail if e.status == "left" else e.status for e in entries}


@torch.no_grad()
def test_inference_copies_nothing(route, device):
    model, x = Attention(is_causal=True).to(device).eval(), torch.randn(2, 6, 16, device=device)
    fast = frozen(route, model)
    found = check_outputs(fast, model, x)
    assert (found.share, attention_in(found)) == (1, {"taken"})
    assert found.entries[1].flops == 4 * (2 * 2 * 6 * 6) * 8
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    assert "aten::copy_" not in {event.name for event in profile.events()}


def test_training_with_a_learnt_bias(route, device):
    model = Attention(has_bias=True, scale=0.2).to(device)
    found = check_gradients(route(model), model, torch.randn(2, 6, 16, device=device))
    assert found.share == 1
    assert sum(e.flops for e in found.entries if e.operation == "attention") == 14 * 144 * 8


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_training_through_compile(device, dynamic, fresh_dynamo):
    model = Attention(has_bias=True, scale=0.2).to(device)
    fast = compiled(model, dynamic=dynamic)
    for batch in (2, 3)[: 1 + dynamic]:
        found = check_gradients(fast, model, torch.randn(batch, 6, 16, device=device))
        assert attention_in(found) == {"taken"}


@slow
@pytest.mark.parametrize("route", [optimize, compiled])
@torch.no_grad()
def test_lengths_that_vary_under_autocast(route, device, fresh_dynamo):
    model = Attention(is_causal=True).to(device).eval()
    fast = route(model)
    for length in (6, 9, 17):
        x = torch.randn(2, length, 16, device=device)
        with torch.autocast(device, torch.bfloat16):
            assert_near(fast(x), in_float64(model)(x.double()))
            assert attention_in(report(fast, x)) == {"taken"}


@pytest.mark.parametrize("is_variant", [False, pytest.param(True, marks=slow)])
def test_pytorchs_encoder_layer(route, device, is_variant):
    variant = {"norm_first": True, "activation": "gelu"} if is_variant else {}
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True, **variant)
    hidden = torch.arange(6, device=device) >= torch.tensor([[6], [2]], device=device)
    later = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1) if is_variant else None
    model = holding(lambda self, x: self.layer(x, later, hidden), layer=layer.to(device))
    fast, x = route(model), torch.randn(2, 6, 16, device=device)
    found = check_outputs(fast, model, x)
    assert (found.share, attention_in(found)) == (1, {"taken"})
    assert attention_in(check_gradients(fast, model.train(), x)) == {"taken"}


@torch.no_grad()
def test_pytorchs_attention_layer(route, device):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).to(device)
    model = holding(lambda self, x: self.layer(x, x, x, need_weights=False)[0], layer=layer)
    fast, x = route(model), torch.randn(2, 6, 16, device=device)
    assert_near(fast(x), in_float64(model)(x.double()))
    assert attention_in(report(fast, x)) == {"taken"}


@pytest.mark.parametrize("is_recorded", [False, True])
def test_the_result_lies_as_pytorchs_does(route, device, is_recorded):
    """Its kernel for three axes gives a contiguous result, whatever the query's layout."""
    model = holding(lambda self, x: scaled_dot_product_attention(x, x, x).view(-1, 8))
    x = torch.randn(6, 2, 8, device=device, requires_grad=is_recorded).transpose(0, 1)
    if not scaled_dot_product_attention(x, x, x).is_contiguous():
        pytest.skip("this PyTorch's result follows the query's layout")
    assert_near(route(model)(x), model(x.double()))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoints_second_run_drops_the_same_weights(route, device, is_reentrant, is_inside):
    """The result is linear in the values, so their gradient gives it back."""

    def attend(x, v):
        return scaled_dot_product_attention(x, x, v, dropout_p=0.5)

    def saved(function):
        return lambda *args: checkpoint(function, *args, use_reentrant=is_reentrant)

    inner = saved(attend) if is_inside else attend
    fast = route(holding(lambda self, x, v: inner(x, v)))
    x, v, weights = torch.randn(3, 2, 2, 6, 8, device=device)
    y = (fast if is_inside else saved(fast))(x, v.requires_grad_())
    y.backward(weights)
    assert (v.grad * v).sum().item() == pytest.approx((y * weights).sum().item(), abs=1e-3)
    assert not y.allclose(scaled_dot_product_attention(x, x, v), atol=0.1)


def test_what_is_left_is_named(route, device, monkeypatch):
    model = holding(lambda self, x: scaled_dot_product_attention(x, x, x))
    wide = torch.randn(1, 1, 3, 520, device=device)
    if device == "cpu":  # a GPU's own kernels may not take it either
        assert attention_in(report(route(model), wide)) == {"its head size is over 512"}
    monkeypatch.setattr(function, "SLOWER_THAN_PYTORCH", {(device, torch.float32, True)})
    x = torch.randn(2, 2, 6, 8, device=device, requires_grad=True)
    assert attention_in(report(route(model), x.detach())) == {"taken"}
    assert attention_in(report(route(model), x)) == {function.route_refusal(x, True)}


@pytest.mark.gpu
def test_replayed_graphs_draw_new_dropout(fresh_dynamo):
    fast = compiled(Attention(dropout_p=0.5).cuda(), mode="reduce-overhead")
    x, results = torch.randn(2, 6, 16, device="cuda"), []
    for _ in range(5):
        fast.zero_grad()
        y = fast(x)
        results.append(y.detach().clone())
        y.sum().backward()
    assert not results[-1].equal(results[-2])
