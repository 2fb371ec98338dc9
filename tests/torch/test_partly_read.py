"""Graphs in which only part of a matmul is read, or part of a norm is constant."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.torch.support import check_outputs, compiled, frozen, holding
from tilewright.graph.nodes import Attention, Product
from tilewright.ir.estimate import typical


def written_by_products(launches):
    own = (x for x in launches if x.nodes and isinstance(x.nodes[0], Product))
    return [typical(x.written[0].size_bytes) // 4 for x in own]


@pytest.mark.parametrize("token", [0, -1])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_classifier_computes_the_token_that_it_reads(device, launches, token, dynamic):
    def forward(self, x):
        x = x + self.down(functional.gelu(self.up(self.norm(x))))
        return self.norm(x)[:, token].tanh()

    parts = {"norm": nn.LayerNorm(16), "up": nn.Linear(16, 48), "down": nn.Linear(48, 16)}
    model = holding(forward, **parts).to(device)
    fast = compiled(model, dynamic=dynamic)
    assert check_outputs(fast, model, torch.randn(3, 10, 16, device=device)).share == 1
    assert written_by_products(launches) == [3 * 48, 3 * 16]
    check_outputs(fast, model, torch.randn(5, 7, 16, device=device))


@pytest.mark.parametrize(("mask", "queries"), [(None, 1), ("bias", 1), ("keys", 1), ("causal", 10)])
def test_attention_computes_the_query_that_is_read(device, launches, mask, queries):
    def forward(self, x, bias):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        given = {"bias": bias, "keys": bias[:1] > -1}.get(mask)
        y = functional.scaled_dot_product_attention(q, k, v, given, is_causal=mask == "causal")
        return y.transpose(1, 2).flatten(2)[:, 4].tanh()

    model = holding(forward, qkv=nn.Linear(16, 48)).to(device)
    x, bias = torch.randn(3, 10, 16, device=device), torch.randn(10, 10, device=device)
    check_outputs(compiled(model), model, x, bias)
    (attention,) = (x for x in launches if isinstance(x.nodes[0], Attention))
    assert attention.arguments[0].q.shape[-2] == queries
    assert sum(written_by_products(launches)) == 3 * (2 * queries + 20) * 16


def test_a_gate_is_an_epilogue(route, device, launches):
    def forward(self, x):
        value, gate = self.layer(x).chunk(2, -1)
        return value * functional.gelu(gate)

    model = holding(forward, layer=nn.Linear(16, 64)).to(device)
    found = check_outputs(frozen(route, model), model, torch.randn(3, 10, 16, device=device))
    assert written_by_products(launches) == [30 * 32] * len(launches) == [30 * 32] * 2
    assert [entry.flops for entry in found.entries] == [2 * 30 * 16 * 64]


def test_a_matmul_that_is_also_read_whole_stays_whole(device, launches):
    def forward(self, x):
        y = self.layer(x)
        return y[:, 0] * 2, y.sum(1)

    model = holding(forward, layer=nn.Linear(16, 24)).to(device)
    check_outputs(compiled(model), model, torch.randn(3, 10, 16, device=device))
    assert written_by_products(launches) == [30 * 24]


def test_a_norm_of_frozen_values_follows_a_weight_that_is_not(route, device):
    def forward(self, weight):
        return functional.group_norm(self.values, 2, weight)

    model = holding(forward, values=nn.Parameter(torch.randn(3, 4, 5))).to(device)
    fast = frozen(route, model)
    for weight in torch.randn(2, 4, device=device):
        check_outputs(fast, model, weight.clone())
