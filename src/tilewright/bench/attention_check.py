"""Holding a call of attention against float64, a few heads at a time.

A GPU checks every head. On a host that would take minutes, so a large problem is sampled: its last
heads, its first, and others at random. All of a result must be finite in any case.
"""

import itertools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.bench import attention_reference as reference
from tilewright.bench.arrays import Array, computable, each_of, library_of, to_float64, type_name
from tilewright.bench.attention_reference import Expected
from tilewright.bench.calls import FEW_RESULTS, Call
from tilewright.bench.contract import Verdict, check, l2_bound

# In scores: what is computed at once, and what a host checks.
_HOST_BLOCK, _GPU_BLOCK, _HOST_SAMPLE = 2**22, 2**26, 2**24
# A gradient's terms are rounded twice: as the forward result, and on their way to a product.
GRADIENT_ROUNDINGS = 2
# Random terms cancel to no less than this share of their magnitudes. A result below it, such as the
# gradient of q where there is one key, is judged by the magnitudes.
_MOST_CANCELLATION = 1 / 64


class _Block(NamedTuple):
    batch: slice
    key_heads: slice


class AttentionExpectation:
    """The float64 results of a call of `attention` or `attention_backward` on some arrays.

    Gradients are computed from q, k and v alone, so they also check the `result` and `lse` given.
    """

    def __init__(self, call: Call, arrays: Sequence[Array]) -> None:
        arrays = list(map(computable, arrays))
        self._mask = arrays[-1] if call.operand_count else None
        self._grad = arrays.pop(0) if call.function == "attention_backward" else None
        self._q, self._k, self._v = arrays[:3]
        self._is_causal = call.geometry["causal"]
        self._is_on_host = library_of(self._q) is np
        self._most_scores = _HOST_BLOCK if self._is_on_host else _GPU_BLOCK
        self._coarse_products = type_name(self._q).startswith("float8")
        self._wanted = [(block, self._computed(block)) for block in self._blocks()]

    def judge(self, got: Array | tuple[Array, ...]) -> Verdict:
        """The first violation, or else the largest error. `lse` may be left out."""
        is_forward = self._grad is None
        names = ("the result", "lse") if is_forward else ("grad_q", "grad_k", "grad_v")
        results, error = each_of(got), 0.0
        for number, (name, result) in enumerate(zip(names, map(computable, results), strict=False)):
            if not library_of(result).isfinite(result).all():
                return Verdict(math.inf, f"{name} is not all finite")
            for block, wanted in self._wanted:
                roundings = 1 if is_forward else GRADIENT_ROUNDINGS
                part = self._part(result, block)
                verdict = _judged(part, wanted[number], roundings, self._coarse_products)
                if not verdict.ok:
                    place = f"from batch {block.batch.start} and key head {block.key_heads.start}"
                    return Verdict(verdict.error, f"{name}, {place}: {verdict.violation}")
                error = max(error, verdict.error)
        return Verdict(error)

    def error(self, got: Array | tuple[Array, ...]) -> float:
        """The largest relative L2 error, which is quicker to find than a verdict."""
        results = list(map(computable, each_of(got)))
        return max(
            _l2_error(self._part(result, block), want)
            for block, wanted in self._wanted
            for result, want in zip(results, wanted, strict=False)
        )

    def _blocks(self) -> list[_Block]:
        (batch, heads, queries, size), (_, key_heads, keys, _) = self._q.shape, self._k.shape
        # Those of one key head. The inputs count too, since they are most of a decoding step.
        scores = heads // key_heads * (queries + size) * (keys + size)
        wide = min(key_heads, max(1, self._most_scores // scores))
        deep = max(1, self._most_scores // (scores * key_heads))
        blocks = [
            _Block(slice(b, b + deep), slice(h, h + wide))
            for b, h in itertools.product(range(0, batch, deep), range(0, key_heads, wide))
        ]
        sampled = max(2, _HOST_SAMPLE // (scores * wide * deep))
        if self._is_on_host and len(blocks) > sampled:
            return [blocks[-1], blocks[0], *random.Random(0).sample(blocks[1:-1], sampled - 2)]
        return blocks

    def _part(self, array: Array, block: _Block) -> Array:
        """Of an array with the heads of q or of k, or of a mask that is broadcast."""
        batch, heads = array.shape[:2]
        group = max(1, heads // self._k.shape[1])
        own = slice(block.key_heads.start * group, block.key_heads.stop * group)
        return array[block.batch if batch > 1 else slice(None), own if heads > 1 else slice(None)]

    def _computed(self, block: _Block) -> list[Expected]:
        """Queries go in runs, so that the scores of a long sequence fit in memory."""
        q, k, v = (to_float64(self._part(x, block)) for x in (self._q, self._k, self._v))
        scale, library = q.shape[-1] ** -0.5, library_of(q)
        step = max(1, self._most_scores // (math.prod(q.shape[:2]) * k.shape[2]))
        runs = []
        for first in range(0, q.shape[2], step):
            rows = slice(first, first + step)
            scores = reference.scaled_products(q[:, :, rows], k, scale)
            weights, lse = reference.softmax(self._masked(scores, block, rows))
            if self._grad is None:
                runs.append([reference.weighted(weights, v), Expected(lse, abs(lse) + 1)])
            else:
                grad = to_float64(self._part(self._grad, block)[:, :, rows])
                slopes = reference.score_gradient(weights, grad, v)
                runs.append(
                    reference.input_gradients(slopes, weights, grad, q[:, :, rows], k, scale)
                )
        wanted = []
        for number, parts in enumerate(zip(*runs, strict=True)):
            is_of_keys, fields = self._grad is not None and number > 0, zip(*parts, strict=True)
            whole = (sum(x) if is_of_keys else library.concatenate(x, 2) for x in fields)
            wanted.append(Expected(*whole))
        return wanted

    def _masked(self, scores: Array, block: _Block, rows: slice) -> Array:
        library = library_of(scores)
        if self._mask is not None:
            mask = self._part(self._mask, block)
            mask = mask[:, :, rows] if mask.shape[2] > 1 else mask
            is_boolean = type_name(mask) == "bool"
            scores = (
                library.where(mask, scores, -math.inf) if is_boolean else scores + to_float64(mask)
            )
        if self._is_causal:
            seen = library.tril(library.ones_like(scores[0, 0]), rows.start) > 0
            scores = library.where(seen, scores, -math.inf)
        return scores


def _l2_error(got: Array, want: Expected) -> float:
    norm = library_of(got).linalg.norm
    size = max(float(norm(want.values)), float(norm(want.magnitudes)) * _MOST_CANCELLATION)
    error = float(norm(to_float64(got) - want.values)) / (size or 1)
    return math.inf if math.isnan(error) else error


def _judged(got: Array, want: Expected, roundings: int, coarse_products: bool) -> Verdict:
    """Weights are rounded before their product, so an element's error goes by the magnitudes of
    its terms. The L2 error goes by the result itself, which is much smaller."""
    values, magnitudes = want
    each = check(got, values, magnitudes=roundings * magnitudes, coarse_products=coarse_products)
    if not math.isfinite(each.error):
        return each
    error, bound = _l2_error(got, want), roundings * l2_bound(type_name(got), coarse_products)
    if each.ok and error > bound and math.prod(got.shape) >= FEW_RESULTS:
        return Verdict(error, f"the relative L2 error is {error:.2g}, over {bound:.2g}")
    return Verdict(error, each.violation)
