"""The report's share counts the work that PyTorch does too."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from tests.torch.support import compiled, holding
from tilewright.torch import optimize, report

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz", "ignore:.*nested tensors")


def left(found):
    return sum(entry.flops for entry in found.entries if entry.status == "left")


@torch.no_grad()
def test_attention_is_counted_at_the_size_of_each_call(route, device):
    def forward(self, x):
        return scaled_dot_product_attention(self.layer(x), x, x)

    fast = route(holding(forward, layer=nn.Linear(8, 8)).to(device))
    for length in (5, 12, 30):
        found = report(fast, torch.randn(2, 3, length, 8, device=device))
        assert [x.flops for x in found.entries] == [2 * 6 * length * 8 * 8, 4 * 6 * length**2 * 8]


def test_attentions_backward_pass_is_counted(device):
    x = torch.randn(1, 2, 6, 8, device=device, requires_grad=True)
    found = report(lambda: scaled_dot_product_attention(x, x, x).sum().backward())
    assert left(found) == (2 + 5) * 2 * 2 * 6 * 6 * 8


@torch.no_grad()
def test_pytorchs_fused_layers_count_as_their_parts_do():
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval(), torch.randn(3, 5, 8)
    attention = 2 * 15 * 8 * (4 * 8) + 4 * 3 * 5 * 5 * 8
    assert left(report(layer.self_attn, x, x, x)) == attention
    assert left(report(layer, x)) == attention + 2 * 2 * 15 * 8 * 12
    hidden = torch.arange(5) >= torch.tensor([[5], [2], [1]])
    found = report(nn.TransformerEncoder(layer, 1).eval(), x, None, hidden)
    assert left(found) == 2 * 8 * 8 * (4 * 8 + 2 * 12) + 4 * (25 + 4 + 1) * 8


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
@torch.no_grad()
def test_recurrent_layers_are_counted(device, kind, gates):
    found = report(kind(3, 5).to(device), torch.randn(7, 2, 3, device=device))
    assert left(found) == 2 * 14 * gates * 5 * (3 + 5)


@pytest.mark.parametrize("route", [optimize, compiled])
@torch.no_grad()
def test_quantised_layers_are_counted(route, fresh_dynamo):
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Linear(6, 10)).eval()
    model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    found = report(route(model), torch.randn(4, 2, 6))
    assert found.entries[-1].layer == "1"
    assert left(found) >= found.entries[-1].flops == 2 * 12 * 6 * 10


def test_a_quantised_convolution_is_counted():
    x = torch.quantize_per_tensor(torch.rand(1, 4, 5, 5), 0.1, 0, torch.quint8)
    found = report(torch.ao.nn.quantized.Conv2d(4, 6, 3, groups=2), x)
    assert left(found) == 2 * (6 * 3 * 3) * (2 * 3 * 3)


def test_work_that_cannot_be_counted_is_named():
    @torch.library.custom_op("elsewhere::packed_gemm", mutates_args=())
    def packed_gemm(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert str(report(packed_gemm, torch.ones(2))).endswith("not counting elsewhere::packed_gemm")


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_attention_on_nested_tensors_is_left_and_named(layout):
    parts = [torch.randn(3, 2, 8), torch.randn(5, 2, 8)]
    x = torch.nested.nested_tensor(parts, layout=layout)
    x = x.transpose(1, 2) if layout is torch.jagged else x
    model = holding(lambda self, x: scaled_dot_product_attention(x, x, x), layer=nn.Linear(1, 1))
    (entry,) = report(optimize(model), x).entries
    assert entry.status == "left"
    assert "nested" in entry.detail or "not a plain tensor" in entry.detail
