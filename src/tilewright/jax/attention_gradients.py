"""Attention with its gradients, which are those of `tw.attention_backward`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import numpy as jnp
from jax.custom_derivatives import SymbolicZero

from tilewright.errors import ArgumentError
from tilewright.jax.calls import Arguments, Call, Replay
from tilewright.jax.epilogues import elementwise
from tilewright.jax.gradients import is_float, summed_to
from tilewright.jax.primitive import apply, bind
from tilewright.problems.scores import MAX_HEAD_SIZE
from tilewright.runtime.arrays import Array

_FORWARD_ONLY = ("return_lse", "epilogue", "operands", "out_dtype")
_IDENTITY = Replay((("input", 0),), ())


def _forward(call: Call, *primals: Any) -> tuple[list[Array], Any]:
    arrays = call.named([x.value for x in primals])
    arguments, dtype = call.arguments(arrays), call.results(list(arrays.values()))[0].dtype
    epilogue, target = arguments["epilogue"], arguments["target"]
    # The backward pass reads the result from before the epilogue, and no coarser than the inputs.
    is_precise = is_float(dtype) and (dtype == arrays["v"].dtype or dtype.itemsize >= 4)
    plain = {"return_lse": True, "epilogue": None, "operands": ()}
    plain["out_dtype"] = dtype.name if is_precise and dtype.itemsize > 1 else None
    result, lse = apply("attention", **arguments | plain)
    finished, pull_back = result, None
    if epilogue or result.dtype != dtype:
        finish = partial(elementwise, epilogue or _IDENTITY, dtype=dtype, target=target)
        finished, pull_back = jax.vjp(finish, [result, *arguments["operands"]])
    # As keys, the names are fixed, and not residuals.
    wanted = dict.fromkeys(name for name, x in call.named(primals).items() if x.perturbed)
    results = [finished, lse] if arguments["return_lse"] else [finished]
    return results, (arrays, wanted, result, lse, pull_back)


def _backward(call: Call, residuals: Any, gradients: Sequence[Any]) -> tuple[Array | None, ...]:
    arrays, wanted, result, lse, pull_back = residuals
    grad, *of_lse = gradients
    found: dict[str, Array] = {}
    if isinstance(grad, SymbolicZero):
        grad = jnp.zeros_like(result)
    elif pull_back:
        ((grad, *of_operands),) = pull_back(grad)
        found.update(zip(call.fixed["operands"], of_operands, strict=True))
    arguments = {n: x for n, x in call.arguments(arrays).items() if n not in _FORWARD_ONLY}
    for name in "kv":
        whole = (*arrays["q"].shape[:-3], *arrays[name].shape[-3:])
        arguments[name] = jnp.broadcast_to(arrays[name], whole)
    arguments |= {"grad": grad, "result": result, "lse": lse}
    if of_lse and not isinstance(of_lse[0], SymbolicZero):
        arguments |= _with_gradient_of_lse(arguments, of_lse[0])
    others = {"mask": "mask"} | {name: n for n, name in enumerate(call.fixed["score_operands"])}
    wrt = {name: x for name, x in others.items() if name in wanted and is_float(arrays[name].dtype)}
    of_q, of_k, of_v, *rest = apply("attention_backward", wrt=tuple(wrt.values()), **arguments)
    own = of_q, of_k, of_v[..., : result.shape[-1]], *rest
    found.update((n, summed_to(x, arrays[n])) for n, x in zip((*"qkv", *wrt), own, strict=True))
    return tuple(found.get(name) if name in wanted else None for name in call.names)


def _with_gradient_of_lse(arguments: Arguments, of_lse: Array) -> Arguments:
    """Passes it as one more column, in which `v` is 0 and the result is -1.

    A score's gradient is `weight * (grad . v - grad . result)`, and this adds `weight * of_lse`.
    """
    if arguments["v"].shape[-1] == MAX_HEAD_SIZE:
        raise ArgumentError(f"lse has a gradient only if the size of v is under {MAX_HEAD_SIZE}")

    def extended(x: Array, column: Any) -> Array:
        last = jnp.broadcast_to(jnp.asarray(column, x.dtype), x.shape[:-1])
        return jnp.concatenate([x, last[..., None]], axis=-1)

    columns = {"v": 0, "result": -1, "grad": of_lse}
    return {name: extended(arguments[name], column) for name, column in columns.items()}


attend = jax.custom_vjp(lambda call, *arrays: bind(call, arrays), nondiff_argnums=(0,))
attend.defvjp(_forward, _backward, symbolic_zeros=True)
