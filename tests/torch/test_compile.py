"""The `torch.compile` backend."""

import copy
import importlib.metadata
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.torch.support import (
    Block,
    assert_near,
    check_gradients,
    check_outputs,
    compiled,
    gradients,
    holding,
    outcomes,
)
from tilewright.torch import optimize, report
from tilewright.torch.backend import backend

GPU = pytest.mark.gpu


@pytest.fixture
def place(device, fresh_dynamo):
    return device


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    named = project["entry-points"]["torch_dynamo_backends"]["tilewright"]
    assert importlib.metadata.EntryPoint("tilewright", named, "").load() is backend


def test_inference_fuses_and_reads_live_weights(device, fresh_dynamo):
    model, x = Block().to(device).eval(), torch.randn(2, 8, 6, 6, device=device)
    fast = compiled(model)
    assert outcomes(check_outputs(fast, model, x))[:2] == [
        ("first.0", "fused", "batch_norm, relu"),
        ("second", "fused", "batch_norm, add, relu"),
    ]
    for tensor in (*model.parameters(), model.norm.running_mean):
        tensor.data += 0.25
    assert check_outputs(fast, model, x).share == 1


def test_an_input_may_lie_at_any_address(device, fresh_dynamo):
    first, second = nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 8, 3, padding=1)
    model = nn.Sequential(first, nn.LeakyReLU(0.5), second, nn.LeakyReLU(0.5)).to(device)
    fast, memory = compiled(model), torch.randn(1000, device=device)
    images = [memory[start:][:576].view(2, 6, 6, 8).permute(0, 3, 1, 2) for start in (0, 1, 64)]
    for x in images:
        first.weight.data += 0.25
        assert check_outputs(fast, model, x).share == 1


def test_training(place):
    model, x = Block().to(place), torch.randn(2, 8, 6, 6, device=place)
    model.second.weight.requires_grad_(False)
    found = check_gradients(compiled(model), model, x)
    weight_gradients = [e.layer for e in found.entries if e.operation == "conv_backward_weights"]
    assert (found.share, weight_gradients) == (1, ["first.0"])


def test_under_autocast_a_kernel_widens_each_weights_gradient(place):
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
    model = nn.Sequential(normed, nn.Tanh(), nn.Conv1d(8, 8, 3), nn.Linear(8, 16)).to(place)
    fast = torch.autocast(place, torch.bfloat16)(compiled(model).__call__)
    found = check_gradients(fast, model, torch.randn(2, 8, 12, device=place), 0.03)
    assert sum(entry.detail == "cast" for entry in found.entries) == 3


def test_freeze_keeps_each_models_own_constants(place):
    x, models = torch.randn(2, 8, 6, 6, device=place), [Block().to(place).eval() for _ in "ab"]
    for model in models * 2:
        check_outputs(fast := compiled(model, options={"freeze": True}), model, x)
    with pytest.raises(RuntimeError, match="freeze is for inference"):
        fast(x)


class Streams(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("state", torch.zeros(3, 4))

    def forward(self, x):
        self.state.add_(x)
        torch._dynamo.graph_break()
        return nn.functional.linear(x, self.weight) + self.state


@torch.no_grad()
def test_freeze_follows_the_state_that_a_model_writes_in_another_graph(fresh_dynamo):
    model = Streams()
    fast = compiled(copy.deepcopy(model), options={"freeze": True})
    for x in torch.randn(3, 3, 4):
        assert_near(fast(x), model(x))


def test_dynamic_shapes_share_kernels(place):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Flatten(2)).to(place).eval()
    fast = compiled(model, dynamic=True)
    check_outputs(fast, model, torch.randn(3, 8, 15, 12, device=place))
    before = tw.cache_info().compiled
    found = check_outputs(fast, model, torch.randn(4, 8, 13, 10, device=place))
    assert (outcomes(found), tw.cache_info().compiled) == ([("0", "fused", "relu")], before)


@pytest.mark.parametrize("check", [check_outputs, check_gradients])
def test_convolutions_with_no_padding_share_kernels(place, check):
    """Their sizes are `h - 2` and `w - 2`, whose product has terms of both signs."""
    layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8)
    model = nn.Sequential(*layers, nn.Conv2d(8, 4, 1)).to(place)
    fast = compiled(model, dynamic=True)
    check(fast, model, torch.randn(2, 3, 20, 17, device=place))
    before = tw.cache_info().compiled
    found = check(fast, model, torch.randn(4, 3, 15, 22, device=place))
    assert (found.share, tw.cache_info().compiled) == (1, before)


def test_a_size_that_is_read_from_a_result_can_be_multiplied(fresh_dynamo):
    def forward(self, x):
        windows = x.view(-1, 4, 8)
        return self.layer(windows).view(windows.size(0) * 64, -1)

    model = holding(forward, layer=nn.Linear(8, 32))
    fast = compiled(model, dynamic=True)
    for batch in (3, 5):
        assert check_outputs(fast, model, torch.randn(batch, 96)).share == 1


def test_training_with_dynamic_shapes(place):
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.Tanh(), nn.Conv1d(8, 4, 3)).to(place)
    fast = compiled(model, dynamic=True)
    for shape in ((3, 4, 11), (5, 4, 14)):
        found = check_gradients(fast, model, torch.randn(shape, device=place))
        assert all(entry.status != "left" for entry in found.entries)


def test_what_is_left_is_reported(fresh_dynamo):
    def function(a, b):
        return torch.addmm(a, a, b, alpha=2), a.long() @ b.long()

    a, b = torch.randn(40, 40), torch.randn(40, 40)
    torch.testing.assert_close(compiled(function)(a, b), function(a, b))
    reasons = [entry.detail for entry in report(compiled(function), a, b).entries]
    assert reasons == ["", "torch.int64 is not supported"]


def test_an_optimized_model_compiles(fresh_dynamo):
    model, x = Block().eval(), torch.randn(2, 8, 6, 6)
    assert check_outputs(compiled(optimize(model), fullgraph=True), model, x).share == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": True}, "Unexpected optimization option frozen"),
        ({"freeze": 1}, "True or False"),
    ],
)
def test_a_wrong_option_is_named(options, message, fresh_dynamo):
    with pytest.raises(RuntimeError, match=message):
        compiled(nn.Linear(2, 2), options=options)(torch.ones(2))


def test_reduce_overhead(place):
    model = Block(32).to(place).eval()
    fast = compiled(model, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # a warm-up, a recording and replays
            x = torch.randn(2, 32, 6, 6, device=place)
            model.second.weight.data *= 1.1
            assert_near(fast(x), model(x), 1e-4)
        before = tw.cache_info().hits
        fast(x)
        assert tw.cache_info().hits == before


@GPU
def test_reduce_overhead_with_freeze(fresh_dynamo):
    model = Block(32).cuda().eval()
    fast = compiled(model, options={"freeze": True, "triton.cudagraphs": True})
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(2, 32, 6, 6, device="cuda")
            assert_near(fast(x), model(x), 1e-4)


@GPU
def test_reduce_overhead_in_training_under_autocast(fresh_dynamo):
    model = Block(64).cuda()
    fast = torch.autocast("cuda", torch.bfloat16)(compiled(model, mode="reduce-overhead").__call__)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(8, 64, 14, 14, device="cuda")
        ours, theirs = (
            torch.cat([g.flatten() for g in gradients(run, model, x)]) for run in (fast, model)
        )
        assert_near(ours, theirs, 0.03)


def test_a_batch_whose_size_depends_on_data(place):
    layer = nn.Conv2d(3, 5, 2).to(place)
    fast = compiled(lambda x: layer(x[x.mean((1, 2, 3)) > 0]).tanh(), fullgraph=True)
    x = torch.randn(12, 3, 4, 5, device=place)
    for shift in (0, 9, -9):  # some, all and none
        with torch.no_grad():
            expected = layer((x + shift)[(x + shift).mean((1, 2, 3)) > 0]).tanh()
            torch.testing.assert_close(fast(x + shift), expected)
            found = [each[1:] for each in outcomes(report(fast, x + shift))]
            assert ("fused", "tanh") in found or not len(expected)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_norm_whose_result_lies_across_its_input(axis):
    def turned(x):
        return x.softmax(axis).mT.contiguous()

    fast = compiled(turned)
    for shape in ((2, 37, 50), (3, 41, 19)):  # the second has symbolic sizes
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), turned(x.double()).float())


@pytest.mark.parametrize(("channels", "side"), [(2, 9), (4, 37), (8, 45)])
def test_sums_down_a_few_channels_that_lie_last(channels, side):
    def statistics(x):
        return x.mean((1, 2)), x.amax((1, 2)), x.var((0, 1, 2)), x.softmax(2)

    x = torch.randn(3, side, side + 14, channels) - 5  # so a zero past the end would be the largest
    for found, exact in zip(compiled(statistics)(x), statistics(x.double()), strict=True):
        torch.testing.assert_close(found, exact.float())
