"""What a forward graph saves or leaves out, and the gradients that come of it."""

import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tests.torch.support import (
    assert_near,
    check_gradients,
    check_outputs,
    compiled,
    gradients,
    holding,
    in_float64,
    with_gradients,
    with_statistics,
)
from tilewright.graph import legs
from tilewright.graph.nodes import Attention, Scatter
from tilewright.problems.scores import Band
from tilewright.runtime import temporaries
from tilewright.runtime.linking import Linked
from tilewright.torch.recomputing import NORMALISED

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def saved_by(run, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run(x)
    return saved


@pytest.mark.parametrize(
    "layers",
    [
        lambda: (nn.GroupNorm(2, 6), nn.SiLU()),
        lambda: (nn.GroupNorm(3, 6, affine=False), nn.GELU("tanh")),
        lambda: (nn.BatchNorm2d(6), nn.ReLU6(inplace=True)),
    ],
)
def test_an_activations_input_follows_from_its_norms(device, layers):
    model = nn.Sequential(nn.Conv2d(4, 6, 3), *layers(), nn.Conv2d(6, 2, 1))
    for parameter in with_statistics(model)[1].parameters():
        parameter.data.uniform_(-4, 4)
    fast, x = compiled(model.to(device)), torch.randn(3, 4, 26, 27, device=device)
    check_gradients(fast, model, x)
    assert sum(each.shape == (3, 6, 24, 25) for each in saved_by(fast, x)) == 2


def test_pytorch_can_compute_a_norms_result_again():
    x, (weight, bias) = torch.randn(2, 6, 5), torch.randn(2, 6)
    y, *statistics = torch.native_group_norm(x, weight, bias, 2, 6, 5, 3, 1e-5)
    assert_near(NORMALISED(x, *statistics, weight, bias), y)
    y, *statistics = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    assert_near(NORMALISED(x, *statistics, None, None), y)


def test_a_float32_copy_is_not_saved(device):
    model = holding(lambda m, x: m.linear(x).float().sin(), linear=nn.Linear(8, 16))
    fast, x = compiled(model.to(device, torch.bfloat16)), torch.randn(5, 8).to(device).bfloat16()
    check_gradients(fast, model, x, 2e-2)
    assert {each.dtype for each in saved_by(fast, x)} == {torch.bfloat16}


def test_a_maximums_indices_are_saved_narrow(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.MaxPool2d(2)).to(device)
    for side, dtype in ((181, torch.int16), (184, torch.int32)):
        fast, x = compiled(model, dynamic=False), torch.randn(1, 2, side, side, device=device)
        check_gradients(fast, model, x)
        assert {each.dtype for each in saved_by(fast, x)} == {torch.float32, dtype}


def test_a_backward_pass_frees_what_was_saved_as_it_goes(device, monkeypatch):
    monkeypatch.setattr(legs, "_SPARE_BYTES", 1)
    monkeypatch.setattr(temporaries, "_WORTH_PACKING_BYTES", -(2**20))
    layers = (x for _ in range(6) for x in (nn.Linear(32, 32), nn.Tanh()))
    model, x = nn.Sequential(*layers).to(device), torch.randn(64, 32, device=device)
    fast, weights = compiled(model), [*model.parameters()]
    check_gradients(fast, model, x)
    loss = fast(x).sum()
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, weights)))

    saved, alive, call = weakref.WeakSet(), [], Linked.__call__
    note = torch.autograd.graph.saved_tensors_hooks
    with note(lambda t: saved.add(t.untyped_storage()) or t.detach(), lambda t: t):
        loss = fast(x).sum()
    monkeypatch.setattr(Linked, "__call__", lambda *args: alive.append(len(saved)) or call(*args))
    loss.backward()
    assert alive == sorted(alive, reverse=True)
    assert alive[0] - alive[-1] >= 2


def test_a_copy_of_an_input_outlasts_changes_to_it():
    x, w = torch.full((4,), 2, dtype=torch.bfloat16), torch.ones(4, requires_grad=True)
    y = compiled(lambda a, b: (a.float() * b).sum())(x, w)
    x.zero_()
    assert torch.autograd.grad(y, w)[0].tolist() == [2] * 4


@pytest.mark.parametrize(
    ("options", "scatters"),
    [
        ({"scale_factor": 2}, 0),
        ({"scale_factor": (1.5, 4)}, 1),
        ({"size": (11, 4), "mode": "bilinear"}, 8),
    ],
)
def test_an_upsamplings_gradient_goes_axis_by_axis(device, launches, options, scatters):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Upsample(**options)).to(device)
    check_gradients(compiled(model), model, torch.randn(2, 2, 6, 5, device=device))
    assert sum(isinstance(x, Scatter) for each in launches for x in each.nodes) <= scatters


@pytest.mark.parametrize(
    ("amounts", "value", "count"),
    [((0, 1, 2, 3), 0, 1), ((1, -1, 0, 1), 0, 2), ((1, 1, 1, 1), 0.5, 2)],
)
def test_a_convolution_takes_in_zeros_around_its_input(device, launches, amounts, value, count):
    conv = nn.Conv2d(4, 8, 3, stride=2, padding=1, bias=False)
    model = holding(lambda m, x: m.conv(f.pad(x, amounts, value=value)), conv=conv).to(device)
    check_outputs(compiled(model), model, torch.randn(2, 4, 7, 8, device=device))
    assert len(launches) == count


MASKS = {
    "causal": (lambda i, j, real: j <= i, Band(None, 0), 0),
    "cached": (lambda i, j, real: (j < i + 4) & real, Band(None, 3), 1),
    "window": (lambda i, j, real: real & (j > i - 3) & (i >= j), Band(2, 0), 1),
    "twice": (lambda i, j, real: (j <= i + 2) & (j <= i), Band(None, 2), 1),
    "no diagonal": (lambda i, j, real: j < i, Band(), 1),
    "either": (lambda i, j, real: (j <= i) | real, Band(), 1),
    "doubled": (lambda i, j, real: j <= i + i, Band(), 1),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_of_positions_is_a_band(device, launches, name):
    def attend(q, k, lengths):
        i, j = (torch.arange(x.shape[-2], device=device) for x in (q, k))
        mask = condition(i[:, None], j, (j < lengths[:, None])[:, None, None])
        return f.scaled_dot_product_attention(q, k, k, mask)

    condition, band, masks = MASKS[name]
    q, k = (torch.randn(2, 2, n, 8, device=device, requires_grad=True) for n in (7, 10))
    given = q, k, torch.tensor([10, 6], device=device)
    ours = with_gradients(compiled(attend), given, {})
    assert_near(ours, with_gradients(attend, in_float64(given), {}))
    found = [x for each in launches for x in each.nodes if isinstance(x, Attention)]
    assert [(x.band, x.others.count("seen")) for x in found] == [(band, masks)] * 2


def test_a_band_may_count_from_the_last_key(launches):
    def attend(q, k):
        i, j = torch.arange(q.shape[-2]) + (k.shape[-2] - q.shape[-2]), torch.arange(k.shape[-2])
        return f.scaled_dot_product_attention(q, k, k, j <= i[:, None])

    fast = compiled(attend)
    for lengths in ((5, 9), (7, 20), (6, 4)):
        given = [torch.randn(2, 3, n, 8) for n in lengths]
        assert_near(fast(*given), attend(*in_float64(given)))
    assert launches[-1].nodes[0].band == Band(None, 0, True)


def test_a_narrow_products_gradient_stays_narrow(device, launches):
    def forward(m, x):
        return m.last(f.silu(m.norm(m.first(x).float())).bfloat16())

    first, last = (nn.Conv2d(8, 8, 3).bfloat16() for _ in range(2))
    model = holding(forward, first=first, norm=nn.GroupNorm(2, 8), last=last).to(device)
    x = torch.randn(2, 8, 14, 14).to(device, torch.bfloat16)
    exact = in_float64(nn.Sequential(model.first, model.norm, nn.SiLU(), model.last))
    assert_near(gradients(compiled(model), model, x), gradients(exact, exact, x.double()), 3e-2)
    assert max(y.size_bytes for each in launches for y in each.written) == 2 * 8 * 12 * 12 * 2
