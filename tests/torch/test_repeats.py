"""Graphs of repeated blocks, whose distinct calls are each traced once."""

import operator

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tests.torch.support import assert_near, frozen, holding, in_float64
from tilewright.torch import repeats, report

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture
def templates(monkeypatch):
    """The calls that were traced. Graphs of any length count as long."""
    seen, template = [], repeats._template
    monkeypatch.setattr(repeats, "_LEAST_CALLS", 0)
    monkeypatch.setattr(repeats, "_template", lambda *x: seen.append(x[0].target) or template(*x))
    return seen


def blocks(step):
    def forward(m, x):
        for layer in m.layers:
            x = step(layer, x)
        return x, x.shape[1] + 1

    return holding(forward, layers=nn.ModuleList(nn.Linear(8, 24) for _ in range(6)))


def attend(layer, x):
    q, k, v = layer(x).view(2, x.size(1), 3, 8).transpose(1, 2).split(1, 1)
    y = f.scaled_dot_product_attention(q, k, v).squeeze(1)
    return (x + y * torch.tensor(0.5, device=x.device)).relu_() + y.max(-1, keepdim=True).values


@torch.no_grad()
def test_a_block_is_traced_once_for_each_graph(route, device, templates):
    model = blocks(attend).to(device)
    fast = frozen(route, model)
    for length in (5, 7, 12):
        y, count = fast(x := torch.randn(2, length, 8, device=device))
        assert_near(y, in_float64(model)(x.double())[0])
        assert count == length + 1
    assert (templates.count(f.linear), templates.count(operator.add)) == (2, 5)
    layers = [each.layer for each in report(fast, x).entries if each.operation == "matmul"]
    assert layers == [f"layers.{n}" for n in range(6)]


@torch.no_grad()
def test_calls_that_differ_in_a_number_or_an_alias_are_apart(route, templates):
    def forward(m, x):
        y = x - x.contiguous()
        for scale in (1, 1, 1.0, 0.0, -0.0, 2, 2, 2):
            y = y - (x * scale).sign()
        return y, 1 / (x * 0.0), 1 / (x * -0.0), x.int() * 2, x.int() * 2.0

    model, x = holding(forward), torch.rand(4, 5) + 1
    for ours, theirs in zip(frozen(route, model)(x), model(x), strict=True):
        torch.testing.assert_close(ours, theirs)
    assert templates


@pytest.mark.parametrize(
    "step",
    [
        lambda layer, x: x.add_(layer(x)[..., :8]),
        lambda layer, x: (y := layer(x))[..., :8].relu_() + y[..., 4:12],
        lambda layer, x: (y := layer(x))[..., :8] + y.relu_()[..., 4:12],
        lambda layer, x: layer(x)[..., :8] + torch.rand_like(x),
        lambda layer, x: layer(x)[..., :8] + torch.arange(torch.tensor(8)),
    ],
    ids=["writes", "writes a view", "writes a base", "draws", "reads"],
)
@torch.no_grad()
def test_a_graph_with_effects_is_traced_whole(route, templates, step):
    model, x = blocks(step), torch.randn(2, 3, 8)
    found = []
    for run in (frozen(route, model), model):
        torch.manual_seed(0)
        found.append((run(own := x.clone())[0], own))
    assert_near(found[0], in_float64(found[1]))
