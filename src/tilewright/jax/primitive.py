"""The one JAX primitive, whose parameter is a `Call`. Its rules are in the modules beside this."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import xla

from tilewright.errors import ArgumentError
from tilewright.jax.calls import Call
from tilewright.runtime.arrays import Array

PRIMITIVE = Primitive("tilewright")
PRIMITIVE.multiple_results = True


def varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, one that the devices share is marked as each one's own.

    That is what makes JAX add up its gradients.
    """
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    lacking = (tuple(sorted(frozenset().union(*own) - axes, key=str)) for axes in own)
    pairs = zip(arrays, lacking, strict=True)
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]


def bind(call: Call, arrays: Sequence[Array]) -> list[Array]:
    return PRIMITIVE.bind(*varying_alike(arrays), call=call)  # type: ignore[no-any-return]


def apply(operation: str, **arguments: Any) -> list[Array]:
    """The results of the function of `tw` that has this name."""
    return bind(*Call.of(operation, arguments))


def plain_layout(rank: int) -> str:
    return ascii_lowercase[:rank]


def _abstract_results(*inputs: Any, call: Call) -> list[Any]:
    for name, x in call.named(inputs).items():
        if any(axis is not None for axis in x.sharding.spec):
            raise ArgumentError(
                f"{name} is sharded as {x.sharding.spec}, but a kernel runs on one device: "
                "call it within jax.shard_map"
            )
    whole = inputs[0].sharding.update(spec=jax.P())
    return [
        inputs[0].update(x.shape, x.dtype, weak_type=False, sharding=whole)
        for x in call.results(inputs)
    ]


PRIMITIVE.def_abstract_eval(_abstract_results)
PRIMITIVE.def_impl(partial(xla.apply_primitive, PRIMITIVE))
