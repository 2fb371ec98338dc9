"""What a trial of attention should give, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.bench import attention_reference as reference
from tilewright.bench.attention_reference import Expected
from tilewright.fuzz.meaning import NUMPY
from tilewright.fuzz.trial import Shape, Trial

IDS = 8  # the integer operand holds numbers below this
# For an analytic f, the imaginary part of f(x + ih) is h f'(x), with no difference to cancel.
_STEP = 1e-100


class Place(NamedTuple):
    """A score's positions; or, as the argument of a `Score.shape`, their numbers."""

    batch: Any
    head: Any
    query: Any
    key: Any


@dataclass(frozen=True)
class Score:
    """A score function, `formula(functions, s, place, x, ids)`.

    `x` is the element at `index(functions, place, ids)` of a float operand of this `shape`, which
    broadcasts if there is no `index`. `ids` holds integers: `(batch, queries + keys)`.
    """

    formula: Callable[[Any, Any, Place, Any, Any], Any]
    shape: Callable[[Place], Shape] = lambda _: ()
    index: Callable[[Any, Place, Any], tuple[Any, ...]] | None = None

    def traced(self, functions: Any) -> Callable[..., Any]:
        def score(s: Any, batch: Any, head: Any, query: Any, key: Any, table: Any, ids: Any) -> Any:
            place = Place(batch, head, query, key)
            x = table[self.index(functions, place, ids)] if self.index else table
            return self.formula(functions, s, place, x, ids)

        return score


SCORES = {
    "cap": Score(lambda f, s, p, x, _: 2.0 * f.tanh(s / 2.0)),
    "alibi": Score(
        lambda f, s, p, x, _: s - 0.005 * x * x * abs(p.query - p.key),
        lambda n: (n.head,),
        lambda f, p, _: (p.head,),
    ),
    "relative": Score(  # a negative index counts from the end
        lambda f, s, p, x, _: s + x,
        lambda n: (n.head, n.query + n.key),
        lambda f, p, _: (p.head, p.query - p.key),
    ),
    "buckets": Score(
        lambda f, s, p, x, _: s + x,
        lambda n: (IDS, n.head),
        lambda f, p, ids: (f.clip(ids[0, p.key - p.query], 0, IDS - 1), p.head),
    ),
    "temperature": Score(
        lambda f, s, p, x, _: s * f.tanh(x), lambda n: (n.batch,), lambda f, p, _: (p.batch,)
    ),
    "gate": Score(lambda f, s, p, x, _: 0.5 * s * x + x, lambda n: (n.head, 1, n.key)),
    "documents": Score(
        lambda f, s, p, x, ids: f.where(ids[p.batch, p.query] == ids[p.batch, p.key], s, -math.inf)
    ),
    "stripes": Score(
        lambda f, s, p, x, _: f.where((p.query + p.key + p.head) % 3 == 0, -math.inf, s + x)
    ),
}


def scale_of(trial: Trial) -> float:
    return float(trial.attention.scale or 1) / math.sqrt(trial.attention.size)


class Meaning:
    """`given` has the values of q, k and v; and of mask, lengths, table and ids, or None."""

    @np.errstate(all="ignore")
    def __init__(self, trial: Trial, given: SimpleNamespace) -> None:
        self._trial, self._given, self._scale = trial, given, scale_of(trial)
        *batch, heads, queries, keys = trial.scores_shape
        self._place = Place(
            np.arange(math.prod(batch)).reshape(*batch, 1, 1, 1),
            np.arange(heads)[:, None, None],
            np.arange(queries)[:, None],
            np.arange(keys),
        )
        lengths = np.clip(keys if given.lengths is None else given.lengths, 0, keys)
        self._lengths = np.asarray(lengths)[..., None, None, None]
        is_written = self._place.key[:, None] < self._lengths
        self._k, self._v = (np.where(is_written, x, 0) for x in (given.k, given.v))
        self._score = SCORES.get(trial.attention.score)
        self._products = scores = reference.scaled_products(given.q, self._k, self._scale)
        scores, seen = self._changed(scores), self._seen()
        if trial.attention.mask_type == "bool":
            seen = seen & given.mask
        elif given.mask is not None:
            scores = scores + given.mask
        self._weights, lse = reference.softmax(np.where(seen, scores, -math.inf))
        self.result = reference.weighted(self._weights, self._v)
        self.lse = Expected(lse, np.nan_to_num(abs(lse), posinf=0) + self._sharpness)

    @property
    def _sharpness(self) -> float:
        """The size of a typical score, and at least 1."""
        return max(1.0, abs(float(self._trial.attention.scale or 1)))

    def _seen(self) -> Any:
        own, (_, _, query, key) = self._trial.attention, self._place
        ahead = key - query - (self._lengths - own.queries if own.causal == "end" else 0)
        before, after = (math.inf if x < 0 else x for x in (own.before, own.after))
        return (key < self._lengths) & (-before <= ahead) & (ahead <= (0 if own.causal else after))

    def _changed(self, s: Any, table_step: complex = 0) -> Any:
        if not (self._score and s.size):
            return s
        table = self._given.table + table_step
        return self._score.traced(NUMPY)(s, *self._place, table, self._given.ids)

    @np.errstate(all="ignore")
    def gradients(self, grad: Any) -> dict[str, Expected]:
        """Those of q, k and v, and of a float mask and the score function's table if there are."""
        given, of_scores = self._given, reference.score_gradient(self._weights, grad, self._v)

        def chained(changed: Any) -> Expected:
            slope = changed.imag / _STEP
            return Expected(of_scores.values * slope, of_scores.magnitudes * abs(slope))

        of_products = chained(self._changed(self._products + _STEP * 1j))
        inputs = self._weights, grad, given.q, self._k, self._scale
        found = dict(zip("qkv", reference.input_gradients(of_products, *inputs), strict=True))
        if self._trial.attention.mask_type not in ("", "bool"):
            found["mask"] = _gathered(of_scores, given.mask.shape, lambda x: x)
        if self._score:
            index = self._score.index
            found["table"] = _gathered(
                chained(self._changed(self._products, _STEP * 1j)),
                given.table.shape,
                lambda x: x[index(NUMPY, self._place, given.ids)] if index else x,
            )
        return found


def _gathered(terms: Expected, shape: Shape, read: Callable[[Any], Any]) -> Expected:
    """Each score's term, added to the element that it `read` from an array of this shape."""
    count = math.prod(shape)
    if not terms.values.size:
        return Expected(np.zeros(shape), np.zeros(shape))
    sources = np.broadcast_to(read(np.arange(count).reshape(shape)), terms.values.shape).ravel()
    return Expected(*(np.bincount(sources, x.ravel(), count).reshape(shape) for x in terms))
