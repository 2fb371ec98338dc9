"""`scaled_dot_product_attention` as a function, against PyTorch's in float64."""

import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorchs
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.torch.support import assert_near, in_float64, with_gradients
from tilewright.torch import report
from tilewright.torch import scaled_dot_product_attention as ours

slow = pytest.mark.slow
USUAL = (2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)


def tensors(shapes, device, dtype=torch.float32):
    return [torch.randn(x, device=device, dtype=dtype, requires_grad=True) for x in shapes]


def exact(*args, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return pytorchs(*args, **keywords)


def check(arguments, **keywords):
    expected = with_gradients(exact, in_float64(arguments), keywords)
    assert_near(with_gradients(ours, arguments, keywords), expected)
    assert report(with_gradients, ours, arguments, keywords).share == 1


@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        ([(2, 4, 5, 8), (1, 2, 7, 8), (2, 2, 7, 3)], {"enable_gqa": True, "is_causal": True}),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7)], {"scale": -0.3}),
        pytest.param([(5, 8), (7, 8), (7, 4), (5, 7)], {}, marks=slow),
        pytest.param([(4, 5, 8), (2, 7, 8), (2, 7, 8)], {"enable_gqa": True}, marks=slow),
        pytest.param([(2, 3, 5, 8), (7, 8), (2, 1, 7, 8)], {}, marks=slow),
        pytest.param([(1, 5, 8), (2, 3, 7, 8), (3, 7, 8), (2, 1, 5, 7)], {}, marks=slow),
        pytest.param([(2, 1, 3, 5, 8), (1, 2, 3, 7, 8), (2, 2, 1, 7, 8)], {}, marks=slow),
    ],
)
def test_ranks_and_broadcasts(shapes, keywords, device):
    check(tensors(shapes, device), **keywords)


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(x, marks=slow) for x in (torch.float16, torch.float64))],
)
def test_a_boolean_mask_may_hide_every_key(dtype, device):
    seen = torch.rand(2, 1, 5, 7, device=device) > 0.4
    seen[0, 0, 2] = False
    check([*tensors(USUAL, device, dtype), seen])


@torch.no_grad()
def test_a_mask_of_the_lowest_float_hides_nothing_in_a_row_that_is_all_of_it(device):
    q, k, v = tensors(USUAL, device)
    mask = torch.zeros(5, 7, device=device)
    mask[:, 4:] = mask[1] = torch.finfo(torch.float32).min
    assert_near(ours(q, k, v, mask), exact(*in_float64([q, k, v, mask])))


@torch.no_grad()
def test_causal_biases(device):
    q, k, v = tensors(USUAL, device)
    for make, diagonal in ((causal_upper_left, 0), (causal_lower_right, 2)):
        seen = torch.ones(5, 7, dtype=torch.bool, device=device).tril(diagonal)
        assert_near(ours(q, k, v, make(5, 7)), exact(*in_float64([q, k, v]), seen))
        assert report(ours, q, k, v, make(5, 7)).share == 1


@torch.no_grad()
def test_autocast_and_the_results_layout(device):
    q, k, v = (x.transpose(1, 2) for x in tensors([(2, 5, 2, 8)] * 3, device))
    with torch.autocast(device, torch.bfloat16):
        result = ours(q, k, v)
    assert (result.dtype, result.stride()) == (torch.bfloat16, q.stride())
    assert_near(result, exact(*in_float64([q, k, v])))


@pytest.mark.parametrize("axis", [0, 2])
def test_empty_sizes(axis, device):
    q, k, v = tensors(USUAL, device)
    for arguments in ([x.narrow(axis, 0, 0) for x in (q, k, v)], [q, k[:, :, :0], v[:, :, :0]]):
        assert ours(*arguments).equal(pytorchs(*arguments))


@pytest.mark.parametrize(
    "change",
    [
        {"key": torch.zeros(2, 2, 7, 4)},
        {"key": torch.zeros(2, 3, 7, 8), "value": torch.zeros(2, 3, 7, 8)},
        {"key": torch.zeros(2, 3, 7, 8), "value": torch.zeros(2, 3, 7, 8), "enable_gqa": True},
        {"value": torch.zeros(2, 2, 7, 8).double()},
        {"value": None},
        {"attn_mask": torch.zeros(5, 6)},
        {"attn_mask": torch.zeros(5, 7, dtype=torch.int32)},
        {"dropout_p": 1.5},
        {"is_causal": "yes"},
        {"scale": [1.0]},
    ],
    ids="-".join,
)
def test_a_wrong_argument_gets_pytorchs_error(change):
    given = dict(zip(("query", "key", "value"), tensors(USUAL, "cpu"), strict=True)) | change
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        pytorchs(**given)
    with pytest.raises(theirs.type) as raised:
        ours(**given)
    assert re.sub(r" \(position \d\)", "", str(raised.value)) == str(theirs.value)


def test_what_is_left_is_named(device):
    x = torch.randn(1, 1, 3, 520, device=device)
    assert {e.detail for e in report(ours, x, x, x).entries} == {"its head size is over 512"}
    x = torch.randn(2, 1, 2, 3, 8, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        assert_near(torch.vmap(ours)(x, x, x), exact(*in_float64([x, x, x])))


def dropping(q, k, v):
    return ours(q, k, v, dropout_p=0.25)


def test_dropout_follows_the_seed_and_so_do_its_gradients(device):
    q, k, _ = inputs = tensors([(2, 2, 24, 8), (2, 2, 8, 8), (2, 2, 8, 8)], device)
    one_hot = torch.eye(8, device=device).repeat(2, 2, 1, 1)
    torch.manual_seed(1)
    kept, again = (dropping(q, k, one_hot) != 0 for _ in range(2))
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.06)
    assert not kept.equal(again)

    def by_hand(q, k, v):
        return ((q @ k.mT / 8**0.5).softmax(-1) * kept / 0.75) @ v

    expected = with_gradients(by_hand, in_float64(inputs), {})
    for function in (dropping, lambda *x: checkpoint(dropping, *x, use_reentrant=False)):
        torch.manual_seed(1)
        assert_near(with_gradients(function, inputs, {}), expected)

    def second(function, inputs):
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    torch.manual_seed(1)
    assert_near(second(dropping, inputs), second(by_hand, in_float64(inputs)), 1e-4)


def test_second_and_batched_derivatives(device):
    inputs = tensors([(1, 4, 3, 2), (1, 2, 4, 2), (1, 2, 4, 3), (3, 4)], device, torch.float64)

    def grouped(*args):
        return ours(*args, enable_gqa=True)

    assert torch.autograd.gradcheck(grouped, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(grouped, inputs, fast_mode=True)


def test_the_operators_fakes_and_flops(device):
    q = torch.randn(5, 2, 2, 8, device=device).permute(1, 2, 0, 3).requires_grad_()
    k, v = (x.transpose(1, 2).expand(2, -1, -1, -1) for x in tensors([(1, 7, 2, 8)] * 2, device))
    forward, backward = torch.ops.tilewright.attention, torch.ops.tilewright.attention_backward
    inputs, options = (q.detach(), k.detach(), v.detach(), None, None), (0.0, None, None)
    result, lse = forward(*inputs, *options, None)
    for op, args in (
        (forward, (*inputs, *options, [0, 2, 1, 3])),
        (forward, (*inputs, *options, None)),
        (backward, (*inputs, torch.randn_like(result), result, lse, *options, False)),
    ):
        torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
    with FlopCounterMode(display=False) as counter:
        ours(q, k, v).backward(result)
    assert counter.get_total_flops() == (2 + 5) * 2 * (2 * 2 * 5 * 7 * 8)


def test_dynamo_traces_it_whole(device, fresh_dynamo):
    inputs = tensors([(3, 5, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7)], device)
    fast = torch.compile(ours, backend="aot_eager", fullgraph=True)
    expected = with_gradients(exact, in_float64(inputs), {"scale": -0.3})
    assert_near(with_gradients(fast, inputs, {"scale": -0.3}), expected)


@pytest.mark.gpu
@torch.no_grad()
def test_each_replay_of_a_cuda_graph_drops_other_weights():
    inputs = tensors(USUAL, "cuda")
    dropping(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = dropping(*inputs)
    results = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        results.append(result.clone())
    assert results[0].equal(results[2])
    assert not results[0].equal(results[1])


@pytest.mark.gpu
@torch.no_grad()
def test_tf32_follows_the_setting_for_matmuls(monkeypatch):
    inputs = tensors([(2, 4, 256, 64)] * 3, "cuda")
    expected = exact(*in_float64(inputs))
    assert_near(ours(*inputs), expected)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert_near(ours(*inputs), expected, 5e-3)
