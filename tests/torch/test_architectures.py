"""Other people's architectures against float64, in inference and in their gradients.

With `-rP`, each prints what it left to PyTorch.
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.torch.architectures import ARCHITECTURES
from tests.torch.support import compiled, in_float64, with_statistics
from tilewright.torch import optimize, report

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", ARCHITECTURES)]


def made(name, device):
    model, inputs = ARCHITECTURES[name]()
    for weight in model.parameters():  # a layer that starts as zeros would hide all before it
        if not weight.any():
            weight.data.normal_(0, 0.1)
    return with_statistics(model).to(device).eval(), {k: x.to(device) for k, x in inputs.items()}


def output(run, inputs):
    return tree_leaves(run(*inputs.values()) if "x" in inputs else run(**inputs))[0]


def nudged(inputs):
    """Inputs that differ from these by a rounding error.

    A ReLU's gradient jumps at zero, so a single rounding can move a whole network's by far.
    """
    for _ in range(8):
        yield {
            name: x * (1 + 2e-7 * torch.randn_like(x)) if x.is_floating_point() else x
            for name, x in inputs.items()
        }


def check(result_of, fast, model, inputs, nearby=()):
    exact = in_float64(model)
    truth = result_of(exact, exact, in_float64(inputs))

    def error(run, given):
        return ((result_of(run, model, given) - truth).norm() / truth.norm()).item()

    ours = error(fast, inputs)
    assert any(ours <= max(3 * error(model, given), 2e-5) for given in (inputs, *nearby))
    found = report(result_of, fast, model, inputs)
    print("left:", sorted({(x.operation, x.detail) for x in found.entries if x.status == "left"}))
    assert found.share > 0.99


@torch.no_grad()
def test_inference(name, device, fresh_dynamo):
    model, inputs = made(name, device)
    check(lambda run, _, given: output(run, given), optimize(model, freeze=True), model, inputs)


def test_gradients(name, device, fresh_dynamo):
    def gradients(run, model, given):
        y = output(run, given)
        weights = torch.linspace(-1, 2, y.numel()).sin().view(y.shape).to(y)
        wanted = [x for x in model.parameters() if x.requires_grad]
        found = torch.autograd.grad(y, wanted, weights, materialize_grads=True)
        return torch.cat([x.flatten() for x in found])

    model, inputs = made(name, device)
    for norm in model.modules():  # and nothing that is random
        norm.training = isinstance(norm, torch.nn.modules.batchnorm._BatchNorm)
    check(gradients, compiled(model), model, inputs, nudged(inputs))
