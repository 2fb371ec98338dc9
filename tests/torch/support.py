"""Small models, and comparisons with PyTorch's own results in float64."""

import copy

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.torch import optimize, report
from tilewright.torch.backend import backend

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def compiled(model, **keywords):
    return torch.compile(model, backend=backend, **keywords)


def frozen(route, model):
    if route is optimize:
        return optimize(model, freeze=True)
    return compiled(model, options={"freeze": True})


def holding(forward, **parts):
    """A module in `eval()` mode, of a class of its own."""
    model = type("Holder", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, part)
    return model.eval()


def with_statistics(model):
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.5, 2)
            for parameter in norm.parameters():
                parameter.data.uniform_(-1.5, 1.5)
    return model


class Block(nn.Module):
    """Batch norm, a residual, and a matmul on channels between two permutations."""

    def __init__(self, width=8):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)
        )
        self.second, self.norm = nn.Conv2d(width, width, 1), nn.BatchNorm2d(width)
        self.mix, self.gain = nn.Linear(width, width), nn.Parameter(torch.rand(width, 1, 1))
        with_statistics(self)

    def forward(self, x):
        y = self.norm(self.second(self.first(x)))
        y += x
        y = functional.relu(y)
        return self.mix(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) * self.gain + y


def in_float64(value):
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).double()
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, value)


def assert_near(actual, expected, tolerance=None):
    """Each element, relative to the largest in its tensor."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if theirs is None:
            assert ours is None
            continue
        limit = (tolerance or TOLERANCES[ours.dtype]) * (theirs.abs().max().item() + 1e-3)
        torch.testing.assert_close(ours.double(), theirs.double(), atol=limit, rtol=0)


@torch.no_grad()
def check_outputs(fast, model, *inputs, tolerance=None, takes_traced_strides=False):
    """Values against float64, and types and strides against the model. Returns the report."""
    results = fast(*inputs)
    assert_near(results, in_float64(model)(*in_float64(inputs)), tolerance)
    layouts = (tree_leaves(each) for each in (results, model(*inputs)))
    ours, theirs = ([(x.dtype, x.stride()) for x in each] for each in layouts)
    if takes_traced_strides and ours != theirs:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            traced = model(*map(mode.from_tensor, inputs))
        theirs = [(x.dtype, x.stride()) for x in tree_leaves(traced)]
    assert ours == theirs
    return report(fast, *inputs)


def with_gradients(function, arguments, keywords):
    y = function(*arguments, **keywords)
    inputs = [x for x in (*arguments, *keywords.values()) if getattr(x, "requires_grad", False)]
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    return y, *torch.autograd.grad(y, inputs, weights)


def gradients(run, model, x):
    wanted = [p for p in model.parameters() if p.requires_grad]
    return torch.autograd.grad(run(x).square().mean(), wanted)


def check_gradients(fast, model, x, tolerance=1e-4):
    exact = in_float64(model)
    ours, theirs = gradients(fast, model, x), gradients(exact, exact, x.double())
    assert_near(*(torch.cat([g.flatten() for g in each]) for each in (ours, theirs)), tolerance)
    assert [g.stride() for g in ours] == [g.stride() for g in theirs]
    return report(gradients, fast, model, x)


def outcomes(found):
    return [(entry.layer, entry.status, entry.detail) for entry in found.entries]
