"""Caches that a graph updates, and the random numbers that it draws."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.torch.support import (
    assert_near,
    check_gradients,
    compiled,
    gradients,
    holding,
    in_float64,
)
from tilewright.graph.partition.launches import Role
from tilewright.targets.cpu import launcher
from tilewright.torch import report
from tilewright.torch.aten import phases

WRITES = {
    "index_copy": lambda cache, at, x: cache.index_copy_(2, at, x),
    "index_put": lambda cache, at, x: cache.__setitem__((slice(None), slice(None), at), x),
    "index_add": lambda cache, at, x: cache.index_add_(2, at, x),
    "slice": lambda cache, at, x: cache[:, :, 5:8].copy_(x),
}


@pytest.mark.parametrize("name", WRITES)
@torch.no_grad()
def test_a_cache_is_written_where_it_lies(route, device, name, launches):
    def forward(self, cache, at, x):
        WRITES[name](cache, at, self.layer(x))
        return nn.functional.scaled_dot_product_attention(x, cache, cache)

    model = holding(forward, layer=nn.Linear(16, 16)).to(device)
    fast, ours = route(model), torch.randn(2, 4, 50, 16, device=device)
    theirs = ours.clone()
    for places in ([0, 1, 2], [49, 7, 30]):
        at, x = torch.tensor(places, device=device), torch.randn(2, 4, 3, 16, device=device)
        assert_near([fast(ours, at, x), ours], [model(theirs, at, x), theirs])
    written = [buffer for launch in launches for buffer in launch.written]
    assert [x.role for x in written if x.size_bytes >= ours.nbytes] == [Role.ARGUMENT]


@torch.no_grad()
def test_what_reads_a_cache_before_its_update_sees_the_old_values(route, device):
    def forward(self, cache, at, x):
        before = cache * 2
        cache[at] = x
        return before, cache + 1

    model, at = holding(forward), torch.tensor([-1, 3], device=device)
    ours, x = torch.randn(6, device=device), torch.randn(2, device=device)
    theirs = ours.clone()
    assert_near([route(model)(ours, at, x), ours], [model(theirs, at, x), theirs])


@torch.no_grad()
def test_a_store_out_of_range_touches_nothing(route):
    model = holding(lambda self, cache, at, x: cache.index_copy_(0, at, x).sum())
    cache = torch.zeros(4, 3)
    with pytest.raises(IndexError):
        route(model)(cache, torch.tensor([4]), torch.ones(1, 3))
    assert not cache.any()


def test_many_terms_of_an_embeddings_gradient_meet_in_one_row(device, fresh_dynamo):
    table = nn.Embedding(300, 40, padding_idx=1, device=device, dtype=torch.bfloat16)
    words, fast = torch.randint(300, (8, 500), device=device) // 100 * 149, compiled(table)
    (found,) = torch.autograd.grad(fast(words).float().sum(), table.weight)
    assert found[:, 7].equal(words.flatten().bincount(minlength=300).bfloat16())
    assert not report(lambda: fast(words).sum().backward()).entries


@pytest.mark.parametrize("dropout", [nn.Dropout, nn.Dropout1d])
def test_dropout_follows_the_seed_and_its_gradient_follows_it(dropout, device, fresh_dynamo):
    fast = compiled(lambda x: (dropout(0.25)(x), dropout(0.25)(x)))
    x = torch.ones(64, 256, 3, device=device, requires_grad=True)
    first, second = fast(x)
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    kept = first != 0
    pairs = [(kept, second != 0), (kept[1:], kept[:-1]), (kept[:, 1:], kept[:, :-1])]
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert [(a & b).float().mean().item() for a, b in pairs] == pytest.approx(
        [9 / 16] * 3, abs=0.02
    )
    assert not fast(x)[0].equal(first)
    torch.manual_seed(0)
    assert fast(x)[0].equal(first)


def test_the_gradient_of_a_view_that_is_written(device, fresh_dynamo):
    def forward(self, x):
        y = self.conv(x)
        y.permute(0, 2, 3, 1).mul_(self.gain)
        return y

    model = holding(forward, conv=nn.Conv2d(3, 5, 2), gain=nn.Parameter(torch.randn(5))).to(device)
    found = check_gradients(compiled(model), model, torch.randn(2, 3, 4, 7, device=device))
    assert [entry for entry in found.entries if entry.status == "left"] == []


def test_an_input_that_has_no_traced_value_is_not_taken_for_none():
    x, least = torch.randn(2, 7)
    module = make_fx(lambda x, least: x.clamp(least.exp()), tracing_mode="fake")(x, least)
    (bound,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default)
    bound.target = torch.exp
    del bound.meta["val"]
    module.graph.output_node().args = ([module.graph.output_node().args[0]],)
    torch.testing.assert_close(phases.compiled(module, ())([x, least])[0], x.clamp(least.exp()))


def test_what_reads_a_checkpoints_draws_is_ours(device, fresh_dynamo):
    def noisy(x):
        return (x * torch.rand(8, device=device)).square()

    fast = compiled(holding(lambda self, x: checkpoint(noisy, x, use_reentrant=False)))
    x, results = torch.randn(3, 8, device=device, requires_grad=True), []
    found = report(lambda: (results.append(fast(x)), results[0].sum().backward()))
    torch.testing.assert_close(x.grad * x, 2 * results[0])
    assert not {"mul", "pow", "detach"} & {entry.operation for entry in found.entries}


def test_small_kernels_that_run_at_once_can_run_in_any_order(monkeypatch):
    counts, task = [], launcher._task

    def backwards(code, together, *ahead):
        counts.append(len(together))
        return task(code, together[::-1], *ahead)

    monkeypatch.setattr(launcher, "_task", backwards)
    layers = (x for _ in range(4) for x in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Tanh()))
    model, x = nn.Sequential(*layers), torch.randn(4, 8, 5, 5)
    exact = in_float64(model)
    ours, theirs = gradients(compiled(model), model, x), gradients(exact, exact, x.double())
    assert_near(*(torch.cat([g.flatten() for g in each]) for each in (ours, theirs)), 1e-4)
    assert_near([*model.buffers()], [*exact.buffers()], 1e-5)
    assert max(counts) >= 8
