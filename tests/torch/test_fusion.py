"""What follows a product, fused or not, gives PyTorch's values, types and strides."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tests.torch.support import (
    assert_near,
    check_gradients,
    check_outputs,
    compiled,
    frozen,
    holding,
    with_statistics,
)
from tilewright.torch import optimize, report

# Each takes the running value, the block's input and the block.
STEPS = {
    "norm": lambda y, x, m: m.norm(y),
    "gain": lambda y, x, m: m.gain * y,
    "divide": lambda y, x, m: y / (1.5 - m.gain),
    "from_gain": lambda y, x, m: m.gain - y,
    "row_gain": lambda y, x, m: y * m.row,
    "skip": lambda y, x, m: torch.add(y, x, alpha=0.5),
    "skip_first": lambda y, x, m: x - y,
    "second": lambda y, x, m: y + m.norm(m.other(x)),
    "square": lambda y, x, m: y * y.sigmoid(),
    "relu6": lambda y, x, m: f.relu6(y),
    "gelu": lambda y, x, m: f.gelu(y, approximate="tanh"),
    "elu": lambda y, x, m: f.elu(y, 0.7),
    "hardswish": lambda y, x, m: f.hardswish(y),
    "leaky": lambda y, x, m: f.leaky_relu(y, 0.2),
    "where": lambda y, x, m: torch.where(x > 0, y, 0.25),
    "clamp": lambda y, x, m: y.clamp(max=0.5),
    "mean": lambda y, x, m: y - y.mean(1, keepdim=True),
    "group_norm": lambda y, x, m: f.group_norm(y, 2),
    "swap": lambda y, x, m: y.transpose(2, 3),
    "mix": lambda y, x, m: m.mix(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    "mix_rows": lambda y, x, m: m.mix(y),
    "flat": lambda y, x, m: y.contiguous().view(2, -1).cumsum(1).view(y.shape) / 16,
    "strided": lambda y, x, m: y.contiguous().as_strided(y.shape, (32, 1, 4, 2)),
    "halves": lambda y, x, m: torch.cat(y.chunk(2, 1)[::-1], 1),
    "in_place": lambda y, x, m: y.clone().mul_(2).add_(x),
    "again": lambda y, x, m: m.other(y),
}
# For a norm of some layouts, PyTorch's tracing infers other strides than its kernel gives.
CHAINS = {"tolerance": 1e-4, "takes_traced_strides": True}


class Steps(nn.Module):
    """Every axis but the batch has one length, so a wrong axis still broadcasts."""

    def __init__(self, names, transposed):
        super().__init__()
        self.conv = (nn.ConvTranspose2d if transposed else nn.Conv2d)(4, 4, 3, padding=1)
        self.other, self.mix, self.norm = nn.Conv2d(4, 4, 1), nn.Linear(4, 4), nn.BatchNorm2d(4)
        self.gain, self.row = nn.Parameter(torch.rand(4, 1, 1)), nn.Parameter(torch.rand(4))
        self.steps = nn.ModuleList(_as_module(STEPS[name]) for name in names)

    def forward(self, x):
        results = [self.conv(x)]
        for step in self.steps:
            results.append(step(results[-1], x, self))
        return results[-1] if self.training else (results[-1], results[len(results) // 2 + 1])


def _as_module(function):
    return type("Step", (nn.Module,), {"forward": staticmethod(function)})()


def drawn(seed):
    draw = random.Random(seed)
    model = Steps(draw.choices(list(STEPS), k=5), draw.random() < 0.3)
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    return with_statistics(model).eval(), torch.randn(2, 4, 4, 4).to(memory_format=layout)


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_random_chains_through_optimize(seed):
    model, x = drawn(seed)
    found = check_outputs(optimize(model, freeze=bool(seed % 2)), model, x, **CHAINS)
    assert found.share == 1
    assert not any(entry.detail.startswith("not fused") for entry in found.entries)


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_random_chains_through_compile(seed, fresh_dynamo):
    model, x = drawn(1000 + seed)
    if seed % 2:
        for weight in model.parameters():
            weight.requires_grad_(weight is model.conv.weight)
        check_gradients(compiled(model.train()), model, x)
    else:
        assert check_outputs(compiled(model), model, x, **CHAINS).share == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.one_in(2)
def test_projections_of_one_input_are_one_product(route, device, dtype, launches):
    def forward(self, x):
        q, k, v = self.q(x) * 0.25, self.k(x), self.v(x)
        return (q.cumsum(1) * k.cumsum(1)).sum(-1, keepdim=True) * v.cumsum(1), self.other(x).relu()

    layers = {name: nn.Linear(24, 32, bias=name != "k") for name in ("q", "k", "other")}
    model = holding(forward, v=nn.Linear(24, 48), **layers).to(device, dtype)
    fast = frozen(route, model)
    for length in (5, 9, 7):
        found = check_outputs(fast, model, torch.randn(2, length, 24, device=device, dtype=dtype))
        assert [entry.layer for entry in found.entries] == ["q", "k", "v", "other"]
    assert sum(launch.packs for launch in launches) == 4  # two for each of two graphs


def test_a_residual_that_was_added_in_windows_joins_the_next_epilogue(route, device):
    def forward(self, x):
        windows = x.view(2, 2, 4, 2, 4, 16).transpose(2, 3).reshape(8, 16, 16)
        x = x + self.mix(windows).view(2, 2, 2, 4, 4, 16).transpose(2, 3).reshape(x.shape)
        return x + self.last(self.first(self.norm(x)))

    parts = {name: nn.Linear(16, 16) for name in ("mix", "first", "last")}
    model = holding(forward, norm=nn.LayerNorm(16), **parts).to(device)
    found = check_outputs(route(model), model, torch.randn(2, 8, 8, 16, device=device))
    assert found.entries[-1].detail == "add"


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@torch.no_grad()
def test_a_mixture_of_experts_runs_in_grouped_products(route, device, dtype):
    def forward(self, x, ends):
        return f.silu(torch._grouped_mm(x, self.experts.mT, offs=ends))

    model = holding(forward, experts=nn.Parameter(torch.randn(3, 16, 32))).to(device, dtype)
    x = torch.randn(20, 32, device=device, dtype=dtype)
    ends, fast = torch.tensor([7, 7, 20], device=device, dtype=torch.int32), route(model)
    parts = (
        x[:7].double() @ model.experts[0].double().T,
        x[7:].double() @ model.experts[2].double().T,
    )
    assert_near(fast(x, ends), f.silu(torch.cat(parts)))
    assert [(x.status, x.detail, x.flops) for x in report(fast, x, ends).entries] == [
        ("fused", "silu", 20480)
    ]
