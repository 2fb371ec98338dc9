"""`vmap`: the mapped axis joins the call's own batch where that keeps its meaning.

Otherwise the call becomes a loop over that axis.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
from jax import numpy as jnp

from tilewright.jax.calls import Call
from tilewright.jax.primitive import apply, bind, plain_layout
from tilewright.problems.score_function import POSITIONS
from tilewright.runtime.arrays import Array
from tilewright.runtime.composites import Quantized

Results: TypeAlias = Sequence[Array] | None  # None if only a loop will do


class _Batch:
    """A call's arrays by name. Those that are `mapped` have the new axis first."""

    def __init__(self, call: Call, arrays: Sequence[Array], axes: Sequence[int | None]) -> None:
        self.call, self.arrays = call, call.named(arrays)
        self.mapped = [name for name, axis in call.named(axes).items() if axis is not None]
        for name in self.mapped:
            self.arrays[name] = jnp.moveaxis(self.arrays[name], axes[call.names.index(name)], 0)
        self.size = self.arrays[self.mapped[0]].shape[0]
        self.examples = {
            name: jax.ShapeDtypeStruct(x.shape[name in self.mapped :], x.dtype)
            for name, x in self.arrays.items()
        }
        self.results = call.results(list(self.examples.values()))  # of one example

    def aligned(self, name: str, rank: int, repeated: Collection[str] = ()) -> Array:
        """The array, to broadcast against the new axis and `rank` more."""
        x, shape = self.arrays[name], self.examples[name].shape
        if name in repeated:
            x = jnp.broadcast_to(x, (self.size, *shape))
        elif name not in self.mapped:
            return x
        return x.reshape(self.size, *[1] * (rank - len(shape)), *shape)

    def apply(self, arrays: dict[str, Array], **changes: Any) -> list[Array]:
        results = apply(self.call.operation, **self.call.arguments(arrays) | changes)
        return [y.reshape(self.size, *x.shape) for x, y in zip(self.results, results, strict=True)]

    def looped(self) -> Sequence[Array]:
        def one(example: dict[str, Array]) -> list[Array]:
            return bind(self.call, list((self.arrays | example).values()))

        return jax.lax.map(one, {x: self.arrays[x] for x in self.mapped})  # type: ignore[no-any-return]


def _convolution(batch: _Batch) -> Results:
    first, shape = batch.call.names[0], batch.results[0].shape
    operands = [name for name in batch.arrays if name.startswith("operands")]
    if isinstance(batch.call.fixed[first], Quantized) or {*batch.mapped} - {*operands} != {first}:
        return None
    arrays = dict(batch.arrays)
    for name in (first, *operands):
        own = batch.examples[name].shape
        if name in batch.mapped or (len(own) == len(shape) and own[0] != 1):
            x = batch.aligned(name, len(shape), [name])
            x = jnp.broadcast_to(x, (batch.size, shape[0], *x.shape[2:]))
            arrays[name] = jax.lax.collapse(x, 0, 2)
    if batch.call.operation == "conv_backward_data":
        return batch.apply(arrays, x_shape=(batch.size * shape[0], *shape[1:]))
    return batch.apply(arrays)


def _matmul(batch: _Batch) -> Results:
    quantised = [name for name in "ab" if isinstance(batch.call.fixed[name], Quantized)]
    factors = {name.partition(".")[0] for name in batch.mapped} & {"a", "b"}
    if not factors or factors & {*quantised} or any(batch.examples[x].ndim < 2 for x in "ab"):
        return None
    return batch.apply({name: batch.aligned(name, batch.results[0].ndim) for name in batch.arrays})


def _elementwise(batch: _Batch) -> Results:
    rank = batch.results[0].ndim
    arrays = {name: batch.aligned(name, rank, ["x"]) for name in batch.arrays}
    return batch.apply(arrays, layout=plain_layout(rank + 1))


def _attention(batch: _Batch) -> Results:
    fixed, rank = batch.call.fixed, batch.examples["q"].ndim
    wrt, score = fixed.get("wrt", ()), fixed["score"]
    # A larger batch would number its sequences on, for a score function and for dropout.
    if fixed["dropout"] or (score and score.reads(1 + POSITIONS.index("batch"))):
        return None
    if {*wrt} - {"mask"} or any(name.startswith("score_operands") for name in batch.mapped):
        return None
    repeated = ("q", "k", "v", "grad", "result", "lse", *wrt) if "wrt" in fixed else ("q",)
    ranks = {"key_lengths": rank - 3, "lse": rank - 1}
    return batch.apply({x: batch.aligned(x, ranks.get(x, rank), repeated) for x in batch.arrays})


_RULES: dict[str, Callable[[_Batch], Results]] = {
    "conv": _convolution,
    "conv_transpose": _convolution,
    "conv_backward_data": _convolution,
    "conv_backward_weights": lambda batch: None,
    "matmul": _matmul,
    "reorder": _elementwise,
    "attention": _attention,
    "attention_backward": _attention,
}


def batched(
    arrays: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[Sequence[Array], list[int]]:
    batch = _Batch(call, arrays, axes)
    results = _RULES[call.operation](batch) or batch.looped()
    return results, [0] * len(results)
