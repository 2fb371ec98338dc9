"""What the partitioner does only for a GPU, on a card and through the interpreter."""

import math
from unittest.mock import Mock, create_autospec

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tests.torch.support import (
    assert_near,
    check_gradients,
    check_outputs,
    compiled,
    frozen,
    gradients,
    holding,
    in_float64,
    with_gradients,
    with_statistics,
)
from tilewright.builder import ring
from tilewright.graph.partition import prologues
from tilewright.problems import convolution
from tilewright.problems.chained import chained_convolutions, chained_matmuls, joint_products
from tilewright.problems.rows import Bundle
from tilewright.problems.twins import with_twin
from tilewright.schedules import select
from tilewright.schedules.assembly import Candidate
from tilewright.schedules.rewrites import repack
from tilewright.tiles.nest import BACKWARDS
from tilewright.tiles.tallies import _Tallying

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture
def never_apart(monkeypatch):
    monkeypatch.setattr(select, "_apart", lambda *_: Candidate("", (), math.inf, None))


def made_by(launches, make):
    return [x for x in launches if x.make is make]


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "dtype"), [(700, 32, 136, HALVES[0]), (70, 24, 64, HALVES[1])]
)
def test_a_narrow_perceptron_is_one_kernel(gpu, launches, rows, width, hidden, dtype):
    rows *= 90 if gpu == "cuda" else 1
    layers = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
    model = holding(lambda m, x: x + m.layers(x), layers=layers).to(gpu, dtype)
    found = check_outputs(frozen(compiled, model), model, torch.randn(rows, width).to(gpu, dtype))
    assert [x.make for x in launches] == [chained_matmuls]
    assert len(found.entries) == 2


@pytest.mark.parametrize(("rows", "is_split"), [(1, False), (150, True)])
def test_a_gate_is_one_kernel(gpu, launches, never_apart, rows, is_split):
    def forward(m, x):
        gate, value = m.both(x).chunk(2, -1) if is_split else (m.gate(x), m.value(x))
        return f.gelu(gate) * value

    layers = {"both": nn.Linear(136, 144), "gate": nn.Linear(136, 72), "value": nn.Linear(136, 72)}
    model = holding(forward, **layers).to(gpu, HALVES[0])
    x = torch.randn(rows ** (2 if gpu == "cuda" else 1), 136).to(gpu, HALVES[0])
    check_outputs(frozen(compiled, model), model, x)
    assert [x.make for x in launches] == [joint_products]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_projected_shortcut_joins_its_branch(gpu, launches, never_apart, stride):
    def forward(m, x, branch):
        wide = f.relu(m.norm(m.widen(branch)) + m.shortcut(x))
        return wide, m.narrow(wide)

    parts = {"widen": nn.Conv2d(64, 72, 1), "shortcut": nn.Conv2d(152, 72, 1, stride)}
    parts |= {"norm": nn.BatchNorm2d(72), "narrow": nn.Conv2d(72, 16, 1)}
    model = with_statistics(holding(forward, **parts)).to(gpu, HALVES[0])
    shapes = (152, 7 * stride, 6 * stride), (64, 7, 6)
    inputs = (torch.randn(900 if gpu == "cuda" else 4, *x).to(gpu, HALVES[0]) for x in shapes)
    inputs = [x.to(memory_format=torch.channels_last) for x in inputs]
    check_outputs(frozen(compiled, model), model, *inputs)
    kinds = [x.make for x in launches if x.packs]
    assert kinds == ([chained_matmuls] if stride == 1 else [joint_products, convolution.forward])


def test_a_norm_adds_up_a_split_matmul(gpu, launches):
    layers = {"linear": nn.Linear(2048, 40), "norm": nn.LayerNorm(40)}
    model = holding(lambda m, x: m.norm(m.linear(x) + x[..., :40]), **layers).to(gpu, HALVES[0])
    x = torch.randn(2, 5, 2048).to(gpu, HALVES[0])
    assert len(check_outputs(frozen(compiled, model), model, x).entries) == 1
    product, norm = launches
    assert not norm.packs
    assert product.arguments[2].output.shape == (4, 10, 40)


def test_a_decoding_steps_rotations_and_updates_are_one_launch(gpu, launches):
    def step(x, turn, place, keys, values):
        q, k, v = x.view(2, 3, 5, 1, 24).unbind(1)
        q, k = (y + torch.cat([-y[..., 12:], y[..., :12]], -1) * turn for y in (q, k))
        keys.index_copy_(2, place, k), values.index_copy_(2, place, v)
        return f.scaled_dot_product_attention(q, keys, values)

    given = [torch.randn(shape, device=gpu) for shape in ((2, 360), 24, *[(2, 5, 9, 24)] * 2)]
    given.insert(2, torch.tensor([6], device=gpu))
    exact = [x.double() if x.is_floating_point() else x for x in given]
    with torch.no_grad():
        found = compiled(step)(*given), *given[3:]
    for ours, truth in zip(found, (step(*exact), *exact[3:]), strict=True):
        torch.testing.assert_close(ours, truth.float())
    assert sum(isinstance(x.arguments[0], Bundle) and len(x.written) >= 3 for x in launches) == 1


@pytest.mark.parametrize(("length", "dtype"), [(1000, torch.float32), (17_001, HALVES[0])])
def test_subgroups_share_a_few_long_rows(gpu, length, dtype):
    model = holding(lambda m, x: (m.norm(x), x.amax(-1)), norm=nn.LayerNorm(length))
    model, x = model.to(gpu, dtype), torch.randn(2, length).to(gpu, dtype)
    check_outputs(frozen(compiled, model), model, x)


def test_a_hidden_overhang_does_not_turn_an_infinity_into_a_nan(gpu):
    model = nn.Sequential(nn.Linear(16, 40), nn.ReLU(), nn.Linear(40, 16)).to(gpu, HALVES[0])
    for parameter in model.parameters():
        parameter.data.abs_().add_(0.1)
    x = torch.rand(9, 16).to(gpu, HALVES[0])
    x[4, 2] = torch.inf
    with torch.no_grad():
        y = compiled(model)(x)
    assert y[4].isposinf().all()
    assert y[:4].isfinite().all()


def test_pointwise_convolutions_pair_and_keep_what_others_read(gpu, launches):
    def forward(m, x):
        wide = f.relu(m.skip(x) + m.norm(m.widen(x)))
        return m.narrow(wide), wide

    sizes = {"skip": (8, 40, 3), "widen": (8, 40, 1), "narrow": (40, 16, 1)}
    parts = {k: nn.Conv2d(*x, padding="same") for k, x in sizes.items()}
    model = with_statistics(holding(forward, norm=nn.BatchNorm2d(40), **parts)).to(gpu, HALVES[0])
    x = torch.randn(40 if gpu == "cuda" else 1, 8, 9, 7).to(gpu, HALVES[0])
    check_outputs(frozen(compiled, model), model, x.to(memory_format=torch.channels_last))
    assert sorted(len(x.written) for x in made_by(launches, chained_matmuls)) == [2]
    assert {dict(x.scalars).get(BACKWARDS) for x in launches} >= {0, 1}


@pytest.mark.parametrize(
    ("shape", "hidden", "taps", "stride", "padding", "dtype"),
    [
        ((2, 16, 9, 11), 40, 3, 1, 1, HALVES[0]),
        ((1, 24, 12, 9), 16, 3, 2, 1, HALVES[1]),
        ((1, 36, 7, 8), 18, (5, 2), (2, 1), (1, 0), HALVES[0]),
    ],
)
def test_a_depthwise_convolution_makes_its_own_input(
    gpu, launches, never_apart, shape, hidden, taps, stride, padding, dtype
):
    def forward(m, x, shift):
        return f.silu(m.depthwise(f.relu6(m.norm(m.widen(x)) + shift)))

    depthwise = nn.Conv2d(hidden, hidden, taps, stride, padding, groups=hidden)
    parts = {"widen": nn.Conv2d(shape[1], hidden, 1), "norm": nn.BatchNorm2d(hidden)}
    model = with_statistics(holding(forward, depthwise=depthwise, **parts)).to(gpu, dtype)
    x = torch.randn(shape[0] * (25 if gpu == "cuda" else 1), *shape[1:]).to(gpu, dtype)
    x = x.to(memory_format=torch.channels_last)
    check_outputs(frozen(compiled, model), model, x, x[:, :1, :, :1].clone())
    assert len(made_by(launches, chained_convolutions)) == 1


@pytest.mark.parametrize(
    ("shape", "factor", "taps", "padding"),
    [((5, 6), 2, 3, 1), ((4, 3), (4, 1), (5, 3), (0, 2)), ((9,), 2, 4, 1)],
)
def test_upsampling_joins_the_weights(gpu, launches, shape, factor, taps, padding):
    conv = (nn.Conv1d, nn.Conv2d)[len(shape) - 1](8, 16, taps, padding=padding)
    model = nn.Sequential(nn.Upsample(scale_factor=factor), conv).to(gpu).eval()
    check_outputs(frozen(compiled, model), model, torch.randn(2, 8, *shape, device=gpu))
    assert made_by(launches, convolution.transposed)
    assert not made_by(launches, convolution.forward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_activation_is_stored_beside_its_input(gpu, launches, dtype):
    model = nn.Sequential(nn.Linear(32, 136), nn.GELU(), nn.Linear(136, 8)).to(gpu, dtype)
    x = torch.randn(9000 if gpu == "cuda" else 70, 32).to(gpu, dtype)
    check_gradients(compiled(model), model, x, 2e-2 if dtype in HALVES else 1e-5)
    assert len(made_by(launches, with_twin)) == 1


@pytest.fixture
def tallies(monkeypatch):
    """Every product that can sums its own result. Has those that did."""
    taken = create_autospec(_Tallying.add, side_effect=_Tallying.add)
    monkeypatch.setattr(_Tallying, "add", taken)
    monkeypatch.setattr(select, "pass_clocks", lambda *_: 1e9)
    return taken


@pytest.mark.parametrize(("taps", "size", "groups"), [(1, (3, 13, 15), 0), (3, (1, 25, 23), 3)])
def test_convolutions_sum_for_a_norm_and_its_gradients(gpu, tallies, taps, size, groups):
    first, second = (nn.Conv2d(*n, taps, padding="same", bias=False) for n in ((16, 24), (24, 16)))
    norm = nn.GroupNorm(groups, 24) if groups else nn.BatchNorm2d(24)
    model = nn.Sequential(first, norm, nn.SiLU(), second).to(gpu, HALVES[0])
    # A card gets taller images and not more, as a tile's share must lie within one group's sum.
    x = torch.randn(size[0], 16, size[1] * (70 if gpu == "cuda" else 1), size[2]).to(gpu, HALVES[0])
    x, exact = x.to(memory_format=torch.channels_last), in_float64(model)
    assert_near(gradients(compiled(model), model, x), gradients(exact, exact, x.double()), 2e-2)
    assert tallies.call_count == 2


def test_a_matmul_sums_for_the_gradient_of_a_bias(gpu, tallies):
    model = nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 16)).to(gpu, HALVES[0])
    x = torch.randn(30 if gpu == "cuda" else 3, 197, 8).to(gpu, HALVES[0])
    check_gradients(compiled(model), model, x, 2e-2)
    assert tallies.call_count == 1


@pytest.mark.parametrize("taps", [1, 3])
def test_a_convolution_sums_for_a_group_norm_whatever_the_mean(gpu, tallies, taps):
    def forward(m, x):
        return m.norm(wide := m.conv(x)), wide

    conv = nn.Conv2d(16, 72, taps, padding="same")
    conv.bias.data += 200
    model = holding(forward, conv=conv, norm=nn.GroupNorm(9, 72)).to(gpu, HALVES[1])
    x = torch.randn(90 if gpu == "cuda" else 2, 16, 16, 24).to(gpu, HALVES[1])
    with torch.no_grad():
        normalised, wide = compiled(model)(x.to(memory_format=torch.channels_last))
    assert_near(normalised, in_float64(model).norm(wide.double()))
    assert tallies.call_count == 1


@pytest.mark.parametrize(("rows", "tokens"), [(3, (1, 150)), (700, (4, 43))])
def test_the_gradient_of_an_embedding(gpu, rows, tokens):
    table = torch.randn(rows, 8, device=gpu, requires_grad=True)
    indices = (torch.rand(tokens, device=gpu) ** 4 * rows).long()
    ours = with_gradients(compiled(f.embedding), (indices, table), {"padding_idx": 1})
    exact = in_float64(table.detach()).requires_grad_()
    assert_near(ours, with_gradients(f.embedding, (indices, exact), {"padding_idx": 1}))


@pytest.mark.parametrize("channels", [64, 40])
def test_a_pointwise_convolution_computes_its_input(gpu, monkeypatch, channels):
    def forward(m, x):
        gated = x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        return m.first(f.relu(m.norm(x))), m.second(gated)

    monkeypatch.setattr(prologues, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(select, "_drop_unread_operands", Mock(wraps=select._drop_unread_operands))
    gate = nn.Conv2d(channels, channels, 1)
    parts = {name: nn.Conv2d(channels, 24, 1) for name in ("first", "second")}
    model = with_statistics(holding(forward, norm=nn.BatchNorm2d(channels), gate=gate, **parts))
    x = torch.randn(500 if gpu == "cuda" else 2, channels, 9, 7).to(gpu, HALVES[0])
    model = model.to(gpu, HALVES[0])
    check_outputs(frozen(compiled, model), model, x.to(memory_format=torch.channels_last))
    assert select._drop_unread_operands.call_count == 2


@pytest.mark.parametrize(
    ("shape", "columns", "taps", "dtype"),
    [((2, 72, 16, 16), 56, 3, HALVES[0]), ((1, 32, 9, 11), 200, (2, 5), HALVES[1])],
)
def test_a_halo_is_normalised_where_it_is_staged(
    gpu, monkeypatch, tallies, shape, columns, taps, dtype
):
    monkeypatch.setattr(prologues, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(prologues, "_FEWEST_POSITIONS", 1)
    monkeypatch.setattr(repack, "repack_clocks", lambda *_: 1e9)
    monkeypatch.setattr(ring, "start_rewriting", Mock(wraps=ring.start_rewriting))
    first, second = nn.GroupNorm(4, shape[1]), nn.GroupNorm(2, columns)
    first.bias.data += 1  # so that padding would not stay zero
    conv = nn.Conv2d(shape[1], columns, taps, padding=1)
    model = nn.Sequential(first, nn.SiLU(), conv, second).to(gpu, dtype).eval()
    x = torch.randn(shape[0] * (150 if gpu == "cuda" else 1), *shape[1:]).to(gpu, dtype) + 3
    x = x.to(memory_format=torch.channels_last)
    with torch.no_grad():
        assert_near(compiled(model)(x), in_float64(model)(x.double()))
    assert ring.start_rewriting.call_count == 1
    assert tallies.call_count == (taps == 3)


def test_autocasts_weights_are_cast_together(gpu, launches):
    model = nn.Sequential(nn.Linear(16, 300), nn.Linear(300, 260), nn.Linear(260, 4)).to(gpu)
    fast, x = compiled(model), torch.randn(3, 16, device=gpu, requires_grad=True)
    with torch.autocast(gpu, torch.bfloat16):
        y = fast(x)
    assert_near(y, in_float64(model)(x.double()))
    assert len(launches) == 4
