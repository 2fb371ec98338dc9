"""Attention with a running softmax. The scores never reach memory, however long the sequence.

python -m examples.attention
"""

import math

import numpy as np

import tilewright as tw
from tilewright import lang


@lang.kernel
def attention(q, k, v, scale, out, causal=False):
    """Each array is (batch, heads, length, size), with any strides."""
    b, h, i, d = lang.dims(b=q.shape[0], h=q.shape[1], i=q.shape[2], d=q.shape[3])
    j, e = lang.dims(j=v.shape[2], e=v.shape[3])
    for tile in lang.tiles(b, h, i, e):
        best, total = lang.Accumulator((b, h, i), -math.inf), lang.Accumulator((b, h, i))
        result = lang.Accumulator(tile)
        for keys in lang.pipeline(j):
            products = lang.Accumulator((b, h, i, j))
            for parts in lang.pipeline(q[b, h, i, d][tile], k[b, h, j, d][tile][keys]):
                lang.multiply(products, *parts)
            scores = tw.where(j <= i, products * scale, -math.inf) if causal else products * scale
            # What has been summed so far shrinks whenever a higher score turns up.
            higher = tw.maximum(best, lang.reduce(scores, j, op="max"))
            shrinking, weights = tw.exp(best - higher), tw.exp(scores - higher)
            best[...] = higher
            total[...] = total * shrinking + lang.reduce(weights, j)
            result *= shrinking
            lang.multiply(result, weights, v[b, h, j, e][tile][keys])
        lang.store(out[b, h, i, e][tile], result * (1 / total))


def main():
    random = np.random.default_rng(0).random
    q, k, v = (random((2, 3, 200, 64), np.float32) for _ in range(3))
    out = np.empty_like(q)
    print(tw.explain(attention, q, k, v, 0.125, out))
    attention(q, k, v, 0.125, out)
    weights = np.exp(0.125 * q.astype(float) @ k.swapaxes(2, 3))
    want = weights / weights.sum(-1, keepdims=True) @ v
    print(f"largest relative error: {abs(out / want - 1).max():.1e}")


if __name__ == "__main__":
    main()
