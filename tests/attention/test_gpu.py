"""Attention on a CUDA device, against float64."""

import numpy as np
import pytest

import tilewright as tw
from tests.attention.support import BF16, CASES, Case, attended, drawn, error, torch, wide

pytestmark = pytest.mark.gpu


def there(array):
    array = array if array.flags.writeable else array.copy()
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).cuda().view(torch.bfloat16)
    return torch.from_numpy(array).cuda()


def back(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(BF16)
    return tensor.cpu().numpy()


LARGE = {
    "many tiles": Case(500, 500, 40, (6,), 12, options={"causal": True}),
    "shared bias": Case(49, 49, 32, (400,), 3, options={"mask": drawn(3, 49, 49, dtype=BF16)}),
    "long and wide": Case(1100, 700, 512, (4,), 4),
    "few keys": Case(2048, 77, 40, (4,), 8),
    "one key head": Case(700, 700, 128, (1,), 6, 1, options={"causal": True}),
    "ragged": Case(300, 300, 72, (8,), 8, options={"key_lengths": np.arange(8) * 41}),
}


@pytest.mark.parametrize("name", [*CASES, *LARGE])
def test_bfloat16(name):
    (CASES | LARGE)[name].check(BF16, backward=True, place=(there, back))


@pytest.mark.parametrize(
    ("dtype", "target", "name"),
    [
        (np.float16, None, "causal"),
        (np.float32, None, "grouped"),
        (np.float32, None, "cache"),
        (np.float64, None, "bias"),
        (BF16, "cuda-sm80", "grouped"),
        (np.float16, "cuda-sm80", "odd bias"),
        (np.float32, "cuda-sm80", "odd sizes"),
    ],
)
def test_other_types_and_the_sm80_path(dtype, target, name):
    CASES[name].check(dtype, target, backward=True, place=(there, back))


@pytest.mark.parametrize(("dtype", "bound"), [(BF16, 5e-3), (np.float16, 1e-3)])
def test_scores_that_keep_rising(dtype, bound):
    q, k, v, _ = Case(200, 700, 16, (1,), 1).arrays(dtype)
    q[..., 0], k[..., 0] = np.geomspace(0.01, 4096, 200), np.arange(700) // 4
    q[..., 1:] = 0
    want, _ = attended(wide(q), wide(k), wide(v), scale=4.0)
    assert error(back(tw.attention(*map(there, (q, k, v)), scale=4.0)), want) < bound


def test_a_long_float32_sum_of_equal_terms():
    q, k = torch.zeros(140, 128, 16, device="cuda"), torch.zeros(1, 100_000, 16, device="cuda")
    np.testing.assert_allclose(back(tw.attention(q, k, k + 0.7)), np.float32(0.7), rtol=1e-5)


def test_lengths_vary_with_no_new_kernel():
    counts = []
    for batch, length in [(2, 100), (3, 130), (2, 200), (5, 77), (2, 900)]:
        case = Case(length, length, 48, (batch,), 3, options={"causal": True})
        case.check(BF16, backward=True, place=(there, back))
        counts.append(tw.cache_info().compiled)
    assert counts[2] == counts[-1]


def test_a_graph_replays_with_new_key_lengths():
    q, k, v, _ = Case(1, 2000, 64, heads=8, key_heads=2).arrays(BF16)
    k[:, :, 1500:], v[:, :, 1500:] = np.nan, np.nan
    given, lengths = [*map(there, (q, k, v))], torch.tensor([5, 5], device="cuda")
    tw.attention(*given, key_lengths=lengths, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, _ = tw.attention(*given, key_lengths=lengths, return_lse=True)
    lengths.copy_(torch.tensor([1500, 333]))
    graph.replay()
    want, _ = attended(*map(wide, (q, k, v)), key_lengths=np.array([1500, 333]))
    assert error(back(result), want) < 5e-3
