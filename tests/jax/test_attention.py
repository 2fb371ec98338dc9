"""Attention under `jit`, `grad` and `vmap`, beside its definition in float64."""

import numpy as np
import pytest

import tilewright as tw
from tests.jax.support import check, compiled_text, drawn, jax, jnp, twj
from tests.jax.support import with_gradients as gradients

pytestmark = pytest.mark.usefixtures("device")

Q, K, V = (2, 4, 19, 16), (2, 2, 23, 16), (2, 2, 23, 8)
SEEN = np.random.default_rng(0).random((3, 19, 23)) < 0.8


def _relative(f):
    def score(s, batch, head, query, key, table):
        return 3 * f.tanh(s / 3) + table[head, f.clip(query - key, -4, 4) + 4]

    return score


def _by_sequence(s, batch, head, query, key, gains):
    return s * gains[batch]


# A function of the library and one more array that gives the keywords, and that array.
CASES = {
    "causal": (lambda f, _: {"causal": True, "scale": 0.3}, ()),
    "bias": (lambda f, x: {"mask": x}, (4, 1, 23)),
    "boolean mask": (lambda f, x: {"mask": x}, SEEN[0]),
    "lengths": (lambda f, x: {"key_lengths": x}, np.int32([5, 23])),
    "score": (lambda f, x: {"score": _relative(f), "score_operands": (x,)}, (4, 9)),
    "by sequence": (lambda f, x: {"score": _by_sequence, "score_operands": (x,)}, (2,)),
    "lse": (lambda f, x: {"mask": x, "return_lse": True}, (19, 23)),
    "gate": (lambda f, x: {"epilogue": lambda y, g: y * f.sigmoid(g), "operands": (x,)}, (4, 1, 8)),
}


def attention_of(case):
    return lambda f, q, k, v, extra: f.attention(q, k, v, **CASES[case][0](f, extra))


@pytest.mark.one_in(8)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_the_result_and_its_gradients(case, dtype):
    check(gradients(attention_of(case)), drawn(Q, K, V, CASES[case][1], dtype=dtype), slack=2)


@pytest.mark.slow
def test_keys_that_the_batch_shares_and_only_lse_used():
    def lse(f, *arrays):
        return f.attention(*arrays, return_lse=True)[1]

    check(gradients(lse), drawn(Q, K[1:], (1, *V[1:])), slack=2)


@pytest.mark.slow
def test_a_wider_result_and_an_operand_that_is_not_read():
    def layer(f, q, k, v, table):
        score = {"score": lambda s, *_: 2 * s, "score_operands": (table,)}
        return f.attention(q, k, v, out_dtype="float32", **score)

    y, _ = check(gradients(layer), drawn(Q, K, V, (3,), dtype="bfloat16"), slack=2)
    assert y.dtype == "float32"


@pytest.mark.one_in(24)
@pytest.mark.parametrize("axes", [(0, 0, 0, None), (None, 0, 0, 0), (0, None, None, None)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_vmap_inside_and_outside_grad(case, axes):
    layer, extra = attention_of(case), CASES[case][1]

    def both(f, *arrays):
        inside = gradients(lambda f, *a: jax.vmap(lambda *a: layer(f, *a), axes)(*a))(f, *arrays)
        return inside, jax.vmap(lambda *a: gradients(layer)(f, *a), axes)(*arrays)

    def mapped(x):
        return (3, *x) if isinstance(x, tuple) else np.stack([np.roll(x, n) for n in range(3)])

    pairs = zip((Q, K, V, extra), axes, strict=True)
    check(both, drawn(*(x if axis is None else mapped(x) for x, axis in pairs)), slack=2)


@pytest.mark.slow
def test_under_vmap_each_example_drops_by_its_own_seed():
    (q,), seeds = drawn((3, 1, 2, 20, 8)), np.int32([[1, 2], [1, 2], [3, 4]])

    def attend(q, seed):
        result, pull_back = jax.vjp(lambda q: twj.attention(q, q, q, dropout=(0.5, seed)), q)
        return result, *pull_back(q)

    results = jax.jit(jax.vmap(attend))(q, seeds)
    for x, seed, result, gradient in zip(q, seeds, *results, strict=True):
        want, lse = tw.attention(x, x, x, dropout=(0.5, seed), return_lse=True)
        wants = tw.attention_backward(x, x, x, x, want, lse, dropout=(0.5, seed))
        np.testing.assert_allclose(result, want, atol=1e-5)
        np.testing.assert_allclose(gradient, sum(wants), atol=1e-4)


@pytest.mark.slow
def test_heads_after_positions_copy_nothing_in_either_pass():
    def attend(*arrays):
        return twj.attention(*(x.swapaxes(1, 2) for x in arrays)).swapaxes(1, 2)

    def both(q, k, v, grad):
        mapped = jax.vmap(attend)(q[None], k[None], v[None])
        return attend(q, k, v), mapped, jax.vjp(attend, q, k, v)[1](grad)

    text = compiled_text(both, *drawn(*[Q] * 4))
    assert not [name for name in (" copy(", " transpose(", " fusion(") if name in text]


def test_what_cannot_be_differentiated_says_so():
    q = jnp.ones((1, 2, 4))

    def total(q):
        return twj.attention(q, q, q).sum()

    with pytest.raises(tw.ArgumentTypeError, match="first derivatives only"):
        jax.make_jaxpr(jax.hessian(total))(q)
    with pytest.raises(tw.ArgumentTypeError, match="scale must be a number"):
        jax.jit(lambda scale: twj.attention(q, q, q, scale=scale))(0.5)
