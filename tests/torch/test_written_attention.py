"""Attention that a model writes as two matmuls and a softmax is one kernel, with its own result."""

import math

import pytest
import torch
from torch import nn

from tests.torch.support import assert_near, check_outputs, holding, in_float64
from tilewright.torch import optimize, report

LOWEST = torch.finfo(torch.float32).min
SCORES = {
    "plain": lambda s, bias, hidden: s,
    "divided": lambda s, bias, hidden: s / torch.full([], 3.0, device=s.device),
    "two biases": lambda s, bias, hidden: s * 0.5 + bias + hidden * -100.0,
    "minus infinity": lambda s, bias, hidden: (s + bias).masked_fill(hidden, -math.inf),
    "added infinity": lambda s, bias, hidden: s + torch.where(hidden, -math.inf, 0.0),
    "a finite fill": lambda s, bias, hidden: (s / 2 + bias).masked_fill(hidden, -1e4),
    "a fill and then a bias": lambda s, bias, hidden: torch.where(~hidden, s, -1e4) + bias,
    "the lowest": lambda s, bias, hidden: s.masked_fill(hidden, LOWEST),
    "windows": lambda s, bias, hidden: (s.view(1, 2, 4, 5, 7) + bias).view(s.shape),
}


def inputs(device):
    q, k, v = (torch.randn(2, n, 4, 8, device=device).transpose(1, 2) for n in (5, 7, 7))
    hidden = torch.rand(2, 1, 5, 7, device=device) < 0.3
    hidden[0, 0, 1] = True  # a row that is all masked
    return q, k, v, torch.randn(4, 5, 7, device=device), hidden


def operations(found):
    return [(entry.operation, entry.status) for entry in found.entries]


@pytest.mark.parametrize("name", SCORES)
@torch.no_grad()
def test_each_way_of_writing_the_scores(name, device):
    def forward(self, q, k, v, bias, hidden):
        return SCORES[name]((q * 0.25) @ k.mT, bias, hidden).softmax(-1) @ v

    model, given = holding(forward), inputs(device)
    fast = optimize(model)
    ours, theirs = fast(*given), model(*in_float64(given))
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert_near(ours.nan_to_num(), theirs.nan_to_num(), 2e-3 if "fill" in name else None)
    found = report(fast, *given)
    assert operations(found) == [("attention", "taken")]
    assert found.entries[0].flops == 4 * (2 * 4 * 5 * 7) * 8


@torch.no_grad()
def test_weights_that_are_returned_stay_a_softmax(device):
    def forward(self, q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    model = holding(forward)
    found = check_outputs(optimize(model), model, *inputs(device)[:3])
    assert operations(found) == [("matmul", "taken")]


@pytest.mark.parametrize("by_hand", [False, True])
@torch.no_grad()
def test_repeated_key_heads_are_not_copied(by_hand, device, launches):
    def forward(self, q, k, v):
        k, v = (x[:, :, None].expand(2, 2, 3, -1, 8).reshape(2, 6, -1, 8) for x in (k, v))
        if by_hand:
            y = (q @ k.mT).softmax(-1, dtype=q.dtype) @ v
        else:
            y = nn.functional.scaled_dot_product_attention(q, k, v)
        return y.transpose(1, 2).flatten(2).contiguous()

    model = holding(forward)
    fast = optimize(model)
    for length in (9, 20, 33):
        given = [torch.randn(2, heads, length, 8, device=device) for heads in (6, 2, 2)]
        check_outputs(fast, model, *given)
    assert [launch.make.__name__ for launch in launches] == ["attention"] * 2
