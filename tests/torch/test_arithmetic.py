"""Where rounding, signs, aliases or random numbers are the point, both routes give eager's bits."""

import operator

import pytest
import torch
from torch import nn

from tests.torch.support import assert_near, compiled, holding, in_float64
from tilewright.torch import optimize, report

NARROW = (torch.bfloat16, torch.float16)


@pytest.fixture(params=[optimize, compiled])
def check(request, device, fresh_dynamo):
    """Checks several functions of a layer's result and of other tensors, in one graph."""

    @torch.no_grad()
    def check(steps, x, *others):
        def forward(self, x, *others):
            return [step(layer(x), *others) for step, layer in zip(steps, self.layers, strict=True)]

        layers = nn.ModuleList(nn.Linear(8, 8) for _ in steps)
        for layer in layers:  # so that the sums are exact, but do not fit in 16 bits
            layer.weight.copy_(torch.eye(8) + torch.eye(8).roll(1, 0) / 512)
            layer.bias.zero_()
        model = holding(forward, layers=layers).to(device, x.dtype)
        inputs = [each.to(device) for each in (x, *others)]
        fast = request.param(model)
        torch.testing.assert_close(fast(*inputs), model(*inputs), atol=0, rtol=0)
        return [entry.status for entry in report(fast, *inputs).entries]

    return check


def near(value, dtype):
    """Rows of eight values, a few roundings either side of it."""
    steps = torch.randint(-6, 7, (40, 8)) * 2.0**-9
    return (value * (1 + steps)).bfloat16().to(dtype)


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32])
def test_a_comparison_is_made_in_eagers_type(check, dtype):
    def by_number(compare):
        return lambda y, other: torch.where(compare(y, 0.7), y, -y)

    steps = [
        *map(by_number, (operator.lt, operator.le, operator.gt, operator.ge)),
        lambda y, other: torch.where(y >= other, y, -y),
        lambda y, other: torch.where(other > 0.7, y, -y),
        lambda y, other: torch.where(y.float() > 0.7, y, -y),
        lambda y, other: torch.where(other.float() > 0.7, y, -y),
    ]
    assert set(check(steps, near(0.7, dtype), near(0.7, dtype))) == {"fused"}


def test_a_wider_or_whole_tensor_is_compared_as_it_is(check):
    steps = [
        lambda y, wide, whole: torch.where(wide <= 0.1, y, -y),
        lambda y, wide, whole: torch.where(whole > 2**40, y, -y),
    ]
    offsets = torch.randint(-2, 3, (40, 8))
    check(steps, near(1, torch.float32), 0.1 + offsets.double() * 1e-12, 2**40 + offsets)


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32])
def test_a_cast_that_the_model_makes_rounds(check, dtype):
    steps = [
        lambda y, t=t: ((y.float() - y.float().to(t).float()) * 64).to(y.dtype) for t in NARROW
    ]
    steps.append(lambda y: ((y.float() * 1.001).to(y.dtype).float() - 3).to(y.dtype))
    check(steps, near(3, dtype))


def test_a_division_by_a_number_is_eagers(check):
    steps = [lambda y, n=n: y / n for n in (3, 49, 0.1, 255.0)]
    steps += [lambda y: y % 7, lambda y: y // 7, lambda y: torch.floor(y / 7)]
    x = torch.randint(1, 30, (40, 8)) * 7.0 * 512
    assert check(steps, x)[:4] == ["fused"] * 4


@pytest.mark.slow
@torch.no_grad()
def test_an_operation_that_changes_nothing_still_makes_a_new_tensor(device, fresh_dynamo):
    def forward(self, x):
        y = self.layer(x)
        return y, y + 0, y / 1, y - torch.zeros_like(y), y.clone()

    results = compiled(holding(forward, layer=nn.Linear(4, 4).to(device)))(torch.ones(4).to(device))
    assert len({y.data_ptr() for y in results}) == len(results)


@pytest.mark.parametrize("route", [optimize, compiled])
@torch.no_grad()
def test_a_lazily_negated_view_keeps_its_sign(route, fresh_dynamo):
    model = holding(lambda self, x: (self.layer(x) * x, x.exp()), layer=nn.Linear(6, 6))
    x = torch.randn(3, 6, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    assert_near(route(model)(x), model(x))


@pytest.mark.parametrize("route", [optimize, pytest.param(compiled, marks=pytest.mark.slow)])
@torch.no_grad()
def test_seeded_random_numbers_are_eagers(route, device, fresh_dynamo):
    def forward(self, x):
        y = self.drop(self.conv(x))
        return self.conv(y + torch.randn_like(y)).sigmoid().bernoulli(), y

    model = holding(forward, conv=nn.Conv2d(5, 5, 1), drop=nn.Dropout(0.3)).to(device).train()
    x, results = torch.randn(2, 5, 6, 7, device=device), []
    with torch._inductor.config.patch(fallback_random=True):
        for each in (route(model), model):
            each(x)
            torch.manual_seed(1)
            results.append(each(x))
    assert_near(*results)


@pytest.mark.usefixtures("fresh_dynamo")
def test_norms_lose_nothing_to_a_mean_of_a_thousand_spreads(device):
    kinds = nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8), nn.LayerNorm(24)
    model = holding(lambda m, x: [norm(x) for norm in m.norms], norms=nn.ModuleList(kinds))
    model, x = model.to(device).train(), torch.randn(2, 8, 24, 24, device=device) + 1000
    with torch.no_grad():
        assert_near(compiled(model)(x), in_float64(model)(x.double()), 1e-4)
