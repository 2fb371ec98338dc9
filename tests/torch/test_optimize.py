"""`optimize`: the same model to its user, whatever the user then does with it."""

import copy
import inspect
import io
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.torch.support import (
    Block,
    assert_near,
    check_gradients,
    check_outputs,
    compiled,
    holding,
    outcomes,
)
from tilewright.torch import optimize, report

FUSED = [
    ("first.0", "fused", "batch_norm, relu"),
    ("second", "fused", "batch_norm, add, relu"),
    ("mix", "fused", "add, mul"),
]


@pytest.fixture
def model():
    return Block().eval()


@pytest.fixture
def x():
    return torch.randn(2, 8, 6, 6)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_traceable_model_is_fused(device, model, x, freeze):
    fast = optimize(model.to(device), freeze=freeze)
    assert outcomes(check_outputs(fast, model, x.to(device))) == FUSED
    with torch.inference_mode(), torch.device(device):
        assert outcomes(report(fast, x.to(device))) == FUSED
        assert_near(fast(x.to(device)), model(x.to(device)))
        assert report(model, x.to(device)).share == 0


def test_pooling_a_whole_channels_last_image_is_traced(x):
    model = nn.Sequential(nn.Conv2d(8, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)).eval()
    x = x.contiguous(memory_format=torch.channels_last)
    assert outcomes(check_outputs(optimize(model), model, x)) == [("0", "fused", "relu")]


def test_one_image_that_passes_through_tokens_comes_out_as_eagers_does():
    def forward(self, x):
        tokens = self.mix(x.flatten(2).transpose(1, 2))
        return self.conv(tokens.transpose(1, 2).reshape(x.shape) + x)

    model = holding(forward, mix=nn.Linear(8, 8), conv=nn.Conv2d(8, 3, 3))
    check_outputs(optimize(model), model, torch.randn(1, 8, 4, 4))


def test_a_result_on_huge_pages_is_right():
    model = nn.Conv2d(1, 17, 1)
    check_outputs(optimize(model), model, torch.randn(1, 1, 251, 251))


def test_it_is_the_same_model(model):
    fast = optimize(model)
    assert type(fast) is Block
    assert list(fast.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)


def test_it_can_be_exported(model, x):
    assert_near(torch.export.export(optimize(model), (x,)).module()(2 * x), model(2 * x))


def test_weights_are_live(model, x):
    fast = optimize(model)
    check_outputs(fast, model, x)
    for tensor in (*model.parameters(), model.norm.running_var):
        tensor.data += 0.25
    model.second.weight = nn.Parameter(torch.randn(8, 8, 1, 1))
    check_outputs(fast, model, x)


def test_train_and_eval_reach_both(model):
    fast = optimize(model)
    for each, mode in ((fast, True), (model, False), (model, True), (fast, False)):
        assert each.train(mode) is each
        assert {m.training for m in (*fast.modules(), *model.modules())} == {mode}
    assert fast.second is model.second
    assert optimize(fast).second is model.second


@torch.no_grad()
def test_an_attribute_of_either_is_the_others():
    model = wrapping(lambda self, x: self.layer(x) * self.gain, gain=2)
    fast, x = optimize(model), torch.randn(2, 4)
    for each, gain in ((fast, 3), (model, 4), (fast, 5)):
        each.gain = gain
        assert model.gain == gain
        assert_near(fast(x), model.layer(x) * gain)
        assert fast.gain == model.gain == gain
    fast.gain, model.gain = 6, 7
    assert_near(fast(x), model.layer(x) * 7)
    del fast.gain
    assert_near(fast(x), model.layer(x) * 2)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("through_handle", [False, True])
@pytest.mark.parametrize(
    ("add", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (parametrizations.weight_norm, lambda m: parametrize.remove_parametrizations(m, "weight")),
        (lambda m: prune.l1_unstructured(m, "weight", 0.5), lambda m: prune.remove(m, "weight")),
    ],
    ids=["hook", "parametrization", "prune"],
)
@torch.no_grad()
def test_the_root_modules_weight_can_be_restated(add, remove, through_handle):
    model, x = nn.Linear(4, 4).eval(), torch.randn(3, 4)
    fast = optimize(model, freeze=True)
    for change in (add, remove):
        fast(x)
        for weight in model.parameters():
            weight *= -2
        change(fast if through_handle else model)
        expected = model(x)
        assert_near(expected, x @ model.weight.T + model.bias)
        assert_near(fast(x), expected)
        assert list(fast.state_dict()) == list(model.state_dict())


class Coder(Block):
    def encode(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return self(self.second(x if x.sum() else -x))

    def decode(self, x):
        return self.first(x)


@torch.no_grad()
def test_another_method_runs_our_kernels(x):
    model = Coder().eval()
    assert_near(optimize(model).encode(x), model.encode(x))
    direct, *captured = outcomes(report(optimize(model).encode, x))
    assert direct == ("second", "taken", "not fused: encode calls it, and is not one graph")
    assert (captured, model.calls) == (FUSED, 3)
    assert outcomes(report(optimize(model).decode, x)) == FUSED[:1]


@torch.no_grad()
def test_forward_can_be_wrapped_on_the_handle_alone(model, x):
    fast = optimize(model)
    fast.unwrapped = fast.forward
    fast.forward = lambda x: -fast.unwrapped(x)
    assert_near(fast(x), -model(x))
    assert_near(copy.deepcopy(model).unwrapped(x), model(x))
    assert_near(copy.deepcopy(fast)(x), -model(x))


@torch.no_grad()
def test_a_handle_inside_a_captured_model_follows_its_attributes(route):
    inner = optimize(wrapping(lambda self, x: self.layer(x) * self.gain, gain=2))
    parent, x = route(nn.Sequential(inner, nn.Tanh())), torch.randn(2, 4)
    for inner.gain in (2, 3):
        assert_near(parent(x), (inner.layer(x) * vars(inner)["gain"]).tanh())


@pytest.mark.parametrize("name", ["live", "frozen"])
def test_a_pickle_of_the_first_release_opens(name):
    stored = torch.load(Path(__file__).parent / "samples/optimized-0.1.0.pt", weights_only=False)
    fast = copy.deepcopy(stored[name])
    fast.load_state_dict(stored["live"].state_dict())
    with torch.no_grad():
        assert_near(fast(stored["x"]), stored["y"])
        assert outcomes(report(fast, stored["x"]))[-1] == ("2.0", "fused", "relu")


@pytest.mark.parametrize("freeze", [False, True])
def test_it_can_be_copied_and_saved(model, x, freeze):
    fast, file = optimize(model, freeze=freeze), io.BytesIO()
    check_outputs(fast, model, x)
    torch.save(fast, file)
    copies = copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    before = copy.deepcopy(model)
    fast.second.weight.data.zero_()
    for each in copies:
        assert outcomes(check_outputs(each, before, x)) == FUSED


def test_freeze_refuses_training(model, x):
    frozen = optimize(model, freeze=True)
    assert not frozen(x).requires_grad
    with pytest.raises(ValueError, match="records no gradients"):
        frozen(x.clone().requires_grad_())
    with pytest.raises(ValueError, match="for inference"):
        frozen.train()(x)
    with pytest.raises(ValueError, match=r"call model\.eval"):
        optimize(model.train(), freeze=True)


def test_wrong_arguments_are_named(model):
    with pytest.raises(TypeError, match="model must be a torch"):
        optimize(model.forward)
    with pytest.raises(TypeError, match="freeze must be True or False"):
        optimize(model, freeze="no")
    with torch.no_grad(), pytest.raises(RuntimeError, match="to have 8 channels"):
        optimize(model)(torch.randn(1, 3, 6, 6))


def test_hooks_see_what_they_would_have(model, x):
    fast, seen = optimize(model), []
    check_outputs(fast, model, x)
    hook = model.second.register_forward_hook(lambda layer, inputs, y: seen.append(y.clone()))
    with torch.no_grad():
        found = report(fast, x)
        model(x)
    torch.testing.assert_close(*seen, check_stride=True)
    assert ("second", "taken", "") in outcomes(found)
    hook.remove()
    assert outcomes(check_outputs(fast, model, x)) == FUSED


def test_changes_to_the_modules_are_noticed(model, x):
    fast = optimize(model)
    check_outputs(fast, model, x)
    model.norm.eps = 0.5
    check_outputs(fast, model, x)
    fast.first[2] = nn.Identity()
    check_outputs(fast, model, x)


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.log, self.config = nn.Linear(4, 4), [], SimpleNamespace(gain=1.0)


class Counts(Wrapped):
    def forward(self, x):
        self.log.append(len(self.log))
        return self.layer(x) * len(self.log)


class Keeps(Wrapped):
    def forward(self, x):
        self.kept = self.layer(x)
        return self.kept


class Draws(Wrapped):
    def forward(self, x):
        return self.layer(x) * random.random()


class Reads(Wrapped):
    def forward(self, x):
        return self.layer(x) * self.config.gain


class Branches(Wrapped):
    def forward(self, x):
        return self.layer(x) if x.sum() > 0 else -self.layer(x)


class Overwrites(Wrapped):
    def forward(self, x):
        return self.layer(x.relu_())


class Remembers(Wrapped):
    def forward(self, x, calls={}):  # noqa: B006
        calls[self] = calls.get(self, 0) + 1
        return self.layer(x) * calls[self]


@pytest.mark.parametrize("kind", [Counts, Keeps, Draws, Reads, Branches, Overwrites, Remembers])
@torch.no_grad()
def test_python_state_and_effects_are_kept(kind):
    model = kind().eval()
    fast = optimize(copy.deepcopy(model))
    for step, sign in enumerate((1, -1, 1)):
        results = []
        for each in (fast, model):
            random.seed(step)
            each.config.gain += 1
            x = torch.full((2, 4), float(sign))
            results.append((each(x), x, getattr(each, "kept", None)))
        assert_near(*results)
    assert report(fast, x).share == 1


def wrapping(forward, **attributes):
    return type("Made", (Wrapped,), {"forward": forward, **attributes})().eval()


@torch.no_grad()
def test_changes_to_a_class_and_to_the_default_type_are_noticed():
    model = wrapping(lambda self, x: self.layer(x) * self.gain + torch.ones(1), gain=2)
    fast, x = optimize(model), torch.randn(2, 4)
    assert outcomes(check_outputs(fast, model, x))[0][1] == "fused"
    type(model).gain = 3
    check_outputs(fast, model, x)
    torch.set_default_dtype(torch.float64)
    try:
        assert fast(x).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    type(model).forward = Reads.forward
    for model.config.gain in (4, 5):
        check_outputs(fast, model, x)


@torch.no_grad()
def test_a_trace_keeps_the_identity_of_its_arguments():
    def forward(self, pair):
        if pair[0] is not pair[1]:
            pair[1] = -pair[1]
        return self.layer(pair[0]) + pair[1]

    model, x = wrapping(forward), torch.randn(2, 4)
    fast = optimize(model)
    for other in (x, x.clone()):
        ours, theirs = [x, other], [x, other]
        assert_near((fast(ours), ours), (model(theirs), theirs))


def test_a_plain_tensor_among_the_attributes_gets_its_gradient():
    model = wrapping(lambda self, x: self.layer(x) * self.gain).requires_grad_(False)
    model.gain, x = torch.ones(4, requires_grad=True), torch.randn(2, 4)
    (gradient,) = torch.autograd.grad(optimize(model)(x).sum(), model.gain)
    assert_near(gradient, model.layer(x).sum(0))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("breaks", [False, True])
def test_a_tensor_from_outside_gets_gradients_of_any_order(freeze, breaks):
    def forward(self, x):
        return self.layer(x.box if not breaks or x.box.sum() else None).tanh()

    model, shift = wrapping(forward).requires_grad_(freeze), nn.Parameter(torch.randn(4))
    model.layer.register_forward_hook(lambda layer, args, y: y + shift)
    x = SimpleNamespace(box=torch.randn(2, 4))

    def derivatives(run):
        (first,) = torch.autograd.grad(run(x).sum(), shift, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), shift)

    assert_near(derivatives(optimize(model, freeze=freeze)), derivatives(model))


def test_a_layers_own_code_is_taken_though_it_has_a_child():
    class Padded(nn.Conv1d):
        def forward(self, x):
            return nn.functional.conv1d(self.pad(x), self.weight - self.weight.mean(), self.bias)

    model = Padded(3, 3, 1)
    model.pad = nn.ZeroPad1d(1)
    assert check_gradients(optimize(model), model, torch.randn(2, 3, 4)).share == 1


def test_a_layers_own_code_may_name_its_arguments():
    class Named(nn.Linear):
        def forward(self, x):
            return torch.addmm(input=self.bias, mat1=x, mat2=self.weight)

    model, x = Named(4, 4), torch.randn(2, 4)
    assert_near(optimize(model)(x), model(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_gives_its_zeros_at_padded_positions():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    inputs = torch.randn(2, 3, 4), None, torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    assert_near(optimize(model)(*inputs), model(*inputs))
    stemmed = optimize(nn.Sequential(nn.Linear(4, 4), model))
    assert report(stemmed, inputs[0]).entries[0].status == "taken"
    with torch.enable_grad():
        assert report(stemmed, inputs[0]).entries[0].status == "taken"


def test_shapes_that_keep_changing_stop_compiling():
    model = nn.Sequential(nn.Linear(6, 5), nn.ReLU()).eval()
    fast = optimize(model)
    for rows in range(30, 6, -1):
        before = tw.cache_info().compiled
        check_outputs(fast, model, torch.randn(rows, 6))
        assert rows > 20 or tw.cache_info().compiled == before


def test_one_symbolic_graph_pools_odd_and_even_sizes():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, 1)).eval()
    fast, counts = optimize(model), []
    for sizes in ((10, 14), (12, 16), (13, 16), (12, 17), (15, 19)):
        check_outputs(fast, model, torch.randn(2, 3, *sizes))
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert counts[0] < counts[1] == counts[-1]


def test_training_gives_the_same_gradients_and_statistics(device, model, x):
    model, x = model.to(device).train(), x.to(device)
    assert check_gradients(optimize(model), model, x).share == 1
    fast = optimize(copy.deepcopy(model))
    with torch.no_grad():
        assert_near(fast(x), model(x))
    assert_near(fast.norm.running_var, model.norm.running_var)


class Adapted(nn.Linear):
    """A low-rank adapter on a fixed weight."""

    def __init__(self):
        super().__init__(6, 6)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.randn(6, 2))

    def forward(self, x):
        return super().forward(x) + nn.functional.linear(
            nn.functional.linear(x, self.down), self.up
        )


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("route", [optimize, compiled])
def test_checkpoints_weight_norm_and_adapters(route, fresh_dynamo):
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 3, 1))
    model, x = Checkpointed(normed, nn.Tanh(), Adapted()), torch.randn(2, 3, 6)
    assert check_gradients(route(model), model, x).share == 1


def test_a_checkpoint_may_hold_the_handle_and_other_layers():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    mixed = Checkpointed(model[0], optimize(Checkpointed(*model[1:])))
    assert 0 < check_gradients(mixed, model, x).share < 1


def test_a_gradient_penalty_has_its_own_gradient():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh()), torch.randn(2, 2, 5).requires_grad_()

    def penalty_gradient(run):
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    assert_near(penalty_gradient(optimize(model)), penalty_gradient(model))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("freeze", [False, True])
def test_the_older_weight_norm(freeze):
    model, x = nn.Sequential(nn.utils.weight_norm(nn.Conv1d(3, 3, 1))).eval(), torch.randn(2, 3, 6)
    model[0].weight_g.data *= 3
    with torch.no_grad():
        assert_near(optimize(model, freeze=freeze)(x), model(x))


def test_autocast_inference(device):
    model = nn.Sequential(nn.Linear(16, 8), nn.ReLU()).to(device).eval()
    fast, x = optimize(model), torch.randn(3, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert outcomes(check_outputs(fast, model, x)) == [("0", "fused", "relu")]
    check_outputs(fast, model, x)


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_it_can_be_captured_in_a_cuda_graph(freeze):
    model = Block(64).eval().to("cuda", torch.bfloat16)
    fast, x = optimize(model, freeze=freeze), torch.randn(4, 64, 14, 14).to("cuda", torch.bfloat16)
    check_outputs(fast, model, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.normal_()
    graph.replay()
    assert_near(y, model(x))


def test_a_pooler_compiles_nothing_for_a_new_length():
    class Pooler(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, 0])

    model, counts = Pooler(24, 8), []
    fast = optimize(model)
    with torch.no_grad():
        for length in range(3, 9):
            x = torch.randn(4, length, 24)
            torch.testing.assert_close(fast(x), model(x))
            counts.append(tw.cache_info().compiled)
    assert counts[2] == counts[-1]
