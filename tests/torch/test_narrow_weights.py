"""`weights=` rounds linear layers as `tw.quantize` does, and nothing else."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as f

import tilewright as tw
from tests.api.test_quantize import dequantised
from tests.torch.support import assert_near, compiled, frozen, holding, in_float64
from tilewright.torch import optimize, report


class Decoder(nn.Module):
    """Merged projections, a gate whose halves are split, and a head that is the embedding."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 160), nn.Linear(160, 50, bias=False)
        self.q, self.k, self.gate = nn.Linear(160, 32), nn.Linear(160, 32), nn.Linear(32, 66)
        self.down = nn.Linear(33, 160)
        self.words.weight = self.head.weight

    def forward(self, tokens):
        x = self.words(tokens)
        gate, up = self.gate(self.q(x).flip(0) * self.k(x).flip(-1)).chunk(2, -1)
        return self.head((x + self.down(f.silu(gate) * up))[:, -1:])


def narrowed(route, model, weights):
    if route is optimize:
        return optimize(model, freeze=True, weights=weights)
    return compiled(model, options={"freeze": True, "weights": weights})


def rounded(model, weights):
    exact = in_float64(model)
    for ours, theirs in zip(model.modules(), exact.modules(), strict=True):
        if isinstance(ours, nn.Linear):
            matrix = dequantised(tw.quantize(ours.weight.detach().T, weights))
            theirs.weight = nn.Parameter(torch.tensor(matrix.T, device=ours.weight.device))
    return exact


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("weights", "dtype"),
    [("int4", torch.float32), ("int8", torch.bfloat16), ("float8", torch.float16)],
)
@torch.no_grad()
def test_every_linear_layer_is_rounded_but_no_embedding(route, device, weights, dtype, launches):
    model = Decoder().to(device, dtype).eval()
    fast, exact, before = (
        narrowed(route, model, weights),
        rounded(model, weights),
        model.state_dict(),
    )
    before = copy.deepcopy(before)
    launches.clear()
    for length in (1, 9):
        tokens = torch.randint(50, (2, length), device=device)
        assert_near(fast(tokens), exact(tokens))
    assert [x.layer for x in report(fast, tokens).entries] == ["q", "k", "gate", "down", "head"]
    codes = [x.arguments[1].values.type.bits for x in launches if x.packs]
    assert set(codes) == {8}
    assert all(x.equal(before[name]) for name, x in model.state_dict().items())


@torch.no_grad()
def test_a_copy_keeps_its_format_and_a_changed_weight_is_rounded_again(fresh_dynamo):
    model, x = nn.Sequential(nn.Linear(64, 24)).eval(), torch.randn(5, 3, 64).transpose(0, 1)
    fast = optimize(model, freeze=True, weights="int4")
    assert_near(pickle.loads(pickle.dumps(fast))(x), rounded(model, "int4")(x.double()))
    fast(x)
    model[0].weight.normal_()
    assert_near(fast(x), rounded(model, "int4")(x.double()))


@pytest.mark.parametrize(
    ("weights", "bits"),
    [
        (lambda codes, zero, scale: codes, 8),
        (lambda codes, zero, scale: (codes - zero) * scale, 8),
        (lambda codes, zero, scale: scale[:, :1] * (codes - zero), 8),
        (lambda codes, zero, scale: codes.mT.reshape(codes.shape) * scale[:1], 8),
        (lambda codes, zero, scale: codes * scale - zero, 32),
        (lambda codes, zero, scale: codes.view(24, 8, 5) * scale.mT, 32),
    ],
)
@torch.no_grad()
def test_weights_that_a_model_dequantises_are_read_as_codes(weights, bits, fresh_dynamo, launches):
    def forward(self, x):
        return f.linear(x, weights(*(each.to(x.dtype) for each in self.buffers())).flatten(1))

    model, x = holding(forward), torch.randn(3, 40)
    model.register_buffer("codes", torch.randint(-128, 128, (24, 5, 8), dtype=torch.int8))
    model.register_buffer("zero", torch.randint(-9, 9, (24, 5, 1), dtype=torch.int8))
    model.register_buffer("scale", torch.rand(24, 5, 1))
    assert_near(optimize(model, freeze=True)(x), in_float64(model)(x.double()))
    assert [x.arguments[1].values.type.bits for x in launches if x.packs] == [bits]


@torch.no_grad()
def test_torchaos_weights_are_packed_once_and_follow_a_load(route, launches):
    ao = pytest.importorskip("torchao.quantization")
    model, other = (nn.Sequential(nn.Linear(64, 32)).eval() for _ in range(2))
    for each in (model, other):
        ao.quantize_(each, ao.IntxWeightOnlyConfig(torch.int4, ao.granularity.PerGroup(32)))
    fast, x = frozen(route, model), torch.randn(2, 64)
    assert_near(fast(x), model(x))
    assert [x.packs for x in launches if not x.is_constant] == [True]
    model.load_state_dict(other.state_dict())
    assert_near(fast(x), other(x))


def test_wrong_options_are_named():
    model = nn.Linear(4, 4).eval()
    with pytest.raises(tw.ArgumentError, match="ask for freeze too"):
        optimize(model, weights="int8")
    with pytest.raises(tw.ArgumentError, match='weights must be "int8"'):
        optimize(model, freeze=True, weights="int2")
    with torch.inference_mode(), pytest.raises(tw.ArgumentError, match="inference_mode"):
        optimize(nn.Linear(4, 4).eval(), freeze=True, weights="int8")
