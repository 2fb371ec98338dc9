"""A captured model follows what Python does, or the report says why it is not captured."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tests.torch.support import Block, assert_near, check_outputs, holding, outcomes
from tilewright.torch import optimize, report


def finish(y):
    return y.abs()


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act, self.spare = nn.Conv1d(3, 3, 2), nn.ReLU(), nn.Identity()
        self.steps = [self.conv, self.act, self.spare]

    def helper(self, y):
        return y.cos()

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return finish(self.helper(functional.silu(x)))


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


PATCHES = {
    "global": lambda m: (sys.modules[__name__], "finish"),
    "functional": lambda m: (functional, "silu"),
    "under functional": lambda m: (torch, "relu"),
    "tensor method": lambda m: (torch.Tensor, "cos"),
    "class forward": lambda m: (Inner, "forward"),
    "class call": lambda m: (Inner, "__call__"),
    "class helper": lambda m: (Inner, "helper"),
    "layer class": lambda m: (nn.Conv1d, "_conv_forward"),
    "instance helper": lambda m: (m, "helper"),
    "instance forward": lambda m: (m.act, "forward"),
    "layer instance": lambda m: (m.conv, "_conv_forward"),
}


@pytest.mark.parametrize("place", PATCHES)
@torch.no_grad()
def test_a_function_that_is_replaced_later(route, place):
    model, x = nn.Sequential(Inner()).eval(), torch.randn(2, 3, 5)
    fast = route(model)
    before = fast(x)
    owner, name = PATCHES[place](model[0])
    is_own = name in vars(owner)
    setattr(owner, name, doubled(original := getattr(owner, name)))
    try:
        assert not torch.allclose(model(x), before)
        if route is not optimize and place in ("functional", "tensor method"):
            with pytest.raises(RuntimeError, match=f"PyTorch's {name} has been replaced"):
                fast(x)
        else:
            assert_near(fast(x), model(x))
        with torch.enable_grad():
            assert_near(optimize(model)(x), model(x))
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)
    assert_near(fast(x), before)


@pytest.mark.parametrize("part", ["conv", "spare"])
@torch.no_grad()
def test_a_hook_that_is_added_later(route, part):
    model, x = nn.Sequential(Inner()).eval(), torch.randn(2, 3, 5)
    fast, layer = route(model), getattr(model[0], part)
    for register, hook in (
        (layer.register_forward_hook, lambda layer, args, y: y + 1),
        (layer.register_forward_pre_hook, lambda layer, args: (args[0] * 3,)),
    ):
        fast(x)
        with register(hook):
            assert_near(fast(x), model(x))
    assert torch._dynamo.config.skip_nnmodule_hook_guards


@torch.no_grad()
def test_hooks_that_differ_only_in_a_default(route):
    model, x = nn.Sequential(nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    fast = route(model)
    for amount in (1, 2):
        with model[0].register_forward_hook(lambda layer, args, y, k=amount: y + k):
            assert_near(fast(x), model(x))


@torch.no_grad()
def test_an_input_that_comes_to_overlap_what_the_model_writes(route):
    def forward(self, x):
        self.state.add_(1)
        return self.layer(x)

    model = holding(forward, layer=nn.Linear(4, 2), state=nn.Buffer(torch.zeros(8)))
    fast = route(model)
    fast(torch.ones(4))
    assert_near(fast(model.state[:4]), model.layer(torch.full((4,), 2.0)))


@torch.no_grad()
def test_random_numbers_come_from_where_the_model_draws_them():
    def forward(self, x):
        torch.rand(3)
        return self.layer(x) + torch.rand(4)

    inner = holding(forward, layer=nn.Linear(4, 4))
    model = holding(lambda self, x: self.inner(x) * float(np.random.rand()), inner=inner)  # noqa: NPY002
    results = []
    for each in (optimize(model), model):
        torch.manual_seed(1)
        np.random.seed(1)  # noqa: NPY002
        results.append(each(torch.ones(4)))
    assert_near(*results)


@torch.no_grad()
def test_parameters_that_are_converted_in_place(route):
    def forward(self, indices):
        return self.layer(self.table(indices) * torch.ones(1, dtype=self.table.weight.dtype))

    model = holding(forward, table=nn.Embedding(5, 8), layer=nn.Linear(8, 3))
    fast, indices = route(model), torch.arange(4)
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        check_outputs(fast, model.to(dtype), indices)


@torch.no_grad()
def test_a_hook_on_every_module_sees_only_the_models():
    model, x, seen = Inner().eval(), torch.randn(2, 3, 5), []
    fast = optimize(model)
    fast(x)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        assert report(fast, x).share == 1
    assert seen == [nn.Conv1d, nn.ReLU, nn.Identity, Inner]


@torch.no_grad()
def test_other_peoples_modes_see_the_layers_and_leave_no_mark():
    class Negating(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return -result if func is functional.linear else result

    model, x = nn.Sequential(nn.Linear(4, 3), nn.ReLU()).eval(), torch.randn(2, 4)
    fast = optimize(model)
    with Negating():
        assert_near(fast(x), model(x))
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 2 * 4 * 3
    assert_near(torch.func.vmap(fast)(x), model(x))
    assert_near(torch.fx.symbolic_trace(fast)(x), model(x))
    assert outcomes(report(fast, x)) == [("0", "fused", "relu")]


@torch.no_grad()
def test_a_slice_keeps_its_offset(route):
    def forward(self, x):
        return self.layer(x.as_strided((3, 4), (2, 1), x.storage_offset() + 1))

    model, memory = holding(forward, layer=nn.Linear(4, 2)), torch.randn(60)
    fast = route(model)
    for start in (7, 0, 30):
        assert_near(fast(memory[start:][:12]), model(memory[start:][:12]))


@torch.no_grad()
def test_layers_around_a_graph_break_are_still_ours():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if x.sum() > 1e9:
                break
        return x

    model = holding(forward, layers=nn.ModuleList([nn.Conv2d(8, 8, 1), Block()]))
    first, second, *_ = outcomes(check_outputs(optimize(model), model, torch.randn(2, 8, 6, 6)))
    assert first[:2] == ("layers.0", "taken")
    assert "graph break" in first[2]
    assert second == ("layers.1.first.0", "fused", "batch_norm, relu")


@torch.no_grad()
def test_the_recompile_limit_is_reported(route):
    model = holding(lambda self, x: self.layer(x) * len(self.name), layer=nn.Linear(4, 4))
    fast, x = route(model), torch.randn(2, 4)
    with torch._dynamo.config.patch(recompile_limit=2):
        for model.name in ("a", "bb", "ccc"):
            (entry,) = check_outputs(fast, model, x).entries
            assert ("recompile limit" in entry.detail) == (model.name == "ccc")
    assert (entry.layer, entry.status) == ("layer", "taken" if route is optimize else "left")


@torch.no_grad()
def test_each_handle_has_a_limit_of_its_own():
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (2, 3):
            fast = optimize(nn.Sequential(nn.Linear(width, 2), nn.ReLU()))
            assert outcomes(report(fast, torch.ones(width))) == [("0", "fused", "relu")]


@torch.no_grad()
def test_a_wrong_argument_raises_pytorchs_error_and_costs_nothing_later():
    fast = optimize(nn.Sequential(nn.Linear(4, 2), nn.ReLU()))
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes cannot be multiplied"):
        fast(torch.ones(3, 5))
    assert outcomes(report(fast, torch.ones(3, 4))) == [("0", "fused", "relu")]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@torch.no_grad()
def test_interpolation_is_ours_at_any_size(mode):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Upsample(scale_factor=1.5, mode=mode)).eval()
    fast = optimize(model)
    for size in (4, 6, 9):
        check_outputs(fast, model, x := torch.randn(2, 2, size, size + 1))
    assert [entry.status for entry in report(fast, x).entries] == ["taken"]


def test_first_calls_from_several_threads():
    model, call, barrier = Block().eval(), nn.Module.__call__, threading.Barrier(10)
    fast, x = optimize(model), torch.randn(2, 8, 6, 6)

    @torch.no_grad()
    def serve(scale):
        barrier.wait()
        return fast(x * scale)

    with ThreadPoolExecutor(10) as pool:
        for scale, y in enumerate(pool.map(serve, range(10))):
            assert_near(y, model(x * scale))
    assert nn.Module.__call__ is call
    with torch.no_grad():  # they did not use up the recompile limit
        assert {e.status for e in report(fast, x[:1]).entries} == {"fused"}


INTERRUPTED = """
import signal, sys, torch, tilewright.torch

class Interrupter:
    def find_spec(self, name, *rest):
        if name.startswith(sys.argv[1]):
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_grad_enabled(False)
fast = tilewright.torch.optimize(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()))
sys.meta_path.insert(0, Interrupter())
try:
    fast(torch.ones(3))
except KeyboardInterrupt:
    print(tilewright.torch.report(fast, torch.ones(3)).entries[0].status)
assert torch.distributions.Distribution._validate_args
"""


@pytest.mark.parametrize("imported", ["torch._dynamo.variables.", "tilewright.schedules."])
@pytest.mark.one_in(2)
def test_ctrl_c_in_the_first_call_spoils_nothing(imported):
    run = partial(subprocess.run, capture_output=True, text=True, check=True)
    assert run([sys.executable, "-c", INTERRUPTED, imported]).stdout == "fused\n"
