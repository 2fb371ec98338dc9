"""The public functions, which have the signatures of `tw`'s."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from jax import numpy as jnp
from jax.interpreters import ad, batching, mlir

from tilewright.api import operations, options
from tilewright.api.attention import attention as eager_attention
from tilewright.api.dispatch import checked_operands
from tilewright.api.scoring import trace_score
from tilewright.errors import ArgumentTypeError
from tilewright.jax import gradients, lowering
from tilewright.jax.attention_gradients import attend
from tilewright.jax.batching import batched
from tilewright.jax.calls import Arguments, Call, Replay
from tilewright.jax.epilogues import replay_of
from tilewright.jax.primitive import PRIMITIVE, apply, bind, varying_alike
from tilewright.runtime.arrays import Array, name_of_dtype
from tilewright.runtime.composites import Quantized

_Parameters = ParamSpec("_Parameters")

ad.primitive_jvps[PRIMITIVE] = gradients.differentiated
ad.primitive_transposes[PRIMITIVE] = gradients.transposed
batching.primitive_batchers[PRIMITIVE] = batched
for _platform, _rule in lowering.RULES.items():
    # A cached rule would not see where its arguments come from.
    mlir.register_lowering(PRIMITIVE, _rule, _platform, cacheable=False)


def _settled(arguments: Arguments) -> Arguments:
    """With nothing in it that could change after the call."""
    if arguments.pop("out") is not None:
        raise ArgumentTypeError("out cannot be given, since JAX's arrays are immutable")
    if not isinstance(arguments["target"], str | None):
        raise ArgumentTypeError(f"target must be a name such as 'cpu', not {arguments['target']!r}")
    for name in {"stride", "padding", "output_padding", "dilation", "window"} & {*arguments}:
        arguments[name] = options.frozen(arguments[name])
    if arguments["out_dtype"] is not None:
        arguments["out_dtype"] = name_of_dtype(arguments["out_dtype"], "out_dtype")
    if arguments["epilogue"] is not None:
        count = len(checked_operands(arguments["operands"]))
        arguments["epilogue"] = replay_of(arguments["epilogue"], count)
    if arguments.get("score") is not None:
        count = len(checked_operands(arguments["score_operands"], "score_operands"))
        trace, numbers = trace_score(arguments["score"], count)
        arguments["score"] = Replay(trace.formula, tuple(numbers))
    return arguments


def _for_jax(
    eager: Callable[_Parameters, Any], compute: Callable[[Call, list[Array]], Sequence[Array]]
) -> Callable[_Parameters, Any]:
    signature, name = inspect.signature(eager), eager.__name__

    @functools.wraps(eager, assigned=("__name__", "__qualname__"))
    def function(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        call, arrays = Call.of(name, _settled(dict(given.arguments)))
        call.results(arrays)  # so that an error tells of the caller's own shapes
        first, *others = compute(call, arrays)
        return (first, *others) if others else first

    function.__doc__ = f"`tw.{name}` under `jit`, `grad` and `vmap`. It takes no `out`."
    return function


def _multiply(call: Call, arrays: list[Array]) -> Sequence[Array]:
    """A vector becomes a row of `a`, so that under `vmap` the vectors are one matrix."""
    named = call.named(arrays)
    a, b = named["a"], named["b"]
    is_a_plain, is_b_plain = (not isinstance(call.fixed[x], Quantized) for x in "ab")
    if b.ndim == 1 and is_a_plain and is_b_plain:
        a, b = (a, b[:, None]) if a.ndim == 1 else (b, a.mT)
    if a.ndim > 1 or b.ndim == 1 or not is_a_plain:
        return bind(call, arrays)
    for name in ("bias", *call.fixed["operands"]):
        if name in named and named[name].ndim > 1:
            named[name] = jnp.expand_dims(named[name], -2)
    (result,) = apply("matmul", **call.arguments(named | {"a": a[None], "b": b}))
    return [result.reshape(call.results(arrays)[0].shape)]


conv = _for_jax(operations.conv, bind)
conv_transpose = _for_jax(operations.conv_transpose, bind)
matmul = _for_jax(operations.matmul, _multiply)
attention = _for_jax(eager_attention, lambda call, arrays: attend(call, *varying_alike(arrays)))
