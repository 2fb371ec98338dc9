"""Attention and its gradients in float64, written out as matrix products around a softmax.

It shares no code with the compiler. The arrays are NumPy's or PyTorch's, of shape
`(..., heads, length, size)`, and are computed where they are.
"""

import math
from typing import NamedTuple

import numpy as np

from tilewright.bench.arrays import Array, library_of

_allow_nan = np.errstate(invalid="ignore", divide="ignore", over="ignore")


class Expected(NamedTuple):
    """A result, and the sum of the magnitudes of the terms that made each element."""

    values: Array
    magnitudes: Array


def for_each_head(array: Array, heads: int) -> Array:
    """Keys or values, with each head repeated for the query heads that share it."""
    if array.shape[-3] == heads:
        return array
    group = heads // array.shape[-3]
    return array[..., [head // group for head in range(heads)], :, :]


def _for_each_key_head(array: Array, key_heads: int) -> Array:
    *batch, heads, length, size = array.shape
    return array.reshape(*batch, key_heads, heads // max(1, key_heads), length, size).sum(-3)


def scaled_products(q: Array, k: Array, scale: float) -> Array:
    return (q * scale) @ for_each_head(k, q.shape[-3]).swapaxes(-1, -2)


@_allow_nan
def softmax(scores: Array) -> tuple[Array, Array]:
    """The weights and `lse`. A hidden key has the score -inf, and a query that sees none zeros."""
    library = library_of(scores)
    if scores.shape[-1] == 0:
        return scores, scores.sum(-1) - math.inf
    largest = library.amax(scores, -1)
    largest = library.where(largest == -math.inf, 0.0, largest)
    powers = library.exp(scores - largest[..., None])
    total = powers.sum(-1)
    return powers / library.where(total == 0, 1.0, total)[..., None], largest + library.log(total)


def weighted(weights: Array, v: Array) -> Expected:
    v = for_each_head(v, weights.shape[-3])
    return Expected(weights @ v, weights @ abs(v))


def score_gradient(weights: Array, grad: Array, v: Array) -> Expected:
    """The gradient of what went into the softmax, from that of the result."""
    result = weighted(weights, v).values
    of_weights = grad @ for_each_head(v, weights.shape[-3]).swapaxes(-1, -2)
    terms = grad * result
    return Expected(
        weights * (of_weights - terms.sum(-1)[..., None]),
        weights * (abs(of_weights) + abs(terms).sum(-1)[..., None]),
    )


def input_gradients(
    of_products: Expected, weights: Array, grad: Array, q: Array, k: Array, scale: float
) -> list[Expected]:
    """Those of q, k and v, from the gradient of `scaled_products`."""
    key_heads, k = k.shape[-3], for_each_head(k, q.shape[-3])

    def over_queries(left: Array, right: Array) -> Array:
        return _for_each_key_head(left.swapaxes(-1, -2) @ right, key_heads)

    values, magnitudes = of_products
    return [
        Expected(values @ (k * scale), magnitudes @ abs(k * scale)),
        Expected(over_queries(values, q * scale), over_queries(magnitudes, abs(q * scale))),
        Expected(over_queries(weights, grad), over_queries(weights, abs(grad))),
    ]
