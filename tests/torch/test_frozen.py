"""Frozen weights follow the model's, lose nothing to folding, and go when the model does."""

import gc
import re
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune, vector_to_parameters

from tests.torch.support import (
    Block,
    assert_near,
    check_outputs,
    compiled,
    frozen,
    holding,
    in_float64,
)
from tilewright.runtime import folding
from tilewright.runtime.pages import Pages
from tilewright.torch import optimize


def stepped(model, x):
    with torch.enable_grad():
        model(x).square().mean().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def recalibrated(model, x):
    model.train()(x * 3 + 1)
    model.eval()


def pruned(model, x):
    prune.random_unstructured(model.second, "weight", 0.3)


CHANGES = {
    "in place": lambda m, x: m.second.weight.neg_(),
    "bias": lambda m, x: m.mix.bias.add_(1),
    "view": lambda m, x: m.mix.weight[2].zero_(),
    "data": lambda m, x: setattr(m.mix.weight, "data", m.mix.weight.flip(0)),
    "parameter": lambda m, x: setattr(m.mix, "weight", nn.Parameter(-m.mix.weight)),
    "load": lambda m, x: m.load_state_dict(Block().state_dict()),
    "assign": lambda m, x: m.load_state_dict(Block().to(x.device).state_dict(), assign=True),
    "fused optimiser": stepped,
    "statistics": recalibrated,
}


@torch.no_grad()
def test_each_change_is_followed(route, device):
    model, x = Block().to(device).eval(), torch.randn(2, 8, 6, 6, device=device)
    fast = frozen(route, model)
    for name, change in [*CHANGES.items(), ("prune", pruned), ("prune again", pruned)]:
        before = fast(x)
        change(model, x)
        assert not torch.allclose(model(x), before), name
        assert_near(fast(x), model(x), 1e-4)


@torch.no_grad()
def test_a_flat_buffer_that_holds_the_parameters_is_followed(route):
    model, x, flat = nn.Linear(5, 3).eval(), torch.randn(2, 5), torch.randn(18)
    fast = frozen(route, model)
    for _ in range(3):
        assert_near(fast(x), model(x))
        vector_to_parameters(flat.normal_(), model.parameters())


@torch.inference_mode()
def test_weights_with_no_version_are_followed(route):
    model, x = nn.Conv1d(3, 4, 2).eval(), torch.randn(2, 3, 5)
    fast = frozen(route, model)
    for _ in range(2):
        assert_near(fast(x), model(x))
        model.weight.normal_()


@torch.no_grad()
def test_weights_are_packed_once_and_shared_between_graphs(route):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU()).eval()
    gc.collect()
    fast, before = frozen(route, model), set(folding._MADE.values())
    check_outputs(fast, model, torch.randn(40, 256))
    (packed,) = set(folding._MADE.values()) - before
    for rows in (70, 33):
        check_outputs(fast, model, torch.randn(rows, 256))
    assert set(folding._MADE.values()) - before == {packed}


def test_a_weight_that_the_model_computes_is_not_frozen(route):
    def forward(self, x):
        self.layer.weight = self.maker(x)
        return self.layer(x)

    model = holding(forward, maker=nn.Linear(4, 4), layer=nn.Linear(4, 4))
    del model.layer.weight
    fast = frozen(route, model)
    for _ in range(2):
        check_outputs(fast, model, torch.randn(4, 4))


@pytest.mark.parametrize(
    ("dtype", "weight", "gain", "size"),
    [
        (torch.float16, 500, 400, 1e-3),
        (torch.float16, 1e-3, 1e-5, 1e4),
        (torch.float32, 1e25, 1e25, 1e-30),
        (torch.bfloat16, 1e-25, 1e-25, 1e30),
    ],
)
@torch.no_grad()
def test_a_norms_factor_and_the_weights_are_never_multiplied(route, dtype, weight, gain, size):
    model = nn.Sequential(nn.Conv1d(6, 4, 2, bias=False), nn.BatchNorm1d(4)).eval()
    model[0].weight.normal_(0, weight)
    model[1].weight.fill_(gain)
    x = (torch.randn(2, 6, 5) * size).to(dtype)
    ours, theirs = frozen(route, model.to(dtype))(x).double(), model.double()(x.double())
    assert_near(ours / theirs.abs().max(), theirs / theirs.abs().max(), 1e-2)


@pytest.mark.parametrize("step", [torch.div, torch.mul, lambda y, t: y * t * t])
@torch.no_grad()
def test_an_extreme_factor_for_a_channel_makes_no_nan(route, step):
    factors = nn.Parameter(torch.tensor([0, torch.inf, -3e38, 1e-44, 2]))
    model = holding(lambda self, x: step(self.layer(x), self.t).tanh(), layer=nn.Linear(4, 5))
    model.t, x = factors, torch.randn(9, 4) * 9
    model.layer.bias *= 9
    torch.testing.assert_close(frozen(route, model)(x), model(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dropped", ["handle", "model"])
@torch.no_grad()
def test_memory_is_freed_with_no_collection(dropped):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU()).eval()
    fast, memory = optimize(model, freeze=True), weakref.ref(model[0].weight.untyped_storage())
    gc.collect()
    before = set(folding._MADE)
    gc.disable()
    try:
        fast(torch.ones(40, 256))
        assert set(folding._MADE) > before
        del fast
        if dropped == "model":
            del model
        assert set(folding._MADE) <= before
        assert (memory() is None) == (dropped == "model")
    finally:
        gc.enable()


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_keeps_the_constants_that_it_reads(route):
    model, x = Block(64).cuda().eval(), torch.randn(4, 64, 14, 14, device="cuda")
    fast = frozen(route, model)
    expected = fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    for layer in (model.second, model.mix):
        layer.weight.mul_(1)  # so the next call makes new constants
    model.norm.eps *= 2
    fast(x)
    del fast
    gc.collect()
    others = [
        torch.full((2**n,), torch.nan, device="cuda") for n in range(6, 18) for _ in range(20)
    ]
    graph.replay()
    assert torch.equal(y, expected)
    assert all(each.isnan().all() for each in others)


def without_parameters(route, model):
    if route is optimize:
        return optimize(model, freeze=True, keep_parameters=False)
    return compiled(model, options={"freeze": True, "keep_parameters": False})


def resident_bytes(x):
    """Of the mapping that holds it."""
    for start, end, size in re.findall(
        r"(?sm)^(\w+)-(\w+) .*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text()
    ):
        if int(start, 16) <= x.data_ptr() < int(end, 16):
            return int(size) * 1024
    return None


def wide_layers():
    return nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(144, 256)).eval()


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
@torch.no_grad()
def test_freed_parameters_serve_new_shapes_and_raise_elsewhere(route):
    for model in (wide_layers(), wide_layers()):  # the second may share the first one's graphs
        exact, fast = in_float64(model), without_parameters(route, model)
        for shape in ((1, 64, 14, 14), (3, 64, 14, 14), (2, 64, 3, 146)):
            assert_near(fast(x := torch.randn(shape)), exact(x.double()))
        assert resident_bytes(model[0].weight) == 0
        for use in (model.state_dict, *[partial(model, x)] * (route is optimize)):
            with pytest.raises(ValueError, match="freed by keep_parameters=False"):
                use()


@pytest.mark.gpu
@torch.no_grad()
def test_a_packed_parameter_leaves_the_gpu(route):
    model = nn.Sequential(nn.Conv2d(512, 512, 3), nn.ReLU()).eval().to("cuda", torch.bfloat16)
    exact, size_bytes = in_float64(model), model[0].weight.nbytes
    before, fast = torch.cuda.memory_allocated(), without_parameters(route, model)
    fast(torch.randn(8, 512, 16, 16).to("cuda", torch.bfloat16))
    assert torch.cuda.memory_allocated() - before < size_bytes / 4
    for shape in ((8, 512, 16, 16), (3, 512, 14, 14), (1, 512, 3, 3)):
        assert_near(fast(x := torch.randn(shape).to("cuda", torch.bfloat16)), exact(x.double()))
    assert model[0].weight.double().equal(exact[0].weight)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_a_packed_copy_gives_its_pages_back():
    pages = Pages([2**22] * 2)
    if not (first := pages.take(2**22)):
        pytest.skip("the system has no huge pages")
    second = torch.frombuffer(pages.take(2**22)[0], dtype=torch.uint8).fill_(2)
    torch.frombuffer(first[0], dtype=torch.uint8).fill_(1)
    assert (resident_bytes(second), pages.take(2**22)) == (2**23, None)
    del first
    assert (resident_bytes(second), second.unique().tolist()) == (2**22, [2])


@torch.no_grad()
def test_no_parameter_is_freed_unless_all_can_be_kept_on_disk(route, cache_folder):
    model, x = wide_layers(), torch.randn(1, 64, 14, 14)
    expected = model(x)
    cache_folder.write_text("not a folder")
    with pytest.raises(OSError, match=cache_folder.name):
        without_parameters(route, model)(x)
    assert model(x).equal(expected)


def test_only_a_frozen_model_frees_its_parameters():
    with pytest.raises(ValueError, match="is for a frozen model"):
        optimize(nn.Linear(2, 2), keep_parameters=False)
