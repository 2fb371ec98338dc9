"""Guards that a snapshot stands in for miss no change, and keep nothing alive."""

import gc
import weakref

import pytest
import torch
from torch import nn

from tilewright.torch import guards, quick_guards, snapshots, tripwires


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.rand(2, 2)), nn.Buffer(torch.rand(2))
        self.gain, self.powers, self.options, self.terms = 2, (1, 2), {"sign": 1}, [3]

    def forward(self, x):
        y = x @ self.weight.to(x.dtype) * self.gain * self.options["sign"] + self.shift
        facts = self.training, x is self.shift, self.weight.stride(0), self.weight.element_size()
        y = y + self.weight.requires_grad
        return y + sum((*self.powers, *self.terms, *facts, hasattr(self.weight, "mark")))


class Other(Step):
    def forward(self, x):
        return -x


CHANGES = {
    "number": lambda m: setattr(m[1], "gain", 3),
    "tuple": lambda m: setattr(m[1], "powers", (1, 5)),
    "item": lambda m: m[1].options.update(sign=-1),
    "list": lambda m: m[1].terms.append(1),
    "mode": lambda m: m[1].train(),
    "class": lambda m: setattr(m[1], "__class__", Other),
    "dictionary": lambda m: setattr(m[1], "__dict__", vars(m[1]) | {"gain": 5}),
    "hook": lambda m: m[1].register_forward_hook(lambda _, x, y: y + 1),
    "child": lambda m: m.append(Other()),
    "order": lambda m: m._modules.update({"0": m._modules.pop("0")}),
    "type": lambda m: setattr(m[1].weight, "data", m[1].weight.data.double()),
    "strides": lambda m: setattr(m[1].weight, "data", m[1].weight.data.t()),
    "gradient": lambda m: m[1].weight.requires_grad_(False),
    "tensor attribute": lambda m: setattr(m[1].weight, "mark", True),
}


@pytest.fixture
def skipping(fresh_dynamo, monkeypatch):
    """A model, and a compiled one whose last call was let through by a snapshot."""

    def backend(module, inputs):
        guards.complete(module)
        return module.forward

    def noting(self, roots):
        found.append(bool(contents := unchanged(self, roots)))
        return contents

    def make():
        model = nn.Sequential(Step(), Step()).eval()
        fast = torch.compile(lambda model, x: model(x), backend=backend)
        for _ in range(2):
            fast(model, torch.ones(2))
        assert found[-1]
        return model, fast

    found, unchanged = [], snapshots.Snapshots.unchanged
    monkeypatch.setattr(quick_guards, "_FEWEST_SETTLED", 1)
    monkeypatch.setattr(snapshots.Snapshots, "unchanged", noting)
    with torch.no_grad():
        yield make


@pytest.mark.parametrize(
    ("change", "has_versions"),
    [*((x, True) for x in CHANGES), *((x, False) for x in ("number", "class", "hook"))],
)
def test_a_change_is_seen(skipping, monkeypatch, change, has_versions):
    if not has_versions:
        monkeypatch.setattr(tripwires, "_dictionaries_have_versions", lambda: False)
    (model, fast), x = skipping(), torch.ones(2)
    before = fast(model, x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before)
    torch.testing.assert_close(fast(model, x), model(x))


def test_other_models_and_a_buffer_as_the_input_are_told_apart(skipping):
    model, fast = skipping()
    torch.testing.assert_close(fast(model, model[0].shift), model(model[0].shift))
    other = nn.Sequential(Step(), Step()).eval()
    other[0].gain = 7
    torch.testing.assert_close(fast(other, torch.ones(2)), other(torch.ones(2)))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[1:].add_(1),
        lambda x: setattr(x, "data", torch.zeros(2)),
        lambda x: setattr(x, "data", x.data[1:]),
        lambda x: x.untyped_storage().resize_(4096),
        lambda x: torch.utils.swap_tensors(x, torch.zeros(2)),
    ],
)
def test_a_write_or_a_move_trips_a_wire(change):
    wires, x = tripwires.Tripwires(), torch.zeros(2)
    assert wires.add_contents(x)
    x.sum()
    assert wires.are_intact()
    change(x)
    assert not wires.are_intact()


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_model_is_freed(skipping, has_cycle):
    model, _fast = skipping()
    model[0].options["parent"] = model if has_cycle else None
    weight = weakref.ref(model[0].weight)
    del model
    if has_cycle:
        gc.collect()
    assert weight() is None
