"""One product feeds the next: attention and a two-layer MLP, on every machine."""

import math

import numpy as np
import pytest

import tilewright as tw
from examples.attention import attention
from examples.mlp import mlp
from tests.api.support import on, to_numpy
from tests.lang.support import BF16, aligned, normal, unwritten, wide
from tests.lang.test_accumulators import everywhere, on_hardware
from tilewright import lang

# The second product's operand is rounded to the inputs' type.
BOUNDS = {np.float32: 1e-5, np.float16: 1e-3, BF16: 6e-3}


def error(got, want):
    return np.linalg.norm(to_numpy(got).astype(float) - want) / np.linalg.norm(want)


def attended(q, k, v, scale, causal=False):
    q, k, v = wide(q, k, v)
    scores = scale * q @ k.swapaxes(2, 3)
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def projected(heads, length, size, dtype, seed):
    """As a projection leaves it, with the heads inside the positions."""
    return aligned(normal(seed, length, heads, size)[-1:], dtype).swapaxes(1, 2)


@everywhere
@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size", "dtype", "causal"),
    [
        (70, 150, 64, 64, BF16, False),
        (130, 130, 32, 32, BF16, True),
        (9, 77, 40, 24, np.float16, False),
        (20, 37, 12, 20, np.float32, True),
        (5, 21, 7, 9, BF16, False),
    ],
)
@pytest.mark.one_in(2)
def test_attention(queries, keys, size, value_size, dtype, causal, device, target):
    shapes = (queries, size), (keys, size), (keys, value_size)
    q, k, v = (projected(2, *shape, dtype, seed) for seed, shape in enumerate(shapes, 1))
    out = on(device, unwritten(1, 2, queries, value_size, dtype=dtype))
    attention(*(on(device, x) for x in (q, k, v)), 0.2, out, causal, target=target)
    assert error(out, attended(q, k, v, 0.2, causal)) < BOUNDS[dtype]


@on_hardware
@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize(("length", "size"), [(1500, 64), (1100, 128), (300, 256)])
def test_attention_over_many_tiles_with_large_scores(length, size, dtype, device, target):
    q, k, v = (projected(3, length, size, dtype, seed) for seed in (1, 2, 3))
    k += 3  # every score of a row moves by hundreds
    out = on(device, unwritten(1, 3, length, size, dtype=dtype))
    attention(*(on(device, x) for x in (q, k, v)), 0.25, out, target=target)
    assert error(out, attended(q, k, v, 0.25)) < 2 * BOUNDS[dtype]


@on_hardware
def test_a_long_rescaled_product_keeps_the_contract(device, target):
    q, k = aligned(np.ones((1, 1, 4, 16))), aligned(np.zeros((1, 1, 2**16, 16)))
    k[0, 0, 999], v = 0.1, aligned(np.full((1, 1, 2**16, 16), 0.37))
    out = on(device, unwritten(1, 1, 4, 16))
    attention(*(on(device, x) for x in (q, k, v)), 1.0, out, target=target)
    np.testing.assert_allclose(to_numpy(out), 0.37, rtol=1e-5)


@everywhere
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((70, 64, 200, 48), BF16), ((21, 328, 72, 16), BF16), ((9, 13, 150, 7), np.float32)],
)
@pytest.mark.one_in(2)
def test_mlp(sizes, dtype, device, target):
    m, k, h, n = sizes
    arrays = [normal(*shape, dtype=dtype) for shape in ((m, k), (k, h), (h,), (h, n))]
    y = on(device, unwritten(m, n))
    mlp(*(on(device, x) for x in arrays), y, target=target)
    x, w1, bias, w2 = wide(*arrays)
    hidden = x @ w1 + bias
    want = hidden * (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2 @ w2
    assert error(y, want) < BOUNDS[dtype]


@pytest.mark.parametrize("target", ["cuda-sm90", "cuda-sm80", "xe-pvc"])
def test_scores_go_from_one_product_to_the_next_in_registers(target):
    q = lang.Array((2, 8, 1500, 64), "bfloat16")
    plan = str(tw.explain(attention, q, q, q, 0.125, q, target=target))
    assert "operand" not in plan
    assert "workspace" not in plan


@pytest.mark.parametrize("size", [64, 128])
def test_attention_does_not_spill_on_hopper(size):
    pytest.importorskip("cuda.bindings")
    q = lang.Array((2, 8, 1500, size), "bfloat16")
    (launch,) = tw.explain(attention, q, q, q, 0.125, q, target="cuda-sm90").resources
    assert launch.spilled_bytes == 0
