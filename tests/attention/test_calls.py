"""Attention as users call it: sizes that vary, hard values, results' forms and wrong arguments."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.attention.support import BF16, BOUNDS, Case, attended, drawn, error, torch, wide
from tests.lang.support import TARGETS

ON_BOTH = pytest.mark.parametrize(("target", "dtype"), [("cpu", np.float32), ("interpreter", BF16)])


def kernels():
    info = tw.cache_info()
    return info.compiled + info.loaded


def test_a_growing_cache_compiles_nothing():
    q, cache, seen = drawn(2, 6, 1, 24), drawn(2, 3, 3000, 24), np.ones((2, 1, 1, 3000), bool)
    counts = []
    for keys in (16, 17, 333, 3000):
        k, mask = cache[:, :, :keys], seen[..., :keys].copy()
        v = np.ascontiguousarray(k)
        want, _ = attended(wide(q), wide(k), wide(v))
        assert error(tw.attention(q, k, v, mask=mask), want) < 1e-5
        counts.append(kernels())
    assert len(set(counts)) == 1


def test_lengths_and_batch_vary_with_no_new_kernel():
    counts = []
    for batch, queries, keys in [(2, 20, 20), (3, 30, 30), (2, 41, 41), (5, 9, 300), (2, 200, 13)]:
        options = {"causal": "end", "mask": drawn(batch, 1, queries, keys)}
        Case(queries, keys, 12, (batch,), 3, options=options, wrt=("mask",)).check(backward=True)
        counts.append(kernels())
    assert counts[2] == counts[-1]


@ON_BOTH
def test_a_nan_past_the_key_lengths_reaches_nothing(target, dtype):
    case = Case(40, 100, heads=1, options={"key_lengths": np.array([37, 0])})
    _, k, v, _ = arrays = case.arrays(dtype)
    k[:, :, 37:], v[:, :, 37:] = np.nan, np.nan
    case.check(dtype, target, backward=True, arrays=arrays)


@ON_BOTH
@pytest.mark.parametrize(
    "fill", [np.float32(-1e9), np.finfo(np.float32).min, np.finfo(np.float64).min]
)
def test_a_row_that_a_finite_bias_hides_is_an_average(target, dtype, fill):
    mask = np.zeros((40, 300), fill.dtype)
    mask[:5], mask[5:20, :200] = fill, fill
    q, k, v, grad = Case(40, 300, batch=(1,), heads=1).arrays(dtype)
    result, lse = tw.attention(q, k, v, mask=mask, return_lse=True, target=target)
    grad_v = tw.attention_backward(grad, q, k, v, result, lse, mask=mask, target=target)[2]
    # In float32, such a bias absorbs its scores.
    rounded = torch.where(wide(mask)[:, -1:] == 0, wide(q), 0)
    want, _ = attended(rounded, wide(k), values := wide(v), mask=wide(mask - mask[:, -1:]))
    assert error(result, want) < BOUNDS[dtype]
    assert error(grad_v, torch.autograd.grad(want, values, wide(grad))[0]) < 2 * BOUNDS[dtype]


@pytest.mark.parametrize(
    ("target", "dtype"), [("cpu", np.float32), ("interpreter", BF16), ("interpreter", np.float16)]
)
@pytest.mark.parametrize("step", [0.125, 8, 2**12, -(2**12)])
def test_scores_that_keep_rising_or_are_huge_lose_nothing(target, dtype, step):
    q, k, v, _ = Case(40, 700, 16, (1,), 1).arrays(dtype)
    q[...], k[...] = 0, 0
    q[..., 0], k[..., 0] = step, np.arange(700) // 4
    want, _ = attended(wide(q), wide(k), wide(v), scale=4.0)
    assert error(tw.attention(q, k, v, scale=4.0, target=target), want) < BOUNDS[dtype]


def test_a_long_sum_of_equal_terms_keeps_the_contract():
    q, k = np.zeros((1, 40, 8), np.float32), np.zeros((1, 300_000, 8), np.float32)
    np.testing.assert_allclose(tw.attention(q, k, k + 0.1), np.float32(0.1), rtol=1e-5)


@pytest.mark.parametrize("target", ["sm90", "xe"])
def test_float32_keeps_its_contract_on_matrix_instructions(target):
    case = Case(40, 300, batch=(1,), heads=1, options={"causal": "end"})
    case.check(np.float32, TARGETS[target])


def test_a_wider_result_is_as_precise_as_its_type():
    q, k, v, _ = Case().arrays(BF16)
    want, _ = attended(*map(wide, (q, k, v)))
    assert error(tw.attention(q, k, v, out_dtype="float32"), want) < 1e-5


def test_float8_gives_float32():
    q, k, v, _ = Case().arrays(ml_dtypes.float8_e4m3fn)
    result = tw.attention(q, k, v)
    assert result.dtype == np.float32
    assert error(result, attended(*map(wide, (q, k, v)))[0]) < 1e-3


def test_the_result_lies_as_q_does_and_takes_an_epilogue():
    q, k, v, gate = Case().arrays(np.float32)
    result = tw.attention(q, k[:1], v[0], epilogue=lambda y, g: y * tw.sigmoid(g), operands=(gate,))
    assert result.strides == q.strides
    assert error(result, attended(*map(wide, (q, k[:1], v[0])))[0] * wide(gate).sigmoid()) < 1e-5


def test_out_may_be_an_input():
    q, k, v, _ = Case(50, 50).arrays(np.float32)
    want = tw.attention(q, k, v)
    result, lse = tw.attention(q, k, v, out=v, return_lse=True)
    assert result is v
    assert lse.shape == q.shape[:-1]
    np.testing.assert_array_equal(v, want)


@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_sizes(shape):
    batch, queries, keys = shape
    q, k = np.ones((batch, 1, queries, 4), np.float32), np.ones((batch, 1, keys, 4), np.float32)
    result, lse = tw.attention(q, k, k, return_lse=True)
    gradients = tw.attention_backward(q, q, k, k, result, lse)
    assert [x.shape for x in (result, *gradients)] == [q.shape, q.shape, k.shape, k.shape]
    assert not any(x.any() for x in (result, *gradients))
    assert (lse == -math.inf).all()


@ON_BOTH
def test_dropout_draws_the_same_weights_in_both_passes(target, dtype):
    q, k, v, grad = Case(70, 64, 64, heads=2, key_heads=1).arrays(dtype)
    dropout, eye = (0.25, np.int32([7, -9])), np.eye(64, dtype=np.float32)[None]
    kept = tw.attention(np.zeros(q.shape, np.float32), eye, eye, dropout=dropout) != 0
    assert abs(kept.mean() - 0.75) < 0.01
    assert abs(np.corrcoef(kept.reshape(-1, 64).T) - eye[0]).max() < 0.25
    inputs = [*map(wide, (q, k, v))]
    want, _ = attended(*inputs, kept=torch.from_numpy(kept / 0.75))
    result, lse = tw.attention(q, k, v, dropout=dropout, return_lse=True, target=target)
    got = tw.attention_backward(grad, q, k, v, result, lse, dropout=dropout, target=target)
    wanted = torch.autograd.grad(want, inputs, wide(grad))
    assert max(map(error, (result, *got), (want, *wanted))) < 2 * BOUNDS[dtype]


def test_each_function_of_a_score_has_its_derivative():
    def score(fn):
        def of(s, batch, head, query, key, a):
            smooth = (
                fn.gelu(s) + fn.silu(s * a[head]) + fn.erf(s) * fn.sin(s) + fn.sigmoid(s) / a[0]
            )
            kinked = fn.relu(s) - fn.abs(s) + fn.clip(s, -0.5, 0.7) + fn.leaky_relu(s, 0.1)
            roots = fn.log(fn.exp(s) + 1) + fn.sqrt(s * s + 1) + a[1] ** s + s % 0.75
            return smooth + fn.where(key > query, kinked, -roots) + fn.gelu(s, approximate="tanh")

        return of

    options = {"score": score, "score_operands": (np.array([1.5, 0.7]),)}
    Case(5, 9, 4, (), options=options, wrt=(0,)).check(np.float64, backward=True)


def test_memory_is_linear_in_the_length():
    q = drawn(1, 4096, 8)

    def both_passes():
        tw.attention_backward(
            q, q, q, q, *tw.attention(q, q, q, causal=True, return_lse=True), causal=True
        )

    both_passes()
    tracemalloc.start()
    both_passes()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096**2 // 2


Q, K = np.ones((2, 4, 5, 8), np.float32), np.ones((2, 2, 7, 8), np.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0, 0]}, r"q must have shape \(\.\.\., heads, queries, size\)"),
        ({"q": Q[:, :3]}, "2 heads of k must divide the 3 of q"),
        ({"k": K[..., :4]}, "differ in head size"),
        ({"v": K[:, :, :6]}, "differ in heads or keys"),
        ({"v": np.ones((2, 2, 7, 513), np.float32)}, "from 1 to 512"),
        ({"k": K.astype(np.float16)}, "q is float32 but k is float16"),
        ({"q": Q.astype(np.int32)}, "q must hold floats"),
        ({"q": Q[:1]}, "the batch of k"),
        ({"mask": np.ones((5, 6), bool)}, "mask has shape"),
        ({"mask": np.ones((5, 7), np.int64)}, "mask must hold bools or floats"),
        ({"causal": "start"}, "causal must be 'end'"),
        ({"window": 3}, "window must be a pair"),
        ({"window": (-1, 0)}, "at least 0"),
        ({"key_lengths": np.ones(2)}, "key_lengths must hold integers"),
        ({"key_lengths": np.ones(3, int)}, "key_lengths has shape"),
        ({"key_lengths": [1, 2]}, "key_lengths must be a NumPy"),
        ({"scale": "1"}, "scale must be a number"),
        ({"dropout": (1.5, np.int32([0, 0]))}, "from 0 to 1"),
        ({"dropout": 0.1}, r"dropout must be a pair"),
        ({"score": lambda s: s}, "score could not be traced"),
        ({"score": lambda *_: None}, "score must return one value"),
        (
            {"score": lambda s, b, h, i, j, x: x[:, i], "score_operands": (Q,)},
            "every axis an index",
        ),
        ({"score_operands": (Q,)}, "no score to take them"),
        (
            {"score": lambda s, b, h, i, j, x: x[j], "score_operands": (np.ones(6),)},
            "out of bounds",
        ),
        (
            {"score": lambda s, b, h, i, j, x: x[s], "score_operands": (np.ones(9),)},
            "only with int",
        ),
        ({"score": lambda s, b, h, i, j, x: x[i], "score_operands": (Q,)}, "4 axes, but 1 indices"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_written(change, message):
    out = np.full_like(Q, 7)
    with pytest.raises((tw.ArgumentError, tw.ArgumentTypeError), match=message):
        tw.attention(**{"q": Q, "k": K, "v": K, "out": out} | change)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lse": Q}, "lse must have shape"),
        ({"grad": K}, "grad must have shape"),
        ({"wrt": ("mask",)}, "wrt names 'mask'"),
        ({"wrt": "mask"}, "wrt must be a sequence"),
        ({"k": K[:1]}, "the whole batch"),
    ],
)
def test_a_wrong_argument_of_the_backward_pass(change, message):
    given = {"grad": Q, "q": Q, "k": K, "v": K, "result": Q, "lse": Q[..., 0]}
    with pytest.raises((tw.ArgumentError, tw.ArgumentTypeError), match=message):
        tw.attention_backward(**given | change)


@ON_BOTH
def test_each_sequence_keeps_its_length_where_the_keys_are_shared(target, dtype):
    q, k, v, _ = Case(2, 40, batch=(9,), heads=1).arrays(dtype)
    lengths = np.arange(9) * 5
    want, _ = attended(*map(wide, (q, k[:1], v[:1])), key_lengths=lengths)
    got = tw.attention(q, k[:1], v[:1], key_lengths=lengths, target=target)
    assert error(got, want) < BOUNDS[dtype]


def test_the_gradient_of_a_mask_that_grouped_heads_share():
    options = {"mask": drawn(1, 64), "key_lengths": np.int32([30, 50])}
    Case(1, 64, 8, heads=3, key_heads=1, options=options, wrt=("mask",)).check(backward=True)


def test_gradients_of_float16_with_key_lengths():
    Case(256, 256, heads=1, options={"key_lengths": np.int32([3, 200])}).check(
        np.float16, backward=True
    )


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_copies_of_operands_that_are_broadcast(dtype):
    q, k, v, _ = Case(40, 50, 12).arrays(dtype)
    k, v = np.broadcast_to(k[:1, :1], k.shape), np.broadcast_to(v[:, :, :1], v.shape)
    want, _ = attended(*map(wide, (q, k, v)))
    assert error(tw.attention(q, k, v, target="interpreter"), want) < BOUNDS[dtype]


def test_every_result_is_of_the_callers_kind():
    jnp = pytest.importorskip("jax.numpy")
    q, k, v, grad = Case(5, 9, 4).arrays(np.float32)
    result, lse = tw.attention(q, k, v, return_lse=True)
    want = lse, *tw.attention_backward(grad, q, k, v, result, lse)
    given = [*map(jnp.asarray, (q, k, v))]
    result, lse = tw.attention(*given, return_lse=True)
    got = lse, *tw.attention_backward(jnp.asarray(grad), *given, result, lse)
    for ours, theirs in zip(got, want, strict=True):
        assert isinstance(ours, jnp.ndarray)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
