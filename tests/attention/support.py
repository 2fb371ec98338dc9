"""Attention written out in PyTorch in float64, with its gradients by autograd."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.lang.support import aligned

torch = pytest.importorskip("torch")

BF16 = ml_dtypes.bfloat16
BOUNDS = {np.float64: 1e-12, np.float32: 1e-5, np.float16: 1e-3, BF16: 5e-3}
F = torch.nn.functional
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("tanh", "exp", "log", "sqrt", "sin", "erf", "abs")},
    **{name: getattr(torch, name) for name in ("sigmoid", "relu", "clip", "where")},
    **{name: getattr(F, name) for name in ("gelu", "silu", "leaky_relu")},
)


def drawn(*shape, dtype=np.float32, seed=0):
    return aligned(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def projected(batch, heads, length, size, dtype, seed):
    """As a projection leaves it: the heads of one position lie together."""
    return drawn(*batch, length, heads, size, dtype=dtype, seed=seed).swapaxes(-2, -3)


def wide(array):
    if array.dtype.kind in "biu":
        return torch.from_numpy(np.array(array))
    return torch.from_numpy(array.astype(np.float64)).requires_grad_()


def attended(q, k, v, score=None, score_operands=(), kept=None, **options):
    """The result and `lse`. A `score` takes a namespace of functions, and gives the function."""
    (*batch, heads, queries, size), keys = q.shape, k.shape[-2]
    head, query, key = torch.arange(heads), torch.arange(queries)[:, None], torch.arange(keys)
    lengths = torch.as_tensor(options.get("key_lengths", keys)).clip(0, keys)[..., None, None, None]
    k, v = (x[..., head // (heads // k.shape[-3]), :, :] for x in (k, v))
    k, v = (torch.where(key[:, None] < lengths, x, 0) for x in (k, v))
    scores = q @ k.mT * options.get("scale", size**-0.5)
    if score:
        number = torch.arange(math.prod(batch)).reshape(*batch, 1, 1, 1)
        scores = score(TORCH)(scores, number, head[:, None, None], query, key, *score_operands)
    causal, (before, after) = options.get("causal"), options.get("window", (None, None))
    ahead = key - query - (lengths - queries if causal == "end" else 0)
    seen = (key < lengths) & (ahead <= (0 if causal else math.inf if after is None else after))
    seen = seen & (-ahead <= (math.inf if before is None else before))
    if (mask := options.get("mask")) is not None:
        seen, scores = (seen & mask, scores) if mask.dtype is torch.bool else (seen, scores + mask)
    seen = seen & (scores != -math.inf)
    is_blind = ~seen.any(-1, keepdim=True)
    scores = torch.where(is_blind, 0, torch.where(seen, scores, -math.inf))
    weights = torch.where(is_blind, 0, scores.softmax(-1)) * (1 if kept is None else kept)
    return weights @ v, torch.where(is_blind[..., 0], -math.inf, scores.logsumexp(-1))


def error(got, want):
    want = want.detach().numpy()
    # The inputs are of size 1, so a result that is all zero has had such terms cancel.
    return np.linalg.norm(got.astype(np.float64) - want) / (np.linalg.norm(want) or 1)


@dataclass
class Case:
    queries: int = 70
    keys: int = 150
    size: int = 32
    batch: tuple = (2,)
    heads: int = 2
    key_heads: int = 0
    value_size: int = 0
    options: dict = field(default_factory=dict)
    wrt: tuple = ()

    def arrays(self, dtype):
        key_heads, value_size = self.key_heads or self.heads, self.value_size or self.size
        shapes = [
            (self.heads, self.queries, self.size),
            (key_heads, self.keys, self.size),
            (key_heads, self.keys, value_size),
            (self.heads, self.queries, value_size),
        ]
        return [projected(self.batch, *x, dtype, seed) for seed, x in enumerate(shapes)]

    def check(self, dtype=np.float32, target=None, backward=False, arrays=None, place=None):
        """`place` is a pair of functions, to a device and back."""
        q, k, v, grad = arrays or self.arrays(dtype)
        there, back = place or (lambda x: x, lambda x: x)

        def converted(change, name, value):
            if name == "score_operands":
                return tuple(map(change, value))
            return change(value) if isinstance(value, np.ndarray) else value

        theirs = {name: converted(wide, name, x) for name, x in self.options.items()}
        ours = {name: converted(there, name, x) for name, x in self.options.items()}
        ours |= {"score": ours["score"](tw)} if "score" in ours else {}
        inputs, given = [wide(x) for x in (q, k, v)], [there(x) for x in (q, k, v)]
        want, want_lse = attended(*inputs, **theirs)
        result, lse = tw.attention(*given, return_lse=True, target=target, **ours)
        assert error(back(result), want) <= BOUNDS[dtype]
        np.testing.assert_allclose(back(lse), want_lse.detach(), rtol=1e-5, atol=1e-5)
        if backward:
            named = dict(enumerate(theirs.get("score_operands", ()))) | theirs
            wants = torch.autograd.grad(want, inputs + [named[x] for x in self.wrt], wide(grad))
            gradients = tw.attention_backward(
                there(grad), *given, result, lse, wrt=self.wrt, target=target, **ours
            )
            for got, wanted in zip(map(back, gradients), wants, strict=True):
                assert error(got, wanted) <= 2 * max(BOUNDS[dtype], BOUNDS[got.dtype.type])


def _padding(*shape):
    return np.arange(shape[-1]) < np.random.default_rng(0).integers(0, shape[-1], (*shape[:-1], 1))


def _capped(fn):
    return lambda s, batch, head, query, key: 2.0 * fn.tanh(s / 2.0)


def _alibi(fn):
    return lambda s, batch, head, query, key, slopes: s - slopes[head] * fn.abs(query - key)


def _relative(fn):
    return lambda s, batch, head, query, key, table: s + table[head, query - key + 149]


def _bucketed(fn):
    def score(s, batch, head, query, key, table, buckets):
        return s + table[fn.clip(buckets[key - query], 0, 7), head]

    return score


def _documents(fn):
    def score(s, batch, head, query, key, ids):
        return fn.where(ids[batch, query] == ids[batch, key], s, -math.inf)

    return score


_BUCKETS = np.random.default_rng(0).integers(0, 8, 220)
CASES = {
    "plain": Case(),
    "one tile": Case(49, 49),
    "whole tiles": Case(128, 256, 64, (1,), 1),
    "odd sizes": Case(33, 77, 40, value_size=72),
    "tiny": Case(1, 1, 1),
    "unaligned": Case(19, 23, 7, (), value_size=5),
    "wide heads": Case(40, 80, 512, (1,), 1),
    "two batch axes": Case(20, 40, 16, (2, 3), 1, options={"scale": 0.5}),
    "negative scale": Case(options={"scale": -0.3}),
    "causal": Case(300, 300, batch=(1,), heads=1, options={"causal": True}),
    "causal, more queries": Case(150, 70, options={"causal": "end"}),
    "causal at the end": Case(options={"causal": "end"}),
    "window": Case(300, 400, 16, (1,), 1, options={"window": (40, 7)}),
    "window behind": Case(300, 200, 16, (1,), 1, options={"window": (20, None)}),
    "grouped": Case(heads=4, key_heads=2, batch=(1,), options={"causal": True}),
    "decoding": Case(1, 1100, 64, (1,), 6, 2),
    "a few queries": Case(3, 600, heads=4, key_heads=1, options={"causal": "end"}),
    "lengths": Case(batch=(4,), heads=1, options={"key_lengths": np.array([0, 33, 150, 999])}),
    "cache": Case(
        2, 700, key_heads=1, options={"causal": "end", "key_lengths": np.int32([300, 1])}
    ),
    "padding": Case(options={"mask": _padding(2, 1, 1, 150)}),
    "boolean mask": Case(options={"mask": _padding(70, 150)}),
    "bias": Case(64, 128, options={"mask": drawn(2, 64, 128)}, wrt=("mask",)),
    "odd bias": Case(49, 49, options={"mask": drawn(2, 2, 49, 49)}, wrt=("mask",)),
    "expanded bias": Case(70, 75, options={"mask": np.broadcast_to(drawn(70, 75), (2, 2, 70, 75))}),
    "bias of keys": Case(options={"mask": drawn(2, 1, 1, 150)}, wrt=("mask",)),
    "soft cap": Case(options={"score": _capped, "causal": True}),
    "alibi": Case(
        options={"score": _alibi, "score_operands": (np.float32([0.1, 0.03]),)}, wrt=(0,)
    ),
    "relative": Case(options={"score": _relative, "score_operands": (drawn(2, 219),)}, wrt=(0,)),
    "buckets": Case(
        options={"score": _bucketed, "score_operands": (drawn(8, 2), _BUCKETS)}, wrt=(0,)
    ),
    "documents": Case(
        90, 90, options={"score": _documents, "score_operands": (_BUCKETS[:180].reshape(2, 90),)}
    ),
}
